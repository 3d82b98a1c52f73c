"""A directory on etcd: names for peers, and epochs that fence a process which has been replaced."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from . import _native as native
from ._hub import check_callback, check_finished, port
from ._objects import Closing
from ._waiting import repeat
from .engine import Engine
from .errors import Error, Timeout, _error_of, _Status, _text

__all__ = ["Directory"]


def _port(hub: native.Hub, handler: Callable[..., object]) -> native.Port:
    """Nobody is there to be refused, but only such a port is withdrawn when its object closes."""
    return port(hub, handler, refuse=lambda _: None)


class Directory(Closing):
    """Keeps an engine listed under `name`, and in its deployment's epoch.

    Making one blocks until the name is ours, for up to `timeout`. If another process has it, or had
    it and did not leave in good order, the epoch rises and fences that process. That may have
    happened even if this fails or is interrupted. With no name, this process only follows the list.

    `endpoints` are etcd's, each "http://HOST:PORT" or "https://HOST:PORT". `address` is what peers
    dial, by default where the engine listens. A process that cannot reach etcd for `lease`, from 2
    to 3600, leaves the list until it can. The files are PEM, and all keys start with `prefix`.

    `on_change` gets a name and its address when a member comes, is replaced or moves, and None when
    it goes. Those that are there at the start are told too. `on_fenced` runs once, when another
    process has taken our name. Both may run before the constructor has returned.

    Closing it gives the name up, so that the next holder needs no new epoch: stop serving first.
    That takes up to 2 s if etcd is silent.
    """

    _native: native.Directory

    def __init__(
        self,
        engine: Engine,
        endpoints: str | Sequence[str],
        *,
        name: str = "",
        address: str = "",
        lease: float = 10.0,
        timeout: float = 10.0,
        on_change: Callable[[str, str | None], object] | None = None,
        on_fenced: Callable[[Error], object] | None = None,
        ca_file: str | os.PathLike[str] = "",
        certificate_file: str | os.PathLike[str] = "",
        key_file: str | os.PathLike[str] = "",
        user: str = "",
        password: str = "",
        prefix: str = "/fenceline/",
    ) -> None:
        def changed(once: native.Once, member: bytes, listed: bool, at: bytes) -> None:
            result = once(on_change, _text(member), _text(at) if listed else None)
            check_finished(result, "on_change")

        def fenced(once: native.Once, why: _Status) -> None:
            check_finished(once(on_fenced, _error_of(why)), "on_fenced")

        if on_change is not None:
            check_callback(on_change, "on_change")
        if on_fenced is not None:
            check_callback(on_fenced, "on_fenced")
        self._engine, self._hub, self._news = engine, engine._hub, native.Signal()
        etcd = native.EtcdOptions(
            [endpoints] if isinstance(endpoints, str) else list(endpoints),
            os.fsencode(ca_file),
            os.fsencode(certificate_file),
            os.fsencode(key_file),
            user,
            password,
            prefix,
        )
        self._native = native.join_directory(
            engine._native,
            self._news,
            None if on_change is None else _port(self._hub, changed),
            None if on_fenced is None else _port(self._hub, fenced),
            etcd,
            name,
            address,
            lease,
            timeout,
        )

    def resolve(self, name: str, timeout: float | None = None) -> str:
        """Waits until the name is listed with an address. Once we are fenced it raises Refused."""
        try:
            return self._hub.repeat(self._news, partial(self._find, name), timeout, "address")
        except Timeout:
            pass  # Only the directory knows why the name is missing.
        return _text(self._native.find(name))

    async def resolve_async(self, name: str) -> str:
        return await repeat(self._hub, self._news, partial(self._find, name))

    def members(self) -> dict[str, str]:
        """Names and addresses, as last heard. A member that listens nowhere has an empty one."""
        return {_text(name): _text(address) for name, address in self._native.members()}

    @property
    def epoch(self) -> int:
        """The engine's."""
        return self._native.epoch()

    @property
    def failure(self) -> Error | None:
        """Unavailable while etcd is out of reach, and Refused once we are fenced."""
        return _error_of(self._native.status())

    def _find(self, name: str) -> str | None:
        try:
            return _text(self._native.find(name))
        except Timeout:
            return None
