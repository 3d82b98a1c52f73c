"""Your own code in virtual time, on a hostile network. The same seed gives the same run.

A cluster and all that is built on it belong to one thread. Time passes only while you wait.
"""

import os
from typing import Any

from . import _native as native
from ._objects import Buffer, Closing, buffer_of
from .engine import Engine
from .errors import Closed


class _Node(Engine):
    def __init__(self, cluster: "Cluster", machine: str, options: dict[str, Any]) -> None:
        self._cluster = cluster
        super().__init__(machine, **options)

    def _new_hub(self) -> native.Hub:
        return native.Hub(self._cluster._world)

    def _open(self, device: str, options: native.Options) -> None:
        self._native = self._cluster._world.start(self._hub, device, options)


class Cluster(Closing):
    """`profile` is rc, srd, dc, tcp, shm or fabric-shm. `faults` is a plan, or its file."""

    def __init__(
        self,
        seed: int = 1,
        profile: str = "rc",
        faults: str | os.PathLike[str] = "",
        *,
        rails: int = 1,
    ) -> None:
        self._world = native.Cluster(seed, profile, os.fsencode(faults), rails)
        self._hub = native.Hub(self._world)
        self._closed = False
        self._engines: list[tuple[native.Hub, native.Engine]] = []

    def start(self, machine: str, **options: Any) -> Engine:
        """A process on that machine, with Engine's options. It may listen at any "host:port"."""
        self._check_open()
        node = _Node(self, machine, options)
        self._engines.append((node._hub, node._native))
        return node

    def close(self) -> None:
        self._closed = True
        while self._engines:
            self._engines[-1][1].close()
            del self._engines[-1:]

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the cluster is closed; make a new one")

    @property
    def now(self) -> float:
        return self._world.now_ns() / 1e9

    def run_for(self, seconds: float) -> None:
        self._check_open()
        self._hub.wait(native.Signal(), 0, seconds)

    def inject(self, engine: Engine, plan: str | os.PathLike[str]) -> None:
        """Adds a plan's rules. Their triggers count from now."""
        self._world.inject(engine._native, os.fsencode(plan))

    def pause(self, engine: Engine) -> None:
        """Its process stops, and its card goes on."""
        self._world.pause(engine._native)
        engine._hub.paused = True

    def keep_busy(self, engine: Engine, seconds: float) -> None:
        """Its application does not drive its loop meanwhile. Its peers do not lose it."""
        self._world.keep_busy(engine._native, seconds)

    def resume(self, engine: Engine) -> None:
        self._world.resume(engine._native)
        engine._hub.paused = False

    def crash(self, engine: Engine) -> None:
        """Its peers hear nothing more of it, and its own work is cancelled."""
        self._world.crash(engine._native)
        engine.close()

    def cut(self, source: str, target: str) -> None:
        """One direction of the path between two machines."""
        self._world.cut(source, target)

    def mend(self, source: str, target: str) -> None:
        self._world.mend(source, target)

    def heal(self) -> None:
        """Mends every path, resumes every engine and ends every fault rule."""
        self._world.heal()
        for hub, _ in self._engines:
            hub.paused = False

    def forbid(self, buffer: Buffer) -> None:
        """Until `allow`, the network's touching it is a violation."""
        self._world.forbid(buffer_of(buffer))

    def allow(self, buffer: Buffer) -> None:
        self._world.allow(buffer_of(buffer))

    @property
    def violations(self) -> list[str]:
        return self._world.violations()
