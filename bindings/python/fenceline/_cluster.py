"""A simulated cluster, and what a test demands of it."""

import os
import random
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from . import _native as native
from ._hub import check_callback
from ._objects import Buffer, Closing, buffer_of
from ._processes import App, Node, Process, SimulatedEngine, _bytes
from .engine import Engine
from .errors import Closed, _text

Condition = Callable[[], object]


def _describe(error: BaseException) -> str:
    """With the innermost line that is not ours."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if os.path.dirname(f.filename) != os.path.dirname(__file__)]
    where = f" at {os.path.basename(theirs[-1].filename)}:{theirs[-1].lineno}" if theirs else ""
    return f"raised {type(error).__name__}{where}{': ' if str(error) else ''}{error}"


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
        self._begin(native.Cluster(seed, profile, os.fsencode(faults), rails), is_searched=False)

    def _begin(self, world: native.Cluster, is_searched: bool) -> None:
        self._world, self._is_searched = world, is_searched
        self._hub = native.Hub(world)
        self._closed = self._is_asking = self._is_awaiting = False
        self._engines: list[tuple[native.Hub, native.Engine]] = []
        self._nodes: list[Node[Any]] = []
        self._invariants: list[tuple[str, Condition]] = []
        self._unreached: list[tuple[str, Condition]] = []
        self._awaited: list[tuple[Condition, native.Signal]] = []
        self._error: BaseException | None = None

    def start(self, machine: str, **options: Any) -> Engine:
        """A process on that machine, with Engine's options. It may listen at any "host:port".

        A search never crashes or pauses it.
        """
        self._check_open()
        world = self._world
        engine = SimulatedEngine(world, lambda hub, o: world.start(hub, machine, o), options)
        if self._is_searched:
            engine._hub.on_error = partial(self._on_error, machine)
        self._engines.append((engine._hub, engine._native))
        return engine

    def spawn(self, name: str, start: Callable[[Process], App], **options: Any) -> Node[App]:
        """Declares a process on a machine of its own, with Engine's options, and starts it.

        `start` is called now and after each crash. It returns the application, which is kept for
        that life, or is async and runs as a task.
        """
        self._watch_steps()
        node = Node(self._world, name, start, options, self._on_error)
        self._nodes.append(node)
        self._world.settle(self._hub)
        return node

    def close(self) -> None:
        self._closed = True
        self._world.after_step = None
        while self._nodes:
            self._nodes[-1]._native.close()
            self._world.settle(self._hub)
            del self._nodes[-1:]
        while self._engines:
            self._engines[-1][0].on_error = None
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

    def run_until(self, condition: Condition, timeout: float) -> bool:
        """Returns whether it became true within `timeout`."""
        check_callback(condition, "the condition")
        self._watch_steps()
        awaited = (condition, native.Signal())
        try:
            self._awaited.append(awaited)
            return self._hub.wait(awaited[1], 0, timeout)
        finally:
            self._awaited.remove(awaited)

    @cached_property
    def random(self) -> random.Random:
        """The seed decides what it gives."""
        return random.Random(self._world.random())

    def new_epoch(self) -> int:
        """Above every epoch that the cluster has seen, as a directory would give it."""
        return self._world.new_epoch()

    def note(self, text: object) -> None:
        """A line of the story."""
        self._world.note(_bytes(text))

    def always(self, name: str, holds: Condition) -> None:
        """An invariant, which is asked after every step. The run fails if it is ever false."""
        check_callback(holds, "the invariant")
        self._watch_steps()
        self._invariants.append((name, holds))
        self._ask()

    def sometimes(self, name: str, reached: Condition) -> None:
        """A search fails if this is true after no step of any of its runs."""
        check_callback(reached, "the condition")
        self._watch_steps()
        self._world.sometimes(_bytes(name), False)
        self._unreached.append((name, reached))
        self._ask()

    def eventually(self, name: str, within: float, holds: Condition) -> bool:
        """Heals the cluster for good, and runs it until `holds`. The run fails if that is late."""
        check_callback(holds, "the condition")
        self.heal()
        if not self.run_until(lambda: self._world.has_failed() or holds(), within):
            self.fail(f"'{name}' did not come about within {within:g}s of healing")
        return not self._world.has_failed()

    def fail(self, problem: object) -> None:
        """Fails the run, which goes on. Its story ends here."""
        self._world.fail(_bytes(problem))

    def _on_error(self, where: str, error: BaseException) -> None:
        # pytest's skip() and exit() are not Exceptions, but neither is its fail().
        if not isinstance(error, Exception) and type(error).__name__ != "Failed":
            raise error
        if not self._world.has_failed():
            self._error = error
        self.fail(f"{where} {_describe(error)}")

    def _watch_steps(self) -> None:
        self._check_open()
        self._world.after_step = self._after_step

    def _after_step(self) -> None:
        self._ask()
        start = self._world.now_ns()
        for node in self._nodes:
            # Tasks that block could keep each other ready for ever.
            while node._process is not None and node._process._advance_ready():
                self._ask()
                if self._world.now_ns() != start:
                    break
        if self._awaited and not self._is_asking and not self._is_awaiting:
            try:
                self._is_awaiting = True
                for condition, signal in self._awaited:
                    if signal.count == 0 and condition():
                        signal.fire()
            finally:
                self._is_awaiting = False

    def _ask(self) -> None:
        if self._is_asking:
            return
        try:
            self._is_asking = True
            for name, holds in self._invariants:
                if (answer := holds()) is None:
                    raise TypeError("it returned None; return whether it holds")
                if not answer:
                    self._invariants = []
                    self._world.always(_bytes(name), False)
            for name, reached in self._unreached:
                if reached():
                    self._unreached = [each for each in self._unreached if each[1] is not reached]
                    self._world.sometimes(_bytes(name), True)
        except BaseException as error:
            self._on_error(f"the condition '{name}'", error)
            self._invariants, self._unreached = [], []
        finally:
            self._is_asking = False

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
        """Mends every path, resumes every engine, starts what the plan has crashed, and ends every
        fault rule.
        """
        self._world.heal()
        for hub, _ in self._engines:
            hub.paused = False
        for node in self._nodes:
            if node.up:
                node.process.engine._hub.paused = False
        self._world.settle(self._hub)

    def forbid(self, buffer: Buffer) -> None:
        """Until `allow`, the network's touching it is a violation."""
        self._world.forbid(buffer_of(buffer))

    def allow(self, buffer: Buffer) -> None:
        self._world.allow(buffer_of(buffer))

    @property
    def violations(self) -> list[str]:
        """All that has failed the run."""
        return [_text(violation) for violation in self._world.violations()]
