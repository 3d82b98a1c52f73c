"""What all of our objects share, and what they take as bytes."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from . import _native as native
from ._hub import BackgroundCall
from ._waiting import to_the_end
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
    # That also stops the tensor's storage from being resized under the network.
    return data.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy()


class Native(Protocol):
    def close(self) -> None: ...


class Closing:
    """It closes at the end of `with` or `async with`, or when its last reference goes."""

    _native: Native
    _hub: native.Hub

    if TYPE_CHECKING:

        def close(self) -> None: ...
        def __exit__(self, *exception: object) -> None: ...

    else:
        close = native.close
        __exit__ = native.exit

    def __enter__(self: Self) -> Self:
        return self

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._hub.simulated:
            self.__exit__(*exception)
            return
        closing = BackgroundCall(partial(self.__exit__, *exception))
        try:
            await to_the_end(self._hub, closing.done, lambda: None)
        finally:
            closing.finish()
