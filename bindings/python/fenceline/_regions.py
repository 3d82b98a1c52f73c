"""Where the bytes are of all that `Engine.register` takes."""

import math
import operator
from collections.abc import Generator, Sequence, ValuesView
from typing import Any, NamedTuple

from . import _native as native
from ._objects import Buffer, buffer_of
from .errors import InvalidArgument, Unsupported

Region = Any
"""A buffer; a PyTorch tensor; anything with `__dlpack__` or `__cuda_array_interface__`; or a tuple
of an address and a length. It is on the host or on a CUDA device, and contiguous."""

_DL_HOST = (1, 3)  # The second is pinned.
_DL_CUDA = (2, 13)  # The second is managed, which the engine explains.


class Addressed(NamedTuple):
    address: int
    size: int
    read_only: bool
    owner: object


class Storage:
    """Owns a GPU tensor's bytes. PyTorch lets others free them all the same, by resizing this."""

    def __init__(self, tensor: Any) -> None:
        self._storage = tensor.untyped_storage()
        self._address = self._storage.data_ptr()

    def has_moved(self) -> bool:
        return bool(self._storage.data_ptr() != self._address)


def _not_contiguous() -> InvalidArgument:
    return InvalidArgument(
        "the tensor is not contiguous; register the one that it is a view of, or a contiguous copy"
    )


def _count_items(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> int:
    for length, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if length > 1 and stride != step:
            raise _not_contiguous()
        step *= length
    return math.prod(shape)


def _of_tensor(tensor: Any) -> Buffer | Addressed:
    if tensor.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the tensor is on '{tensor.device}'; give one on the CPU or on CUDA")
    if not tensor.is_contiguous():
        raise _not_contiguous()
    size = tensor.numel() * tensor.element_size()
    if tensor.untyped_storage().nbytes() < tensor.storage_offset() * tensor.element_size() + size:
        raise InvalidArgument("the tensor's storage was freed; give one that has its bytes")
    if tensor.device.type == "cpu":
        return buffer_of(tensor)
    return Addressed(tensor.data_ptr(), size, False, Storage(tensor))


def _of_dlpack(array: Any) -> Addressed:
    try:
        capsule = array.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # From before DLPack 1.
        capsule = array.__dlpack__()
    address, shape, strides, bits, read_only, owner = native.take_dlpack(capsule)
    return Addressed(address, (_count_items(shape, strides, 1) * bits + 7) // 8, read_only, owner)


def _of_cuda_array(array: Any, interface: dict[str, Any]) -> Addressed:
    if interface.get("mask") is not None:
        raise Unsupported("the array has a mask; register its data")
    item = int(interface["typestr"][2:].partition("[")[0])
    address, read_only = interface["data"]
    count = _count_items(interface["shape"], interface.get("strides"), item)
    return Addressed(address, count * item, bool(read_only), array)


def _is_address(region: object) -> bool:
    # A tensor of one integer has __index__ too.
    return isinstance(region, tuple) and any(
        hasattr(part, "__index__") and not hasattr(part, "__dlpack__") for part in region
    )


def _of_address(pair: tuple[Any, ...]) -> Addressed:
    numbers = [operator.index(part) for part in pair if hasattr(part, "__index__")]
    if len(pair) != 2 or len(numbers) != 2 or not all(0 <= part < 1 << 64 for part in numbers):
        raise InvalidArgument(f"{pair!r} is not an address and a length; give two integers")
    return Addressed(numbers[0], numbers[1], False, None)


def _locate(region: Region) -> Buffer | Addressed:
    if _is_address(region):
        return _of_address(region)
    if isinstance(region, int):
        raise InvalidArgument("an address needs its length; give (address, length)")
    if isinstance(region, list | tuple | dict):
        raise InvalidArgument(
            f"a {type(region).__name__} is not a region; give one flat list of tensors, or of "
            "(address, length)"
        )
    if hasattr(region, "data_ptr"):
        return _of_tensor(region)
    if getattr(getattr(region, "dtype", None), "hasobject", False):
        raise InvalidArgument("the array holds Python objects; give one of numbers")
    if not hasattr(region, "__dlpack_device__"):
        interface = getattr(region, "__cuda_array_interface__", None)
        return region if interface is None else _of_cuda_array(region, interface)
    device = region.__dlpack_device__()[0]
    if device not in _DL_HOST + _DL_CUDA:
        raise Unsupported(f"the array is on DLPack's device {device}; give the host's or CUDA's")
    return region if device in _DL_HOST and native.has_buffer(region) else _of_dlpack(region)


def locate_all(regions: Region | Sequence[Region]) -> list[Buffer | Addressed]:
    if not isinstance(regions, list | tuple | ValuesView | Generator) or _is_address(regions):
        return [_locate(regions)]
    located = []
    for number, region in enumerate(regions):
        try:
            located.append(_locate(region))
        except (InvalidArgument, Unsupported) as error:
            raise type(error)(f"region {number}: {error}") from None
    return located
