"""What the host knows of each model, stream and job. Only the ledger changes their phases."""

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
    """Its inputs are copied, but the model has yet to say what it takes."""
    CHECKED = enum.auto()
    """Ready to send, once the jobs that it must follow have been sent."""
    SENT = enum.auto()
    WITHDRAWN = enum.auto()
    """Over for its caller, but the worker may still be reading its inputs."""
    ENDED = enum.auto()


UNCHECKED, CHECKED, SENT, WITHDRAWN, ENDED = JobPhase


class StreamPhase(enum.Enum):
    FRESH = enum.auto()
    """The next push may bring the state."""
    BEGUN = enum.auto()
    RUNNING = enum.auto()
    """The worker has the state."""
    LOST = enum.auto()
    """The state died with a worker."""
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
    """Set once the jobs that came before the signature have been converted, to keep them first."""
    has_unchecked = True
    plan: str | None = None
    device = ""
    """That of its plan."""
    error: Error | None = None
    is_awaited = gives_array = is_quick = False

    def __init__(self, load: messages.Load, content: bytes | None, example: Inputs | None) -> None:
        self.load, self.example = load, example
        self.content = content
        """A model given as bytes, until it has been written to its file."""
        self.status, self.phase_began_ms = Status("starting", 0.0), now_ms()
        self.settled = Signal()
        """It is ready, or never will be."""
        self.streams: dict[StreamState, None] = {}

    @property
    def output_names(self) -> list[str]:
        assert self.signature is not None
        return [spec.name for spec in self.signature.outputs]


class Epoch:
    """A stream from one reset to the next. To the worker, each is a stream of its own."""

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
    """Of what is pushed, and of the initial state."""
    unpolled_bytes = 0
    put_off = 0
    """The last job whose answer was left to the maintenance thread."""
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
    """It is set when the job ends. Defaults keep down what a plain job must store."""

    phase = UNCHECKED
    outcome: Ending
    value: Any = None
    """The result or the error. It and `outcome` count only once the phase says so."""
    number = unpolled_bytes = 0
    request: messages.Submit | None = None
    answer: messages.Ended | None = None
    deadline_ms: float | None = None
    copied_ms = ended_ms = 0.0
    stream: StreamState | None = None
    epoch: Epoch | None = None
    handle: Any = None
    """For its stream to give back."""
    keeps_alive: Any = None
    """What must not be collected while it is pending."""
    hold: Hold | None = None
    """Its outputs are to stay in the worker."""
    origin: Origin | None = None
    device_copy: DeviceCopy | None = None
    callbacks: tuple[Once, ...] = ()
    is_watched = False
    """An event loop will read its answer."""
    hurried_ms = 0.0
    """Since when the render thread has been waiting for it, if it is."""
    is_collected = False
    is_replaceable = True

    def __init__(
        self, model: ModelState, inputs: Inputs, priority: int, frame: int | None, began_ms: float
    ) -> None:
        self.waiters = []
        self.model, self.inputs, self.priority = model, inputs, priority
        self.frame, self.began_ms = frame, began_ms
