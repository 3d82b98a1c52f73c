"""The processes that a simulated cluster may crash and start again."""

import inspect
import pickle
from collections.abc import Callable, Coroutine, Iterator, MutableMapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from . import _native as native
from ._hub import check_callback, port
from ._waiting import Park, in_simulated_task
from .engine import Engine
from .errors import _BY_CODE, Closed, InvalidArgument, Unavailable, _Crashed

App = TypeVar("App")
Task = Coroutine[Any, Any, object]
# Fails the run. It gets where the exception arose, and the exception.
OnError = Callable[[str, BaseException], None]

_NO_ASYNCIO = "asyncio has no virtual time; await process.sleep(), and use process.create_task()"


def _bytes(text: object) -> bytes:
    return str(text).encode(errors="backslashreplace")


def _pass_on_interrupt(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        raise error


class SimulatedEngine(Engine):
    """`open` makes the native engine, if there is to be one."""

    def __init__(
        self,
        world: native.Cluster,
        open: Callable[[native.Hub, native.Options], native.Engine | None],
        options: dict[str, Any],
    ) -> None:
        self._world, self._opener = world, open
        super().__init__(**options)
        del self._opener

    def _new_hub(self) -> native.Hub:
        return native.Hub(self._world)

    def _open(self, device: str, options: native.Options) -> None:
        if device:
            raise InvalidArgument("a simulated engine has no device; give the cluster a profile")
        self._options = options
        if (opened := self._opener(self._hub, options)) is not None:
            self._native = opened
            del self._options


class Storage(MutableMapping[str, Any]):
    """It keeps pickles, as a shelf does: to change a value, assign it again."""

    def __init__(self, pickles: dict[str, bytes], life: native.Life | None = None) -> None:
        self._pickles, self._life = pickles, life

    def _own(self) -> dict[str, bytes]:
        if self._life is not None and self._life.has_ended:
            self._pickles, self._life = dict(self._pickles), None
        return self._pickles

    def __getitem__(self, key: str) -> Any:
        return pickle.loads(self._pickles[key])

    def __setitem__(self, key: str, value: Any) -> None:
        self._own()[key] = pickle.dumps(value)

    def __delitem__(self, key: str) -> None:
        del self._own()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._pickles

    def __iter__(self) -> Iterator[str]:
        return iter(self._pickles)

    def __len__(self) -> int:
        return len(self._pickles)

    def __repr__(self) -> str:
        return repr(dict(self))


class Process:
    """One life of a node. After its crash no callback of it runs, and its tasks are closed.

    An exception that leaves a callback or a task fails the run, with two exceptions. What an RPC
    handler raises goes to its caller, and fails the run only if it is an assertion. If a fault can
    explain a fenceline.Error that leaves the start or a task, the process is started again.
    """

    def __init__(self, node: "Node[Any]", life: native.Life) -> None:
        self.name = node.name
        self.engine: Engine = SimulatedEngine(node._world, life.adopt, node._options)
        self.storage = Storage(node.storage._pickles, life)
        """The next life finds what this one had stored when it crashed."""
        self._life, self._on_error = life, node._on_error
        self._waiting: dict[Task, dict[native.Signal, int]] = {}
        self._tasks_running = 0
        self.engine._hub.on_error, self.engine._hub.create_task = self._fail, self.create_task

    @property
    def crashed(self) -> bool:
        return self._life.has_ended

    def note(self, text: object) -> None:
        """A line of the story, under its name."""
        self._life.note(_bytes(text))

    def after(self, seconds: float, callback: Callable[[], object]) -> None:
        """Runs it among the engine's callbacks, and so not while the process is paused."""
        check_callback(callback, "the callback", may_be_async=True)

        def deliver(once: native.Once) -> None:
            if inspect.iscoroutine(task := once(callback)):
                self.create_task(task)

        with suppress(Closed):
            native.after(self.engine._native, seconds, port(self.engine._hub, deliver))

    async def sleep(self, seconds: float) -> None:
        if not in_simulated_task.get():
            raise InvalidArgument("only a process's start or task can await its sleep()")
        over = native.Signal()
        self.after(seconds, over.fire)
        await Park({over: 0})

    def create_task(self, task: Task) -> None:
        """It may await sleep() and the operations of its engine, but nothing of asyncio."""
        if not inspect.iscoroutine(task):
            raise InvalidArgument(f"{task!r} is no coroutine; call an async function")
        if self.crashed:
            task.close()
        else:
            self._advance(task)

    def _advance(self, task: Task) -> None:
        outer = in_simulated_task.set(True)
        try:
            self._tasks_running += 1
            awaited = native.call_as(self.engine._hub, task.send, None)
            if not isinstance(awaited, Park):
                task.throw(InvalidArgument(_NO_ASYNCIO))
            self._waiting[task] = awaited.seen
        except StopIteration:
            pass
        except BaseException as error:
            self._give_up(error)
        finally:
            self._tasks_running -= 1
            in_simulated_task.reset(outer)

    def _advance_ready(self) -> bool:
        """Returns whether any task has run. As in asyncio, one that blocks holds up the others."""
        if self._tasks_running:
            return False
        for task, seen in self._waiting.items():
            for signal, count in seen.items():
                if signal.count != count and not self.crashed:
                    del self._waiting[task]
                    self._advance(task)
                    return True
        return False

    def _give_up(self, error: BaseException) -> None:
        if isinstance(error, RuntimeError) and str(error) == "no running event loop":
            error.args = (_NO_ASYNCIO,)
        if isinstance(error, _BY_CODE):
            code = next(n for n, kind in enumerate(_BY_CODE, 1) if isinstance(error, kind))
            self._life.exit(code, _bytes(error))
        else:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if self.crashed:
            _pass_on_interrupt(error)
        else:
            self._on_error(self.name, error)

    def _end(self) -> None:
        self.storage._own()
        self.engine.close()
        while self._waiting:
            with suppress(Exception, _Crashed):
                native.call_as(self.engine._hub, self._waiting.popitem()[0].close)
        # Code of it that is still on the stack may yet raise.
        self.engine._hub.on_error, self.engine._hub.create_task = _pass_on_interrupt, None


class Node(Generic[App]):
    """A process that a search may crash and start again."""

    def __init__(
        self,
        world: native.Cluster,
        name: str,
        start: Callable[[Process], App],
        options: dict[str, Any],
        on_error: OnError,
    ) -> None:
        check_callback(start, "start", may_be_async=True)
        self.name = name
        self.storage = Storage({})
        """Also while it is down."""
        self._world, self._start, self._options, self._on_error = world, start, options, on_error
        self._process: Process | None = None
        self._app: Any = None
        pattern = SimulatedEngine(world, lambda hub, options: None, options)
        self._hub = pattern._hub
        self._native = world.spawn(self._hub.port(self._on_life, False), name, pattern._options)

    @property
    def up(self) -> bool:
        """One that is paused is up."""
        return self._process is not None and not self._process.crashed

    @property
    def process(self) -> Process:
        """Its present life."""
        return self._check_up()

    def _check_up(self) -> Process:
        if self._process is None or not self.up:
            raise Unavailable(f"{self.name} is down; ask `up` first")
        return self._process

    @property
    def app(self) -> App:
        """What its start has returned in this life, or None for one that is async."""
        self._check_up()
        app: App = self._app
        return app

    def crash(self) -> None:
        """It stays down until restart()."""
        self._native.crash()
        self._world.settle(self._hub)

    def stop(self) -> None:
        """The same, but its engine closes in good order."""
        self._native.stop()
        self._world.settle(self._hub)

    def restart(self) -> None:
        """Crashes it if it is up, and starts it."""
        self._native.restart()
        self._world.settle(self._hub)

    def _on_life(self, once: native.Once, life: native.Life) -> None:
        if self._process is not None and self._process.crashed:
            ended, self._process = self._process, None
            ended._end()
            self._app = None
        if life.has_ended or self._process is not None:
            return
        process = self._process = Process(self, life)
        try:
            app = native.call_as(process.engine._hub, self._start, process)
        except BaseException as error:
            return process._give_up(error)
        if inspect.iscoroutine(app):
            return process.create_task(app)
        self._app = app
