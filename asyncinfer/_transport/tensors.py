"""Packs inputs and outputs for another process, and unpacks them there.

Small values travel inside the message, and large ones in shared memory. Large arrays of strings and
long sequences are pickled in parts, so that the receiver can pause between parts.
"""

import math
import mmap
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.messages import Block, Packed, Part, Pickled, Tiles
from .memory import Arena, view

INLINE_BYTES = 16 << 10
OBJECT = "object"
"""The dtype given to pickled values: strings, maps, None and short sequences."""
_LIST = "list"
_PART_BYTES = 32 << 10
_ALIGNMENT = 64


def pack(value: Any, arena: Arena) -> Packed:
    """Copy `value` for the peer. The caller frees the block, if one is used."""
    if type(value) is np.ndarray and value.dtype.kind not in "OU":
        if value.nbytes <= INLINE_BYTES:
            return by_value(value)
        packed, target = reserve(value.dtype, value.shape, arena)
        target[...] = value
        return packed
    if type(value) in (np.ndarray, list):
        pickles = list(_pickled(value if type(value) is list else value.reshape(-1)))
        if sum(len(piece) for pieces in pickles for piece in pieces) > INLINE_BYTES:
            return _pack_parts(value, pickles, arena)
    return by_value(value)


def by_value(value: Any) -> Packed:
    if type(value) is not np.ndarray or value.dtype.kind in "OU":
        return Packed(OBJECT, getattr(value, "shape", ()), Pickled(pickle.dumps(value)))
    return Packed(value.dtype.str, value.shape, value.tobytes())


def reserve(
    dtype: np.dtype[Any], shape: tuple[int, ...], arena: Arena
) -> tuple[Packed, NDArray[Any]]:
    """Allocate a shared array. Gives its description for the peer, and the array to fill."""
    memory, block = arena.allocate(dtype.itemsize * math.prod(shape))
    return Packed(dtype.str, shape, block), view(memory, block, dtype, shape)


def free(packed: Packed, arena: Arena) -> None:
    if type(packed.data) is Block:
        arena.free(packed.data)


def unpack(packed: Packed, memory: Mapping[int, mmap.mmap]) -> Any:
    """Rebuild a packed value. An array in shared memory is a view of the peer's block."""
    if type(data := packed.data) is bytes:
        return np.ndarray(packed.shape, packed.dtype, bytearray(data))
    if type(data) is Pickled:
        return pickle.loads(data.data)
    if type(data) is Tiles:
        return render(
            packed, view(memory[data.block.segment], data.block, "u1", (data.block.size,))
        )
    array = shared_array(packed, memory)
    return join(packed, array, lambda: None) if packed.parts else array


def render(packed: Packed, data: NDArray[np.uint8]) -> NDArray[Any]:
    from .._pictures import resizing  # Only those who pass pictures pay for importing Pillow.

    return resizing.render(packed, data)


def shared_array(packed: Packed, memory: Mapping[int, mmap.mmap]) -> NDArray[Any]:
    """View a value's block: as the array itself, or as raw bytes if the value is in parts."""
    block = packed.data
    assert type(block) is Block
    dtype, shape = ("u1", (block.size,)) if packed.parts else (packed.dtype, packed.shape)
    return view(memory[block.segment], block, dtype, shape)


def join(packed: Packed, data: NDArray[np.uint8], pause: Callable[[], None]) -> Any:
    """Make the strings or the sequence in `data`, with a `pause` after each part."""
    value: Any = [] if packed.dtype == _LIST else np.empty(math.prod(packed.shape), object)
    count = 0
    for part in packed.parts:
        body, *buffers = (data[start:stop] for start, stop in part)
        items = pickle.loads(body.data, buffers=buffers)
        value[count : count + len(items)] = items
        count += len(items)
        pause()
    return value if packed.dtype == _LIST else value.reshape(packed.shape)


def _pickled(items: Any) -> Iterator[list[Any]]:
    """Pickle a few items at a time. Each yield is a pickle, then its large arrays, uncopied."""
    start, count = 0, 1
    while start < len(items):
        some, buffers = list(items[start : start + count]), list[pickle.PickleBuffer]()
        if type(some[0]) is np.ndarray and any(item.nbytes > INLINE_BYTES for item in some):
            body = pickle.dumps(some, 5, buffer_callback=buffers.append)
        else:  # Protocol 5 would give each array a base that the garbage collector must visit.
            body = pickle.dumps(some, 4)
        yield [body, *(buffer.raw() for buffer in buffers)]
        start += count
        count = max(1, min(4 * count, count * _PART_BYTES // len(body)))


def _pack_parts(value: Any, pickles: list[list[Any]], arena: Arena) -> Packed:
    size = sum(len(piece) + _ALIGNMENT for pieces in pickles for piece in pieces)
    memory, block = arena.allocate(size)
    target, start, parts = view(memory, block, np.uint8, (size,)), 0, list[Part]()
    for pieces in pickles:
        parts.append([])
        for piece in pieces:
            target[start : (stop := start + len(piece))] = np.frombuffer(piece, np.uint8)
            parts[-1].append((start, stop))
            start = stop + -stop % _ALIGNMENT
    dtype = _LIST if type(value) is list else OBJECT
    return Packed(dtype, getattr(value, "shape", ()), block, tuple(parts))
