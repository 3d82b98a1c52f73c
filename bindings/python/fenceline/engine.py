"""Engines and their memory."""

import logging
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from . import _native as native
from ._hub import BackgroundCall, check_callback, check_finished, log, port
from ._objects import Buffer, Closing, buffer_of
from .errors import _text

_LEVELS = (logging.NOTSET, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


@dataclass(frozen=True)
class Event:
    kind: str
    """Such as "peer lost", "superseded" or "lane rebuilt"."""
    peer: str
    incarnation: int
    generation: int
    detail: str


@dataclass(frozen=True)
class PeerStatus:
    state: str
    """One of "unknown", "connecting", "up", "busy", "down" and "refused"."""
    incarnation: int
    detail: str
    """Unless it is up: what was seen, and at which step."""


@dataclass(frozen=True)
class Histogram:
    buckets: list[tuple[float, int]]
    """Each bound in seconds, and how many took no longer."""
    total_seconds: float


@dataclass(frozen=True)
class Metrics:
    counters: dict[str, int]
    gauges: dict[str, int]
    errors: dict[str, dict[str, int]]
    latencies: dict[str, Histogram]


class Memory(Closing):
    """A buffer that the device may use with no copy. It is kept alive until this closes."""

    _native: native.Memory

    def __init__(self, engine: "Engine", buffer: Buffer) -> None:
        self._engine, self._hub = engine, engine._hub
        self._native = engine._native.register(buffer_of(buffer))


class Engine(Closing):
    """One device and its peers. It runs by itself, and its callbacks run on one thread of its own.

    `device` is as for the command; the default is FENCELINE_DEVICE, or "tcp". `faults` is a fault
    plan or its file. Its log goes to the logger "fenceline". Closing it answers all its work, and
    no callback runs afterwards, unless one has closed it. It first waits, for up to `linger`, until
    the messages and replies that it has accepted are delivered. With `fail_fast`, work for a peer
    that is down or refused fails at once, and does not wait until its timeout.
    """

    _native: native.Engine

    def __init__(
        self,
        device: str = "",
        *,
        deployment: str = "default",
        epoch: int = 1,
        configuration: Mapping[str, str] | None = None,
        secret: bytes | str = b"",
        allow_unauthenticated: bool = False,
        peer_timeout: float = 3.0,
        linger: float = 10.0,
        fail_fast: bool = False,
        faults: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        def write(once: native.Once, level: int, line: bytes) -> None:
            once(log.log, _LEVELS[level], "%s", _text(line))

        def deliver(
            once: native.Once,
            kind: bytes,
            peer: bytes,
            incarnation: int,
            generation: int,
            why: bytes,
        ) -> None:
            event = Event(_text(kind), _text(peer), incarnation, generation, _text(why))
            check_finished(once(on_event, event), "on_event")

        if on_event is not None:
            check_callback(on_event, "on_event")
        self._hub = self._new_hub()
        options = native.Options(
            port(self._hub, write),
            None if on_event is None else port(self._hub, deliver),
            deployment,
            epoch,
            dict(configuration or {}),
            secret,
            allow_unauthenticated,
            peer_timeout,
            None if faults is None else os.fsencode(faults),
            linger,
            fail_fast,
        )
        self._open(device, options)

    def _new_hub(self) -> native.Hub:
        return native.Hub(None)

    def _open(self, device: str, options: native.Options) -> None:
        self._native = native.open(self._hub, device, options)
        BackgroundCall(
            threading.Thread(target=self._hub.serve, name="fenceline", daemon=True).start
        ).finish()

    @property
    def device(self) -> str:
        return self._native.device()

    def listen(self, address: str = "127.0.0.1:0") -> str:
        """Returns the address, with port 0 filled in."""
        return self._native.listen(address)

    def peer(self, address: str) -> PeerStatus:
        """What is known of a peer that something of this engine dials, by that spelling."""
        state, incarnation, detail = self._native.peer(address)
        return PeerStatus(state, incarnation, _text(detail))

    def register(self, buffer: Buffer) -> Memory:
        return Memory(self, buffer)

    def advance_epoch(self, epoch: int) -> None:
        self._native.advance_epoch(epoch)

    def metrics(self) -> Metrics:
        counters, gauges, errors, times = self._native.metrics(self._hub)
        return Metrics(counters, gauges, errors, {name: Histogram(*h) for name, h in times.items()})

    def prometheus(self, labels: Mapping[str, str] | None = None) -> str:
        return self._native.prometheus(self._hub, dict(labels or {}))
