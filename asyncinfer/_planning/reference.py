"""Holding a GPU's answer against the CPU's, since a provider's kernels and drivers have faults."""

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


class Reference:
    def __init__(self, load: Load, cache: Cache, entry: Entry) -> None:
        self._load, self._cache, self._entry = load, cache, entry

    def answers(self, *each: dict[str, Any]) -> list[dict[str, Any]] | None:
        """None if the CPU cannot say: it lacks a kernel, takes too long, or the file has gone."""
        try:
            source = ModelFile(self._load)
            if (
                self._cache.name(self._load, source.content, source.digests)
                != self._entry.folder.name
            ):
                return None
            bench = Bench(Cpu({}), source.folder, 0, self._load.settings)
            stage, answers = bench.stage(source.graph, raw=True), [dict(feeds) for feeds in each]
            with bench.limited(_LIMIT_S):
                for values in answers:
                    bench.time(stage, values)
                    if FIRST_ROW in values:
                        values[LOGITS] = to_host(values[LOGITS])[:, -1:]
            return answers
        except Exception:
            return None

    def mismatch(self, feeds: dict[str, Any], actual: dict[str, Any], device: str) -> str | None:
        """An output that jumps when its inputs are nudged, as after a sort, shows nothing."""
        expected, nudged = self.answers(feeds, {n: _nudged(v) for n, v in feeds.items()}) or (
            None,
            None,
        )
        for spec in self._entry.signature.outputs if expected and nudged else ():
            if spec.dtype.startswith("float") and spec.type.startswith("tensor"):
                assert expected and nudged
                own, theirs, other = (to_host(v[spec.name]) for v in (expected, actual, nudged))
                if own.shape != theirs.shape and not self._entry.has_steady_outputs:
                    continue
                error = relative_error(own, theirs)
                if error > max(_TOLERATED, _NUDGES_TOLERATED * relative_error(own, other)):
                    return f"on {device} its output {spec.name!r} is {error:.0%} off the CPU's"
        return None


def _nudged(value: Any) -> Any:
    if type(value) is not np.ndarray or value.dtype.kind != "f":
        return value
    noise = np.random.default_rng(0).standard_normal(value.shape)
    return np.asarray(value * (1 + _NUDGE * noise), value.dtype)
