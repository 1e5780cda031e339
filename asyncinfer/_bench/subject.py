"""The model under test, its inputs, and plain ONNX Runtime sessions of it for the rivals.

The benchmark calls this the subject. The rivals are the ways of running it without asyncinfer, and
a turn is one short measured run of one of those ways.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import onnxruntime as ort

from .._devices import open_device
from .._devices.device import apply
from .._vocabulary import now_ms
from .._vocabulary.plan import Feeds, TensorSpec
from .._vocabulary.settings import DEFAULTS, Settings

_SIZES = 1, 0.5, 0.75, 0.25
_STRIDE = 32  # Convolutional networks take images in multiples of this.


class Result(NamedTuple):
    """One finished inference, with the times at which its input was taken and its run ended."""

    number: int
    """The index of the input within its turn."""
    taken_ms: float
    ended_ms: float


@dataclass(frozen=True)
class Subject:
    path: Path
    inputs: Sequence[Feeds]
    """Every strategy cycles through these inputs."""
    device: str
    threads: int
    settings: Settings = DEFAULTS
    costs_ms: Sequence[float] = ()
    """What each of the inputs takes on an idle machine; see `timed`."""
    is_reply: ClassVar[bool] = False

    def plain_session(self, threads: int = 0, *, spins: bool = True) -> Any:
        """A warm session on the same device as asyncinfer, by default with as many threads."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or self.threads
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
        apply(self.settings, options)
        session = open_device(self.device, {}).create(self.path, options)
        for feeds in [*self.inputs] * 2:
            session.run(None, feeds)
        return session

    def timed(self) -> Self:
        """Return a copy of the subject with `costs_ms` measured."""

        def cost_ms(feeds: Feeds) -> float:
            began_ms = now_ms()
            session.run(None, feeds)
            return now_ms() - began_ms

        session = self.plain_session()
        return replace(self, costs_ms=[min(cost_ms(f), cost_ms(f)) for f in self.inputs])

    def feeds(self, number: int) -> Feeds:
        return self.inputs[number % len(self.inputs)]

    def cost_ms(self, number: int) -> float:
        return self.costs_ms[number % len(self.inputs)]

    def rate(self, results: Sequence[Result], began_ms: float, until_ms: float) -> float | None:
        """Inferences per second, or None if the turn must go on until another result arrives.

        Each result is weighted by its input's cost relative to the average, so the rate does not
        depend on which input the turn ends with.
        """
        if not results or results[-1].ended_ms < until_ms:
            return None
        done = sum(self.cost_ms(result.number) for result in results) / np.mean(self.costs_ms)
        return float(done) / (results[-1].ended_ms - began_ms) * 1000


def of_mixed_shapes(feeds: Feeds, specs: Sequence[TensorSpec]) -> list[Feeds]:
    """`feeds` cropped to several sizes along each dynamic axis; empty if there is none to crop."""

    def cropped(spec: TensorSpec, share: float) -> Any:
        value = feeds[spec.name]
        for axis, (declared, size) in enumerate(zip(spec.shape or (), value.shape, strict=False)):
            # An axis of up to 4 is probably the batch or the colours, so it is not cropped.
            if not isinstance(declared, int) and size > 4:
                step = _STRIDE if value.ndim == 4 and size >= 4 * _STRIDE else 1
                kept = size if share == 1 else max(step, round(size * share / step) * step)
                value = value.take(range(kept), axis)
        return value

    mixed = [{s.name: cropped(s, share) for s in specs if s.name in feeds} for share in _SIZES]
    return mixed if any(mixed[1][name].shape != feeds[name].shape for name in feeds) else []
