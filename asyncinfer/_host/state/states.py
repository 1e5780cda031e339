"""The records that the host keeps for each model, stream and job.

The public handles (`Model`, `Stream`, `Job`) refer to these records. Only the ledger, the state
machine in `ledger.py`, changes their phases.
"""

import enum
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ..._pictures.fitting import Placement
from ..._vocabulary import messages, now_ms
from ..._vocabulary.errors import Error
from ..._vocabulary.plan import Signature
from ..._vocabulary.records import Status
from ..loops.callbacks import Once
from ..loops.signals import Signal
from ..values.converter import Converter
from ..values.holding import Hold
from ..values.inputs import Inputs
from .pace import Pace

Ending = Literal["done", "dropped", "cancelled", "failed"]
Keep = Literal["newest", "all"]


class JobPhase(enum.IntEnum):
    UNCHECKED = enum.auto()
    """The inputs are copied, but have yet to be checked against the model and converted."""
    CHECKED = enum.auto()
    """Ready to send, once the jobs that it must follow have been sent."""
    SENT = enum.auto()
    WITHDRAWN = enum.auto()
    """The job has ended for its caller, but the worker may still be reading its inputs."""
    ENDED = enum.auto()


UNCHECKED, CHECKED, SENT, WITHDRAWN, ENDED = JobPhase


class StreamPhase(enum.Enum):
    FRESH = enum.auto()
    """Nothing has been pushed, so the next push may give the state's initial values."""
    BEGUN = enum.auto()
    """An input has been pushed, but no job has been sent yet."""
    RUNNING = enum.auto()
    """The worker has the state."""
    LOST = enum.auto()
    """The state died with a worker, or the job that was to make its initial value gave none."""
    CLOSED = enum.auto()


FRESH, BEGUN, RUNNING, LOST, CLOSED = StreamPhase


@dataclass
class Origin:
    """Where and when an input was captured."""

    placement: Placement
    frame: int | None
    taken_ms: float
    is_awaited: bool
    gpu_wait_ms: float = 0.0
    source: NDArray[np.uint8] | None = None


class DeviceCopy(Protocol):
    """CUDA memory into which the worker is to copy an output as well."""

    output: str
    buffer: messages.DeviceBuffer


class ModelState:
    signature: Signature | None = None
    converter: Converter | None = None
    """None until the jobs that came before the model was read have been converted.

    Callers then convert their own inputs, and cannot overtake those early jobs.
    """
    has_unchecked = True
    plan: str | None = None
    device = ""
    """The device that the model's plan runs on. It is empty until there is a plan."""
    error: Error | None = None
    is_awaited = gives_array = is_quick = False

    def __init__(self, load: messages.Load, content: bytes | None, example: Inputs | None) -> None:
        self.load, self.example = load, example
        self.content = content
        """A model given as bytes, until it has been written to its file."""
        self.status, self.phase_began_ms = Status("starting", 0.0), now_ms()
        self.settled = Signal()
        """Set when the model is ready, has failed or has been unloaded."""
        self.streams: dict[StreamState, None] = {}

    @property
    def output_names(self) -> list[str]:
        assert self.signature is not None
        return [spec.name for spec in self.signature.outputs]


class Epoch:
    """The life of a stream from one reset to the next.

    The worker knows nothing of resets, and sees each epoch as a separate stream.
    """

    phase = FRESH
    initial: Inputs | None = None
    error: Error | None = None

    def __init__(self, number: int) -> None:
        self.number = number
        self.unsent: dict[JobState, None] = {}
        self.sent: dict[JobState, None] = {}
        self.results: deque[tuple[JobState, Any]] = deque()
        """Jobs for `poll` to give or raise, with their handles."""


class StreamState:
    converters: tuple[Converter, Converter] | None = None
    """One converter for pushed inputs, and one for the initial values of the state."""
    unpolled_bytes = 0
    put_off = 0
    """The number of the last job whose answer was left to the maintenance thread to unpack."""
    make_device_copy: Callable[[], DeviceCopy | None] | None = None

    def __init__(
        self,
        model: ModelState,
        epoch: Epoch,
        keep: Keep,
        routes: dict[str, str],
        priority: int,
        deadline_ms: float | None,
    ) -> None:
        self.model, self.epoch, self.keep, self.routes = model, epoch, keep, routes
        self.priority, self.deadline_ms = priority, deadline_ms
        self.pace, self.changed = Pace(), Signal()
        self.on_poll: list[Callable[[], None]] = []

    @property
    def has_result(self) -> bool:
        try:
            return self.epoch.results[0][0].phase >= WITHDRAWN
        except IndexError:
            return False


class JobState(Signal):
    """The record of one job. It is also a `Signal`, which is set when the job ends.

    Most fields have defaults on the class, so that a plain job has few attributes to store.
    """

    phase = UNCHECKED
    outcome: Ending
    value: Any = None
    """The result or the error. This and `outcome` are valid only from the phase WITHDRAWN on."""
    number = unpolled_bytes = 0
    request: messages.Submit | None = None
    answer: messages.Ended | None = None
    deadline_ms: float | None = None
    copied_ms = ended_ms = 0.0
    stream: StreamState | None = None
    epoch: Epoch | None = None
    handle: Any = None
    """The public `Job`, kept here until it is put among the stream's results for `poll`."""
    keeps_alive: Any = None
    """The object that keeps the runtime open, and any stream too, while the job is pending."""
    hold: Hold | None = None
    """Stands for the job's outputs if they are to stay in the worker, as with `hold=True`."""
    origin: Origin | None = None
    device_copy: DeviceCopy | None = None
    callbacks: tuple[Once, ...] = ()
    is_watched = False
    """Whether the event loop that awaits the job reads its answer, in place of the supervisor."""
    hurried_ms = 0.0
    """When the render thread began to wait for this job, or 0 if it is not waiting."""
    is_collected = False
    """Whether the caller has taken the job's result or error."""
    is_replaceable = True

    def __init__(
        self, model: ModelState, inputs: Inputs, priority: int, frame: int | None, began_ms: float
    ) -> None:
        self.waiters = []
        self.model, self.inputs, self.priority = model, inputs, priority
        self.frame, self.began_ms = frame, began_ms
