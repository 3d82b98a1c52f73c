"""Connections that carry messages whole, in order and once, across lane rebuilds too."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from . import _native as native
from ._hub import Last, check_callback, check_finished, port
from ._objects import Buffer, Closing, buffer_of
from ._results import Outcome
from ._waiting import Pending, repeat
from .engine import Engine, Memory
from .errors import Closed, Error, Interrupted, _error_of, _failure_of, _Status, _text

Item = TypeVar("Item")


@dataclass(frozen=True)
class Options:
    service: str = "messaging"
    buffers: int = 8
    buffer_bytes: int = 256 << 10
    flush_after: float = 0.001
    connect_timeout: float = 10.0
    send_timeout: float = 30.0

    def _converted(self) -> native.MessagingOptions:
        return native.MessagingOptions(*vars(self).values())


@dataclass(frozen=True)
class Message:
    data: bytes
    tag: int = 0
    status: int = 0


@dataclass(frozen=True)
class Gap:
    """The peer's messages may be missing here, and ours in this range may not have arrived."""

    first_unsure: int = 0
    end_unsure: int = 0


class _Ended(Closed):
    """In good order."""


def _check(status: _Status) -> None:
    if (error := _error_of(status)) is not None:
        raise error


def _check_sent(status: _Status) -> None:
    if (error := _failure_of(status)) is not None:
        raise error


def _end(status: _Status) -> NoReturn:
    raise _error_of(status) or _Ended("the connection is closed")


class _Receiving(Closing, Generic[Item]):
    """A message counts as delivered once it waits here, and `receive` has it even after a close.

    About 4 MiB wait. Beyond that the peer runs out of room.
    """

    _MAKERS: tuple[Callable[..., object], ...]
    """By the native Inbox's kinds."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._hub = engine, engine._hub
        self._inbox = native.Inbox()
        self._news = self._inbox.news
        self._take: Callable[[], Item | None] = partial(self._inbox.take, self._MAKERS, Error)

    def receive(self, timeout: float | None = None) -> Item:
        """After the last item it raises Closed, or the reason for the end."""
        item: Item = Last(self._hub.repeat, self._news, self._take, timeout, "message").result
        return item

    async def receive_async(self) -> Item:
        return await repeat(self._hub, self._news, self._take)

    def __iter__(self) -> Iterator[Item]:
        with suppress(_Ended):
            while True:
                yield self.receive()

    async def __aiter__(self) -> AsyncIterator[Item]:
        with suppress(_Ended):
            while True:
                yield await self.receive_async()


class Connection(_Receiving[Message | Gap]):
    """Made by `connect`, or by a Listener. Sends wait for room, and keep one order."""

    _native: native.Connection
    _MAKERS = (_end, Message, Gap)

    def __init__(
        self,
        engine: Engine,
        peer: str,
        greeting: bytes,
        make: Callable[[native.Inbox], native.Connection],
    ) -> None:
        super().__init__(engine)
        self.peer = peer
        self.greeting = greeting
        self._native = Last(make, self._inbox).result

    def _sender(
        self, data: Buffer, tag: int, status: int, coalesce: bool
    ) -> Callable[[], bool | None]:
        return partial(self._native.send, buffer_of(data), tag, status, coalesce)

    def send(
        self,
        data: Buffer,
        *,
        tag: int = 0,
        status: int = 0,
        coalesce: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Copies it. A coalesced one waits for a full buffer, `flush_after` or `flush`."""
        attempt = self._sender(data, tag, status, coalesce)
        _ = Last(self._hub.repeat, self._news, attempt, timeout, "room").result

    async def send_async(
        self, data: Buffer, *, tag: int = 0, status: int = 0, coalesce: bool = False
    ) -> None:
        await repeat(self._hub, self._news, self._sender(data, tag, status, coalesce))

    def send_zero_copy(
        self, memory: Memory, pieces: Sequence[Buffer], *, tag: int = 0, status: int = 0
    ) -> Pending[None]:
        """Sends those views of `memory`, joined. It raises Busy if there is no room.

        A failure has its `outcome`.
        """
        try:
            views = [buffer_of(piece) for piece in pieces]
            return self._native.send_zero_copy(
                Pending(self._hub, _check_sent, (self, memory)), memory._native, views, tag, status
            )
        except Error as error:
            error.outcome = Outcome.NOT_STARTED
            raise

    def flush(self) -> None:
        self._native.flush()

    def close(self) -> None:
        """Waits until the peer has had all that was sent, and raises if that fails."""
        try:
            self._native.finish()
            end = self._hub.repeat(self._news, self._inbox.unreported_end, None, "end")
        except Closed:
            return
        finally:
            self.abort()
        _check(end)

    def abort(self) -> None:
        """Ends it without waiting, as leaving `with` by an exception does. What was sent is still
        delivered, within the engine's `linger`, but nobody hears whether it was.
        """
        self._native.close()

    def __exit__(self, *exception: object) -> None:
        self.close() if exception[0] is None else self.abort()


def connect(
    engine: Engine, address: str, greeting: bytes = b"", options: Options | None = None
) -> Connection:
    """Returns at once, and may be sent on at once."""
    chosen = (options or Options())._converted()
    dial = partial(native.dial, engine._native, chosen, address, greeting)
    return Connection(engine, address, greeting, dial)


def _listener_closed(_: _Status) -> NoReturn:
    raise Closed("the listener is closed")


def _accepted(engine: Engine, caller: native.Caller, peer: bytes, greeting: bytes) -> Any:
    return Last(Connection, engine, _text(peer), greeting, caller.accept).result


class Listener(Closing):
    """`screen` sees a peer's address and greeting, and returns None or a reason to refuse it.

    Up to 4,096 peers wait for `accept`. Closing it leaves the connections that it has accepted.
    """

    _native: native.Listener

    def __init__(
        self,
        engine: Engine,
        options: Options | None = None,
        screen: Callable[[str, bytes], str | None] | None = None,
    ) -> None:
        self._engine, self._hub = engine, engine._hub
        self._callers = callers = native.Inbox()
        self._makers = (_listener_closed, partial(_accepted, engine))

        def on_caller(once: native.Once, caller: native.Caller, peer: bytes, hello: bytes) -> None:
            reason = once(screen, _text(peer), hello)
            check_finished(reason, "screen")
            caller.admit(callers) if reason is None else caller.refuse(reason)

        screened = None
        if screen is not None:
            check_callback(screen, "screen")
            screened = port(
                self._hub, on_caller, lambda caller: caller.refuse("the listener's screen failed")
            )
        self._native = native.start_listener(
            engine._native, callers, screened, (options or Options())._converted()
        )

    def _take(self) -> Connection | None:
        while True:
            try:
                taken: Connection | None = Last(self._callers.take, self._makers, Error).result
            except Interrupted:
                continue  # It has given up meanwhile.
            return taken

    def accept(self, timeout: float | None = None) -> Connection:
        news = self._callers.news
        taken: Connection = Last(self._hub.repeat, news, self._take, timeout, "connection").result
        return taken

    async def accept_async(self) -> Connection:
        return await repeat(self._hub, self._callers.news, self._take)
