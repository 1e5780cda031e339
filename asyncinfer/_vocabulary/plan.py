"""Describes a model: its inputs and outputs, and the plan by which it is cut into slices.

A slice is a short run of nodes that can fit between two frames. The planner makes plans, the cache
stores them as JSON, and the worker follows them.
"""

import functools
import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from .errors import InputError

Shape = tuple[int, ...]
Shapes = tuple[tuple[str, Shape], ...]
"""The shapes of one job's inputs, by name."""
Feeds = dict[str, Any]
"""One job's inputs, by name."""

DEFAULT_SLICE_MS = 2.0
ONLY_OUTPUT = ""
"""Stands for the name of a model's one output."""

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a model."""

    name: str
    type: str
    """As ONNX writes it: `tensor(float)`, `seq(tensor(int64))`."""
    shape: tuple[int | str | None, ...] | None
    """A string or None stands for a dynamic size. The whole is None if the rank is unknown."""
    optional: bool = False

    @property
    def dtype(self) -> str:
        """The numpy name of the element type."""
        element = self.type.rpartition("(")[2].rstrip(")")
        return _NUMPY_NAMES.get(element, element)

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        kind = self.dtype if self.type.startswith("tensor") else self.type
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        return f"{self.name!r} {kind}[{'...' if self.shape is None else sizes}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        def specs(key: str) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(**_tupled(spec)) for spec in data[key])

        return cls(specs("inputs"), specs("outputs"), _tupled(data["metadata"]))


def output_named(name: str, outputs: list[str], label: str) -> str:
    if name == ONLY_OUTPUT and len(outputs) == 1:
        return outputs[0]
    if name not in outputs:
        problem = "several outputs" if name == ONLY_OUTPUT else f"no output {name!r}"
        raise InputError(f"{label} has {problem}; give held() one of {outputs}")
    return name


class Piece(NamedTuple):
    """A band (a range along one axis) of an output. The slice that makes it copies it in."""

    name: str
    output: str
    output_shape: Shape
    """The output's planned shape. For other inputs, only its size along `axis` holds."""
    axis: int
    start: int


@dataclass(frozen=True)
class Slice:
    """A run of nodes that is executed without interruption."""

    cost_ms: float
    nodes: int
    operators: tuple[str, ...]
    """The operators that take the most time, dearest first."""
    cut_bytes: int
    """The size of the tensors that are still needed when this slice ends."""
    frees: tuple[str, ...] = ()
    pieces: tuple[Piece, ...] = ()


@dataclass(frozen=True)
class Plan:
    """How a model is cut for one device, and what each slice cost while planning."""

    device: str
    slice_ms: float
    slices: tuple[Slice, ...]
    whole_ms: float
    threads: int
    shapes: Shapes
    """The input shapes that the plan was timed with."""
    split_nodes: int = 0
    """How many nodes are computed in bands of rows or blocks of columns."""
    has_bands: bool = False
    """Whether any node is computed in bands of rows. If so, the plan serves only `shapes`."""
    oversized: tuple[tuple[str, str, float], ...] = ()
    """Name, operator and milliseconds of each node that is longer than a slice and stays whole."""
    reason: str | None = None
    """What went wrong in planning, if anything did: why the model runs whole, for example."""
    provisional: bool = False
    """Whether this stands in for a plan that could not be made. Planning will be tried again."""
    is_steady: bool = False
    """Whether a job's cost depends only on the shapes of its inputs, and not on their values."""
    mismatch: str | None = None
    """How a GPU's answer was seen to differ from the CPU's."""

    @classmethod
    def uncut(
        cls, device: str, slice_ms: float, whole_ms: float, threads: int, shapes: Shapes
    ) -> Self:
        whole = Slice(whole_ms, 0, ("whole model",), 0)
        return cls(device, slice_ms, (whole,), whole_ms, threads, shapes)

    @property
    def cost_ms(self) -> float:
        return sum(part.cost_ms for part in self.slices)

    @property
    def is_cut(self) -> bool:
        """Whether the plan has real slices. If not, the model always runs whole."""
        return self.slices[0].nodes > 0

    def with_reason(self, reason: str | None) -> Self:
        """The same plan, with this added to its `reason`."""
        return replace(self, reason="; ".join(filter(None, [self.reason, reason])) or None)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        data = json.loads(text)
        slices = tuple(
            Slice(**_tupled(part) | {"pieces": tuple(Piece(*_tupled(p)) for p in part["pieces"])})
            for part in data.pop("slices")
        )
        return cls(slices=slices, **_tupled(data))

    def __str__(self) -> str:
        lines = [f"{'slice':>5} {'ms':>7} {'nodes':>6} {'bytes at cut':>13}  operators"]
        lines += [
            f"{index:5} {part.cost_ms:7.2f} {part.nodes:6} {part.cut_bytes:13,}  "
            + ", ".join(part.operators)
            for index, part in enumerate(self.slices)
        ]
        lines.append(
            f"{len(self.slices)} slice{'s' * (len(self.slices) > 1)} on {self.device}: "
            f"{self.cost_ms:.1f} ms, against {self.whole_ms:.1f} ms whole"
        )
        if self.split_nodes:
            lines.append(f"nodes computed in parts: {self.split_nodes}")
        lines += [
            f"node {name!r} ({operator}) takes {ms:.1f} ms and needs a gap that long"
            for name, operator, ms in self.oversized
        ]
        if self.reason and (self.mismatch or self.is_cut):
            lines.append(self.reason)
        elif self.reason:
            lines.append(f"the model runs whole{' for now' * self.provisional}: {self.reason}")
        return "\n".join(lines)


@functools.lru_cache(1024)
def bucket_of(shapes: Shapes) -> Shapes:
    """Round shapes down to their bucket, within which jobs are taken to cost the same.

    Each size keeps its three leading bits, so sizes in one bucket differ by less than a quarter.
    """

    def rounded(size: int) -> int:
        dropped = max(0, size.bit_length() - 3)
        return size >> dropped << dropped

    return tuple(sorted((name, tuple(map(rounded, shape))) for name, shape in shapes))


def _tupled(data: Any) -> Any:
    """Undo JSON's turning of tuples into lists."""
    if isinstance(data, dict):
        return {key: _tupled(value) for key, value in data.items()}
    return tuple(map(_tupled, data)) if isinstance(data, list) else data
