"""RDMA transports that answer every operation exactly once, by its deadline, never touch a buffer
that they have handed back, and fail no healthy work. Times are in seconds, and sizes and offsets in
bytes.
"""

from . import (
    _native,
    checkpoint,
    directory,
    errors,
    messaging,
    pubsub,
    rpc,
    sim,
    state,
    stream,
    token,
    transfer,
)
from ._results import Outcome
from ._waiting import Pending
from .engine import Engine, Event, Histogram, Memory, Metrics, PeerStatus, Traffic
from .errors import Error

__version__ = _native.version
__all__ = [
    "Engine",
    "Error",
    "Event",
    "Histogram",
    "Memory",
    "Metrics",
    "Outcome",
    "PeerStatus",
    "Pending",
    "Traffic",
    "checkpoint",
    "directory",
    "errors",
    "messaging",
    "pubsub",
    "rpc",
    "sim",
    "state",
    "stream",
    "token",
    "transfer",
]
