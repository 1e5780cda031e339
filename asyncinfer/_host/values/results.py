"""Turning the worker's answers into the values that the caller gets.

A large output is not copied. Its array borrows a block of the worker's shared memory, which is
given back when the array is garbage-collected.
"""

import mmap
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from ..._transport import tensors
from ..._transport.leases import release_with
from ..._vocabulary.messages import Block, Ended

Borrowed = list[tuple[NDArray[Any], Block]]
Unpacked = tuple[Any, Borrowed]
"""The outputs by name (or the job's error), and the arrays that borrow the worker's memory."""

_parts_of = operator.attrgetter("parts")


def is_bulky(message: Ended) -> bool:
    """Whether the answer has so many strings or arrays that they must be made a few at a time."""
    return any(map(_parts_of, message.outputs.values()))


def unpack(message: Ended, memory: Mapping[int, mmap.mmap]) -> Unpacked:
    outputs, borrowed = {}, []
    for name, packed in message.outputs.items():
        if type(packed.data) is not Block:
            outputs[name] = tensors.unpack(packed, memory)
            continue
        borrowed.append((array := tensors.shared_array(packed, memory), packed.data))
        outputs[name] = tensors.join(packed, array, _let_others_run) if packed.parts else array
    return message.error or outputs, borrowed


def give_back_later(borrowed: Borrowed, release: Callable[[Block], None]) -> None:
    for array, block in borrowed:
        release_with(array, release, block)


def _let_others_run() -> None:
    time.sleep(1e-5)  # Otherwise a thread that wants the GIL waits 5 ms for it.
