"""Searching for the fastest quantised model that keeps every output's error within the bound.

The search tries each form (static, dynamic or mixed quantisation) that suits the model. It first
quantises every node that it can. If the error is too large, it ranks the nodes by the error that
they add for their work, and bisects to find how many can be quantised. A node's "work" is its share
of the multiplications.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from .._devices.device import explain
from .._vocabulary.errors import InputError, ModelError
from .._vocabulary.plan import Feeds
from .channels import LEAST_TELLING, groups_of
from .floats import CONVOLUTION, FloatModel
from .forms import DYNAMIC, MIXED, STATIC, Scheme, quantised
from .harm import Switchboard
from .measuring import OutputError, compare, speed_up

LEAST_SAMPLES = _RUNS = 8
LEAST_SPEED_UP = 1.1
_NEGLIGIBLE = 0.05
"""A form is not tried for the sake of operators that do less than this share of the work."""
# A bisection stops when it has narrowed to `_PRECISION` of the work. It may start again without the
# node that failed, for up to `_BISECTIONS` in all, if the error is under `_ROOM` of the bound or
# the very first node failed.
_PRECISION, _BISECTIONS, _ROOM = 0.015, 3, 0.75

Report = Callable[[str, float | None], None]
"""Takes either a line to print and None, or a step's name and its progress from 0 to 1."""


@dataclass
class Attempt:
    """One quantised version of the model, and how it measured."""

    form: str
    nodes: int
    float_nodes: list[str]
    work: float
    """The share of the weights' multiplications that are in int8."""
    outputs: list[OutputError]
    is_within: bool
    speed_up: float | None = None
    float_ms: float | None = None
    model: onnx.ModelProto | None = field(default=None, repr=False)

    @property
    def worst(self) -> OutputError:
        return max(self.outputs, key=lambda output: output.reach)


class Search:
    """The search for one model and one set of samples.

    Half of the samples are used to calibrate and to rank the nodes. The other half are held out, to
    measure each attempt on data that it has not seen.
    """

    def __init__(
        self, source: FloatModel, samples: Sequence[Feeds], max_error: float, report: Report
    ) -> None:
        self._source, self._max_error, self._report = source, max_error, report
        self._samples = samples
        self.calibration, self.held_out = _halves(samples)
        self._names = [spec.name for spec in source.signature.outputs]
        if odd := [spec for spec in source.signature.outputs if not spec.type.startswith("tensor")]:
            raise ModelError(f"{source.label} gives {odd[0]}, whose error cannot be measured")
        report("running the float model", 0)
        answers = []
        for number, feeds in enumerate(samples, 1):
            try:
                answers.append(source.session.run(self._names, feeds))
            except Exception as error:
                raise InputError(
                    f"{source.label} fails on sample {number}: {explain(error)}"
                ) from None
        self._expected = list(zip(*answers, strict=True))
        for name, values in zip(self._names, self._expected, strict=True):
            filled = [value for value in _halves(values)[1] if value.size]
            telling = sum(value.dtype.kind != "f" or value.any() for value in filled)
            if not filled or 0 < telling < LEAST_TELLING:  # Zeros that stay zeros are no error.
                raise InputError(
                    f"{name!r} is empty or zero on all but {telling} of the samples that are to "
                    "measure its error; give more in which the model finds something"
                )
        for noise in self._errors(source.session):
            if noise.error and not self._are_within([noise]):
                raise ModelError(
                    f"{source.label} differs from itself by {noise.error:.1%} from run to run, so "
                    "no error can be measured; give samples that turn its randomness off"
                )
            if noise.margin > max_error:
                needed = math.ceil(len(samples) * noise.margin / max_error)
                raise InputError(
                    f"{noise.name!r} is right or wrong as a whole, so showing it within "
                    f"{max_error:.1%} takes at least {needed} samples"
                )
        self._switchboard = Switchboard(source)
        self._work = self._switchboard.work(samples[0])

    def attempts(self) -> Iterator[Attempt]:
        """Yield the best attempt of each form that suits the model, timed if within the bound."""
        candidates = self._source.candidates
        convolving = sum(w for n, w in self._work.items() if candidates[n].op_type == CONVOLUTION)
        forms = [DYNAMIC if convolving < _NEGLIGIBLE else MIXED] * (convolving < 1 - _NEGLIGIBLE)
        least_work = 1 - 1 / LEAST_SPEED_UP
        for form in (*forms, STATIC):
            if not (names := form.nodes_of(self._source)):
                continue
            try:
                best = self._best_of(form, names, least_work)
            except Exception as error:  # ORT's tools do not take every graph.
                self._report(f"{form.name}: ONNX Runtime fails on it ({explain(error)})", None)
                continue
            if best.is_within and best.model:
                self._report("timing", 0)
                sessions = self._source.session, self._source.open(best.model)
                best.speed_up, best.float_ms = speed_up(*sessions, self.held_out)
                self._report(f"{form.name}: {best.speed_up:.2f} times as fast", None)
                if best.speed_up >= LEAST_SPEED_UP:
                    least_work = max(least_work, best.work)
            yield best

    def _best_of(self, form: Scheme, names: list[str], least_work: float) -> Attempt:
        """Quantise as many of `names` as the bound allows, starting with the least harmful.

        The bisection gives up once it cannot put more than `least_work` of the work in int8.
        """
        if (best := self._attempt(form, names)).is_within:
            return best
        names.sort(key=lambda name: self._harm[name] ** 2 / self._work[name])
        good, bad = 0, len(names)
        for _ in range(_BISECTIONS):
            work = [0.0, *itertools.accumulate(self._work[name] for name in names), 1.0]
            while bad - good > 1 and work[bad] > max(least_work, work[good] + _PRECISION):
                middle = bisect.bisect(work, (work[good] + work[bad]) / 2, good + 1, bad - 1)
                attempt = self._attempt(form, names[:middle])
                good, bad = (middle, bad) if attempt.is_within else (good, middle)
                best = attempt if attempt.is_within or not best.is_within else best
            has_room = best.worst.reach < _ROOM * self._max_error
            if bad >= len(names) or not (has_room or (not good and bad == 1)):
                break
            # The node that broke the bound was probably ranked too early. Leave it in float, and
            # try the nodes that were ranked after it.
            del names[good:bad]
            bad = len(names) + 1
        return best

    @functools.cached_property
    def _harm(self) -> dict[str, float]:
        progress = functools.partial(self._report, "finding the most harmful nodes")
        groups = [groups_of(answers) for answers in self._expected]
        return self._switchboard.harm(self.calibration, groups, progress)

    def _attempt(self, form: Scheme, names: list[str]) -> Attempt:
        self._report(f"quantising {len(names)} nodes", 0)
        source = self._source
        model = quantised(source, form, names, self.calibration)
        outputs = self._errors(source.open(model))
        work = math.fsum(self._work[name] for name in names)
        spared = [name.rsplit("#", 2)[0] for name in source.candidates if name not in names]
        attempt = Attempt(form.name, len(names), spared, work, outputs, self._are_within(outputs))
        attempt.model = model
        self._report(
            f"{form.name}: {len(names)} of {len(source.candidates)} nodes, {work:.0%} of the work, "
            f"error {attempt.worst.error:.1%}, perhaps {attempt.worst.reach:.1%}",
            None,
        )
        return attempt

    def _errors(self, session: Any) -> list[OutputError]:
        answers = zip(*(session.run(self._names, feeds) for feeds in self._samples), strict=True)
        with np.errstate(all="ignore"):
            return list(map(self._error, self._names, self._expected, answers, strict=True))

    def _error(self, name: str, expected: Sequence[Any], actual: Sequence[Any]) -> OutputError:
        """Return the error on the held-out samples or on all samples, whichever is worse.

        Calibration samples tend to make the error look too small, so they may raise it but never
        lower it.
        """
        unseen = compare(name, _halves(expected)[1], _halves(actual)[1])
        overall = compare(name, expected, actual)
        return replace(max(unseen, overall, key=lambda found: found.reach), worst=overall.worst)

    def _are_within(self, outputs: list[OutputError]) -> bool:
        return all(output.reach <= self._max_error for output in outputs)


def _halves(samples: Sequence[Any]) -> list[list[Any]]:
    """Divide the samples into `_RUNS` consecutive runs, and deal those into two halves in turn.

    Samples may be sorted by kind, so a split in the middle could give unlike halves. Neighbours may
    be nearly equal, as in a video, so alternating single samples would not hold any out.
    """
    return [
        [sample for i, sample in enumerate(samples) if i * _RUNS // len(samples) % 2 == half]
        for half in (0, 1)
    ]
