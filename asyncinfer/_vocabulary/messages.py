"""Everything that host, worker and planner say to each other."""

import os
from typing import Any, NamedTuple

from .errors import Error
from .plan import Signature
from .records import Phase, Span
from .settings import Settings

Block = tuple[int, int, int]
"""Segment, offset and size of a piece of shared memory."""

Packed = tuple[str, tuple[int, ...], Any]
"""A value on the wire: dtype, shape, and the bytes or where to find them."""


class DeviceBuffer(NamedTuple):
    """CUDA memory that the host owns and the worker may open."""

    handle: bytes
    size: int


# Either way.


class Segment(NamedTuple):
    """Shared memory that later messages refer to. Its descriptor travels with the message."""

    number: int
    size: int
    name: str


# Host to worker.


class Configure(NamedTuple):
    device: str
    provider_options: dict[str, str]
    threads: int | None
    fps: float | None
    budget_ms: float | None
    cache_dir: str | None
    max_cache_bytes: int
    hang_timeout_s: float
    scratch_dir: str
    timeline: bool
    host_pid: int
    board: Block
    most_slices: int = 0
    """The worker fills this in for the planner, as it does `threads` and the real `device`."""


class Load(NamedTuple):
    model: int
    path: str
    label: str
    slice_ms: float
    outputs: tuple[str, ...] | None
    max_batch: int | None
    settings: Settings
    awaits_example: bool
    folder: str | None = None
    """The cache entry that it has had. From then on, no other content will do."""

    @property
    def track(self) -> str:
        """The model's row in a timeline."""
        return f"model {self.model}: {os.path.basename(self.path)}"


class Example(NamedTuple):
    model: int
    feeds: dict[str, Packed]


class Unload(NamedTuple):
    model: int


class Submit(NamedTuple):
    job: int
    model: int
    feeds: dict[str, Packed]
    priority: int
    deadline_ms: float | None
    stream: int
    """0 for a job outside any stream."""
    mirror: tuple[str, DeviceBuffer] | None
    """An output to copy into CUDA memory as well."""


class SetState(NamedTuple):
    stream: int
    model: int
    routes: dict[str, str]
    feeds: dict[str, Packed]


class EndStream(NamedTuple):
    stream: int


class Cancel(NamedTuple):
    job: int


class Hurry(NamedTuple):
    """The thread or task that draws is waiting for this job, so there are no frames to spare."""

    job: int | None
    """0 for one that has yet to be sent; None once the wait is over."""


class Await(NamedTuple):
    """The host is waiting for the model to be ready, so its plan is needed."""

    model: int


class Resumed(NamedTuple):
    """Frames have begun, which the worker must hear sooner than it would look."""


class Release(NamedTuple):
    """The host has let go of results that lay in these blocks."""

    blocks: list[Block]


class Forget(NamedTuple):
    """The host is done with this CUDA memory, and frees it on the reply."""

    number: int
    buffers: list[DeviceBuffer]


class Echo(NamedTuple):
    """Copy between two of the host's CUDA buffers, to show that they can be shared."""

    number: int
    source: DeviceBuffer
    target: DeviceBuffer


# Worker to host.


class Started(NamedTuple):
    device: str


class Broken(NamedTuple):
    """The device does not load, and starting again would not help."""

    error: Error


class Progress(NamedTuple):
    model: int
    phase: Phase
    progress: float
    spent_ms: tuple[tuple[str, float], ...]
    is_planning: bool


class Opened(NamedTuple):
    model: int
    signature: Signature
    folder: str


class Planned(NamedTuple):
    model: int
    plan: str


class Refused(NamedTuple):
    model: int
    error: Error


class Ended(NamedTuple):
    """The worker's one answer to each `Submit`."""

    job: int
    result: dict[str, Packed] | Error
    timing: tuple[float, float, float, float, float, int, int]
    """Start and end times; gap wait, compute and copy milliseconds; slices; batch."""


class Reply(NamedTuple):
    """To `Echo` and `Forget`."""

    number: int
    succeeded: bool


class Traced(NamedTuple):
    spans: list[Span]


# Worker to planner, which answers with any number of `Step`s and one `Answer`.


class Optimise(NamedTuple):
    load: Load


class Cut(NamedTuple):
    load: Load
    folder: str
    feeds: dict[str, Packed] | None
    """Inputs to time with; None to make some up."""
    whole_ms: float | None
    """What they cost in use, where that has shown the planner's own timing to be wrong."""


class Step(NamedTuple):
    name: str
    progress: float


class Answer(NamedTuple):
    value: Any


KINDS: dict[str, Any] = {
    name: kind
    for name, kind in list(globals().items())
    if getattr(kind, "__module__", None) == __name__ and hasattr(kind, "_fields")
}
