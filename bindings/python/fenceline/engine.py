"""Engines and their memory."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from . import _native as native
from ._hub import BackgroundCall, check_callback, check_finished, log, port
from ._objects import Closing
from ._regions import Addressed, Region, Storage, locate_all
from .errors import InvalidArgument, _text
from .state import State, _parse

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
class Traffic:
    """Of the lanes to one peer, or on one rail."""

    sent_bytes: int
    received_bytes: int
    errors: int
    """Lanes that failed, or did not open."""
    rebuilds: int
    quarantine_seconds: float
    lanes_ready: int
    is_down: bool


@dataclass(frozen=True)
class Metrics:
    counters: dict[str, int]
    gauges: dict[str, int]
    errors: dict[str, dict[str, int]]
    latencies: dict[str, Histogram]
    peers: dict[str, Traffic] = field(default_factory=dict)
    """By address, up to the engine's `max_peer_metrics`. The rest share "other"."""
    rails: list[Traffic] = field(default_factory=list)


class Memory(Closing):
    """Regions that the device may use. Their objects are kept alive until this closes."""

    _native: native.Memory

    def __init__(self, engine: "Engine", buffer: Region | Sequence[Region]) -> None:
        self._engine, self._hub = engine, engine._hub
        located = locate_all(buffer)
        self._native = native.register(engine._native, located)
        self._storages = [
            (number, weakref.ref(region.owner))
            for number, region in enumerate(located)
            if isinstance(region, Addressed) and isinstance(region.owner, Storage)
        ]

    @property
    def sizes(self) -> list[int]:
        """Of each region."""
        return [size for size, _ in self._native.regions()]

    @property
    def gpus(self) -> list[int | None]:
        """The CUDA device that holds each region, or None for the host."""
        return [None if gpu < 0 else gpu for _, gpu in self._native.regions()]

    def _checked(self) -> native.Memory:
        for number, weak in self._storages:
            if (storage := weak()) is not None and storage.has_moved():
                raise InvalidArgument(
                    f"the tensor of region {number} was freed or resized while it was registered; "
                    "close this Memory first, and register it again afterwards"
                )
        return self._native


def _usable(memory: Memory) -> native.Memory:
    if not isinstance(memory, Memory):
        raise TypeError(f"give what Engine.register() returns, and not {type(memory).__name__}")
    return memory._checked()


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
        max_peer_metrics: int = 256,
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
            max_peer_metrics,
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

    def register(self, buffer: Region | Sequence[Region], size: int | None = None) -> Memory:
        """One region, or a list of them, such as the layers of a KV cache.

        Each is a buffer, a tensor or array on the host or a CUDA device, or `(address, length)`.
        With `size`, `buffer` is an address. Bytes given by address must outlive the Memory.
        """
        return Memory(self, buffer if size is None else (buffer, size))

    def advance_epoch(self, epoch: int) -> None:
        self._native.advance_epoch(epoch)

    def metrics(self) -> Metrics:
        counters, gauges, errors, times, peers, rails = self._native.metrics(self._hub)
        return Metrics(
            counters,
            gauges,
            errors,
            {name: Histogram(*histogram) for name, histogram in times.items()},
            {_text(address): Traffic(*traffic) for address, traffic in peers.items()},
            [Traffic(*traffic) for traffic in rails],
        )

    def state(self) -> State:
        """Its peers, lanes and leases, and what its oldest unfinished operation waits for."""
        return _parse(self._native.state())

    def prometheus(self, labels: Mapping[str, str] | None = None) -> str:
        return self._native.prometheus(self._hub, dict(labels or {}))
