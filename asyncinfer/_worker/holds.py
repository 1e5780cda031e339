"""Held tensors, which stay in the worker so that later jobs can use them as inputs.

The held outputs of one job are kept together on a `Shelf`. `Holds` has the shelves, and keeps all
held tensors within one limit on their memory.
"""

import weakref
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from .._devices.stage import OrtValue, Uploaded, shape_of, type_of
from .._vocabulary.errors import Error, LimitError
from .._vocabulary.limits import held_limit_message
from .._vocabulary.plan import Feeds


class HeldTensor:
    """A tensor that counts against the memory limit while a shelf or a job refers to it."""

    def __init__(self, value: Any) -> None:
        self.value, self.dtype, self.shape = value, type_of(value), shape_of(value)
        self.nbytes = _bytes_of(value)


class Shelf:
    """The held outputs of one job. It exists before they do, so other jobs can wait for them."""

    tensors: dict[str, HeldTensor] | None = None
    """None until the job has finished."""
    error: Error | None = None
    is_abandoned = False
    """The host has dropped both the job and its outputs."""

    def __init__(self, job: int, label: str, outputs: list[str]) -> None:
        self.job, self.label, self.outputs = job, label, outputs
        self.wanted: Collection[str] = outputs
        """The outputs that the host may still give to later jobs."""
        self.waiters: dict[Any, None] = {}

    def keep_only(self, names: list[str]) -> None:
        self.wanted = names
        if self.tensors:
            self.tensors = {name: tensor for name, tensor in self.tensors.items() if name in names}


class Holds:
    def __init__(self, max_bytes: int) -> None:
        self.shelves: dict[int, Shelf] = {}
        """The shelves, by the number that the host chose when it submitted the job."""
        self._max_bytes, self._bytes = max_bytes, 0
        self._freed: deque[int] = deque()
        """The sizes of freed tensors that have yet to be subtracted from the total.

        Any thread may drop the last reference to a tensor, but only the controller changes the
        total.
        """

    @property
    def nbytes(self) -> int:
        while self._freed:
            self._bytes -= self._freed.popleft()
        return self._bytes

    def admit(self, values: Feeds) -> dict[str, HeldTensor]:
        """Count these tensors against the limit. Raises `LimitError` unless they all fit."""
        tensors = {name: HeldTensor(value) for name, value in values.items()}
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self.nbytes + nbytes > self._max_bytes:
            raise LimitError(held_limit_message(nbytes, self._bytes, self._max_bytes))
        self._bytes += nbytes
        for tensor in tensors.values():
            weakref.finalize(tensor, self._freed.append, tensor.nbytes)
        return tensors


def _bytes_of(value: Any) -> int:
    if type(value) is OrtValue:
        return int(value.tensor_size_in_bytes())
    if type(value) is list:
        return sum(map(_bytes_of, value))
    value = value.array if type(value) is Uploaded else value
    if type(value) is np.ndarray and value.dtype.hasobject:
        return int(value.nbytes + sum(map(len, value.flat)))
    return getattr(value, "nbytes", 0)
