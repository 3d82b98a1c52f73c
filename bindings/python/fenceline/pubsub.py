"""Publish and subscribe by tag."""

from collections.abc import Callable
from dataclasses import dataclass

from . import _native as native
from ._objects import Buffer, Closing, buffer_of
from ._waiting import Signal
from .engine import Engine
from .messaging import Gap, Message, Options, _Receiving


@dataclass(frozen=True)
class Dropped:
    count: int


@dataclass(frozen=True)
class Subscription:
    """The publisher's word. From True on, every message of the tag comes or is accounted for."""

    tag: int
    subscribed: bool


class Publisher(Closing):
    """Closing it does not wait for delivery; see `backlog`."""

    _native: native.Publisher

    def __init__(self, engine: Engine, options: Options | None = None) -> None:
        self._engine, self._hub = engine, engine._hub
        self._signal = Signal(self._hub)
        port = self._port(self._signal.fire, self._signal.fire)
        self._native = native.start_publisher(
            engine._native, port, (options or Options())._converted()
        )

    def _sender(
        self, data: Buffer, tag: int, status: int, coalesce: bool
    ) -> Callable[[], int | None]:
        return lambda: self._native.publish(buffer_of(data), tag, status, coalesce)

    def publish(
        self,
        data: Buffer,
        *,
        tag: int = 0,
        status: int = 0,
        coalesce: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Waits for room at the subscribers that push back. Returns how many it was queued for."""
        return self._signal.repeat(self._sender(data, tag, status, coalesce), timeout, "room")

    async def publish_async(
        self, data: Buffer, *, tag: int = 0, status: int = 0, coalesce: bool = False
    ) -> int:
        return await self._signal.repeat_async(self._sender(data, tag, status, coalesce))

    def flush(self) -> None:
        self._native.flush()

    @property
    def backlog(self) -> int:
        return self._native.backlog()

    def close(self) -> None:
        self._native.close()
        self._signal.fire()


class Subscriber(_Receiving[Message | Gap | Dropped | Subscription]):
    """Dials for as long as it exists. With `drop`, it misses what it has no room for."""

    _native: native.Subscriber
    _KINDS = {0: Message, 1: Gap, 2: Dropped, 3: Subscription}

    def __init__(
        self, engine: Engine, address: str, *, drop: bool = False, options: Options | None = None
    ) -> None:
        super().__init__(engine)
        chosen = (options or Options())._converted()
        self._native = native.connect_subscriber(engine._native, self._inbox, chosen, address, drop)

    def subscribe(self, tag: int) -> None:
        self._native.subscribe(tag)

    def unsubscribe(self, tag: int) -> None:
        self._native.unsubscribe(tag)

    def close(self) -> None:
        self._native.close()
        self._last = (0, b"")
        self._signal.fire()
