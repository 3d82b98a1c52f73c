"""Connections that carry messages whole, in order and once, across lane rebuilds too."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from . import _native as native
from ._objects import Buffer, Closing, buffer_of
from ._waiting import Pending, Signal
from .engine import Engine, Memory
from .errors import Closed, Error, _error_of, _Status, _text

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


class _Receiving(Closing, Generic[Item]):
    """About 4 MiB wait for `receive`. Beyond that the peer runs out of room."""

    _native: native.Connection | native.Subscriber
    _KINDS: dict[int, Callable[..., Item]]
    _END = 4

    def __init__(self, engine: Engine) -> None:
        self._engine, self._hub = engine, engine._hub
        self._signal = signal = Signal(self._hub)
        self._ends: list[_Status] = []
        self._last: _Status | None = None  # Set when `receive` has come to the end.
        ends = self._ends

        def on_news(*end: _Status) -> None:
            ends.extend(end)
            signal.fire()

        self._inbox = native.Inbox(self._port(on_news, signal.fire))

    def _take(self) -> Item | None:
        item: tuple[Any, ...] | None = self._native.take(self._inbox)
        if item is not None and item[0] != self._END:
            return self._KINDS[item[0]](*item[1:])
        if item is not None:
            self._last = item[1]
        if self._last is not None:
            raise _error_of(self._last) or _Ended("the connection is closed")
        return None

    def receive(self, timeout: float | None = None) -> Item:
        """After the last item it raises Closed, or the reason for the end."""
        return self._signal.repeat(self._take, timeout, "message")

    async def receive_async(self) -> Item:
        return await self._signal.repeat_async(self._take)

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
    _KINDS = {0: Message, 1: Gap}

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
        self._native = make(self._inbox)

    def _sender(
        self, data: Buffer, tag: int, status: int, coalesce: bool
    ) -> Callable[[], bool | None]:
        return lambda: self._native.send(buffer_of(data), tag, status, coalesce) or None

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
        self._signal.repeat(self._sender(data, tag, status, coalesce), timeout, "room")

    async def send_async(
        self, data: Buffer, *, tag: int = 0, status: int = 0, coalesce: bool = False
    ) -> None:
        await self._signal.repeat_async(self._sender(data, tag, status, coalesce))

    def send_zero_copy(
        self, memory: Memory, pieces: Sequence[Buffer], *, tag: int = 0, status: int = 0
    ) -> Pending[None]:
        """Sends those views of `memory`, joined. It raises Busy if there is no room."""
        views = [buffer_of(piece) for piece in pieces]
        return Pending(self._hub, _check, self, memory)._start(
            lambda port: self._native.send_zero_copy(port, memory._native, views, tag, status)
        )

    def flush(self) -> None:
        self._native.flush()

    def close(self) -> None:
        """Waits until the peer has had all that was sent, and raises if that fails."""
        try:
            self._native.finish()
            end = self._signal.repeat(lambda: next(iter(self._ends), None), None, "end")
        except Closed:
            return
        finally:
            self.abort()
        if self._last is None:
            _check(end)

    def abort(self) -> None:
        """Ends it without waiting for delivery, as leaving `with` by an exception does."""
        self._native.close()

    def __exit__(self, *exception: object) -> None:
        self.close() if exception[0] is None else self.abort()


def connect(
    engine: Engine, address: str, greeting: bytes = b"", options: Options | None = None
) -> Connection:
    """Returns at once, and may be sent on at once."""
    chosen = (options or Options())._converted()
    return Connection(
        engine,
        address,
        greeting,
        lambda inbox: native.dial(engine._native, inbox, chosen, address, greeting),
    )


class Listener(Closing):
    """`screen` sees a peer's address and greeting, and returns None or a reason to refuse it."""

    _native: native.Listener

    def __init__(
        self,
        engine: Engine,
        options: Options | None = None,
        screen: Callable[[str, bytes], str | None] | None = None,
    ) -> None:
        self._engine, self._hub = engine, engine._hub
        self._signal = signal = Signal(self._hub)
        self._closed = False
        callers: deque[tuple[native.Caller, str, bytes]] = deque()
        self._callers = callers

        def on_caller(caller: native.Caller, peer: bytes, greeting: bytes) -> None:
            if screen is not None and (reason := screen(_text(peer), greeting)) is not None:
                caller.refuse(reason)
            else:
                callers.append((caller, _text(peer), greeting))
                signal.fire()

        port = self._port(on_caller, signal.fire)
        if screen is not None:
            port = self._port_to_user(on_caller)
        self._native = native.start_listener(
            engine._native, port, (options or Options())._converted()
        )

    def _take(self) -> Connection | None:
        while not self._closed:
            try:
                caller, peer, greeting = self._callers.popleft()
            except IndexError:
                return None
            with suppress(Error):  # It has given up meanwhile.
                return Connection(self._engine, peer, greeting, caller.accept)
        raise Closed("the listener is closed")

    def accept(self, timeout: float | None = None) -> Connection:
        return self._signal.repeat(self._take, timeout, "connection")

    async def accept_async(self) -> Connection:
        return await self._signal.repeat_async(self._take)

    def close(self) -> None:
        """The connections that it has accepted go on."""
        self._closed = True
        super().close()
        self._callers.clear()
        self._signal.fire()
