"""Allocates the shared memory in which large tensors travel between processes.

A segment is one mapping from the operating system, and an arena hands out blocks of its segments. A
free block is warm if its pages have been touched, and cold if they have been given back to the
system. Warm blocks are preferred, because page faults take longer than the copy itself.
"""

import mmap
import os
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._vocabulary.errors import ClosedError
from .._vocabulary.messages import Block
from . import system
from .locks import RealLock

_FIRST_SEGMENT_BYTES = 32 << 20
_LARGEST_GROWTH_BYTES = 1 << 30
_WARM_BYTES = 256 << 20
_SPARE_BLOCKS = 3
_PAGE_BYTES = 1 << 14  # The largest page size in use.


class Segment:
    def __init__(self, size: int) -> None:
        self.memory, self.descriptor, self.name = system.create_memory(size)
        if self.descriptor is not None:
            weakref.finalize(self, os.close, self.descriptor)


class Arena:
    """Memory that this process writes and its peer reads. Safe from any thread.

    Blocks come in a few sizes and are reused newest first, so a steady flow of tensors touches
    no new pages. Segments double in size, so their descriptors stay few.
    """

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._used = 0
        self._is_closed = False
        self._sizes_to_prepare: set[int] = set()
        self._lock = RealLock()
        self._warm: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._cold: defaultdict[int, deque[Block]] = defaultdict(deque)

    def allocate(self, nbytes: int) -> tuple[mmap.mmap, Block]:
        size = _rounded(nbytes)
        with self._lock:
            if self._is_closed:
                raise ClosedError("the runtime is closed")
            block = self._warm[size].pop() if self._warm[size] else self._untouched(size)
            if not self._warm[size]:
                self._sizes_to_prepare.add(size)
            return self.segments[block.segment].memory, block

    @property
    def is_short(self) -> bool:
        """Whether some block size may lack spare warm blocks, so that `prepare` has work to do."""
        return bool(self._sizes_to_prepare)

    def bytes_of(self, block: Block) -> NDArray[np.uint8]:
        with self._lock:
            if self._is_closed:
                raise ClosedError("the runtime is closed")
            return view(self.segments[block.segment].memory, block, np.uint8, (block.size,))

    def expect(self, nbytes: int) -> None:
        """Have the next `prepare` make warm blocks of this size."""
        self._sizes_to_prepare.add(_rounded(nbytes))

    def prepare(self) -> None:
        """Touch the pages of blocks that are about to be needed, which is slower than copying."""
        while self._sizes_to_prepare and not self._is_closed:
            size = self._sizes_to_prepare.pop()
            while len(self._warm[size]) < min(_SPARE_BLOCKS, _WARM_BYTES // size):
                with self._lock:
                    if self._is_closed:
                        return
                    block = self._untouched(size)
                    memory = self.segments[block.segment].memory
                view(memory, block, np.uint8, (size,)).fill(0)
                self.free(block)

    def free(self, block: Block) -> None:
        """Give a block back. This takes no lock, as the garbage collector may call it anywhere."""
        self._warm[block.size].append(block)

    def close(self) -> None:
        """Let go of the memory. Arrays that lie in it keep their own segment alive."""
        with self._lock:
            self.segments = []
            self._is_closed = True

    def has_excess(self) -> bool:
        return sum(size * len(blocks) for size, blocks in list(self._warm.items())) > _WARM_BYTES

    def trim(self, kept_bytes: int = _WARM_BYTES) -> None:
        """Give the pages of free blocks back to the system, until at most `kept_bytes` are warm."""
        while True:
            with self._lock:
                spare = {size: size * len(blocks) for size, blocks in list(self._warm.items())}
                if sum(spare.values()) <= kept_bytes or self._is_closed:
                    return
                block = self._warm[max(spare, key=spare.__getitem__)].popleft()
                memory = self.segments[block.segment].memory
            system.discard_pages(memory, block.offset, block.size)
            with self._lock:
                self._cold[block.size].append(block)

    def _untouched(self, size: int) -> Block:
        if self._cold[size]:
            return self._cold[size].pop()
        if not self.segments or self._used + size > len(self.segments[-1].memory):
            growth = min(_FIRST_SEGMENT_BYTES << len(self.segments), _LARGEST_GROWTH_BYTES)
            self.segments.append(Segment(max(size, growth)))
            self._used = 0
        self._used += size
        return Block(len(self.segments) - 1, self._used - size, size)


def _rounded(nbytes: int) -> int:
    step = max(_PAGE_BYTES, 1 << max(0, nbytes.bit_length() - 3))
    return max(1, -(-nbytes // step)) * step


def view(memory: mmap.mmap, block: Block, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, memory, block.offset)
