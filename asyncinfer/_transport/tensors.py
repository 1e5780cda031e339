"""Values on the wire: small arrays inside the message, large ones in shared memory."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._vocabulary.messages import Packed
from .memory import Arena, view

INLINE_BYTES = 16 << 10
OBJECT = "object"
"""The dtype under which strings, sequences, maps and None travel, as themselves."""


def pack(value: Any, arena: Arena) -> Packed:
    """Copy `value` for the peer. The caller frees the block, if one is used."""
    if type(value) is not np.ndarray or value.nbytes <= INLINE_BYTES or value.dtype.kind in "OU":
        return by_value(value)
    packed, target = reserve(value.dtype, value.shape, arena)
    target[...] = value
    return packed


def by_value(value: Any) -> Packed:
    if type(value) is not np.ndarray or value.dtype.kind in "OU":
        return OBJECT, getattr(value, "shape", ()), value
    return value.dtype.str, value.shape, value.tobytes()


def reserve(
    dtype: np.dtype[Any], shape: tuple[int, ...], arena: Arena
) -> tuple[Packed, NDArray[Any]]:
    """Give an array to fill in place, and how the peer will know it."""
    size = dtype.itemsize
    for length in shape:
        size *= length
    memory, block = arena.allocate(size)
    return (dtype.str, shape, block), view(memory, block, dtype, shape)


def is_shared(packed: Packed) -> bool:
    return type(packed[2]) is tuple


def unpack(packed: Packed, memory: Mapping[int, mmap.mmap]) -> Any:
    """The value again. A shared one is a view of the peer's block."""
    dtype, shape, payload = packed
    if type(payload) is bytes:
        return np.ndarray(shape, dtype, bytearray(payload))
    if type(payload) is tuple:
        return view(memory[payload[0]], payload, dtype, shape)
    return payload
