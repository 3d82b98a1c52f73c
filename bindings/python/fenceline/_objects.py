"""What all of our objects share, and what they take as bytes."""

import asyncio
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ._hub import Hub, to_the_end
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
    # That also stops the tensor's storage from being resized under the network.
    return data.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy()


class Native(Protocol):
    def close(self) -> None: ...


class _Gate:
    """Runs the user's callback until it is shut."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self._lock = threading.RLock()
        self._callback: Callable[..., None] | None = callback

    def call(self, *values: object) -> None:
        with self._lock:
            if self._callback is not None:
                self._callback(*values)

    def shut(self) -> None:
        with self._lock:
            self._callback = None


class Closing:
    """It closes at the end of `with` or `async with`, or when its last reference goes."""

    _native: Native
    _hub: Hub
    _gate: _Gate | None = None

    def _port(
        self, handler: Callable[..., None], on_stop: Callable[[], None] | None = None
    ) -> Port:
        """The handler must not refer to this object, which would then never go."""
        key, port = self._hub.add(handler)
        if on_stop is not None:
            self._hub.on_stop[key] = on_stop
        weakref.finalize(self, self._hub.remove, key).atexit = False  # type: ignore[misc]
        return port

    def _port_to_user(self, callback: Callable[..., None]) -> Port:
        hub, gate = self._hub, _Gate(callback)
        self._gate = gate
        return self._port(lambda *values: hub.call_user(lambda: gate.call(*values)))

    def close(self) -> None:
        """Cancels its work, and returns once the memory of that is safe. No callback follows."""
        self._native.close()
        if self._gate is not None and not self._hub.inherited:
            self._gate.shut()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self: Self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._hub.cluster is None:
            closing = asyncio.get_running_loop().run_in_executor(None, self.__exit__, *exception)
            await to_the_end(lambda: asyncio.shield(closing), lambda: None)
        else:
            self.__exit__(*exception)
