"""What became of an operation. Both the exceptions and the transports need these."""

import enum
from dataclasses import dataclass


class Outcome(enum.Enum):
    """At the peer. RAN and NOT_RUN are a call's words for DONE and NOT_STARTED."""

    RAN = 0
    NOT_RUN = 1
    UNKNOWN = 2
    """Any part of it may have taken effect, or may still."""
    DONE = RAN
    """The peer has finished with it: with success, or with an error of its own."""
    NOT_STARTED = NOT_RUN
    """It had no effect, and never will. A retry is safe."""


class Fate(enum.IntEnum):
    DONE = 0
    NOT_STARTED = 1
    UNKNOWN = 2


@dataclass(frozen=True)
class Report:
    blocks: bytes
    """A Fate for each."""
    notification: Fate
    peer_is_quiet: bool
    """False if a write may still land. The peer's take_back() settles it."""
