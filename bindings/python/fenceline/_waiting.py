"""The two ways to wait: for one operation, and until another try is worthwhile."""

import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from . import _native
from ._hub import Hub, new_flag, to_the_end
from .errors import Closed, Error, Timeout

T = TypeVar("T")


class Pending(Generic[T]):
    """An operation under way. It is done when it is answered and its memory is yours again.

    Call `result()` or await it. If that is interrupted, by Ctrl-C or by cancelling the task, the
    operation is cancelled and the exception follows once the memory is safe.
    """

    def __init__(self, hub: Hub, finish: Callable[..., T], *kept_alive: object) -> None:
        self._hub = hub
        self._flag = new_flag()
        self._finish = finish
        self._kept_alive = kept_alive
        self._cancel: Callable[[], bool] | None = None
        self._value: T
        self._error: Error | None = None

    def _start(
        self, start: Callable[[_native.Port], Any], cancel: Callable[[int], bool] | None = None
    ) -> "Pending[T]":
        self._key, port = self._hub.add(self._on_event)
        if cancel is not None:
            self._cancel = lambda: port.accepted is not None and cancel(port.accepted)
        try:
            start(port)
        except BaseException:
            # A signal's exception comes once the native call has returned.
            if port.accepted is None:
                self._hub.remove(self._key)
            else:
                self._abandon()
            raise
        return self

    def _abandon(self) -> None:
        self.cancel()
        # In a simulation the interruption may have struck while the answer was being handled.
        self.wait(None if self._hub.cluster is None else 10)

    def _on_event(self, *values: object) -> None:
        self._hub.remove(self._key)
        try:
            self._value = self._finish(*values)
        except Error as error:
            self._error = error
        self._kept_alive, self._cancel = (), None
        self._flag.set_result(None)

    def done(self) -> bool:
        return self._flag.done()

    def cancel(self) -> bool:
        """Whether it was in time. It is then done soon, and raises Cancelled."""
        cancel = self._cancel
        with suppress(Closed):
            return cancel is not None and cancel()
        return False

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is done. Neither the timeout nor Ctrl-C cancels it."""
        return self._hub.wait(self._flag, self._hub.deadline(timeout))

    def result(self) -> T:
        try:
            self.wait()
        except Error:
            raise
        except BaseException:
            self._abandon()
            raise
        if not self.done():
            raise Closed("the engine is closed")
        if self._error is not None:
            raise self._error
        return self._value

    def add_done_callback(self, callback: "Callable[[Pending[T]], object]") -> None:
        self._flag.add_done_callback(lambda _: self._hub.call_user(lambda: callback(self)))

    def __await__(self) -> Generator[Any, None, T]:
        yield from to_the_end(lambda: self._hub.wait_async(self._flag), self.cancel).__await__()
        return self.result()


class Signal:
    """Repeats an attempt, each time that it is fired, until that returns something."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._lock = threading.RLock()
        self._flag = new_flag()

    def fire(self) -> None:
        with self._lock:
            flag, self._flag = self._flag, new_flag()
        flag.set_result(None)

    def _try(self, attempt: Callable[[], T | None]) -> T | None:
        stopped = self._hub.stopped
        result = attempt()
        if result is None and stopped:
            raise Closed("the engine is closed")
        return result

    def repeat(self, attempt: Callable[[], T | None], timeout: float | None, what: str) -> T:
        deadline = self._hub.deadline(timeout)
        while True:
            flag = self._flag
            if (result := self._try(attempt)) is not None:
                return result
            if not self._hub.wait(flag, deadline) and not self._hub.stopped:
                raise Timeout(f"there was no {what} within {timeout} s")

    async def repeat_async(self, attempt: Callable[[], T | None]) -> T:
        while True:
            flag = self._flag
            if (result := self._try(attempt)) is not None:
                return result
            await self._hub.wait_async(flag)
