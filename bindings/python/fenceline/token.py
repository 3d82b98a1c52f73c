"""Token access: a client gives out a line of text for a buffer, and a server reads or writes it."""

from dataclasses import dataclass

from . import _native as native
from ._objects import Closing
from ._results import Outcome
from ._waiting import Pending
from .engine import Engine, Memory, _usable
from .errors import Error, _failure_of, _Status, _text
from .transfer import Access

__all__ = ["Access", "Agent", "Fields", "Token", "parse"]


@dataclass(frozen=True)
class Fields:
    window_size: int
    """How many bytes requests can reach."""
    peer: str
    """The address that a server would dial. It is empty in cuObject's form."""


def parse(text: str) -> Fields:
    """Its error names the field that is wrong."""
    window_size, peer = native.parse_token(text)
    return Fields(window_size, _text(peer))


def _check(status: _Status) -> None:
    if (error := _failure_of(status)) is not None:
        raise error


class Token(Closing):
    """Servers may touch its bytes until it has closed. Issue one for each request."""

    _native: native.Token

    def __init__(self, agent: "Agent", memory: Memory, made: native.Token) -> None:
        self._kept_alive, self._hub, self._native = (agent, memory), agent._hub, made
        self.text = made.text()
        """Printable ASCII with no spaces."""

    def revoke(self) -> Pending[None]:
        """The same as closing it, without waiting."""
        return self._native.revoke(Pending(self._hub, lambda: None, self))


class Agent(Closing):
    """Both sides; an engine has at most one.

    On `dc`, client and server need the same `dc_key`. Elsewhere tokens name `address`: by default
    where the engine listens, or until it does a port on loopback.

    A request moves `size` bytes, by default all of the token's from `remote` on. It cannot be
    cancelled, so Ctrl-C waits for it, up to its timeout.
    """

    _native: native.TokenAgent

    def __init__(
        self, engine: Engine, *, dc_key: int = native.DEFAULT_DC_KEY, address: str = ""
    ) -> None:
        self._engine, self._hub = engine, engine._hub
        self._native = native.start_token_agent(engine._native, dc_key, address)

    def issue(
        self, memory: Memory, access: Access, offset: int = 0, size: int | None = None
    ) -> Token:
        return Token(
            self, memory, self._native.issue(_usable(memory), Access(access), offset, size)
        )

    def write(
        self,
        token: str,
        memory: Memory,
        *,
        local: int = 0,
        remote: int = 0,
        size: int | None = None,
        timeout: float = 10.0,
    ) -> Pending[None]:
        """Into the client's buffer, as for a GET. If it fails, it may still land until the client
        revokes its token.
        """
        return self._submit(False, token, memory, (local, remote, size), timeout)

    def read(
        self,
        token: str,
        memory: Memory,
        *,
        local: int = 0,
        remote: int = 0,
        size: int | None = None,
        timeout: float = 10.0,
    ) -> Pending[None]:
        """From the client's buffer, as for a PUT."""
        return self._submit(True, token, memory, (local, remote, size), timeout)

    def _submit(
        self,
        reads: bool,
        token: str,
        memory: Memory,
        block: tuple[int, int, int | None],
        timeout: float,
    ) -> Pending[None]:
        pending: Pending[None] = Pending(self._hub, _check, (self, memory))
        try:
            return self._native.submit(pending, reads, token, _usable(memory), *block, timeout)
        except Error as error:
            error.outcome = Outcome.NOT_STARTED
            raise
