"""The measurements of the last ten seconds, from which `Runtime.explain` draws its findings.

There are two sources, both in shared memory. The host's frame marks give the times of each frame.
The worker's samples say, for each short stretch of time, what was running and who used the cores.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._transport.counters import Counters, Sample
from ..._vocabulary import now_ms
from ..process.connection import Connection
from .lateness import READABLE_FRAMES

Cause = Literal[
    "own frames", "inference", "other programs", "no frame cap", "budget", "other jobs", "loading",
    "unused GPU",
]  # fmt: skip
Column = NDArray[np.float64]
Mask = NDArray[np.bool]

_WINDOW_MS = 10_000.0


class Finding(NamedTuple):
    """One cause of late frames or slow results, with sentences for its evidence and its remedy."""

    cause: Cause | None
    """None if something is slow, and the evidence does not say why."""
    weight: float
    """How much harm the cause did, for ranking. 1 is as bad as getting no results at all."""
    evidence: str
    remedy: str
    summary: str = ""
    """Words for the first sentence, where the usual ones would be wrong."""


class FrameTimes(NamedTuple):
    """The times of recent frames, as arrays with an item for each frame.

    The newest frame is left out, because its interval is not over yet.
    """

    began_ms: Column
    interval_ms: Column
    """The time from the frame's beginning to that of the next."""
    span_ms: Column
    """The time from the frame's begin mark to its end mark."""
    thread_ms: Column
    """The processor time that the render thread used in the interval. Windows does not say."""
    process_ms: Column
    """The same for all of the host's threads."""

    @classmethod
    def since(cls, counters: Counters, since_ms: float) -> FrameTimes:
        stop = (counters.written + 1) // 2
        rows = counters.frames(max(0, stop - READABLE_FRAMES), stop)
        rows = rows[max(0, int(np.searchsorted(rows[:, 0], since_ms)) - 1) :]
        # The first frame may be a long freeze or pause. Only its part after `since_ms` counts.
        rows[:, 0] = rows[:, 0].clip(since_ms)
        interval_ms, process_ms, thread_ms = np.diff(rows[:, :3], axis=0).T
        began_ms, span_ms = rows[:-1, 0], (rows[:-1, 3] - rows[:-1, 0]).clip(0)
        return cls(began_ms, interval_ms, span_ms, np.minimum(thread_ms, interval_ms), process_ms)


class Samples(Sample[Column]):
    """The worker's samples, with a column for each field."""

    @classmethod
    def since(cls, counters: Counters, since_ms: float) -> Samples:
        rows = counters.samples()
        return cls(*rows[rows[:, 0] >= since_ms].T)

    @property
    def length_ms(self) -> Column:
        return self.ended_ms - self.began_ms

    @property
    def is_computing(self) -> Mask:
        return (self.runs > 0) | (self.compute_ms > 0.1 * self.length_ms)

    @property
    def busy_share(self) -> float:
        """The share of the time in which inference was computing."""
        return self.mean(self.is_computing, self.length_ms > 0)

    def mean(self, values: Column | Mask, where: Mask) -> float:
        """The mean of `values` over the samples in `where`, weighted by length. 0 if none."""
        total_ms = self.length_ms[where].sum()
        return float((values * self.length_ms)[where].sum() / total_ms) if total_ms else 0.0


@dataclass(frozen=True)
class Evidence:
    frames: FrameTimes
    samples: Samples
    calls: list[tuple[float, float]]
    """When the render thread began and ended each wait for a job or a model, or long copy."""
    fps: float | None
    is_on_gpu: bool
    labels: dict[int, str]
    """What to call each model, by its number."""
    loading: list[str]
    """The models that cannot take a job yet."""
    unused_gpu: str | None
    """Words for a GPU that inference was meant to use, and does not."""

    @classmethod
    def gather(cls, connection: Connection) -> Evidence:
        ledger, since_ms = connection.ledger, now_ms() - _WINDOW_MS
        with connection.lock:
            models = list(ledger.models.values())
        is_on_gpu = ledger.device not in (None, "cpu")
        unused = [f"the {maker} GPU goes unused" for maker in ledger.unused_gpus]
        if is_on_gpu:
            unused += [f"{m.load.label} cannot use the GPU" for m in models if m.device == "cpu"]
        return cls(
            frames=FrameTimes.since(connection.counters, since_ms),
            samples=Samples.since(connection.counters, since_ms),
            calls=[call for call in connection.long_calls.copy() if call[1] > since_ms],
            fps=connection.config.fps,
            is_on_gpu=is_on_gpu,
            labels={model.load.model: model.load.label for model in models},
            loading=[m.load.label for m in models if m.status.phase in ("starting", "optimising")],
            unused_gpu=next(iter(unused), None),
        )


def typical(values: Column) -> float:
    """The median, or 0 if there are no values. `np.median` takes ten times as long."""
    return float(np.sort(values)[len(values) // 2]) if len(values) else 0.0
