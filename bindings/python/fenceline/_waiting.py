"""An operation under way, and the same waits as the native ones for asyncio."""

import asyncio
import itertools
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _native as native
from ._hub import Last, check_callback, check_finished, port, report
from .errors import Closed, Error, _failure_of

T = TypeVar("T")

_keys = itertools.count()

in_simulated_task = ContextVar("in_simulated_task", default=False)


class Park:
    """A simulated process's task awaits this, and goes on when a signal's count differs."""

    def __init__(self, seen: dict[native.Signal, int]) -> None:
        self.seen = seen

    def __await__(self) -> Generator["Park", None, None]:
        yield self


class _Waker:
    """Ends one event loop's waits. It needs no other Python thread, which a callback may block."""

    _by_loop: "weakref.WeakValueDictionary[int, _Waker]" = weakref.WeakValueDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._wakeup = native.Wakeup()
        self._waits: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._wakeup.fileno(), self._wake)  # That keeps it until the loop closes.
        self._by_loop[id(loop)] = self

    @classmethod
    def current(cls) -> "_Waker":
        loop = asyncio.get_running_loop()
        return cls._by_loop.get(id(loop)) or cls(loop)

    def _wake(self) -> None:
        keys = self._wakeup.notified()
        for key in keys:
            if (wait := self._waits.get(key)) is not None and not wait.done():
                wait.set_result(None)
        self._wakeup.forget(len(keys))

    async def wait(self, seen: dict[native.Signal, int]) -> None:
        key = next(_keys)
        try:
            self._waits[key] = wait = self._loop.create_future()
            for signal, count in seen.items():
                signal.watch(count, self._wakeup, key)
            await wait
        finally:
            for signal in seen:
                signal.unwatch(key)
            self._waits.pop(key, None)


async def _a_while(hub: native.Hub, seen: dict[native.Signal, int]) -> None:
    """Until a signal's count differs, or in a simulation for a slice of its time."""
    if not hub.simulated:
        await _Waker.current().wait(seen)
        return
    if in_simulated_task.get():
        await Park(seen)
        return
    hub.check_can_move(True)
    if not hub.wait(*next(iter(seen.items())), 0.001):
        await asyncio.sleep(0)


async def to_the_end(hub: native.Hub, done: native.Signal, on_cancel: Callable[[], object]) -> None:
    """A task that is cancelled goes on waiting, and only then raises that."""
    cancelled = None
    while done.count == 0:
        try:
            await _a_while(hub, {done: 0})
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled is not None:
        raise cancelled


async def repeat(hub: native.Hub, signal: native.Signal, attempt: Callable[[], T | None]) -> T:
    """Calls `attempt`, and again whenever `signal` has fired, until it returns something."""
    while True:
        seen, stopped = signal.count, hub.stopped.count
        result: T | None = Last(attempt).result
        if result is not None:
            return result
        if stopped:
            raise Closed("the engine is closed")
        await _a_while(hub, {signal: seen, hub.stopped: 0})


class Pending(native.Operation, Generic[T]):
    """An operation under way. It is done when it is answered and its memory is yours again.

    Call `result()` or await it. If that is interrupted, by Ctrl-C or by cancelling the task, the
    operation is cancelled and the exception follows once the memory is safe. The same holds for a
    Ctrl-C that keeps this object from reaching you.
    """

    if TYPE_CHECKING:

        def result(self) -> T: ...

    @property
    def failure(self) -> Error | None:
        """Set by the deadline if it has failed, although its memory may have yet to be safe."""
        return _failure_of(self._failure())

    def add_done_callback(self, callback: "Callable[[Pending[T]], object]") -> None:
        """It runs among the engine's callbacks, or at once if the operation is done."""
        check_callback(callback, "the callback")

        def deliver(once: Callable[..., object]) -> None:
            check_finished(once(callback, self), "the callback")

        if not self._post_when_done(port(self._hub, deliver)):
            try:
                check_finished(callback(self), "the callback")
            except Exception as error:
                report(self._hub, error)

    def __await__(self) -> Generator[Any, None, T]:
        try:
            yield from to_the_end(self._hub, self._signal, self.cancel).__await__()
        except Error:
            raise
        except BaseException:
            self._abandon()
            raise
        return self.result()
