"""Batch transfer: one-sided reads and writes, and certainty about when they have stopped."""

import contextlib
import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import _native as native
from ._hub import check_callback, check_finished, port
from ._native import Blocks
from ._objects import Closing
from ._results import Fate, Outcome, Report
from ._waiting import Pending
from .engine import Engine, Memory, _usable
from .errors import Busy, Closed, Error, InvalidArgument, _failure_of, _Status, _text

__all__ = ["Access", "Agent", "Blocks", "Exposure", "Fate", "Report", "Segment", "pages"]

Numbers = Sequence[int] | Any
"""Or an array or tensor of integers, which is read with no loop in Python."""

BlockList = Blocks | Sequence[tuple[int, int, int]] | Any
"""Each is a local offset, a remote offset and a size. An array of shape (N, 3) will do."""

RegionPair = int | tuple[int, int] | tuple[int, int, BlockList]
"""A region's number on both sides; a local and a remote one; or those with blocks of their own."""


class Access(enum.IntEnum):
    READ = 1
    WRITE = 2
    READ_WRITE = 3


def _on_host(numbers: Numbers) -> Numbers:
    return numbers.cpu().numpy() if hasattr(numbers, "data_ptr") else numbers  # type: ignore[union-attr]


def _page_size(page_bytes: int) -> int:
    if not 0 <= operator.index(page_bytes) < 1 << 64:
        raise InvalidArgument(f"`page_bytes` is {page_bytes}; give the size of one page")
    return page_bytes


def _blocks(blocks: BlockList) -> Blocks:
    return blocks if isinstance(blocks, Blocks) else Blocks(_on_host(blocks))


def _listed(regions: Any) -> Any:
    return regions.tolist() if hasattr(regions, "tolist") else regions


def _pair(pair: RegionPair) -> tuple[int, int, Blocks | None]:
    parts: Sequence[Any] = pair if isinstance(pair, Sequence) else (pair, pair)
    if len(parts) not in (2, 3) or not all(0 <= operator.index(n) < 1 << 32 for n in parts[:2]):
        raise InvalidArgument(
            f"`regions` has {pair!r}; give a region's number, (local, remote) or "
            "(local, remote, blocks)"
        )
    return parts[0], parts[1], _blocks(parts[2]) if len(parts) == 3 else None


def pages(page_bytes: int, local: Numbers, remote: Numbers | None = None) -> Blocks:
    """One block for each pair of page numbers. By default they fill a loan, in order."""
    return native.pages(_page_size(page_bytes), _on_host(local), _on_host(remote))


def _report(status: _Status, blocks: bytes, notification: int, peer_is_quiet: bool) -> Report:
    report = Report(blocks, Fate(notification), peer_is_quiet)
    if (error := _failure_of(status)) is not None:
        error.report = report
        raise error
    return report


class Exposure(Closing):
    """Memory that peers may reach. When it has closed, they no longer touch it, and its
    notifications have ended: those that had not begun fail at their senders.
    """

    _native: native.Exposure

    def __init__(self, agent: "Agent", memory: Memory, made: native.Exposure) -> None:
        self._kept_alive, self._hub, self._native = (agent, memory), agent._hub, made
        self.name = made.name()
        """What a peer opens: the segment's name, or the ticket for lent pages."""

    def take_back(self) -> Pending[None]:
        """The same as closing it, without waiting."""
        return self._native.take_back(Pending(self._hub, lambda: None, self))


class Segment(Closing):
    """A peer's exposure. If the peer restarts or takes it back, batches raise Stale."""

    _native: native.Segment

    def __init__(self, agent: "Agent", made: native.Segment) -> None:
        self._agent, self._hub, self._native = agent, agent._hub, made

    @property
    def size(self) -> int | None:
        """Of its first region. Known for a ticket, and otherwise once the peer has answered."""
        return self._native.size()

    @property
    def regions(self) -> int | None:
        """How many it has. It is known when `size` is."""
        return self._native.regions()

    def write(
        self,
        memory: Memory,
        blocks: BlockList | None = None,
        *,
        timeout: float = 10.0,
        notify: bytes | None = None,
        regions: Iterable[RegionPair] | None = None,
        more: bool = False,
    ) -> Pending[Report]:
        """The blocks move in every region, or in those of `regions`.

        The peer gets `notify` after all blocks have landed, and the batch is done when its
        callback has returned. A failure has its `outcome` and its `report`.

        With `more`, every later notification on this Segment waits for this batch too. If it
        fails, or raises anything but Busy, none of them is sent, and their batches fail.
        """
        return self._submit(False, memory, blocks, timeout, notify, regions, more)

    def read(
        self,
        memory: Memory,
        blocks: BlockList | None = None,
        *,
        timeout: float = 10.0,
        notify: bytes | None = None,
        regions: Iterable[RegionPair] | None = None,
        more: bool = False,
    ) -> Pending[Report]:
        return self._submit(True, memory, blocks, timeout, notify, regions, more)

    def _submit(
        self,
        reads: bool,
        memory: Memory,
        blocks: BlockList | None,
        timeout: float,
        notify: bytes | None,
        regions: Iterable[RegionPair] | None,
        more: bool,
    ) -> Pending[Report]:
        try:
            pairs = None if regions is None else [_pair(pair) for pair in _listed(regions)]
            has_own = pairs is not None and all(own is not None for _, _, own in pairs)
            if blocks is None and not has_own and (pairs or notify is None):
                raise InvalidArgument("no blocks are given; only a notification needs none")
            return self._agent._native.submit(
                Pending(self._hub, _report, (self, memory)),
                reads,
                _usable(memory),
                self._native,
                _blocks(() if blocks is None else blocks),
                timeout,
                notify,
                pairs,
                more,
            )
        except Exception as error:
            if isinstance(error, Error):
                error.outcome = Outcome.NOT_STARTED
            # The engine may not have heard of this batch, and would then notify without it.
            if more and not isinstance(error, Busy):
                with contextlib.suppress(Closed):
                    self._native.fail_series(str(error).encode(errors="replace"))
            raise


class Agent(Closing):
    """Both sides. To be reached, its engine must listen.

    `on_notification` gets the exposure's name and the payload. The sender's batch is done
    when it has returned, and fails if it raises.
    """

    _native: native.Agent

    def __init__(
        self,
        engine: Engine,
        *,
        on_notification: Callable[[str, bytes], object] | None = None,
        service: str = "transfer",
        slice_bytes: int = 0,
        max_links: int = 0,
    ) -> None:
        def deliver(
            once: native.Once, receipt: native.Receipt, name: bytes, payload: bytes
        ) -> None:
            check_finished(once(on_notification, _text(name), payload), "on_notification")
            receipt.confirm()

        self._engine, self._hub = engine, engine._hub
        self._port = None
        if on_notification is not None:
            check_callback(on_notification, "on_notification")
            self._port = port(self._hub, deliver, native.Receipt.refuse)
        self._native = native.start_agent(
            engine._native, self._port, service, slice_bytes, max_links
        )

    def expose(self, name: str, memory: Memory, access: Access = Access.READ_WRITE) -> Exposure:
        made = self._native.expose(self._port, name, _usable(memory), Access(access))
        return Exposure(self, memory, made)

    def lend(
        self, memory: Memory, page_bytes: int, pages: Numbers, access: Access = Access.WRITE
    ) -> Exposure:
        """Those pages of every region. Whoever has the ticket sees a segment with as many regions,
        each made of those pages in this order. To let it read them, give `access`.
        """
        made = self._native.lend(
            self._port, _usable(memory), _page_size(page_bytes), _on_host(pages), Access(access)
        )
        return Exposure(self, memory, made)

    def open(self, address: str, name: str) -> Segment:
        """Returns at once. The peer is dialled when it is first needed."""
        return Segment(self, self._native.open(address, name))
