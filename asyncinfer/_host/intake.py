"""Turning a caller's inputs into a job for the ledger, the host's state machine.

The inputs are checked and copied here, on the caller's thread. The ledger's lock is not held
meanwhile, so a large copy holds up no other thread.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._transport.memory import Arena
from .._vocabulary import now_ms
from .._vocabulary.errors import UsageError
from . import options
from .job import Job
from .process.connection import Connection
from .state.states import Epoch, JobState, ModelState, Origin, StreamState
from .values.converter import Converter
from .values.inputs import size_of, unchecked


def make_job(
    connection: Connection,
    model: ModelState,
    converter: Converter | None,
    given: Any,
    nbytes: int,
    priority: int,
    deadline_ms: float | None,
) -> JobState:
    """Copy the inputs into a new job. Without a `converter`, they are checked later."""
    connection.ledger.check(model)
    if type(priority) is not int or abs(priority) >> 63:
        priority = options.integer("priority", priority)
    if deadline_ms is not None:
        deadline_ms = options.positive("deadline_ms", deadline_ms)
    began_ms, arena = now_ms(), connection.arena
    inputs = converter.convert(given, nbytes) if converter else unchecked(given, nbytes, arena)
    job = JobState(model, inputs, priority, connection.frame, began_ms)
    job.copied_ms = now_ms()
    if connection.drawer:
        connection.note_call(began_ms, job.copied_ms)
    if deadline_ms is not None:
        job.deadline_ms = began_ms + deadline_ms
    if connection.recorder.is_on:
        connection.recorder.note("copies", "copy inputs", began_ms, job.copied_ms)
    return job


def push(
    connection: Connection,
    stream: StreamState,
    keeps_alive: object,
    given: Any,
    tag: Any,
    origin: Origin | None = None,
    epoch: Epoch | None = None,
) -> Job:
    """Copy the inputs into a new job, and add the job to the stream.

    `origin` and `epoch` are for an input that was captured before this call. `origin` says where
    and when. `epoch` is the stream's life between resets at that time, so that a later reset
    cancels the input.
    """
    ledger, model = connection.ledger, stream.model
    pushed, of_state = converters_of(stream, connection.arena) if model.converter else (None, None)
    nbytes, initial = size_of(given), None
    if stream.keep == "all" or not stream.epoch.unsent:
        ledger.limits.check(nbytes)
    names = stream.routes.values() if stream.routes and isinstance(given, Mapping) else ()
    if state := {name: given[name] for name in names if name in given}:
        given = {name: value for name, value in given.items() if name not in state}
        initial = of_state.convert(state, 0) if of_state else unchecked(state, 0, connection.arena)
    job = make_job(connection, model, pushed, given, nbytes, stream.priority, stream.deadline_ms)
    if origin:
        job.origin, job.began_ms, job.frame = origin, origin.taken_ms, origin.frame
        job.is_replaceable = not origin.is_awaited
    job.stream, job.keeps_alive = stream, keeps_alive
    job.handle = handle = Job(connection, job, tag)
    connection.apply(ledger.push, job, initial, epoch)
    return handle


def converters_of(stream: StreamState, arena: Arena) -> tuple[Converter, Converter]:
    """Give the stream's two converters: for pushed inputs, and for the initial state.

    The model must have been read. Raises `UsageError` if `state=` names a tensor that the model
    lacks.
    """
    if stream.converters is None:
        signature, routes = stream.model.signature, stream.routes
        assert signature is not None
        for role, names, specs in (
            ("output", routes.keys(), signature.outputs),
            ("input", routes.values(), signature.inputs),
        ):
            known = [spec.name for spec in specs]
            if unknown := [name for name in names if name not in known]:
                raise UsageError(
                    f"state maps outputs to inputs, but {unknown[0]!r} is no {role}; "
                    f"the model's {role}s are {known}"
                )
        pushed = [spec for spec in signature.inputs if spec.name not in routes.values()]
        state = [replace(spec, optional=True) for spec in signature.inputs if spec not in pushed]
        stream.converters = Converter(pushed, arena), Converter(state, arena)
    return stream.converters
