"""Why frames were late.

`_Delays` works out where each frame's time went. `_suspects` then lists the possible causes in
order, and a late frame goes to the first one that fits it. Direct evidence comes first, such as the
time that the render thread waited for a core. A mere correlation comes last, and a frame that
nothing fits is reported as unexplained.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .evidence import Cause, Column, Evidence, Finding, Mask, typical
from .lateness import Beat

_LEAST_LOST_SHARE, _LEAST_LOST_MS = 0.01, 60.0
"""A cause is reported only if its late frames lost both this share of the time and this many ms."""
_WEIGHT = 10
"""Losing a tenth of the time to late frames is as bad as getting no results."""
_LEAST_CONTROLS = 5
"""Comparing frames with and without inference needs at least this many frames to go by."""
_MOST_SLOWDOWN = 2.0
"""The most that sharing caches with inference slows a frame. More is put down to the game."""
_FROZEN_PERIODS = 4
"""A stall of this many periods is a freeze. A swap that misses a refresh or two waits less."""
_LEAST_CORES = 0.25
"""A program or group of threads that uses fewer cores than this is not blamed for a wait."""
_MOST_IN_CALLS = 0.5
"""A loop that spends more of its time in calls of ours is held up by them."""

_IN_CALLS = "waiting for a job or a model, or copying a large input"
_DO_NOT_WAIT = (
    "In place of waiting, check poll() once a frame. Push large inputs from another thread."
)
_LESS_INFERENCE = "Give inference less with budget_ms= or threads=, or use a smaller model."


class _Suspect(NamedTuple):
    cause: Cause | None
    fits: Mask
    what: str
    remedy: str


def late_frame_findings(evidence: Evidence, beat: Beat) -> Iterator[Finding]:
    intervals_ms = evidence.frames.interval_ms
    unexplained, total_ms = intervals_ms > beat.late_ms, intervals_ms.sum()
    # A loop that waits in every frame is slow, but its learnt period makes no frame late.
    in_calls_ms = _time_in(evidence.calls, evidence.frames.began_ms, intervals_ms)
    if (share := float(in_calls_ms[~unexplained].sum() / total_ms)) > _MOST_IN_CALLS:
        what = f"The render thread spent {share:.0%} of its time {_IN_CALLS}."
        rate = 1000 * len(intervals_ms) / total_ms
        summary = f"but waiting for inference keeps the loop to {rate:.0f} frames a second"
        yield Finding("inference", _WEIGHT * share, what, _DO_NOT_WAIT, summary)
    if not unexplained.any():
        return
    for cause, fits, what, remedy in _suspects(evidence, beat, in_calls_ms, unexplained):
        chosen = unexplained & fits
        unexplained &= ~fits
        lost_ms = (intervals_ms[chosen] - beat.period_ms).sum()
        if lost_ms >= max(_LEAST_LOST_MS, _LEAST_LOST_SHARE * total_ms):
            count, worst_ms = np.count_nonzero(chosen), intervals_ms[chosen].max()
            which = f"{count} late frames of up to" if count > 1 else "one frame of"
            sentence = f"In {which} {worst_ms:.0f} ms, {what}."
            yield Finding(cause, float(_WEIGHT * lost_ms / total_ms), sentence, remedy)


class _Delays:
    """Where each frame's time went, as arrays with an item for each frame."""

    def __init__(self, evidence: Evidence) -> None:
        frames, samples = evidence.frames, evidence.samples
        ended_ms = frames.began_ms + frames.interval_ms
        first = np.searchsorted(samples.ended_ms, frames.began_ms)
        stop = np.minimum(np.searchsorted(samples.ended_ms, ended_ms) + 1, len(samples.ended_ms))

        def during(values: Column | Mask) -> Column:
            """The sum over the samples that overlap each frame."""
            totals = np.concatenate([[0], np.cumsum(values, dtype=float)])
            return np.asarray(totals[stop] - totals[first])

        self.has_inference = during(samples.is_computing) > 0
        self.may_await_gpu = self.has_inference & evidence.is_on_gpu
        self.shares_cpu = during(samples.is_computing & (samples.overlaps > 0)) > 0
        self.shares_cpu &= not evidence.is_on_gpu

        # A sample spans several frames, and the render thread may wait a little for a core in each.
        # Take off part of the usual wait, so that it is not all charged to one frame.
        unusual_ms = np.maximum(0, samples.core_wait_ms - typical(samples.core_wait_ms) / 2)
        self.core_wait_ms = during(unusual_ms).clip(0, abs(frames.interval_ms - frames.thread_ms))
        count = np.maximum(1, stop - first)
        self.others_cores = during(samples.others_cores) / count
        self.our_cores = during(samples.our_cores) / count * self.has_inference
        self.hosts_cores = (frames.process_ms - frames.thread_ms) / frames.interval_ms.clip(1e-3)
        """How many cores the host's threads used, apart from the render thread."""

        # Time between the marks counts as the frame's own work, even if the thread was blocked. But
        # if it may have been waiting for the swap or a busy GPU, only its processor time counts.
        encloses_swap = typical(frames.span_ms) > 0.9 * typical(frames.interval_ms)
        own_ms = np.where(self.may_await_gpu | encloses_swap, 0, frames.span_ms - self.core_wait_ms)
        self.work_ms = np.maximum(frames.thread_ms, own_ms)
        self.slowdown = _slowdown(frames.thread_ms, self.shares_cpu)
        self.slowed_ms = frames.thread_ms * self.shares_cpu * (1 - 1 / (self.slowdown or 1))


def _suspects(
    evidence: Evidence, beat: Beat, in_calls_ms: Column, unexplained: Mask
) -> Iterator[_Suspect]:
    """Yield the possible causes, each with the frames that it fits, in the order of blame.

    Between yields, the caller clears the frames just explained from `unexplained`.
    """
    frames, delays, period_ms = evidence.frames, _Delays(evidence), beat.period_ms
    lost_ms = frames.interval_ms - period_ms

    was_decisive = (frames.span_ms > period_ms) & (frames.span_ms - in_calls_ms <= period_ms)
    yield _Suspect(
        "inference",
        was_decisive | (in_calls_ms > lost_ms / 2),
        f"the render thread was {_IN_CALLS}",
        _DO_NOT_WAIT,
    )

    # A wait explains a frame if it took up half of the frame's slack, or of the time that was lost.
    least_ms = np.maximum(period_ms - frames.thread_ms, lost_ms - period_ms).clip(2) / 2
    has_waited, waited = delays.core_wait_ms >= least_ms, "the render thread waited for a core"
    is_blocked = (frames.thread_ms < period_ms) & ~has_waited & ~delays.may_await_gpu
    yield _Suspect(
        "own frames",
        is_blocked & (delays.hosts_cores > 2 * _LEAST_CORES),
        "the render thread was blocked while other threads of your process were computing",
        "Move Python work that holds the GIL to a process. A software renderer looks the same.",
    )

    # A loop that spins until its next frame is due uses all of its period even when it is on time.
    spins = typical(frames.thread_ms) > 0.9 * typical(frames.interval_ms)
    is_overlong = delays.work_ms > (beat.late_ms if spins else period_ms)
    is_own = is_overlong & (delays.work_ms - delays.slowed_ms > period_ms) & unexplained
    remedy = "Profile it, and look for garbage collection, sleeps and reads from the disk."
    is_narrow = typical(delays.work_ms[is_own]) < 1.5 * period_ms
    if is_narrow and delays.slowdown is None and delays.shares_cpu[is_own].any():
        remedy += " Inference never paused, so there is no telling whether it slowed them."
    yield _Suspect("own frames", is_own, f"your own code took over {period_ms:.1f} ms", remedy)

    others, ours, hosts = delays.others_cores, delays.our_cores, delays.hosts_cores
    yield _Suspect(
        "other programs",
        has_waited & (others > np.maximum(ours, hosts).clip(_LEAST_CORES)),
        f"{waited} while other programs used {typical(others[unexplained]):.1f} cores",
        "Close those programs, or lower their priority.",
    )
    yield _Suspect(
        "own frames",
        has_waited & (hosts > ours.clip(_LEAST_CORES)),
        f"{waited} behind other threads of your own process",
        "Use fewer threads, or lower their priority. A software renderer's threads count too.",
    )
    yield _Suspect(
        "inference",
        has_waited & delays.has_inference,
        f"{waited} beside inference",
        _LESS_INFERENCE,
    )

    slower = (delays.slowdown or 1) - 1
    what = f"your code ran {slower:.0%} more slowly than it does without inference"
    yield _Suspect("inference", is_overlong, what, _LESS_INFERENCE)

    is_frozen = frames.interval_ms - delays.core_wait_ms > _FROZEN_PERIODS * period_ms
    yield _Suspect(
        "own frames",
        is_frozen & ~delays.may_await_gpu,
        "your loop stood still, neither computing nor waiting for a core",
        "Look for a sleep, a lock, or a read from the disk. A pause of the game looks the same.",
    )

    on_gpu = "Mark frames with gl.FrameTimer, and try a shorter slice_ms=. " * evidence.is_on_gpu
    yield _Suspect(
        "inference",
        delays.has_inference & _is_rarer_without(unexplained, delays.has_inference),
        "inference was running, and such frames were much rarer without it",
        on_gpu + _LESS_INFERENCE,
    )
    usual_ms = typical(frames.interval_ms)
    yield _Suspect(
        "own frames",
        (abs(frames.interval_ms / usual_ms - 1) < 0.2)
        & ~delays.may_await_gpu
        & (usual_ms > beat.late_ms),
        f"your loop kept a steady {1000 / usual_ms:.0f} frames a second, "
        f"and not {1000 / period_ms:.0f}",
        "Check fps= against your frame cap, and sleep only for what is left of a period. "
        "Under vsync, drawing may be too slow.",
    )
    yield _Suspect(
        None,
        unexplained.copy(),
        "the cause cannot be told: the time went to the swap, the driver or the system",
        "To rule inference out, see whether frames are still late when you submit no jobs.",
    )


def _time_in(calls: list[tuple[float, float]], began_ms: Column, length_ms: Column) -> Column:
    """How much of each frame the render thread spent in these calls, which are in order."""
    if not calls:
        return np.zeros_like(began_ms)
    # The time spent so far grows during each call, and stays level until the next.
    times_ms = np.ravel(calls)
    steps_ms = np.diff(times_ms, prepend=times_ms[0]) * (np.arange(len(times_ms)) % 2)
    ended_ms = began_ms + length_ms
    before, after = (np.interp(at, times_ms, steps_ms.cumsum()) for at in (began_ms, ended_ms))
    return np.asarray(after - before)


def _slowdown(thread_ms: Column, shares_cpu: Mask) -> float | None:
    """How many times as long a frame's work takes beside inference. None if that is not known."""
    beside, alone = thread_ms[shares_cpu], thread_ms[~shares_cpu]
    if min(len(beside), len(alone)) < _LEAST_CONTROLS or not typical(alone):
        return None
    slowdown = typical(beside) / typical(alone)
    return slowdown if 1 < slowdown <= _MOST_SLOWDOWN else 1.0


def _is_rarer_without(is_late: Mask, has_inference: Mask) -> bool:
    """Whether frames without inference were late far less often than chance would have it."""
    beside, alone = is_late[has_inference], is_late[~has_inference]
    expected = len(alone) * beside.sum() / max(1, len(beside))
    return bool(expected >= _LEAST_CONTROLS and alone.sum() <= expected / 4)
