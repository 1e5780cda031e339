"""Checking a GPU's answer against the CPU's, because GPU kernels and drivers can be faulty.

The two never agree exactly, and some models amplify small differences. So the CPU runs the model
twice: on the inputs, and on the inputs "nudged" by noise the size of a rounding error. The
difference between those runs shows how much disagreement to expect.
"""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from .._devices.device import Cpu, explain
from .._devices.program import FILLS, made_up_feeds
from .._devices.stage import to_host
from .._vocabulary.decoder import FIRST_ROW, LOGITS
from .._vocabulary.errors import ModelError, UnusableInputs
from .._vocabulary.messages import Load
from .cache import Cache, Entry
from .compare import relative_error
from .source import ModelFile
from .survey import Bench

_LIMIT_S = 20.0
_TOLERATED = 0.1
"""An error up to this size is always accepted.

Half floats and quantised kernels differ by a few hundredths, and broken kernels by far more.
"""
_NUDGE = 1e-3
"""The relative size of the noise, which is about the precision of half floats and TF32."""
_NUDGES_TOLERATED = 10
"""An error is also accepted up to this many times the change that the nudge caused."""


class Reference:
    """The CPU's answers to some inputs, and to the same inputs with a little noise added."""

    def __init__(
        self, load: Load, cache: Cache, entry: Entry, feeds: dict[str, Any], *, are_real: bool
    ) -> None:
        """Run the original model on the CPU. `are_real` says that `feeds` were not made up.

        Raises `UnusableInputs` if the inputs are the problem, so that others can be tried. Any
        other failure is recorded in `absence`.
        """
        self._entry, self._answers = entry, list[dict[str, Any]]()
        self.absence = ""
        """Why the CPU's answers are missing, or an empty string if they are not."""
        arrays = [value for value in feeds.values() if type(value) is np.ndarray]
        is_empty = bool(arrays) and not any(array.size for array in arrays)
        if is_empty or any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays):
            raise UnusableInputs("they are empty or hold NaN")
        try:
            source = ModelFile(load)
            if cache.name(load, source.content, source.digests) != entry.folder.name:
                raise ModelError("its file has changed")
            self._bench = Bench(Cpu({}), source.folder, 0, load.settings)
            self._stage = self._bench.stage(source.graph, raw=True)
        except Exception as error:
            self.absence = explain(error)
            return
        with self._bench.limited(_LIMIT_S):
            try:
                for values in (feeds, {name: _nudged(value) for name, value in feeds.items()}):
                    self._answers.append(self._run(values))
            except Exception as error:
                self.absence = explain(error)
                if self._bench.options.terminate:
                    self.absence = f"the CPU takes over {_LIMIT_S:g} s for two runs"
                elif not self._answers and (not are_real or self._accepts_same_shapes(feeds)):
                    raise UnusableInputs(self.absence) from None

    def _run(self, feeds: dict[str, Any]) -> dict[str, Any]:
        self._bench.time(self._stage, values := dict(feeds))
        if FIRST_ROW in values:
            values[LOGITS] = to_host(values[LOGITS])[:, -1:]
        return values

    def _accepts_same_shapes(self, feeds: dict[str, Any]) -> bool:
        """Say whether the CPU accepts made-up inputs with the same shapes as `feeds`.

        If it does not, the values in `feeds` are not to blame. A CPU kernel may simply refuse what
        the GPU's kernel accepts.
        """
        shapes = {name: getattr(value, "shape", ()) for name, value in feeds.items()}
        for fill in FILLS:
            with suppress(Exception):
                self._run(made_up_feeds(self._entry.signature, shapes, fill))
                return True
        return False

    def mismatch(self, actual: dict[str, Any], device: str) -> str | None:
        """Describe the first output that is too far from the CPU's, or return None.

        Some outputs, such as those of a sort, change a lot when the inputs are nudged. A difference
        there is no evidence of a fault, so the tolerance grows to match.
        """
        for spec in self._entry.signature.outputs:
            if spec.name in actual and re.match(r"tensor.(float|double|u?int)", spec.type):
                own, other, theirs = (to_host(v[spec.name]) for v in (*self._answers, actual))
                if own.shape != theirs.shape and not self._entry.has_steady_outputs:
                    continue
                error = _distance(own, theirs)
                if error > max(_TOLERATED, _NUDGES_TOLERATED * _distance(own, other)):
                    amount = "far" if error > 1 else f"{error:.0%}"
                    return f"on {device} its output {spec.name!r} is {amount} off the CPU's"
        return None


def _distance(expected: Any, actual: Any) -> float:
    """Return the share of integer labels that differ, or otherwise the relative error."""
    are_labels = expected.dtype.kind != "f" and expected.shape == actual.shape and expected.size
    return float(np.mean(expected != actual)) if are_labels else relative_error(expected, actual)


def _nudged(value: Any) -> Any:
    if type(value) is not np.ndarray or value.dtype.kind != "f":
        return value
    noise = np.random.default_rng(0).standard_normal(value.shape)
    return np.asarray(value * (1 + _NUDGE * noise), value.dtype)
