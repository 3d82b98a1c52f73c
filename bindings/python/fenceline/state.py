"""What an engine is doing at one moment, from `Engine.state()`. Times are in seconds."""

import json
from dataclasses import dataclass
from typing import Any

__all__ = ["Lane", "Lease", "Operation", "Peer", "State"]


@dataclass(frozen=True)
class Peer:
    """One control connection."""

    address: str
    is_dialled: bool
    """By this engine. Otherwise it has dialled us."""
    state: str
    """As `PeerStatus.state`."""
    incarnation: int
    detail: str
    silent_for: float


@dataclass(frozen=True)
class Lane:
    """One generation, until it is fenced and its peer knows that."""

    id: int
    generation: int
    """As in events, and as its peer knows it."""
    peer: str
    service: str
    rail: int
    state: str
    """One of "opening", "connecting", "ready", "retiring", "draining", "fencing" and "fenced"."""
    detail: str
    age: float
    in_quarantine: float
    operations_in_flight: int
    operations_queued: int
    granted_bytes: int
    sent_bytes: int
    received_bytes: int


@dataclass(frozen=True)
class Lease:
    """Memory that the network may touch."""

    kind: str
    state: str
    """One of "lent", "asking" and "fencing"."""
    age: float
    address: int
    lanes: list[int]
    """Those that hold it, by id."""


@dataclass(frozen=True)
class Operation:
    """One that is not yet answered, or whose memory is not yet safe."""

    kind: str
    peer: str
    age: float
    waiting_for: str


@dataclass(frozen=True)
class State:
    device: str
    epoch: int
    incarnation: int
    peers: list[Peer]
    lanes: list[Lane]
    leases: list[Lease]
    oldest: Operation | None


def _with_number(fields: dict[str, Any]) -> dict[str, Any]:
    return {**fields, "incarnation": int(fields["incarnation"])}


def _parse(text: str) -> State:
    fields = _with_number(json.loads(text))
    fields["peers"] = [Peer(**_with_number(peer)) for peer in fields["peers"]]
    fields["lanes"] = [Lane(**lane) for lane in fields["lanes"]]
    fields["leases"] = [Lease(**lease) for lease in fields["leases"]]
    fields["oldest"] = fields["oldest"] and Operation(**fields["oldest"])
    return State(**fields)
