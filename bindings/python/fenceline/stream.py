"""Streaming: named streams of bytes, which the receiver pulls and checks."""

import os
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NoReturn

from . import _native as native
from ._hub import Last
from ._objects import Buffer, Closing, buffer_of
from ._waiting import Pending, repeat
from .engine import Engine
from .errors import Closed, Error, _error_of, _failure_of, _Status, _text

__all__ = ["Incoming", "Reader", "Receiver", "Saving", "Source", "Writer"]


def _check(status: _Status) -> None:
    if (error := _error_of(status)) is not None:
        raise error


def _check_finished(status: _Status) -> None:
    if (error := _failure_of(status)) is not None:
        raise error


class Writer(Closing):
    """One stream, made by `Source.open`. Several threads may write at once, each byte once.

    A write copies the bytes, and blocks while every chunk is in use. If it is interrupted, as by
    Ctrl-C, the stream fails on both sides. So it does if this is dropped without being closed.
    """

    _native: native.Writer

    def __init__(self, source: "Source", made: native.Writer) -> None:
        self._source, self._hub, self._native = source, source._hub, made

    def write(self, data: Buffer) -> int:
        """Appends it, and returns its size. So this is a file for `torch.save` or `numpy.save`."""
        return self._native.write(self._hub, buffer_of(data), None)

    def flush(self) -> None:
        """There is nothing to do: what is written leaves within 10 ms."""

    def write_at(self, offset: int, data: Buffer) -> None:
        self._native.write(self._hub, buffer_of(data), offset)

    def finish(self) -> Pending[None]:
        """Ends the stream without waiting. It succeeds once the receiver has saved or read all."""
        return self._native.finish(Pending(self._hub, _check_finished, self))

    def close(self) -> None:
        """Finishes it and waits, unless it was finished or aborted before."""
        if not self._native.ended():
            self.finish().result()

    def abort(self, reason: str = "the writer has aborted the stream") -> None:
        """Fails the stream on both sides, as leaving `with` by an exception does."""
        self._native.abort(reason)

    def __exit__(self, *exception: object) -> None:
        self.close() if exception[0] is None else self.abort()


class Source(Closing):
    """Returns at once, and may be written to before the receiver is up.

    A stream fails if it waits for `timeout`, in a write or to close, with nothing moving.
    """

    _native: native.Source

    def __init__(
        self,
        engine: Engine,
        address: str,
        *,
        service: str = "stream",
        chunks: int = 32,
        chunk_bytes: int = 256 << 10,
        lanes: int = 2,
        timeout: float = 60.0,
    ) -> None:
        self._engine, self._hub, self._timeout = engine, engine._hub, timeout
        self._native = native.connect_source(
            engine._native, address, service, chunks, chunk_bytes, lanes, timeout
        )

    def open(self, name: str) -> Writer:
        return Writer(self, self._native.open(name, self._timeout))


class Reader(Closing):
    """A stream's bytes, in order, while it is still being written. For one thread at a time.

    Closing it fails the stream, unless a read has reached its end.
    """

    _native: native.Reader

    def __init__(self, receiver: "Receiver", made: native.Reader) -> None:
        self._receiver, self._hub, self._native = receiver, receiver._hub, made

    def readinto(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Waits for at least one byte. Returns how many it copied, or 0 at the end."""
        count: int = Last(self._native.read_into, self._hub, buffer_of(buffer), timeout).result
        return count

    def read(self, size: int = -1) -> bytes:
        """Waits for `size` bytes, or by default for all. It returns fewer only at the end.

        If it is interrupted, the stream fails, because the bytes that it had taken are lost.
        """
        parts = []
        room = memoryview(bytearray(1 << 20 if size < 0 else min(size, 1 << 20)))
        try:
            while size != 0 and (count := self.readinto(room if size < 0 else room[:size])):
                parts.append(bytes(room[:count]))
                size -= count
            return b"".join(parts)
        except BaseException:
            self._native.close()
            raise


class Saving:
    """A stream on its way into a file. Call `result()` or await it.

    It goes on whatever becomes of this object or of a wait, until the Receiver closes.
    """

    def __init__(self, receiver: "Receiver") -> None:
        self._receiver, self._hub, self._end = receiver, receiver._hub, native.Inbox()

    def result(self, timeout: float | None = None) -> None:
        _check(
            self._hub.repeat(self._end.news, self._end.unreported_end, timeout, "end of the stream")
        )

    def __await__(self) -> Generator[Any, None, None]:
        _check((yield from repeat(self._hub, self._end.news, self._end.unreported_end).__await__()))


class Incoming:
    """A new stream. Answer it once; nothing is pulled before that. Dropping it refuses it."""

    def __init__(self, receiver: "Receiver", made: native.Incoming, name: bytes) -> None:
        self._receiver, self._native = receiver, made
        self.name = _text(name)
        """The source chose it, so do not use it as a path unchecked."""

    def save_to(self, path: str | os.PathLike[str]) -> Saving:
        """Returns at once. The file appears only when it is whole and synced."""
        saving = Saving(self._receiver)
        self._native.save_to(os.fsencode(path), saving._end)
        return saving

    def reader(self) -> Reader:
        return Reader(self._receiver, self._native.read())

    def refuse(self, reason: str) -> None:
        self._native.refuse(reason)


def _receiver_closed(_: _Status) -> NoReturn:
    raise Closed("the receiver is closed")


class Receiver(Closing):
    """To be reached, its engine must listen. Closing it fails the streams that are not whole.

    Chunks that come ahead of a Reader wait in `spill_folder`, by default TMPDIR. The streams of a
    source fail if it is gone for `timeout`.
    """

    _native: native.Receiver

    def __init__(
        self,
        engine: Engine,
        *,
        service: str = "stream",
        chunks: int = 32,
        spill_folder: str | os.PathLike[str] = "",
        max_spill_bytes: int = 64 << 30,
        timeout: float = 60.0,
    ) -> None:
        self._engine, self._hub, self._streams = engine, engine._hub, native.Inbox()
        folder = os.fsencode(spill_folder)
        self._native = native.start_receiver(
            engine._native, self._streams, service, chunks, folder, max_spill_bytes, timeout
        )

    def _taker(self) -> Callable[[], Incoming | None]:
        return partial(self._streams.take, (_receiver_closed, partial(Incoming, self)), Error)

    def accept(self, timeout: float | None = None) -> Incoming:
        news = self._streams.news
        taken: Incoming = Last(self._hub.repeat, news, self._taker(), timeout, "stream").result
        return taken

    async def accept_async(self) -> Incoming:
        return await repeat(self._hub, self._streams.news, self._taker())
