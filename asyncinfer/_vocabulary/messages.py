"""The messages that the host, the worker and the planner send to each other.

The host is the application's process, the worker runs the models, and the planner optimises and
cuts them. Messages that are sent for every job derive from `Compact` and are encoded by msgspec,
which takes an eighth of the time of pickling. The rarer messages are named tuples, and are pickled.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import msgspec

from .decoder import Decoder
from .errors import Error
from .plan import Signature, TensorSpec
from .records import Phase, Span
from .settings import Settings

NO_MODEL = 0
"""The model number of a job that only moves a tensor to the worker, or back."""


class Compact(msgspec.Struct, array_like=True, tag=True, frozen=True, gc=False):
    pass


class Pickled(Compact, frozen=True):
    """A message that is not a `Compact`, or a small value that is not an array of numbers."""

    data: bytes


class Block(Compact, frozen=True):
    """A piece of shared memory."""

    segment: int
    offset: int
    size: int


class DeviceBuffer(Compact, frozen=True):
    """CUDA memory that the host owns and the worker may open."""

    handle: bytes
    size: int


Part = list[tuple[int, int]]
"""Byte ranges in a block: first that of a pickle, then that of each large array in the pickle."""


class Levels(Compact, frozen=True):
    """How pixels are normalised: each of the model's channels gets `pixel * gain + bias`."""

    gain: tuple[float, ...]
    bias: tuple[float, ...]
    pad: tuple[float, ...]
    colours: tuple[int, ...]
    """For each channel, its index among red, green, blue and alpha. It is empty for luma."""


class Stored(Compact, frozen=True):
    """The memory layout of copied pixels, which is the layout that the original had."""

    shape: tuple[int, ...]
    channels: int
    """How many channels carry data. `shape` may have a fourth channel that is only padding."""
    is_planar: bool = False
    is_mirrored: bool = False
    is_transposed: bool = False
    is_reversed: bool = False
    """The channels are in the opposite order."""
    is_bottom_up: bool = False


class StoredYuv(Compact, frozen=True):
    """How a copied part of a YUV frame is to be read. Its planes lie one after another."""

    shape: tuple[int]
    """The number of bytes."""
    format: str
    region: tuple[int, int, int, int]
    """Where the picture lies in the copy, which may begin a pixel earlier."""
    matrix: str
    full_range: bool
    orientation: tuple[bool, bool, bool]


class Tile(Compact, frozen=True):
    """One picture of a batch: where its pixels lie, and how to fit them into the tensor."""

    offset: int
    stored: Stored | StoredYuv
    order: str
    area: tuple[int, ...]
    content: tuple[int, ...]
    levels: Levels
    has_alpha: bool = False
    """Any fourth channel is known to be alpha, so the padding shows through the picture."""


class Tiles(Compact, frozen=True):
    """A batch of pictures, from which the worker makes a tensor."""

    block: Block
    planes: tuple[int, int, int]
    """The model's channels, height and width."""
    is_planar: bool
    tiles: list[Tile]


class Resident(Compact, frozen=True):
    """Refers to a tensor that stays in the worker: output `name` of the job with this `hold`.

    That job may not have run yet.
    """

    hold: int
    name: str
    tensor: Any = None
    """The worker fills this in."""


class Packed(Compact, frozen=True):
    """An input or output value, in the form in which it travels between processes."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | Pickled | Block | DeviceBuffer | Tiles | Resident
    parts: tuple[Part, ...] = ()
    """The pieces of a large array of strings or a long sequence, which are unpickled one by one."""


# Sent in either direction.


class NewSegment(NamedTuple):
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
    max_kv_cache_bytes: int
    max_held_bytes: int
    hang_timeout_s: float
    scratch_dir: str
    timeline: bool
    host_pid: int
    counters: Block
    most_slices: int = 0
    """The worker fills this in for the planner, as it does `threads` and the real `device`."""
    is_auto: bool = False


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
    """The model's cache entry, once it has one. Later loads must find the same model content."""
    inputs: tuple[TensorSpec, ...] = ()
    """The inputs as an earlier worker found them, for jobs that come before the model is reread."""
    decoder: Decoder | str | None = None
    """How the model generates tokens, or why it cannot, as an earlier worker found."""
    mismatch: str | None = None
    """Why the model runs on the CPU, although the worker has a GPU."""

    @property
    def track(self) -> str:
        """The model's row in a timeline."""
        return f"model {self.model}: {os.path.basename(self.path)}"


class Example(NamedTuple):
    model: int
    feeds: dict[str, Packed]


class Unload(NamedTuple):
    model: int


class Mirror(Compact, frozen=True):
    """An output to copy into CUDA memory as well."""

    output: str
    buffer: DeviceBuffer


class InStream(Compact, frozen=True):
    stream: int
    replaces: int
    """A job to drop unless it has started, or 0."""
    routes: dict[str, str]
    initial: dict[str, Packed] | None
    """The state tensors that do not start as zeros. Only those of a stream's first job are used."""
    mirror: Mirror | None


class Sampling(Compact, frozen=True):
    """How a reply's tokens are chosen, and when they end."""

    max_tokens: int
    stop: frozenset[tuple[int, ...]]
    """Sequences of tokens, of which any ends the reply."""
    temperature: float
    top_k: int
    top_p: float | None
    seed: str
    """The seed is sent as text, since a message's integers have only 64 bits."""
    runs_alone: bool = False
    """The caller gave the seed, so the tokens must not depend on what else is being generated."""
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    def stop_length(self, reply: Sequence[int]) -> int:
        """How many of a reply's last tokens are a `stop` sequence."""
        return _longest_ending(reply, (s for s in self.stop if reply and s[-1] == reply[-1]))

    def doubtful_length(self, reply: Sequence[int]) -> int:
        """How many of a reply's last tokens are a `stop` sequence, or may be the start of one."""
        starts = (
            s[:end] for s in self.stop for end, token in enumerate(s, 1) if token == reply[-1]
        )
        return _longest_ending(reply, starts)


def _longest_ending(reply: Sequence[int], endings: Iterable[tuple[int, ...]]) -> int:
    return max((len(e) for e in endings if tuple(reply[-len(e) :]) == e), default=0)


class Constraint(Compact, frozen=True):
    """What a reply's text must be."""

    kind: Literal["choices", "schema", "regex"]
    source: str
    """The choices and a schema are given as JSON."""


ChatMessages = tuple[tuple[str, str], ...]
"""Each is a role and its content."""


def system_prompt(messages: ChatMessages) -> ChatMessages:
    return tuple(takewhile(lambda message: message[0] == "system", messages))


class ChatPrompt(Compact, frozen=True):
    """A conversation in text. The worker makes the tokens, and sends back code points."""

    messages: ChatMessages
    tokenizer: str | None
    """The tokenizer's folder, if that is not the model's."""
    max_context: int
    stop: tuple[str, ...]
    constraint: Constraint | None


class Generate(Compact, frozen=True):
    prompt: bytes | ChatPrompt
    """The whole conversation, with what is new in it. Tokens are given as C ints."""
    follows: int
    """An earlier reply whose key-value cache, if still kept, probably covers most of the prompt."""
    sampling: Sampling


class Holding(Compact, frozen=True):
    """A job's outputs are to stay in the worker."""

    number: int
    outputs: list[str]


class Submit(Compact, frozen=True):
    job: int
    """The job's number, which is higher than any before. A job that is sent twice runs once."""
    model: int
    feeds: dict[str, Packed]
    priority: int
    deadline_ms: float | None
    in_stream: InStream | None
    generate: Generate | None = None
    hold: Holding | None = None

    @property
    def mirror(self) -> Mirror | None:
        return self.in_stream.mirror if self.in_stream else None


class EndStream(NamedTuple):
    stream: int


class DropCache(NamedTuple):
    """No later reply will continue from this one, so its key-value cache can be freed."""

    job: int


class KeepOnly(NamedTuple):
    """Later jobs will use only the listed outputs of this hold, so the others can be freed."""

    hold: int
    outputs: list[str]
    is_abandoned: bool
    """Whether the host has also stopped waiting for the job that makes the outputs."""


class Cancel(Compact, frozen=True):
    job: int


class Hurry(NamedTuple):
    """The thread or task that draws is waiting for this job, so holding back helps no frame."""

    job: int | None
    """The job's number. It is 0 if the job has yet to be sent, and None once the wait is over."""


class Await(NamedTuple):
    """The host is waiting for the model to be ready, so its plan is needed."""

    model: int


class Resumed(NamedTuple):
    """Frames have begun. This wakes the worker, which would otherwise see the marks too late."""


class Release(Compact, frozen=True):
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
    unused_gpus: list[str]
    """The makers of the GPUs that `device="auto"` could not use."""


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
    load: Load
    """The original request, with what the worker has learnt about the model filled in."""


class Planned(NamedTuple):
    model: int
    plan: str
    device: str


class Refused(NamedTuple):
    model: int
    error: Error


class Ended(Compact, frozen=True):
    """The worker's one answer to each `Submit`."""

    job: int
    outputs: dict[str, Packed]
    error: Error | None
    started_ms: float = 0.0
    finished_ms: float = 0.0
    gap_wait_ms: float = 0.0
    core_wait_ms: float = 0.0
    compute_ms: float = 0.0
    copy_ms: float = 0.0
    slices: int = 0
    batch: int = 0


class Tokens(Compact, frozen=True):
    job: int
    position: int
    """The index in the reply of the first of these tokens."""
    ids: bytes


class Replied(NamedTuple):
    """The worker's answer to an `Echo` or a `Forget`."""

    number: int
    succeeded: bool


class Traced(NamedTuple):
    spans: list[Span]


# Worker to planner, which answers with any number of `Milestone`s and one `Answer`.


class Optimise(NamedTuple):
    load: Load


class Cut(NamedTuple):
    load: Load
    folder: str
    feeds: dict[str, Packed] | None
    """Inputs to time with; None to make some up."""
    whole_ms: float | None
    """What a whole run on those inputs really takes, if the planner's timing has proved wrong."""


class Milestone(NamedTuple):
    name: str
    progress: float


class Answer(NamedTuple):
    value: Any


Message = Compact | tuple[Any, ...]
