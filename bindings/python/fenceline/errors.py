"""One exception for each thing that the caller should do about a failure."""

import builtins

from ._results import Outcome, Report


class Error(Exception):
    outcome: Outcome | None = None
    """For a call, a batch or a zero-copy message: what became of it at the peer."""
    report: Report | None = None
    """For a batch: what became of each block."""


class InvalidArgument(Error, ValueError):
    """Correct the call."""


class Unsupported(Error):
    """Choose another device."""


class Unavailable(Error):
    """A resource or a peer is missing for now. Try later."""


class Busy(Error):
    """Back-pressure. Try again when earlier work has finished."""


class Timeout(Error, builtins.TimeoutError):
    """The deadline passed."""


class Cancelled(Error):
    """By the caller, or because an object was closed."""


class Refused(Error):
    """The peer's epoch, deployment, secret or configuration differs."""


class Interrupted(Error):
    """The lane broke. It is being rebuilt."""


class HandlerFailed(Error):
    """The peer's application reported an error."""


class Closed(Error):
    """The object or its engine is gone."""


class Stale(Error):
    """The peer has restarted, or has taken its memory back. Open it again."""


class _Crashed(BaseException):
    """Ends the code of a simulated process that has crashed, which might retry after an Error."""


_Status = tuple[int, bytes, int]
_BY_CODE = (
    InvalidArgument,
    Unsupported,
    Unavailable,
    Busy,
    Timeout,
    Cancelled,
    Refused,
    Interrupted,
    HandlerFailed,
    Closed,
    Stale,
)


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def _error_of(status: _Status) -> Error | None:
    code, message, _ = status
    return _BY_CODE[min(code, len(_BY_CODE)) - 1](_text(message)) if code else None


def _failure_of(status: _Status) -> Error | None:
    """For the status that answers an operation. No other has a meaningful outcome."""
    error = _error_of(status)
    if error is not None:
        error.outcome = Outcome(status[2])
    return error
