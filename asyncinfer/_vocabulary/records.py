"""Frozen snapshots that the public classes hand out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Phase = Literal["starting", "optimising", "planning", "warming", "ready", "failed", "unloaded"]
Mode = Literal["no frames", "gaps only", "overlap"]


@dataclass(frozen=True)
class Status:
    """How far a model has loaded."""

    phase: Phase
    progress: float
    """From 0 to 1, over all phases."""
    spent_ms: tuple[tuple[str, float], ...] = ()
    """Where start-up time has gone so far, step by step."""
    error: Exception | None = None
    is_planning: bool = False
    """Whether a plan is being made. A ready model stays ready while it is cut for other shapes."""


@dataclass(frozen=True)
class Timing:
    """Where a job's time went. The parts add up to `total_ms`."""

    gpu_wait_ms: float
    """From `Capture.request` until the GPU was seen to have drawn and delivered the frame."""
    transfer_ms: float
    """Copying inputs and outputs, and handing the result to the host."""
    queue_ms: float
    """Waiting for the model to load, and behind other jobs."""
    gap_wait_ms: float
    """Held back for the sake of frames."""
    core_wait_ms: float
    """Free to run, but waiting for a core that the host, other jobs or other programs had."""
    compute_ms: float
    """Resizing pictures and running the model."""
    total_ms: float
    start_ms: float
    """From submission until the first slice began."""
    slices: int
    """Slices run; 1 when the model ran whole."""
    batch: int
    """Jobs that shared the run."""


@dataclass(frozen=True)
class Statistics:
    """Counts since the runtime began: submitted = pending + done + dropped + cancelled + failed."""

    submitted: int
    pending: int
    done: int
    dropped: int
    cancelled: int
    failed: int
    pending_bytes: int
    held_bytes: int
    """The size of the tensors behind every `Held`, when the worker last reported it."""
    frames: int
    late_frames: int
    """How many frames took a quarter longer than the period, from one beginning to the next."""
    worst_frame_ms: float
    """The longest interval between the beginnings of two frames."""
    period_ms: float | None
    mode: Mode
    slices: int
    compute_ms: float
    host_copies: int
    """Tensors that crossed between a GPU and host memory from one slice to the next."""
    gl_path: str | None
    """How `Capture` and `Upload` move pixels: "pbo" or "cuda"; None before either is used."""
    restarts: int
    worker_pid: int | None


class Span(NamedTuple):
    """One bar of a timeline."""

    track: str
    name: str
    start_ms: float
    end_ms: float
