"""A job's own copy of its inputs: measuring their size, copying them, and reading them back.

Inputs are copied so that the caller may reuse its arrays at once. If the model has been read, a
`Converter` makes the copy in the form that the worker takes, called feeds. Otherwise `snapshot`
makes a plain copy, which is converted later.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._pictures.fitting import Placement
from ..._pictures.images import decode
from ..._pictures.picture import Copied, Picture, as_batch
from ..._pictures.pixels import is_from
from ..._transport import tensors
from ..._transport.leases import release_with
from ..._transport.memory import Arena
from ..._vocabulary.errors import InputError, LimitError
from ..._vocabulary.limits import MAX_TENSOR_BYTES
from ..._vocabulary.messages import Block, DeviceBuffer, Packed, Resident, Tiles
from ..._vocabulary.plan import Shape
from .holding import Claim, Claimant, claim_of

_NUMBERS = float, int, bool
_MAX_NESTING = 64


class Placed(NamedTuple):
    """A tensor that already lies where the worker can read it, for as long as `owner` lives."""

    packed: Packed
    owner: Any


class Inputs:
    """A job's own copy of what it was given."""

    __slots__ = ("claims", "feeds", "kept", "nbytes", "placements")

    def __init__(
        self,
        nbytes: int,
        feeds: dict[str, Packed] | None,
        kept: Any,
        placements: Sequence[list[Placement]] = (),
        claims: Sequence[Claim] = (),
    ) -> None:
        self.claims = claims
        """References that keep its held inputs alive in the worker, until the job is sent."""
        self.placements = placements
        """For each input that is made of pictures, where each lands."""
        self.nbytes, self.feeds = nbytes, feeds
        self.kept = kept
        """The objects that own the memory behind `feeds`, or the snapshot while `feeds` is None."""

    def values(self) -> dict[str, Any]:
        return {
            name: _read_only(self._value(name, packed))
            for name, packed in (self.feeds or {}).items()
            if type(packed.data) is not Resident
        }

    def _value(self, name: str, packed: Packed) -> Any:
        if type(packed.data) is DeviceBuffer:
            return self.kept[name].download()
        if type(packed.data) is Tiles:
            return tensors.render(packed, self.kept[name])
        if packed.parts:
            return tensors.join(packed, self.kept[name], lambda: None)
        return self.kept[name] if name in self.kept else tensors.unpack(packed, {})


def place(dtype: np.dtype[Any], shape: Shape, arena: Arena) -> Placed:
    """Reserve an array in shared memory, for the caller to fill. It is freed when dropped."""
    packed, array = tensors.reserve(dtype, shape, arena)
    assert type(packed.data) is Block
    release_with(array, arena.free, packed.data)
    return Placed(packed, array)


def allocate(arena: Arena, nbytes: int) -> tuple[Block, NDArray[np.uint8]]:
    """A block that the worker can read, and its bytes. It is freed when they are dropped."""
    packed, owner = place(np.dtype(np.uint8), (nbytes,), arena)
    assert type(packed.data) is Block
    return packed.data, owner


def copy_pictures(value: Any, arena: Arena) -> Copied | None:
    pictures = as_batch(value)
    return Copied.of(pictures, functools.partial(allocate, arena)) if pictures else None


def size_of(value: Any, depth: int = 0) -> int:
    """The bytes that a job would hold. Raises if one input is past the limit."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        size: int = value.nbytes
    elif depth > _MAX_NESTING:
        raise InputError("an input holds itself, or is nested too deeply to be an array")
    elif kind is dict or isinstance(value, Mapping):
        return sum([size_of(item, depth + 1) for item in value.values()])
    elif kind is Picture:
        size = value.nbytes
    elif kind is Placed or kind is Copied:
        size = value.owner.nbytes
    elif isinstance(value, str | bytes):
        size = 8 + len(value)
    elif isinstance(value, list | tuple | np.ndarray):
        size = _size_of_items(value, depth)
    elif kind in _NUMBERS or value is None or isinstance(value, Claimant):
        size = 8
    else:
        size = int(value.nbytes) if hasattr(value, "nbytes") else as_array(value).nbytes
    if size > MAX_TENSOR_BYTES:
        raise LimitError(f"an input has {size:,} bytes, and the limit is {MAX_TENSOR_BYTES:,}")
    return size


def unchecked(given: Any, nbytes: int, arena: Arena) -> Inputs:
    return Inputs(nbytes, None, snapshot(given, arena))


def snapshot(value: Any, arena: Arena | None) -> Any:
    """Copy inputs that have passed `size_of`, for a model that has yet to say what it takes."""
    if isinstance(value, Mapping):
        return {name: snapshot(item, arena) for name, item in value.items()}
    if value is None or isinstance(value, Placed | Copied | str | bytes | int | float):
        return value
    if arena and isinstance(value, Claimant):
        return claim_of(value, arena)
    if arena and (copied := copy_pictures(value, arena)):
        return copied
    if isinstance(value, list | tuple):
        is_flat = value and type(value[0]) in (*_NUMBERS, str)
        return list(value) if is_flat else [snapshot(item, None) for item in value]
    array = as_array(value)
    if array.dtype.hasobject and not array.ndim:
        # This is not an array. Keep it as it is, so that the later error can name its real type.
        return value
    if arena is None or array.nbytes <= tensors.INLINE_BYTES or array.dtype.kind not in "biuf":
        return array.copy()
    placed = place(array.dtype, array.shape, arena)
    placed.owner[...] = array
    return placed


def _size_of_items(items: Any, depth: int) -> int:
    if isinstance(items, np.ndarray):
        if not items.dtype.hasobject or items.nbytes > MAX_TENSOR_BYTES:
            return items.nbytes
        items = items.reshape(-1)
    if len(items) and type(items[0]) in _NUMBERS:
        return 8 * len(items)
    try:
        if len(items) and isinstance(items[0], str | bytes):
            return 8 * len(items) + sum(map(len, items))
    except TypeError:
        pass
    return sum([size_of(item, depth + 1) for item in items])


def as_array(value: Any) -> NDArray[Any]:
    if type(value) is not np.ndarray and is_from("PIL", value):
        decode(value)
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"an input cannot be read as an array: {error}") from None


def _read_only(value: Any) -> Any:
    if type(value) is list:
        return list(map(_read_only, value))
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
