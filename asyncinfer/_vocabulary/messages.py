"""Everything that host, worker and planner say to each other.

What travels with every job is a `Compact`, which takes an eighth of the time of a pickle.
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
"""The model of a job that only moves a tensor to the worker, or back."""


class Compact(msgspec.Struct, array_like=True, tag=True, frozen=True, gc=False):
    pass


class Pickled(Compact, frozen=True):
    """Any other message, or a small value that is no array of numbers."""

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
"""Where in a block a pickle starts and stops, and then each of its large arrays."""


class Levels(Compact, frozen=True):
    """For each of a model's channels, what it gets is `pixel * gain + bias`."""

    gain: tuple[float, ...]
    bias: tuple[float, ...]
    pad: tuple[float, ...]
    colours: tuple[int, ...]
    """Which of red, green, blue and alpha each is; none for luma."""


class Stored(Compact, frozen=True):
    """How pixels lay in their owner's memory, and so lie in the copy."""

    shape: tuple[int, ...]
    channels: int
    """The shape may have a fourth that is mere filling."""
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
    """One picture, and where it goes."""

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
    """A tensor that the worker holds, or will: one output of the job that has this `hold`."""

    hold: int
    name: str
    tensor: Any = None
    """The worker fills this in."""


class Packed(Compact, frozen=True):
    """A value on the wire."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | Pickled | Block | DeviceBuffer | Tiles | Resident
    parts: tuple[Part, ...] = ()
    """For many strings or a long sequence, which are made a few at a time."""


# Either way.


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
    """The cache entry that it has had. From then on, no other content will do."""
    inputs: tuple[TensorSpec, ...] = ()
    """What an earlier worker found that it takes. Jobs may come before the next has read it."""
    decoder: Decoder | str | None = None
    """Likewise how it generates, or why it cannot."""
    mismatch: str | None = None
    """Why it runs on the CPU, although the worker has a GPU."""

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
    """The state, as far as it does not start from zeros. Only a stream's first job is heeded."""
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
    """As text, since a message's integers have only 64 bits."""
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
    """Its folder, if that is not the model's."""
    max_context: int
    stop: tuple[str, ...]
    constraint: Constraint | None


class Generate(Compact, frozen=True):
    prompt: bytes | ChatPrompt
    """The whole conversation, with what is new in it. Tokens are given as C ints."""
    follows: int
    """The reply whose cache, if it is still there, is likely to have most of those tokens."""
    sampling: Sampling


class Holding(Compact, frozen=True):
    """A job's outputs are to stay in the worker."""

    number: int
    outputs: list[str]


class Submit(Compact, frozen=True):
    job: int
    """Higher than any before. A job that comes twice runs once."""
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
    """No further reply will follow this one."""

    job: int


class KeepOnly(NamedTuple):
    """No later job will be given any other of these held outputs."""

    hold: int
    outputs: list[str]
    is_abandoned: bool
    """Nobody here will even wait for the job."""


class Cancel(Compact, frozen=True):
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
    """With what the worker has found out."""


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
    """Of the first, in its reply."""
    ids: bytes


class Replied(NamedTuple):
    """To `Echo` and `Forget`."""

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
    """What they cost in use, where that has shown the planner's own timing to be wrong."""


class Milestone(NamedTuple):
    name: str
    progress: float


class Answer(NamedTuple):
    value: Any


Message = Compact | tuple[Any, ...]
