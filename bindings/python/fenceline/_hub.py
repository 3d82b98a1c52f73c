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
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import suppress
from typing import Any

from . import _native
from .errors import Closed, InvalidArgument, Unavailable

log = logging.getLogger("fenceline")

_SLICE_NS = 1_000_000_000
_hubs: "weakref.WeakSet[Hub]" = weakref.WeakSet()


def new_flag() -> "Future[None]":
    """It cannot be cancelled, so any number may wait for it."""
    flag: Future[None] = Future()
    flag.set_running_or_notify_cancel()
    return flag


class Hub:
    """One engine's. The engines of a cluster share the events of its hub, their `parent`."""

    def __init__(self, cluster: _native.Cluster | None = None, parent: "Hub | None" = None) -> None:
        self.cluster = cluster
        self.stopped = False
        self.paused = False
        self.on_stop: dict[int, Callable[[], None]] = {}
        self._queue: _native.Queue = parent._queue if parent else _native.Queue()
        self._ids: Iterator[int] = parent._ids if parent else itertools.count()
        self._handlers: dict[int, Callable[..., None]] = parent._handlers if parent else {}
        self._due: deque[Callable[[], object]] = deque()
        self._calling = False
        self._thread: threading.Thread | None = None
        self._closing: list[weakref.ref[_native.Engine | _native.Runner]] = []
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        return self._pid != os.getpid()

    @property
    def _handles_events(self) -> bool:
        return self.cluster is not None or threading.current_thread() is self._thread

    def add(self, handler: Callable[..., None]) -> tuple[int, _native.Port]:
        key = next(self._ids)
        self._handlers[key] = handler
        return key, _native.Port(self._queue, key)

    def remove(self, key: int) -> None:
        self._handlers.pop(key, None)
        self.on_stop.pop(key, None)

    def call_user(self, callback: Callable[[], object]) -> None:
        """One at a time: while a callback blocks, its engine's other callbacks wait."""
        if not self._handles_events:
            callback()
            return
        self._due.append(callback)
        if self._calling:
            return
        self._calling = True
        try:
            while self._due:
                self._guarded(self._due.popleft())
        finally:
            self._calling = False

    def _guarded(self, callback: Callable[..., object], *values: object) -> None:
        try:
            callback(*values)
        except BaseException as error:
            # In a simulation this is the user's own thread, and Ctrl-C must get through.
            if self.cluster is not None and not isinstance(error, Exception):
                raise
            log.exception("a callback raised an exception")

    def start(self, *parts: _native.Engine | _native.Runner) -> None:
        self._closing = [weakref.ref(part) for part in parts]
        if self.cluster is None:
            self._thread = threading.Thread(target=self._serve, name="fenceline", daemon=True)
            self._thread.start()
            _hubs.add(self)

    def stop(self) -> None:
        """Closes the engine. That answers all its work, and the thread ends after those events."""
        if self.inherited:
            return
        for reference in self._closing:
            if (part := reference()) is not None:
                part.close()
        if self.cluster is None:
            self._queue.stop()
            return
        while self._handle(self._queue.take(0)):
            pass
        self._handle(())

    def join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        while not self.stopped:
            self._step(3600 * _SLICE_NS)

    def _step(self, nanoseconds: int) -> None:
        if self.cluster is None:
            self._handle(self._queue.take(nanoseconds / 1e9))
        elif not self._handle(self._queue.take(0)):
            self.cluster.run(self._queue, nanoseconds)
            self._handle(self._queue.take(0))

    def _handle(self, event: tuple[Any, ...] | None) -> bool:
        if event == ():
            self.stopped = True
            for wake in list(self.on_stop.values()):
                wake()
        elif event is not None and (handler := self._handlers.get(event[0])) is not None:
            self._guarded(handler, *event[1:])
        return event is not None

    def now_ns(self) -> int:
        return time.monotonic_ns() if self.cluster is None else self.cluster.now_ns()

    def deadline(self, timeout: float | None) -> int | None:
        if timeout is not None and not timeout >= 0:
            raise InvalidArgument(f"the timeout is {timeout}; give seconds, or None")
        if timeout is None or timeout >= threading.TIMEOUT_MAX:
            return None
        return self.now_ns() + math.ceil(timeout * 1e9)

    def _check_can_move(self, endless: bool) -> None:
        if self.inherited:
            raise Closed("this engine belongs to the parent process; open one here")
        if self.paused and endless:
            raise Unavailable("this engine is paused, so the wait would not end; resume it")

    def wait(self, flag: "Future[None]", deadline: int | None) -> bool:
        while not self.stopped and not flag.done():
            left = _SLICE_NS if deadline is None else max(0, deadline - self.now_ns())
            self._check_can_move(endless=deadline is None)
            if self._handles_events:
                self._step(min(left, _SLICE_NS))
            else:
                with suppress(FutureTimeout):
                    flag.result(left / 1e9)
            if left == 0:
                break
        return flag.done()

    async def wait_async(self, flag: "Future[None]") -> None:
        while not self.stopped and not flag.done():
            self._check_can_move(endless=True)
            if self.cluster is None:
                await asyncio.wrap_future(flag)
            elif not self.wait(flag, self.now_ns() + 1_000_000):
                await asyncio.sleep(0)


async def to_the_end(
    wait: Callable[[], Awaitable[object]], on_cancel: Callable[[], object]
) -> None:
    """A task that is cancelled goes on waiting, and only then raises that."""
    cancelled = None
    while True:
        try:
            await wait()
            break
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled is not None:
        raise cancelled


@atexit.register
def _stop_all() -> None:
    """Before the interpreter ends its threads, which it cannot do inside C++."""
    hubs = list(_hubs)
    for hub in hubs:
        hub.stop()
    for hub in hubs:
        hub.join()
