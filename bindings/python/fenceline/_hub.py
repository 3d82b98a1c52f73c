"""Hands Python functions to the native layer, which runs them and does all the waiting.

A signal's exception can strike the main thread when a Python function begins, when a call of any
other returns, and when a loop repeats. So this package takes no lock, and keeps no state that two
steps must change together.
"""

import _thread
import atexit
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from . import _native as native
from .errors import InvalidArgument

log = logging.getLogger("fenceline")

# In this order the engines close first, so that no name is free while its holder still serves.
atexit.register(native.close_directories)
atexit.register(native.close_engines)


class Last(partial[Any]):
    """A call that is made by reading `result`, after which Python does not look for signals.

    So a function that ends with `return Last(step, ...).result` never takes the step and raises.
    """

    result = property(partial.__call__)


def port(
    hub: native.Hub, handler: Callable[..., object], refuse: Callable[[Any], object] | None = None
) -> native.Port:
    """The handler gets a Once and the event's values. It must be safe to run again, and must not
    refer to the object that it is for, which would then never go.

    Where a peer waits, `refuse` gets the first value if the handler raises. Dropping that value
    would tell the peer too, but a log record may keep it alive.
    """

    def guarded(once: native.Once, *values: object) -> None:
        try:
            handler(once, *values)
        except BaseException as error:
            # In a simulation this is the user's own thread, and Ctrl-C must get through.
            if hub.simulated and hub.on_error is None and not isinstance(error, Exception):
                raise
            report(hub, error)
            if refuse is not None:
                refuse(values[0])

    return hub.port(guarded, refuse is not None)


def report(hub: native.Hub, error: BaseException) -> None:
    """For what has left a callback."""
    if hub.on_error is not None:
        hub.on_error(error)
    else:
        log.error("a callback raised an exception", exc_info=error)


def check_callback(callback: object, name: str, *, may_be_async: bool = False) -> None:
    if not callable(callback):
        raise InvalidArgument(f"{name} is {callback!r}; give a function")
    if inspect.iscoroutinefunction(callback) and not may_be_async:
        raise _not_awaited(name)


def check_finished(result: object, name: str) -> None:
    """For what a callback has returned. A task or a future goes on by itself, unlike this."""
    if inspect.iscoroutine(result):
        result.close()
        raise _not_awaited(name)


def _not_awaited(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name} is async, and nothing would await it; give a plain function, "
        "which may call asyncio.run_coroutine_threadsafe(...).result()"
    )


class BackgroundCall:
    """Work on a thread of its own. Thread.start() and executors would take Python's locks."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.done = native.Signal()
        self._error: BaseException | None = None
        _thread.start_new_thread(self._run, (work,))

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
        self.done.fire()

    def finish(self) -> None:
        self.done.wait(0)
        if self._error is not None:
            raise self._error
