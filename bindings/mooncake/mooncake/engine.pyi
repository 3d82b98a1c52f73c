"""Mooncake's TransferEngine, on Fenceline. docs/mooncake.md is the guide.

Unless it says otherwise, a method returns 0, or else a negative number after it has written the
cause and the remedy to standard error. An argument of the wrong type raises TypeError. Any thread
may call any method, and none holds the GIL while it waits.
"""

from collections.abc import Iterable
from typing import ClassVar, NoReturn, SupportsIndex, TypeAlias

_Numbers: TypeAlias = Iterable[SupportsIndex]

class TransferOpcode:
    Read: ClassVar[TransferOpcode]
    Write: ClassVar[TransferOpcode]
    def __int__(self) -> int: ...

_Opcode: TypeAlias = TransferOpcode
Read: TransferOpcode
Write: TransferOpcode

class TransferEngine:
    """It closes when it is collected, or at exit. A forked child must make its own."""

    TransferOpcode: ClassVar[type[_Opcode]]

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Reads the environment, and listens. `metadata_server` must be "P2PHANDSHAKE"."""
    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str,
        metadata_type: str,
    ) -> int: ...
    def get_rpc_port(self) -> int:
        """The port that it listens on, or -1."""
    def fenceline_device(self) -> str:
        """The device in use, or "" before initialize. Mooncake has no such method."""
    def send_probe(self, peer_server_name: str) -> int:
        """0 if the peer answers. One that has restarted is accepted from now on."""
    def get_first_buffer_address(self, segment_name: str) -> int:
        """Of the peer's oldest region, or 0. It accepts a restart as send_probe does."""
    def batch_register_memory(
        self, buffer_addresses: _Numbers, capacities: _Numbers, location: str = "*"
    ) -> int:
        """All or none. -7 for an overlap."""
    def register_memory(
        self, buffer_addr: SupportsIndex, capacity: SupportsIndex, location: str = "*"
    ) -> int: ...
    def batch_unregister_memory(self, buffer_addresses: _Numbers) -> int:
        """All or none, and safe to free when it returns. -3 if no region starts at one."""
    def unregister_memory(self, buffer_addr: SupportsIndex) -> int: ...
    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        transport_hint: str = "",
    ) -> int:
        """Returns when `buffers` are safe to reuse, also after a failure."""
    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        transport_hint: str = "",
    ) -> int:
        """`buffers` is still the local side."""
    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        transport_hint: str = "",
    ) -> int: ...
    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        opcode: _Opcode,
        notify: None = None,
        transport_hint: str = "",
    ) -> int: ...
    def transfer_sync(
        self,
        target_hostname: str,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        opcode: _Opcode,
        notify: None = None,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        transport_hint: str = "",
    ) -> int:
        """A batch id, or 0 on failure, as from the next three. It waits for the peer's check."""
    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        opcode: _Opcode,
        transport_hint: str = "",
    ) -> int: ...
    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: SupportsIndex,
        peer_buffer_address: SupportsIndex,
        length: SupportsIndex,
        transport_hint: str = "",
    ) -> int: ...
    def get_batch_transfer_status(self, batch_ids: _Numbers) -> int:
        """Waits for all, also after one has failed, and frees the ids."""
    def transfer_check_status(self, batch_id: SupportsIndex) -> int:
        """0 while it runs. Then 1 for success, -2 for a timeout or else -1, and the id is freed."""
    def allocate_managed_buffer(self, length: SupportsIndex) -> int:
        """The address of zeroed, registered host memory, or 0."""
    def free_managed_buffer(self, buffer_addr: SupportsIndex, length: SupportsIndex) -> int: ...
    def write_bytes_to_buffer(
        self,
        buffer_addr: SupportsIndex,
        data: bytes | bytearray | memoryview | str,
        length: SupportsIndex,
    ) -> int:
        """Copies into registered host memory."""
    def read_bytes_from_buffer(self, buffer_addr: SupportsIndex, length: SupportsIndex) -> bytes:
        """Copies from registered host memory, and raises ValueError for any other."""
    def get_engine(self) -> NoReturn:
        """Raises NotImplementedError: there is no C++ engine of Mooncake's in here."""
    def get_engine_ptr(self) -> NoReturn: ...
