"""The part of the ledger that holds a stream's results until they are polled."""

from collections import deque
from typing import Any

from ..._vocabulary.errors import LimitError, StateLostError
from .limits import Limits
from .states import Epoch, JobState, StreamState

_MOST_READ_BYTES = 64 << 20
"""Of results that are kept for `poll`, although they have been read from their jobs."""


def queue(epoch: Epoch, job: JobState) -> None:
    """For a stream that keeps all, as soon as a job is pushed."""
    if not (epoch.results and epoch.results[-1][0] is job):
        epoch.results.append((job, job.handle))


def keep_newest(epoch: Epoch, job: JobState) -> None:
    """Keep the first failure, which a later success must not hide, and the newest success."""
    results = [*epoch.results, (job, job.handle)]
    if len(results) > 1:
        failed = [result for result in results if result[0].outcome == "failed"]
        done = [result for result in results if result[0].outcome == "done"]
        results = failed[:1] + done[-1:]
    epoch.results = deque(results)


def weigh(stream: StreamState, job: JobState) -> None:
    """Count what a job of a stream that keeps all goes on holding, now that it has ended."""
    outputs = job.answer.outputs.values() if job.answer else ()
    nbytes = job.inputs.nbytes + sum(getattr(packed.data, "size", 0) for packed in outputs)
    if job.origin and job.origin.source is not None:
        nbytes += job.origin.source.nbytes
    stream.unpolled_bytes += nbytes - job.unpolled_bytes
    job.unpolled_bytes = nbytes


def take(stream: StreamState) -> tuple[JobState, Any] | None:
    while stream.has_result:
        if not _is_void((result := _pop(stream))[0]):
            return result
    return None


def make_way(stream: StreamState, limits: Limits) -> None:
    """A caller that takes results from the jobs themselves need not poll as well."""
    while stream.has_result:
        results, nbytes = stream.epoch.results, stream.unpolled_bytes
        oldest = results[0][0]
        is_full = len(results) >= limits.max_jobs or nbytes > limits.max_bytes
        if _is_void(oldest) or (oldest.is_collected and (is_full or nbytes > _MOST_READ_BYTES)):
            _pop(stream)
        elif is_full:
            raise LimitError(
                f"the stream holds {len(results)} results that have not been polled, with "
                f"{nbytes:,} bytes; the limits are max_pending={limits.max_jobs} and "
                f"max_pending_bytes={limits.max_bytes:,}. Poll them, or pass keep='newest'"
            )
        else:
            return


def _is_void(job: JobState) -> bool:
    """Nothing is to be polled. The stream itself reports a lost state, and only until its reset."""
    return job.outcome == "cancelled" or type(job.value) is StateLostError


def _pop(stream: StreamState) -> tuple[JobState, Any]:
    job, _ = result = stream.epoch.results.popleft()
    stream.unpolled_bytes -= job.unpolled_bytes
    return result
