"""Held tensors, which stay in the worker or on its GPU from one job to the next.

A chain of models can then pass tensors along without copying them to the host and back. Each `Held`
has a claim, a reference that keeps its tensor alive in the worker. `values/holding.py` tracks the
claims.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._transport import tensors
from .._transport.leases import release_with
from .._vocabulary import now_ms
from .._vocabulary.errors import InputError, LimitError, UnfinishedError
from .._vocabulary.limits import held_limit_message
from .._vocabulary.messages import NO_MODEL, Block, Load
from .._vocabulary.plan import ONLY_OUTPUT, Signature, TensorSpec, output_named
from .._vocabulary.settings import DEFAULTS
from .loops.waiting import block_for, wait_for
from .process.connection import Connection
from .state.states import JobState, ModelState
from .values.holding import ANY_OUTPUT, Claim, Claimant, claim_of
from .values.inputs import Inputs, as_array, size_of

_TRANSFER_MODEL = ModelState(
    Load(NO_MODEL, "", "runtime.hold", 0, None, None, DEFAULTS, False), None, None
)
"""A stand-in model whose output is its input.

Sending a tensor to the worker, or fetching one, is a job of this model. So the ledger (the host's
state machine) needs no separate rules for such transfers.
"""
_TRANSFER_MODEL.gives_array = True
_TRANSFER_MODEL.signature = Signature((), (TensorSpec(ONLY_OUTPUT, "tensor", None),))


class Held(Claimant):
    """A tensor that stays in the worker. Pass it in place of an input array, any number of times.

    Any thread may use it. The tensor is freed when you call `release` or drop this object.
    """

    def __init__(self, connection: Connection, claim: Claim, keeps_alive: object) -> None:
        self._connection, self._claim, self._keeps_alive = connection, claim, keeps_alive

    def __repr__(self) -> str:
        return "<asyncinfer.Held>" if self._claim else "<asyncinfer.Held, released>"

    def wait(self, timeout: float | None = None) -> Any:
        """Block for up to `timeout` seconds, then give a copy of the tensor."""
        with self._fetching() as job:
            try:
                return block_for(self._connection, job, timeout)
            except UnfinishedError:
                raise UnfinishedError(f"the tensor did not come within {timeout} s") from None

    def __await__(self) -> Generator[Any, None, Any]:
        """Wait for a copy of the tensor."""
        with self._fetching() as job:
            return (yield from wait_for(self._connection, job).__await__())

    def release(self) -> None:
        """Free the tensor, as soon as the jobs and generators that were given it have ended."""
        self._claim = None

    @contextmanager
    def _fetching(self) -> Iterator[JobState]:
        """Submit a job that copies the tensor back, and cancel it if the caller stops waiting."""
        connection = self._connection
        claim = claim_of(self, connection.arena)
        inputs = Inputs(0, {ONLY_OUTPUT: claim.packed}, {}, claims=[claim])
        job = JobState(_TRANSFER_MODEL, inputs, 0, None, now_ms())
        try:
            connection.apply(connection.ledger.submit, job, True)
            yield job
        finally:
            connection.apply(connection.ledger.cancel, job)


class HeldOutputs:
    """The held outputs of one job.

    Each stays alive as long as this object, unless it is released.
    """

    def __init__(self, connection: Connection, job: JobState) -> None:
        job.hold = connection.new_hold()
        self._connection, self._model, self._keeps_alive = connection, job.model, job.keeps_alive
        self._claim, self._given = connection.claim(job.hold, ANY_OUTPUT), dict[str, Held]()

    def get(self, name: str | None) -> Held:
        if not isinstance(name := ONLY_OUTPUT if name is None else name, str):
            raise InputError(f"held() takes the name of an output, not {name!r}")
        if self._model.signature:
            names = self._model.output_names
            name = output_named(name, names, self._model.load.label)
            name = ONLY_OUTPUT if len(names) == 1 and name not in self._given else name
        with self._connection.lock:
            if name not in self._given:
                claim = self._connection.claim(self._claim.hold, name)
                self._given[name] = Held(self._connection, claim, self._keeps_alive)
        return self._given[name]

    def as_result(self) -> Held | dict[str, Held]:
        if self._model.gives_array:
            return self.get(None)
        return {name: self.get(name) for name in self._model.output_names}


def hold(connection: Connection, value: Any, keeps_alive: object) -> Held:
    """Send a constant to the worker."""
    arena, ledger, most_bytes = (
        connection.arena,
        connection.ledger,
        connection.config.max_held_bytes,
    )
    ledger.check()
    if isinstance(value, Held):
        return Held(connection, claim_of(value, arena), keeps_alive)
    if (nbytes := size_of(value)) > most_bytes:
        raise LimitError(held_limit_message(nbytes, 0, most_bytes))
    if (array := as_array(value)).dtype.kind not in "biuf":
        raise InputError(f"only an array of real numbers can be held, not {_kind(value, array)}")
    ledger.limits.check(nbytes)
    packed, owner = tensors.pack(np.asarray(array), arena), None
    if type(packed.data) is Block:
        release_with(owner := arena.bytes_of(packed.data), arena.free, packed.data)
    job = JobState(_TRANSFER_MODEL, Inputs(nbytes, {ONLY_OUTPUT: packed}, owner), 0, None, now_ms())
    job.hold = connection.new_hold()
    held = Held(connection, connection.claim(job.hold, ONLY_OUTPUT), keeps_alive)
    connection.apply(ledger.submit, job)
    return held


def _kind(value: Any, array: Any) -> str:
    return f"a {type(value).__name__}" if array.dtype.hasobject else f"one of {array.dtype.name}"
