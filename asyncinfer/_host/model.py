"""`Model`, the caller's handle on one loaded model, and the ways to give it work.

Its methods check their options and copy inputs on the caller's thread. They then hand the work to
the ledger, the state machine that records every model, stream and job.
"""

import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, get_args

import numpy as np

from .._vocabulary import now_ms
from .._vocabulary.errors import ClosedError, InputError, UsageError
from .._vocabulary.limits import QUICK_MS
from .._vocabulary.plan import Plan, TensorSpec
from .._vocabulary.records import Status
from . import options
from .held import HeldOutputs, hold
from .intake import converters_of, make_job
from .job import Job
from .language.chat import Chat, ChatSettings
from .language.generator import Generator
from .language.states import CacheLimit, decoder_of
from .loops.signals import Loop, Signal, block_until, current_loop
from .loops.waiting import result_of
from .process.connection import Connection
from .state.states import Epoch, Keep, ModelState, StreamState
from .stream import Stream
from .values.holding import claim_of
from .values.inputs import size_of


class Model:
    """A model in a `Runtime`. It takes jobs from the moment `Runtime.load` returns it."""

    def __init__(self, connection: Connection, model: ModelState, keeps_alive: object) -> None:
        self._connection, self._ledger, self._model = connection, connection.ledger, model
        self._keeps_alive = keeps_alive
        self._plan: tuple[str | None, Plan | None] = None, None

    def __repr__(self) -> str:
        return f"<asyncinfer.Model {self._model.load.label}, {self.status.phase}>"

    @property
    def status(self) -> Status:
        """Phase and progress, for a loading screen."""
        return self._model.status

    @property
    def inputs(self) -> tuple[TensorSpec, ...] | None:
        """What the model takes; None until it has been read."""
        return signature.inputs if (signature := self._model.signature) else None

    @property
    def outputs(self) -> tuple[TensorSpec, ...] | None:
        """What the model gives; None until it has been read."""
        return signature.outputs if (signature := self._model.signature) else None

    @property
    def metadata(self) -> Mapping[str, str] | None:
        """The model's own key-value pairs, such as class names; None until it has been read."""
        return MappingProxyType(dict(s.metadata)) if (s := self._model.signature) else None

    @property
    def plan(self) -> Plan | None:
        """The newest plan; None until the input shapes are known and planned for."""
        text = self._model.plan
        if text is not self._plan[0]:
            self._plan = text, Plan.from_json(text) if text else None
        return self._plan[1]

    async def ready(self) -> None:
        """Wait until the model is loaded, and also planned if its input shapes are known.

        If the model has failed or has been unloaded, this raises the reason.
        """
        await until_ready(self._connection, self._model)

    def wait_ready(self, timeout: float | None = None) -> bool:
        """Like `ready`, but it blocks. Gives False after `timeout` seconds."""
        seconds = options.timeout(timeout)
        self._connection.apply(self._ledger.awaited, self._model)
        began_ms, is_settled = now_ms(), block_until(self._model.settled, seconds)
        self._connection.note_call(began_ms, now_ms())
        self._ledger.check(self._model)
        return is_settled

    async def infer(
        self, inputs: Any, *, priority: int = 0, deadline_ms: float | None = None
    ) -> Any:
        """Give the model's answer: an array if it has one output, and otherwise a dict by name.

        `inputs` is an array or a dict by name. When too much is pending this waits its turn, and
        copies the inputs only then. Cancelling it cancels the job.
        """
        connection, ledger, model = self._connection, self._ledger, self._model
        loop, nbytes = current_loop(), size_of(inputs)
        if ledger.limits.must_queue(nbytes):
            await self._take_turn(loop, nbytes)
        job = make_job(connection, model, model.converter, inputs, nbytes, priority, deadline_ms)
        try:
            connection.submit_and_watch(job, loop)
            # The model's last job was very short, and this loop reads the answer itself. So poll
            # for a moment, because going to sleep and waking again would take longer than the job.
            if model.is_quick and job.is_watched and len(ledger.sent) == 1:
                while now_ms() < job.copied_ms + QUICK_MS:
                    await loop.sleep(0)
                    if job.is_set or (connection.read() and job.is_set):
                        return result_of(job)
            await loop.until(job)
            model.is_quick = job.answer is not None and job.answer.compute_ms < QUICK_MS / 4
        except BaseException:
            connection.apply(ledger.cancel, job)
            raise
        finally:
            connection.after_waiting(job)
        return result_of(job)

    def submit(
        self,
        inputs: Any,
        *,
        priority: int = 0,
        tag: Any = None,
        deadline_ms: float | None = None,
        hold: bool = False,
    ) -> Job:
        """Copy the inputs and return at once. Safe from any thread.

        A higher priority starts at once. A job that can no longer end within `deadline_ms` from
        now is dropped. Inputs that do not fit raise `InputError` here once the model has been
        read, and fail the job before that. Raises `LimitError` if too much is pending.

        With `hold`, the outputs stay in the worker, and `Job.held` gives them to other jobs.
        """
        if not isinstance(hold, bool | np.bool):
            raise UsageError(f"hold is True or False, not {hold!r}; job.held(name) picks an output")
        connection, model, nbytes = self._connection, self._model, size_of(inputs)
        self._ledger.limits.check(nbytes)
        job = make_job(connection, model, model.converter, inputs, nbytes, priority, deadline_ms)
        job.keeps_alive = self._keeps_alive
        held = HeldOutputs(connection, job) if hold else None
        connection.apply(self._ledger.submit, job)
        return Job(connection, job, tag, held)

    def stream(
        self,
        *,
        priority: int = 0,
        state: Mapping[str, str] | None = None,
        deadline_ms: float | None = None,
        keep: Keep | None = None,
    ) -> Stream:
        """Make a stream of inputs that run one after another.

        Args:
            state: `{"output": "input"}` feeds each such output back to that input, in the worker.
            keep: With "newest", an input replaces one that has not started. With "all", each runs
                and gives a result. The default is "all" with `state`, and otherwise "newest".
        """
        routes = {} if state is None else options.routes(state)
        if keep is None:
            keep = "all" if routes else "newest"
        if not isinstance(keep, str) or keep not in get_args(Keep):
            raise UsageError(f"keep must be 'newest' or 'all', not {keep!r}")
        if deadline_ms is not None:
            deadline_ms = options.positive("deadline_ms", deadline_ms)
        epoch, priority = Epoch(self._ledger.next_number()), options.integer("priority", priority)
        stream = StreamState(self._model, epoch, keep, routes, priority, deadline_ms)
        if self._model.signature:
            converters_of(stream, self._connection.arena)
        self._connection.apply(self._ledger.add_stream, stream)
        return Stream(self._connection, stream, self._keeps_alive)

    def generator(
        self, *, inputs: Mapping[str, Any] | None = None, max_bytes: int | None = None
    ) -> Generator:
        """Start a conversation with a language model. Its cache stays in the worker.

        `inputs` has the decoder's further inputs, such as an encoder's output: arrays or `Held`s.
        A model that cannot generate raises `ModelError` here if it has been read already.
        Otherwise the error comes with the first reply.

        A reply is refused if the cache could grow past `max_bytes`, which by default is all of the
        runtime's `max_kv_cache_bytes`.
        """
        self._ledger.check(self._model)
        if not isinstance(inputs := {} if inputs is None else inputs, Mapping):
            raise InputError(f"inputs must be a dict by input name, not {type(inputs).__name__}")
        decoder_of(self._model, inputs)
        if max_bytes is None:
            limit = CacheLimit("max_kv_cache_bytes", self._connection.config.max_kv_cache_bytes)
        else:
            limit = CacheLimit("max_bytes", options.count("max_bytes", max_bytes))
        connection, keeps_alive = self._connection, self._keeps_alive
        given = {
            name: claim_of(hold(connection, value, keeps_alive), connection.arena)
            for name, value in inputs.items()
        }
        return Generator(connection, self._model, limit, given, keeps_alive)

    def chat(
        self,
        *,
        system: str | None = None,
        messages: Iterable[Mapping[str, str]] = (),
        tokenizer: str | os.PathLike[str] | None = None,
        max_context: int | None = None,
    ) -> Chat:
        """Start a conversation in text. It needs the extra `chat`.

        The worker starts to read the system prompt at once. If the tokenizer cannot be used, the
        first reply fails and says why.

        Args:
            messages: A saved `Chat.messages` to go on from. `system` replaces its system prompt.
            tokenizer: A folder with Hugging Face's tokenizer files. By default, the model's own.
            max_context: The most tokens that the model sees. Older turns are dropped to fit.
        """
        self._ledger.check(self._model)
        settings = ChatSettings(
            None if tokenizer is None else options.path("tokenizer", tokenizer),
            None if max_context is None else options.count("max_context", max_context),
        )
        connection = self._connection
        limit = CacheLimit("max_kv_cache_bytes", connection.config.max_kv_cache_bytes)
        return Chat(connection, self._model, limit, self._keeps_alive, settings, system, messages)

    def unload(self) -> None:
        """Cancel the model's jobs and free its memory. Returns at once."""
        if not self._ledger.error:
            error = ClosedError(f"{self._model.load.label} has been unloaded")
            self._connection.apply(self._ledger.retire, self._model, error)

    async def _take_turn(self, loop: Loop, nbytes: int) -> None:
        """Wait until the limits on pending work have room for a job of `nbytes`."""
        apply, limits, turn = self._connection.apply, self._ledger.limits, Signal()
        self._ledger.check(self._model)
        try:
            while not apply(limits.take_turn, turn, nbytes):
                await loop.until(turn)
        finally:
            apply(limits.leave, turn)


async def until_ready(connection: Connection, model: ModelState) -> None:
    connection.apply(connection.ledger.awaited, model)
    await current_loop().until(model.settled)
    connection.ledger.check(model)


def behind_model(model: Model) -> ModelState:
    return model._model
