"""Your own code in virtual time, on a hostile network. The same seed gives the same run.

A cluster and all that is built on it belong to one thread. Time passes only while you wait.
"""

import gc
import inspect
import os
from collections.abc import Callable, Iterable

from . import _native as native
from ._cluster import Cluster
from ._hub import check_callback
from ._processes import Node, Process, Storage, _bytes
from .errors import InvalidArgument, _text

__all__ = ["Cluster", "Failure", "Node", "Process", "Storage", "search"]


class Failure(AssertionError):  # noqa: N818
    """What a search has found. Its text tells the story, and how to repeat it."""

    problem: str
    story: str
    seed: int
    profile: str
    faults: str
    """With these three, a Cluster makes that run again."""
    replay: str
    """For FENCELINE_REPLAY. It is empty if no run would fail again."""
    saved_path: str
    trace_path: str


def _words(given: str | Iterable[str]) -> list[str]:
    return given.replace(",", " ").split() if isinstance(given, str) else list(given)


def _name_of(test: object) -> str:
    """pytest's name for the test has its parameters too."""
    path, _, case = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0].partition("::")
    if case:
        return f"{os.path.basename(path).removesuffix('.py')} {case}"
    return str(getattr(test, "__qualname__", "test"))


def search(
    test: Callable[[Cluster], object],
    *,
    seeds: int = 1000,
    first_seed: int = 1,
    kinds: str | Iterable[str] = (),
    spare: str | Iterable[str] = (),
    profiles: str | Iterable[str] = ("rc", "srd", "dc", "tcp", "shm", "fabric-shm"),
    max_rules: int = 6,
    fault_time: float = 0.01,
    rails: int = 1,
    name: str = "",
) -> None:
    """Runs `test` with no faults, and then on one cluster after another, each with a random plan.

    A run fails if the test raises, returns False or text, or its cluster has a violation. The first
    that does is shrunk, saved and raised as a Failure. `kinds` are those of faults, and no fault
    strikes a machine in `spare`. The test must take its time and randomness from the cluster.
    """
    __tracebackhide__ = True
    check_callback(test, "the test", may_be_async=True)
    if inspect.iscoroutinefunction(test):
        raise InvalidArgument("the test is async; give a plain one, whose processes may be async")
    has_machines = False
    cause: BaseException | None = None

    def run(world: native.Cluster) -> None:
        nonlocal cause, has_machines
        cluster = Cluster.__new__(Cluster)
        cluster._begin(world, is_searched=True)
        # A collection closes objects, at a moment that no seed decides.
        collects = gc.isenabled()
        try:
            gc.disable()
            with cluster:
                try:
                    result = test(cluster)
                    cluster._ask()
                    if inspect.iscoroutine(result):
                        result.close()
                        cluster.fail("the test returned a coroutine, which nothing would await")
                    elif result is False or (isinstance(result, str) and result):
                        cluster.fail(result or "the test returned False")
                    has_machines = has_machines or bool(cluster._engines or cluster._nodes)
                except BaseException as error:
                    cluster._on_error("the test", error)
        finally:
            cause = cluster._error
            if collects:
                gc.enable()

    found = native.search(
        run,
        _bytes(name or _name_of(test)),
        first_seed,
        seeds,
        _words(profiles),
        _words(kinds),
        _words(spare),
        max_rules,
        fault_time,
        rails,
        not os.environ.get("FENCELINE_REPLAY"),
    )
    if found is None and not has_machines:
        raise InvalidArgument("the test starts nothing that a fault could strike; use spawn()")
    if found is None:
        return
    seed, (text, problem, story, profile, faults, replay, saved, trace) = found
    failure = Failure(_text(text))
    failure.problem, failure.story, failure.replay = _text(problem), _text(story), _text(replay)
    failure.seed, failure.profile, failure.faults = seed, _text(profile), _text(faults)
    failure.saved_path, failure.trace_path = os.fsdecode(saved), os.fsdecode(trace)
    raise failure from cause
