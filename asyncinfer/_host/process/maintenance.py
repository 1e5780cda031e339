"""The maintenance thread, which does the slow work that no caller should have to wait for.

It writes models that were given as bytes to files, converts inputs that came before their model was
read, unpacks bulky results, and prepares and frees pages of shared memory. It also runs the tasks
that finalisers queue, since a finaliser may interrupt any code.
"""

import math
import os
import queue
import threading
from contextlib import suppress
from typing import cast

from ..._transport import greenlets, leases
from ..._vocabulary.errors import ClosedError, Error, InputError, ModelError, WorkerError
from ..._vocabulary.plan import Shape
from ..intake import converters_of
from ..state.states import JobState, ModelState
from ..values.converter import Converter
from .connection import Connection

_TICK_S = 0.25


class Maintenance:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._ledger, self._is_over = connection, connection.ledger, False
        self._thread = threading.Thread(
            target=self._run, name="asyncinfer maintenance", daemon=True
        )

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def finish(self) -> None:
        """Run the tasks that are already queued, and wait for the thread to end."""
        self.start()
        self._connection.tasks.put(lambda: setattr(self, "_is_over", True))
        self._thread.join()

    def _run(self) -> None:
        connection = self._connection
        while not self._is_over:
            try:
                self._step()
            except BaseException as error:
                # Memory may have run out, or Ctrl-C may have been raised here if this thread is a
                # greenlet. Shut the runtime, or its jobs would wait for ever.
                connection.apply(
                    self._ledger.shut, WorkerError(f"the host's runtime failed: {error!r}")
                )
                connection.bell.ring()

    def _step(self) -> None:
        connection = self._connection
        try:
            task = connection.tasks.get(timeout=_TICK_S)
        except queue.Empty:
            task = None
        if connection.is_forked:
            greenlets.halt()
        connection.lateness.keep_up()
        if task:
            task()
        elif not self._ledger.error:
            for model in list(self._ledger.models.values()):
                self._write(model)
                self._convert_backlog(model)
            leases.release_after_forks()
            with suppress(ClosedError):
                connection.arena.prepare()
                connection.arena.trim()

    def _write(self, model: ModelState) -> None:
        if (content := model.content) is None:
            return
        try:
            os.makedirs(os.path.dirname(model.load.path), 0o700, exist_ok=True)
            with open(model.load.path, "xb") as file:
                file.write(content)
        except OSError as error:
            problem = ModelError(f"cannot store {model.load.label}: {error}")
            self._connection.apply(self._ledger.retire, model, problem)
        if not self._connection.apply(self._ledger.written, model):
            with suppress(OSError):
                os.remove(model.load.path)

    def _convert_backlog(self, model: ModelState) -> None:
        """Check and convert the example and the jobs that came before the model was read."""
        apply, ledger, arena = self._connection.apply, self._ledger, self._connection.arena
        if model.signature is None or not model.has_unchecked:
            return
        converter = model.converter or Converter(model.signature.inputs, arena)
        for spec in model.signature.inputs if model.converter is None else ():
            if spec.is_static and spec.dtype == "float32" and not spec.optional:
                arena.expect(4 * math.prod(cast(Shape, spec.shape)))
        if (example := model.example) and example.feeds is None:
            try:
                apply(ledger.converted_example, model, converter.finish(example))
            except InputError as error:
                apply(ledger.retire, model, InputError(f"the example does not fit: {error}"))
        while jobs := apply(ledger.unchecked, model, converter):
            for job in jobs:
                try:
                    apply(
                        ledger.converted,
                        job,
                        self._converter_for(job, converter).finish(job.inputs),
                    )
                except Exception as error:  # This thread must outlive whatever an input does.
                    apply(
                        ledger.end,
                        job,
                        error if isinstance(error, Error) else InputError(repr(error)),
                    )

    def _converter_for(self, job: JobState, plain: Converter) -> Converter:
        """Give the converter for a job's inputs. For a stream, convert its initial state first."""
        if job.stream is None:
            return plain
        pushed, of_state = converters_of(job.stream, self._connection.arena)
        if (epoch := job.epoch) and (given := epoch.initial) and given.feeds is None:
            initial = None
            try:
                initial = of_state.finish(given)
            finally:
                self._connection.apply(self._ledger.converted_initial, epoch, initial)
        return pushed
