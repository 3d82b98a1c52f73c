"""Slot RPC: each call is answered exactly once, by its deadline, and runs at most once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from . import _native as native
from ._hub import check_callback, log, port
from ._objects import Buffer, Closing, buffer_of
from ._results import Outcome
from ._waiting import Pending
from .engine import Engine, Memory
from .errors import Error, Interrupted, InvalidArgument, _failure_of, _Status

__all__ = ["Client", "Outcome", "Request", "Server"]


def _answer(status: _Status, data: bytes) -> bytes:
    if (error := _failure_of(status)) is not None:
        raise error
    return data


class Client(Closing):
    """Dials its shards in the background, and again whenever they go away."""

    _native: native.Client

    def __init__(
        self,
        engine: Engine,
        shards: str | Sequence[str],
        *,
        service: str = "rpc",
        lanes: int = 2,
        slots_per_lane: int = 8,
        request_bytes: int = 1 << 20,
        response_bytes: int = 1 << 20,
        max_queued_calls: int = 1024,
    ) -> None:
        self._engine, self._hub = engine, engine._hub
        addresses = [shards] if isinstance(shards, str) else list(shards)
        self._native = native.connect_client(
            engine._native,
            addresses,
            service,
            lanes,
            slots_per_lane,
            request_bytes,
            response_bytes,
            max_queued_calls,
        )

    def submit(
        self,
        request: Buffer = b"",
        *,
        method: int = 0,
        shard: int = 0,
        timeout: float = 5.0,
        memory: Memory | None = None,
    ) -> Pending[bytes]:
        """The request is copied, unless it lies in `memory`. A failure has its `outcome`."""
        try:
            data, lent = buffer_of(request), None if memory is None else memory._native
            return self._native.start(
                Pending(self._hub, _answer, (self, memory)), shard, method, data, timeout, lent
            )
        except Error as error:
            error.outcome = Outcome.NOT_STARTED
            raise

    def call(
        self,
        request: Buffer = b"",
        *,
        method: int = 0,
        shard: int = 0,
        timeout: float = 5.0,
        memory: Memory | None = None,
    ) -> bytes:
        return self.submit(
            request, method=method, shard=shard, timeout=timeout, memory=memory
        ).result()


class Request:
    """Answer it once, from any thread. One that is dropped unanswered fails."""

    def __init__(self, held: native.Request, method: int, data: bytes) -> None:
        self._held = held
        self.method = method
        self.data = data

    def reply(self, response: Buffer = b"") -> None:
        """Raises Interrupted if the lane has broken, and the caller was told so."""
        self._held.reply(buffer_of(response))

    def fail(self, message: str) -> None:
        self._held.fail(message.encode(errors="backslashreplace"))


def _conclude(request: Request, response: Buffer) -> None:
    if response is not None:
        with suppress(Interrupted):
            request.reply(response)


def _fail(hub: native.Hub, request: Request, error: Exception) -> None:
    # A simulated test's assertion is not only for the caller.
    if isinstance(error, AssertionError) and hub.on_error is not None:
        hub.on_error(error)
    log.debug("a handler raised an exception", exc_info=error)
    with suppress(Error):
        request.fail(f"{type(error).__name__}: {error}")


def _give_up(held: native.Request) -> None:
    with suppress(Error):
        held.fail(b"the handler was interrupted")


async def _conclude_later(hub: native.Hub, request: Request, response: Awaitable[Buffer]) -> None:
    try:
        _conclude(request, await response)
    except Exception as error:
        _fail(hub, request, error)
    except BaseException:
        _give_up(request._held)
        raise


class Server(Closing):
    """`handler` returns the response, or None to answer its Request later. What it raises goes to
    the caller. An `async` one runs on the event loop from which the server was made, or as a
    task of its simulated process.
    """

    _native: native.Server

    def __init__(
        self,
        engine: Engine,
        handler: Callable[[Request], Buffer],
        *,
        service: str = "rpc",
        shard: int = 0,
        shards: int = 1,
    ) -> None:
        check_callback(handler, "the handler", may_be_async=True)
        loop = None
        with suppress(RuntimeError):
            loop = asyncio.get_running_loop()
        no_loop = "an async handler needs an event loop; make the server inside one"
        hub = engine._hub
        if loop is None and hub.create_task is None and inspect.iscoroutinefunction(handler):
            raise InvalidArgument(no_loop)
        running: set[object] = set()  # An event loop holds its tasks weakly.

        def serve(once: native.Once, held: native.Request, method: int, data: bytes) -> None:
            request = Request(held, method, data)
            try:
                response = once(handler, request)
                if not inspect.isawaitable(response):
                    _conclude(request, response)
                elif hub.create_task is not None:
                    hub.create_task(_conclude_later(hub, request, response))
                elif loop is None:
                    raise InvalidArgument(no_loop)
                else:
                    task = asyncio.run_coroutine_threadsafe(
                        _conclude_later(hub, request, response), loop
                    )
                    running.add(task)
                    task.add_done_callback(running.discard)
            except Exception as error:
                _fail(hub, request, error)

        self._engine, self._hub = engine, engine._hub
        self._native = native.serve(
            engine._native, port(self._hub, serve, _give_up), service, shard, shards
        )

    def drain(self, timeout: float) -> None:
        """Stops taking calls, and waits until each client has the answers to those it had sent.

        The handler still gets these, so call this neither from a callback nor on the event loop
        of an `async` handler. After Timeout it may be called again.
        """
        self._native.drain(self._hub, timeout)
