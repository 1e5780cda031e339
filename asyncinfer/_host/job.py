"""`Job`, the caller's handle on one request for a model's answer.

The job's state is kept in a separate record, a `JobState`. Cancelling goes through the ledger, the
host's state machine, which alone changes the job's phase.
"""

import functools
import inspect
from collections.abc import Callable, Generator, Mapping
from numbers import Integral
from typing import Any, Literal, NoReturn, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._pictures.coordinates import to_source, unpad
from .._pictures.fitting import Layout, Placement
from .._pictures.recipe import one_of
from .._vocabulary.errors import UnfinishedError, UsageError
from .._vocabulary.records import Timing
from .held import Held, HeldOutputs
from .loops import callbacks
from .loops.waiting import block_for, result_of, wait_for
from .process.connection import Connection
from .state.states import WITHDRAWN, Ending, JobState


class Job:
    """A request that ends exactly once: done, dropped, cancelled or failed.

    Any thread may use it. Its result belongs to the caller, and outlives the runtime.
    """

    tag: Any
    """Whatever was passed with the inputs."""
    frame: int | None
    """The frame in which the input was taken, counted from 0; None before any frame mark."""

    def __init__(
        self, connection: Connection, job: JobState, tag: Any, held: HeldOutputs | None = None
    ) -> None:
        self._connection, self._job, self._held = connection, job, held
        self.tag, self.frame = tag, job.frame

    def __repr__(self) -> str:
        return f"<asyncinfer.Job {self.state}, frame={self.frame}, tag={self.tag!r}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Job is no input; give its result, or with hold=True its held()")

    @property
    def state(self) -> Literal["pending"] | Ending:
        return self._job.outcome if self._job.phase >= WITHDRAWN else "pending"

    def done(self) -> bool:
        """Whether the job has ended, in whatever way."""
        return self._job.phase >= WITHDRAWN

    def result(self) -> Any:
        """Give the outputs, or raise the error that ended the job. Never waits.

        Raises `UnfinishedError` if the job is still pending.
        """
        return self._as_result(result_of(self._job))

    def cancel(self) -> bool:
        """Cancel the job, and say whether this call ended it. Its remaining slices never start.

        A job that may already have advanced a stream's state cannot be cancelled on its own:
        use `Stream.reset`.
        """
        return bool(self._connection.apply(self._connection.ledger.cancel, self._job))

    def wait(self, timeout: float | None = None) -> Any:
        """Block for up to `timeout` seconds, then give the result. For scripts and threads.

        Raises `UnfinishedError` if the time runs out, and the job then goes on.
        """
        return self._as_result(block_for(self._connection, self._job, timeout))

    def __await__(self) -> Generator[Any, None, Any]:
        """Wait for the result. Cancelling the wait leaves the job running; `cancel` ends it."""
        return self._as_result((yield from wait_for(self._connection, self._job).__await__()))

    def held(self, name: str | None = None) -> Held:
        """Give an output of a job with `hold=True` at once, for other jobs to take as an input.

        The name may be left out if the model has one output.
        """
        if self._held is None:
            raise UsageError("only a job that was submitted with hold=True has held outputs")
        return self._held.get(name)

    def add_done_callback(self, callback: Callable[[Job], object]) -> None:
        """Call `callback(job)` on a thread of the runtime when the job ends.

        If the job has already ended, the callback is called at once on this thread. Callbacks start
        in the order in which jobs end, and run one at a time unless one takes long. An exception
        from a callback goes to `sys.excepthook`.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise UsageError(f"a done-callback must be a plain function, not {callback!r}")
        call = functools.partial(callback, self)
        if self.done() or self._connection.apply(self._connection.ledger.on_end, self._job, call):
            callbacks.call(call)

    @property
    def inputs(self) -> dict[str, Any]:
        """What the model was given, by input name, read-only. Held inputs are left out."""
        if self._job.inputs.feeds is None:
            raise UnfinishedError("the inputs are not known until the model has accepted them")
        return self._job.inputs.values()

    @property
    def timing(self) -> Timing | None:
        """Where the time went. None while pending, if cancelled, or if it never began to run."""
        job, answer = self._job, self._job.answer
        if answer is None or not answer.started_ms:
            return None
        gpu_wait_ms = job.origin.gpu_wait_ms if job.origin else 0.0
        total_ms = job.ended_ms - job.began_ms
        taking_ms = job.copied_ms - job.began_ms - gpu_wait_ms
        transfer_ms = taking_ms + answer.copy_ms + job.ended_ms - answer.finished_ms
        rest_ms = max(0.0, total_ms - gpu_wait_ms - transfer_ms - answer.compute_ms)
        # A batch may have begun to wait before this job joined it.
        core_wait_ms = min(answer.core_wait_ms, rest_ms)
        gap_wait_ms = min(answer.gap_wait_ms, rest_ms - core_wait_ms)
        return Timing(
            gpu_wait_ms=gpu_wait_ms,
            transfer_ms=transfer_ms,
            queue_ms=rest_ms - core_wait_ms - gap_wait_ms,
            gap_wait_ms=gap_wait_ms,
            core_wait_ms=core_wait_ms,
            compute_ms=answer.compute_ms,
            total_ms=total_ms,
            start_ms=answer.started_ms - job.began_ms,
            slices=answer.slices,
            batch=answer.batch,
        )

    @property
    def source(self) -> NDArray[np.uint8]:
        """The whole captured frame, as RGBA from the top row down, for a second stage to crop."""
        origin = self._job.origin
        if origin is None or origin.source is None:
            raise UsageError("only a job from a Capture with keep_source=True has its source")
        return origin.source

    def to_source(self, coordinates: ArrayLike) -> NDArray[np.float64]:
        """Map model pixels to those of the picture or frame, both counted from the top left.

        The last axis holds x, y pairs: 2 numbers for a point, 4 for the corners of a box. For a
        batch of pictures, the first axis runs over them.
        """
        return to_source(self._placements(), coordinates)

    def unpad(
        self, output: ArrayLike, index: int | None = None, *, layout: Layout | None = None
    ) -> tuple[NDArray[Any], tuple[int, int, int, int]]:
        """Cut the bars off a mask, a depth map or a picture that the model made, of any resolution.

        Gives a view of the output, and the x, y, width and height of the source that it covers.

        Args:
            index: For a batch of pictures, the one whose output this is.
            layout: "nchw" or "nhwc", if the shape does not show whether channels come last.
        """
        one_of("layout", layout, (None, *get_args(Layout)))
        placements = self._placements()
        if index is None and len(placements) == 1:
            index = 0
        if not isinstance(index, Integral) or not 0 <= index < len(placements):
            raise UsageError(
                f"index must be from 0 to {len(placements) - 1}, not {index!r}; "
                "for a batch of pictures, call unpad(outputs[i], i) for each"
            )
        if isinstance(output, Mapping):
            raise UsageError(f"unpad takes one output, so pick one of {list(output)}")
        view, (x, y, width, height) = unpad(placements[index], np.asarray(output), layout)
        return view, (x, y, width, height)

    def _placements(self) -> list[Placement]:
        job = self._job
        if job.origin:
            return [job.origin.placement]
        if job.inputs.feeds is None:
            raise UnfinishedError(
                "where a picture lands is not known until the model has been read"
            )
        if not (placements := job.inputs.placements):
            raise UsageError("only a job of a Picture or of a Capture has a source")
        if any(other != placements[0] for other in placements):
            raise UsageError("this job's inputs are pictures that land in different places")
        return placements[0]

    def _as_result(self, value: Any) -> Any:
        return self._held.as_result() if self._held else value


def behind_job(job: Job) -> tuple[Connection, JobState]:
    """Give the private state behind a `Job`, for use elsewhere in this package."""
    return job._connection, job._job
