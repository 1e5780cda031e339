"""A stream's results, from the end of each job until `Stream.poll` takes it.

This is part of the ledger, the host's state machine. Results are queued in the stream's epoch,
which is its life from one reset to the next.
"""

from collections import deque
from typing import Any

from ..._vocabulary.errors import LimitError, StateLostError
from .limits import Limits
from .states import Epoch, JobState, StreamState

_MOST_READ_BYTES = 64 << 20
"""Above this many unpolled bytes, results already read from their `Job` are discarded."""


def queue(epoch: Epoch, job: JobState) -> None:
    """Queue a job of a `keep="all"` stream when it is pushed, so that results keep that order."""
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
    """Count the bytes that an ended job of a `keep="all"` stream retains until it is polled."""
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
    """Make room for one more result in a `keep="all"` stream, or raise `LimitError`.

    Results that the caller has read from their `Job` may be discarded, so such a caller need not
    poll as well.
    """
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
    """Whether `poll` skips this job, because it was cancelled or the stream's state was lost.

    The stream itself reports a lost state, and stops doing so when it is reset.
    """
    return job.outcome == "cancelled" or type(job.value) is StateLostError


def _pop(stream: StreamState) -> tuple[JobState, Any]:
    job, _ = result = stream.epoch.results.popleft()
    stream.unpolled_bytes -= job.unpolled_bytes
    return result
