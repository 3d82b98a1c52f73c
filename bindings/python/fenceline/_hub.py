"""Brings the native layer's events to Python, and waits for them.

A real engine's events are handled by one thread of its own. A simulated cluster's are handled by
whoever waits, and its time stands still meanwhile.
"""

import asyncio
import atexit
import itertools
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress

from . import _native
from .errors import Closed, InvalidArgument

log = logging.getLogger("fenceline")

_SLICE_NS = 1_000_000_000
_hubs: "weakref.WeakSet[Hub]" = weakref.WeakSet()


def new_flag() -> "Future[None]":
    """It cannot be cancelled, so any number may wait for it."""
    flag: Future[None] = Future()
    flag.set_running_or_notify_cancel()
    return flag


class Hub:
    def __init__(self, cluster: _native.Cluster | None = None) -> None:
        self.cluster = cluster
        self.stopped = False
        self._queue = _native.Queue()
        self._ids = itertools.count()
        self._handlers: dict[int, Callable[..., None]] = {}
        self._thread: threading.Thread | None = None
        self._closing: list[weakref.ref[_native.Engine | _native.Runner]] = []
        self._pid = os.getpid()
        self.on_stop: dict[int, Callable[[], None]] = {}

    def add(self, handler: Callable[..., None]) -> tuple[int, _native.Port]:
        key = next(self._ids)
        self._handlers[key] = handler
        return key, _native.Port(self._queue, key)

    def remove(self, key: int) -> None:
        self._handlers.pop(key, None)
        self.on_stop.pop(key, None)

    def start(self, *parts: _native.Engine | _native.Runner) -> None:
        self._closing = [weakref.ref(part) for part in parts]
        self._thread = threading.Thread(target=self._serve, name="fenceline", daemon=True)
        self._thread.start()
        _hubs.add(self)

    def stop(self) -> None:
        """Closes the engine. That answers all its work, and the thread ends after those events."""
        if self._pid != os.getpid():
            return
        for reference in self._closing:
            if (part := reference()) is not None:
                part.close()
        self._queue.stop()

    def join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        while not self.stopped:
            self._step(3600 * _SLICE_NS)

    def _step(self, nanoseconds: int) -> None:
        if self.cluster is None:
            event = self._queue.take(nanoseconds / 1e9)
        elif (event := self._queue.take(0)) is None:
            self.cluster.run(self._queue, nanoseconds)
            event = self._queue.take(0)
        if event == ():
            self.stopped = True
            for wake in list(self.on_stop.values()):
                wake()
        elif event is not None and (handler := self._handlers.get(event[0])) is not None:
            try:
                handler(*event[1:])
            except BaseException as error:
                # In a simulation this is the user's own thread, and Ctrl-C must get through.
                if self.cluster is not None and not isinstance(error, Exception):
                    raise
                log.exception("a callback raised an exception")

    def now_ns(self) -> int:
        return time.monotonic_ns() if self.cluster is None else self.cluster.now_ns()

    def deadline(self, timeout: float | None) -> int | None:
        if timeout is not None and not timeout >= 0:
            raise InvalidArgument(f"the timeout is {timeout}; give seconds, or None")
        if timeout is None or timeout >= threading.TIMEOUT_MAX:
            return None
        return self.now_ns() + math.ceil(timeout * 1e9)

    def wait(self, flag: "Future[None]", deadline: int | None) -> bool:
        if self._pid != os.getpid():
            raise Closed("this engine belongs to the parent process; open one here")
        handles_events = self.cluster is not None or threading.current_thread() is self._thread
        while not flag.done():
            left = _SLICE_NS if deadline is None else max(0, deadline - self.now_ns())
            if handles_events and not self.stopped:
                self._step(min(left, _SLICE_NS))
            else:
                with suppress(FutureTimeout):
                    flag.result(left / 1e9)
            if left == 0:
                break
        return flag.done()

    async def wait_async(self, flag: "Future[None]") -> None:
        if self.cluster is None:
            await asyncio.wrap_future(flag)
        while not self.wait(flag, self.now_ns() + 1_000_000):
            await asyncio.sleep(0)


@atexit.register
def _stop_all() -> None:
    """Before the interpreter ends its threads, which it cannot do inside C++."""
    for hub in list(_hubs):
        hub.stop()
        hub.join()
