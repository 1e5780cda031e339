"""A language model's key-value cache, also called its past, which forks of a conversation share.

A `History` is the cache for a certain number of tokens, and its contents never change. If the model
appends to its cache in place, a history is the start of a longer `Buffer`. The first reply that
continues from the buffer's last token may append to the buffer, because the other histories that
share it read only earlier tokens. Any other reply makes a copy.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from ..._devices.stage import InPlace, on_host, shape_of, to_host
from ..._vocabulary.decoder import Decoder
from ..._vocabulary.plan import Shapes


class History(NamedTuple):
    """The key-value cache for the first `length` tokens of a conversation."""

    length: int = 0
    tensors: tuple[Any, ...] = ()
    """These may hold more than `length` tokens. Histories that share memory have the same tuple."""
    nbytes: int = 0
    buffer: Buffer | None = None
    crosses: tuple[Any, ...] = ()
    """The cross-attention cache, for an encoder's output. It exists once a token has been read."""

    def up_to(self, length: int, decoder: Decoder) -> History:
        if length >= self.length:
            return self
        # A sliding window that has moved on has dropped tokens that the shorter text would need.
        has_moved = not self.buffer and any(0 < p.window < self.length for p in decoder.pasts)
        return History() if has_moved or not length else self._replace(length=length)

    def exact(self, decoder: Decoder) -> dict[str, Any]:
        """Return the cache as inputs of exact size, for a model that outputs a new cache."""
        shapes, inputs = exact_shapes(decoder, self.length), {}
        for index, (name, shape) in enumerate(shapes):
            if not self.length:
                inputs[name] = np.zeros(shape, decoder.pasts[index].dtype)
            elif shape_of(tensor := self.tensors[index])[2] > shape[2]:
                inputs[name] = to_host(tensor)[:, :, : self.length].copy()
            else:
                inputs[name] = tensor
        for index, past in enumerate(decoder.crosses):
            empty = np.zeros((1, past.heads, 0, past.width), past.dtype)
            inputs[past.input] = self.crosses[index] if self.length else empty
        return inputs

    def cross_shapes(self, decoder: Decoder) -> Shapes:
        length = shape_of(self.crosses[0])[2] if self.crosses else 0
        return tuple((p.input, (1, p.heads, length, p.width)) for p in decoder.crosses)

    def buffer_with_room(self, length: int) -> Buffer | None:
        """Return the buffer, if a reply could append to it in place up to `length` tokens."""
        buffer = self.buffer
        is_free = buffer is not None and buffer.written == self.length and buffer.capacity >= length
        return buffer if is_free else None


class Buffer:
    """Memory for one cache, with spare room into which the model appends tokens in place."""

    written: int | None = None
    """How many tokens it holds; None while a reply is adding to it. Only the controller sets it."""

    def __init__(self, decoder: Decoder, start: History, capacity: int) -> None:
        """Start as a copy of `start`. Copying is slow, so the controller leaves this to a lane."""
        self.capacity, self.nbytes = capacity, decoder.cache_bytes(capacity)
        self.tensors = _allocate(decoder, capacity, 1)
        self.bound = _bind(decoder, self.tensors)
        for array, tensor in zip(self.tensors, start.tensors, strict=False):
            array[:, :, : start.length] = tensor[:, :, : start.length]


class BatchCache:
    """The caches of several replies in one tensor, a row each, as a batched pass needs them.

    The rows are only copies. Each new token is also written to its reply's own buffer, so a reply
    can leave at any token, and the batch cache can be dropped at any time. Only one lane (a thread
    that computes) uses it at a time.
    """

    def __init__(self, decoder: Decoder, rows: int, capacity: int) -> None:
        self.decoder, self.rows, self.capacity = decoder, rows, capacity
        self.nbytes = rows * decoder.cache_bytes(capacity)
        self._jobs, self._lengths = [0] * rows, [0] * rows
        """Whose tokens each row has, and how many."""
        self._tensors: tuple[Any, ...] = ()
        self._bound: dict[int, dict[str, Any]] = {}

    def holds(self, lengths: Collection[int]) -> bool:
        return len(lengths) <= self.rows and max(lengths) <= self.capacity

    def arrange(self, jobs: Collection[int]) -> list[int]:
        """Assign jobs to the first rows, keeping each in its present row where possible."""
        placed = self._jobs[: len(jobs)]
        newcomers = (job for job in jobs if job not in placed)
        return [job if job in jobs else next(newcomers) for job in placed]

    def load(self, pasts: list[tuple[int, History]]) -> dict[str, Any]:
        """Copy what the first rows lack from these jobs' caches. Returns them, ready to bind."""
        self._tensors = self._tensors or _allocate(self.decoder, self.capacity, self.rows)
        for row, (job, past) in enumerate(pasts):
            start = self._lengths[row] if self._jobs[row] == job else 0
            if start < past.length:
                for ours, theirs in zip(self._tensors, past.tensors, strict=True):
                    ours[row, :, start : past.length] = theirs[0, :, start : past.length]
            self._jobs[row], self._lengths[row] = job, past.length
        count = len(pasts)
        self._jobs[count:] = [0] * (self.rows - count)  # No job may be in two rows.
        if count not in self._bound:
            self._bound[count] = _bind(self.decoder, [tensor[:count] for tensor in self._tensors])
        return self._bound[count]

    def write_back(self, row: int, past: History) -> History:
        """Add the token that a run has just read in this row to the reply's own buffer."""
        for ours, theirs in zip(self._tensors, past.tensors, strict=True):
            theirs[0, :, past.length] = ours[row, :, past.length]
        self._lengths[row] = past.length + 1
        return past._replace(length=past.length + 1)


def _allocate(decoder: Decoder, capacity: int, rows: int) -> tuple[Any, ...]:
    # One large allocation gets huge pages, which are many times quicker to touch for the first
    # time.
    memory, arrays, offset = np.zeros(rows * decoder.cache_bytes(capacity), "u1"), [], 0
    for past, (_, shape) in zip(decoder.pasts, roomy_shapes(decoder, capacity, rows), strict=True):
        arrays.append(np.ndarray(shape, past.dtype, memory, offset))
        offset += arrays[-1].nbytes
    return tuple(arrays)


def _bind(decoder: Decoder, arrays: Iterable[Any]) -> dict[str, Any]:
    """Bind each array as both an input and an output, so that the model updates it in place."""
    bound: dict[str, Any] = {}
    for past, tensor in zip(decoder.pasts, map(on_host, arrays), strict=True):
        bound |= {past.input: tensor, past.output: InPlace(tensor)}
    return bound


def roomy_shapes(decoder: Decoder, capacity: int, rows: int = 1) -> Shapes:
    """Return a buffer's shapes. It has room for every token, so sliding windows drop none."""
    return tuple(
        (p.input, (rows, p.heads, max(capacity, p.window), p.width)) for p in decoder.pasts
    )


def exact_shapes(decoder: Decoder, length: int) -> Shapes:
    return tuple((p.input, (1, p.heads, p.window or length, p.width)) for p in decoder.pasts)
