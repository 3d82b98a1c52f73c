"""Checkpoints of a training job: sets of files, from many ranks, that appear whole or not at all,
resume, and are fetched back. All of it works in the background, without the GIL.
"""

import atexit
import contextlib
import io
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from . import _native as native
from ._hub import BackgroundCall, check_callback, check_finished, log, port
from ._objects import Buffer, Closing, buffer_of
from ._waiting import to_the_end
from .engine import Engine
from .errors import Error, InvalidArgument, Timeout, _error_of, _failure_of, _Status, _text

__all__ = [
    "Change",
    "Fetcher",
    "Progress",
    "Receiver",
    "Sender",
    "Stored",
    "Writer",
    "load",
    "stored",
]

Path = str | os.PathLike[str]
Extras = Literal["refuse", "delete", "keep"]
"""What becomes of the names in a folder that its new version lacks."""
Links = Literal["inside", "keep", "follow"]
"""Links must stay inside what is sent, may lead anywhere, or give way to what they lead to."""

_EXTRAS = ("refuse", "delete", "keep")
_LINKS = ("inside", "keep", "follow")
_Self = TypeVar("_Self", bound="Sender")


@dataclass(frozen=True)
class Progress:
    files: int
    bytes: int
    """Of regular files that have arrived, or were there already."""
    total_bytes: int
    """Of all that is listed so far. An open Writer's may be left out."""
    bytes_sent: int
    """Those that have crossed the network, or in a dry run would."""
    name: str
    waiting_for: str
    """Such as "ranks 3, 5-7"."""


@dataclass(frozen=True)
class Change:
    """What a dry run has found."""

    path: str
    is_deletion: bool
    bytes: int


@dataclass(frozen=True)
class Stored:
    name: str
    senders: int
    files: int
    bytes: int
    time: float
    """As `time.time()` was at the receiver."""


def _progress(files: int, done: int, total: int, sent: int, name: bytes, why: bytes) -> Progress:
    return Progress(files, done, total, sent, os.fsdecode(name), _text(why))


def _choice(option: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise InvalidArgument(f"{option} is {value!r}; give one of {', '.join(choices)}")
    return choices.index(value)


def _count(option: str, value: int, bits: int = 32) -> int:
    if not 0 <= value < 1 << bits:
        raise InvalidArgument(f"{option} is {value}; give a count from 0")
    return value


def _encoded(paths: Path | Iterable[Path]) -> list[bytes]:
    # One text would otherwise pass for its letters.
    return [os.fsencode(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


_open: "weakref.WeakSet[_Background]" = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """It runs before the engines close."""
    for work in list(_open):
        if isinstance(work, Sender):
            work._report_if_unseen()
        work.close()


os.register_at_fork(after_in_child=_open.clear)


class _Background(Closing):
    _native: "native.Background"
    _is_seen = False

    def _begin(self, engine: Engine, started: "native.Background") -> None:
        self._engine, self._hub, self._native = engine, engine._hub, started
        _open.add(self)

    @property
    def progress(self) -> Progress:
        return _progress(*self._native.progress())

    def done(self) -> bool:
        return self._native.done.count > 0

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it has ended. It goes on after a timeout, and after Ctrl-C."""
        return self._hub.wait(self._native.done, 0, timeout)

    def cancel(self) -> None:
        """It soon fails with Cancelled, unless it succeeds first. It can be resumed."""
        self._is_seen = True
        self._native.cancel()

    def _outcome(self) -> Progress:
        self._is_seen = True
        if (error := self._error(self._native.status())) is not None:
            raise error
        return self.progress

    _error = staticmethod(_error_of)

    def result(self, timeout: float | None = None) -> Progress:
        """Waits, and raises its failure. It goes on after a timeout. Ctrl-C cancels it."""
        try:
            has_ended = self.wait(timeout)
        except BaseException:
            self.cancel()
            raise
        if not has_ended:
            raise Timeout(f"it has not ended within {timeout} s, and goes on; wait again")
        return self._outcome()

    def __await__(self) -> Generator[Any, None, Progress]:
        yield from to_the_end(self._hub, self._native.done, self.cancel).__await__()
        return self.result()


class _Moving(_Background):
    @property
    def changes(self) -> list[Change]:
        """Of a dry run that has ended."""
        return [Change(os.fsdecode(each[0]), *each[1:]) for each in self._native.changes()]


class Writer(io.BufferedIOBase):
    """One file of a checkpoint, for `torch.save`, `numpy.save` or `pickle.dump`. It cannot seek.

    A write copies the bytes, and blocks while the sender's `buffer_bytes` are waiting. A file that
    may be cut short aborts the checkpoint: by an exception in `with` or in a write, or by dropping
    this before it is closed. A wrapper, such as io.TextIOWrapper, closes it after an exception too,
    so let that exception leave the sender's `with`.
    """

    def __init__(self, sender: "Sender", path: Path) -> None:
        self._sender, self._written = sender, 0
        self._failure: BaseException | None = None
        self._native = sender._native.open(os.fsencode(path))

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Buffer, /) -> int:
        if self.closed:
            raise ValueError("write to closed file")
        try:
            count = self._native.write(buffer_of(data))
        except BaseException as error:
            self._failure = self._failure or error
            self._sender._give_up(error)
            raise
        self._written += count
        return count

    def close(self) -> None:
        """Ends the file. It does not wait."""
        try:
            if not self.closed:
                self._native.close()
        finally:
            super().close()

    def __exit__(self, *exception: Any) -> None:
        if exception[0] is None:
            self.close()
        else:
            self._sender._give_up(exception[1])
            super().close()
            # torch.save covers what a write has raised with an error of its own.
            failure, self._failure = self._failure, None
            if failure is not None and failure is not exception[1]:
                raise failure from None

    def __del__(self) -> None:
        """Another file object would close, and so pass for whole."""


class Sender(_Moving):
    """One rank's part of one checkpoint. Sending starts with the first thing that is added.

    It succeeds only when the whole checkpoint, of all ranks, is in place. The end of `with` commits
    it and waits. To go on training, call `commit()`, and `result()` later. It then goes on with no
    reference to it, and the interpreter waits for it at exit.

    All arrives in the folder `name`, if there is one. `exclude` has patterns as rsync's. `timeout`
    is the longest wait for the receiver, and `rank_timeout` for a rank that has not come.
    """

    _native: native.Sender
    _error = staticmethod(_failure_of)
    _is_committed = _is_stopped = False

    def __init__(
        self,
        engine: Engine,
        address: str,
        *,
        name: str = "",
        rank: int | None = None,
        links: Links = "inside",
        exclude: str | Iterable[str] = (),
        timeout: float = 60.0,
        rank_timeout: float | None = None,
        buffer_bytes: int = 64 << 20,
        dry_run: bool = False,
    ) -> None:
        started = native.start_sender(
            engine._native,
            address,
            os.fsencode(name),
            None if rank is None else _count("rank", rank),
            _choice("links", links, _LINKS),
            _encoded(exclude),
            timeout,
            rank_timeout,
            _count("buffer_bytes", buffer_bytes, 63),
            dry_run,
        )
        self._begin(engine, started)

    def add_path(self, source: Path, path: Path = "") -> None:
        """A file, folder or link. `path` is where it arrives, by default its last name."""
        self._native.add_path(os.fsencode(source), os.fsencode(path))

    def add_paths(self, sources: Iterable[Path]) -> None:
        """Several, which keep their last names, and whose links may lead into each other."""
        self._native.add_paths(_encoded(sources))

    def add_buffer(self, path: Path, data: Buffer) -> None:
        """With no copy. If the bytes change before it has ended it fails; a Writer copies them."""
        self._native.add_buffer(os.fsencode(path), buffer_of(data))

    def open(self, path: Path) -> Writer:
        return Writer(self, path)

    def commit(self: _Self) -> _Self:
        """Says that nothing more will be added, and returns at once. Writers must be closed."""
        was_committed = self._is_committed
        self._commit()
        if not was_committed:
            # Unlike atexit, this also holds up the end of a process of `multiprocessing`.
            keeper = threading.Thread(target=self._keep, name="fenceline-checkpoint", daemon=False)
            with contextlib.suppress(RuntimeError):  # The interpreter is exiting already.
                BackgroundCall(keeper.start).finish()
        return self

    def _commit(self) -> None:
        self._native.commit()
        self._is_committed = True

    def _keep(self) -> None:
        self._native.done.wait(0)
        if not threading.main_thread().is_alive():
            self._report_if_unseen()

    def abort(self, reason: str = "the sender has aborted the checkpoint") -> None:
        """Fails it for all ranks. After `cancel()` they would wait for this one to come again."""
        self._is_seen = True
        self._stop(reason)

    def _stop(self, reason: str | None) -> None:
        self._is_stopped = True
        if reason is None:
            self._native.cancel()
        elif not self.done():
            self._native.abort(reason.encode(errors="backslashreplace"))

    def _give_up(self, error: BaseException) -> None:
        self._stop(f"{type(error).__name__}: {error}" if isinstance(error, Exception) else None)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it has ended. It goes on after a timeout, and after Ctrl-C."""
        if timeout is None:
            self._require_commit()
        return super().wait(timeout)

    def _require_commit(self) -> None:
        if not (self._is_committed or self._is_stopped or self._is_seen or self.done()):
            raise InvalidArgument("it would wait for ever; call commit() first")

    def result(self, timeout: float | None = None) -> Progress:
        """Waits, and raises its failure. It goes on after a timeout. Ctrl-C cancels it."""
        self._require_commit()
        return super().result(timeout)

    def _outcome(self) -> Progress:
        self.close()  # That gives lent buffers back.
        return super()._outcome()

    def __await__(self) -> Generator[Any, None, Progress]:
        self._require_commit()
        return (yield from super().__await__())

    def __exit__(self, *exception: Any) -> None:
        try:
            if exception[0] is not None:
                self._is_seen = True
                self._give_up(exception[1])
            elif not self._is_seen:
                self._commit()
                self.result()
        except Error as error:
            self._give_up(error)
            raise
        finally:
            self.close()

    def _report_if_unseen(self) -> None:
        if self._is_committed and not self._is_seen and self.done():
            self._is_seen = True
            if (error := _error_of(self._native.status())) is not None:
                log.error("a checkpoint has failed, and nobody asked for its result: %s", error)

    def __del__(self) -> None:
        self._report_if_unseen()


class Receiver(_Background):
    """Takes a checkpoint of that many `senders` into `folder`. Its engine must listen.

    With `keep_listening` it takes one after another until it closes, and lets its peers fetch what
    the folder holds. `keep` then says how many of the newest stay; it deletes only what it has
    received. `timeout` is the longest wait for a sender. `on_checkpoint` gets each one's figures,
    and its failure or None.
    """

    def __init__(
        self,
        engine: Engine,
        folder: Path,
        *,
        senders: int = 1,
        extras: Extras = "refuse",
        keep_listening: bool = False,
        keep: int | None = None,
        timeout: float = 600.0,
        on_checkpoint: Callable[[Progress, Error | None], object] | None = None,
    ) -> None:
        def deliver(once: native.Once, status: _Status, *figures: Any) -> None:
            result = once(on_checkpoint, _progress(*figures), _error_of(status))
            check_finished(result, "on_checkpoint")

        if on_checkpoint is not None:
            check_callback(on_checkpoint, "on_checkpoint")
        if keep == 0:
            raise InvalidArgument("keep is 0; give 1 or more, or None to keep all")
        started = native.start_checkpoint_receiver(
            engine._native,
            None if on_checkpoint is None else port(engine._hub, deliver),
            os.fsencode(folder),
            _count("senders", senders),
            _choice("extras", extras, _EXTRAS),
            keep_listening,
            _count("keep", keep or 0),
            timeout,
        )
        self._begin(engine, started)


class Fetcher(_Moving):
    """Restores from a receiver that keeps listening, to `folder`/NAME, or else to `files`.

    `name` is by default the newest. With `rank` or `paths` it takes only what that rank sent, and
    those files or folders. The end of `with` waits for it.
    """

    def __init__(
        self,
        engine: Engine,
        address: str,
        folder: Path | None = None,
        *,
        name: str = "",
        rank: int | None = None,
        paths: Path | Iterable[Path] = (),
        exclude: str | Iterable[str] = (),
        extras: Extras = "refuse",
        timeout: float = 60.0,
        dry_run: bool = False,
    ) -> None:
        started = native.start_fetcher(
            engine._native,
            address,
            None if folder is None else os.fsencode(folder),
            os.fsencode(name),
            None if rank is None else _count("rank", rank),
            _encoded(paths),
            _encoded(exclude),
            _choice("extras", extras, _EXTRAS),
            timeout,
            dry_run,
        )
        self._begin(engine, started)

    @property
    def files(self) -> dict[str, memoryview]:
        """The regular files, by their paths in the checkpoint. It waits for them."""
        self.result()
        return {os.fsdecode(path): memoryview(data) for path, data in self._native.files().items()}

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is None and not self._is_seen:
                self.result()
        finally:
            self.close()


def load(
    engine: Engine,
    address: str,
    *,
    name: str = "",
    rank: int | None = None,
    paths: Path | Iterable[Path] = (),
    timeout: float = 60.0,
) -> dict[str, memoryview]:
    """Fetches into memory, and waits. `io.BytesIO` makes a file for `torch.load` of each."""
    with Fetcher(engine, address, name=name, rank=rank, paths=paths, timeout=timeout) as fetcher:
        return fetcher.files


def stored(engine: Engine, address: str, timeout: float = 60.0) -> list[Stored]:
    """The whole checkpoints of a receiver that keeps listening, oldest first."""
    listed = native.list_checkpoints(engine._native, address, timeout)
    return [Stored(os.fsdecode(each[0]), *each[1:]) for each in listed]
