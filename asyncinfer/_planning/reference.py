"""Holding a GPU's answer against the CPU's, since a provider's kernels and drivers have faults."""

import re
from typing import Any

import numpy as np

from .._devices.device import Cpu
from .._devices.stage import to_host
from .._vocabulary.decoder import FIRST_ROW, LOGITS
from .._vocabulary.messages import Load
from .cache import Cache, Entry
from .compare import relative_error
from .source import ModelFile
from .survey import Bench

_LIMIT_S = 20.0
_TOLERATED = 0.1
"""Half floats and quantised kernels differ by some hundredths, and broken ones by far more."""
_NUDGE = 1e-3  # What half floats and TF32 round to.
_NUDGES_TOLERATED = 10


class UnusableInputs(Exception):
    """The model fails on these inputs, or they would show nothing of it."""


class Reference:
    """The CPU's answers, to some inputs and to the same ones nudged."""

    def __init__(self, load: Load, cache: Cache, entry: Entry, feeds: dict[str, Any]) -> None:
        """It has none if the CPU lacks a kernel or takes too long, or the file has gone."""
        self._entry, self._answers = entry, list[dict[str, Any]]()
        arrays = [value for value in feeds.values() if type(value) is np.ndarray]
        is_empty = bool(arrays) and not any(array.size for array in arrays)
        if is_empty or any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays):
            raise UnusableInputs
        try:
            source = ModelFile(load)
            bench = Bench(Cpu({}), source.folder, 0, load.settings)
            stage = bench.stage(source.graph, raw=True)
        except Exception:
            return
        if cache.name(load, source.content, source.digests) != entry.folder.name:
            return
        answers = [dict(feeds), {name: _nudged(value) for name, value in feeds.items()}]
        with bench.limited(_LIMIT_S):
            for values in answers:
                try:
                    bench.time(stage, values)
                except Exception:
                    if bench.options.terminate or values is not answers[0]:
                        return
                    raise UnusableInputs from None
                if FIRST_ROW in values:
                    values[LOGITS] = to_host(values[LOGITS])[:, -1:]
        self._answers = answers

    def __bool__(self) -> bool:
        return bool(self._answers)

    def mismatch(self, actual: dict[str, Any], device: str) -> str | None:
        """An output that jumps when its inputs are nudged, as after a sort, shows nothing."""
        for spec in self._entry.signature.outputs:
            if self and spec.name in actual and re.match(r"tensor.(float|double|u?int)", spec.type):
                own, other, theirs = (to_host(v[spec.name]) for v in (*self._answers, actual))
                if own.shape != theirs.shape and not self._entry.has_steady_outputs:
                    continue
                error = _distance(own, theirs)
                if error > max(_TOLERATED, _NUDGES_TOLERATED * _distance(own, other)):
                    amount = "far" if error > 1 else f"{error:.0%}"
                    return f"on {device} its output {spec.name!r} is {amount} off the CPU's"
        return None


def _distance(expected: Any, actual: Any) -> float:
    are_labels = expected.dtype.kind != "f" and expected.shape == actual.shape and expected.size
    return float(np.mean(expected != actual)) if are_labels else relative_error(expected, actual)


def _nudged(value: Any) -> Any:
    if type(value) is not np.ndarray or value.dtype.kind != "f":
        return value
    noise = np.random.default_rng(0).standard_normal(value.shape)
    return np.asarray(value * (1 + _NUDGE * noise), value.dtype)
