"""What all of our objects share, and what they take as bytes."""

import asyncio
import ctypes
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ._hub import Hub
from ._native import Port
from .errors import InvalidArgument

Buffer = Any
"""Anything with the buffer protocol, or a tensor on the CPU. It must be contiguous."""

Self = TypeVar("Self", bound="Closing")


def buffer_of(data: Buffer) -> Buffer:
    """PyTorch's tensors lack the buffer protocol, and NumPy lacks some of their types."""
    if not hasattr(data, "data_ptr"):
        return data
    if data.device.type != "cpu" or not data.is_contiguous():
        raise InvalidArgument(
            "the tensor must be contiguous and on the CPU; use .cpu().contiguous()"
        )
    view = (ctypes.c_char * (data.numel() * data.element_size())).from_address(data.data_ptr())
    # A view of it holds on to the storage, whatever happens to the tensor.
    vars(view)["owner"] = data.detach()
    return view


class Native(Protocol):
    def close(self) -> None: ...


class Closing:
    """It closes at the end of `with` or `async with`, or when its last reference goes."""

    _native: Native
    _hub: Hub

    def _port(
        self, handler: Callable[..., None], on_stop: Callable[[], None] | None = None
    ) -> Port:
        """The handler must not refer to this object, which would then never go."""
        key, port = self._hub.add(handler)
        if on_stop is not None:
            self._hub.on_stop[key] = on_stop
        weakref.finalize(self, self._hub.remove, key).atexit = False
        return port

    def close(self) -> None:
        """Cancels its work, and returns once the memory of that is safe."""
        self._native.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._hub.cluster is None:
            await asyncio.to_thread(self.__exit__, *exception)
        else:
            self.__exit__(*exception)
