"""Publish and subscribe by tag."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from . import _native as native
from ._hub import Last
from ._objects import Buffer, Closing, buffer_of
from ._waiting import repeat
from .engine import Engine
from .messaging import Gap, Message, Options, _check, _end, _Receiving


@dataclass(frozen=True)
class Dropped:
    count: int


@dataclass(frozen=True)
class Subscription:
    """The publisher's word. From True on, every message of the tag comes or is accounted for."""

    tag: int
    subscribed: bool


class Publisher(Closing):
    """What is queued when it closes is still delivered, within its engine's `linger`."""

    _native: native.Publisher

    def __init__(self, engine: Engine, options: Options | None = None) -> None:
        self._engine, self._hub = engine, engine._hub
        self._room = native.Signal()
        self._native = native.start_publisher(
            engine._native, self._room, (options or Options())._converted()
        )

    def _sender(
        self, data: Buffer, tag: int, status: int, coalesce: bool
    ) -> Callable[[], int | None]:
        return partial(self._native.publish, buffer_of(data), tag, status, coalesce)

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
        attempt = self._sender(data, tag, status, coalesce)
        queued: int = Last(self._hub.repeat, self._room, attempt, timeout, "room").result
        return queued

    async def publish_async(
        self, data: Buffer, *, tag: int = 0, status: int = 0, coalesce: bool = False
    ) -> int:
        return await repeat(self._hub, self._room, self._sender(data, tag, status, coalesce))

    def flush(self) -> None:
        self._native.flush()

    @property
    def backlog(self) -> int:
        return self._native.backlog()

    def subscribers(self, tag: int) -> int:
        return self._native.subscribers(tag)


class Subscriber(_Receiving[Message | Gap | Dropped | Subscription]):
    """Dials for as long as it exists. With `drop`, it misses what it has no room for.

    If the publisher refuses it, `receive` raises Refused, once for each reason. It goes on trying.
    """

    _native: native.Subscriber
    _MAKERS = (_end, Message, Gap, Dropped, Subscription, _check)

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
