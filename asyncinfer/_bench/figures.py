"""The benchmark's statistics: figures with 95% intervals, and the verdict drawn from them.

A turn is one short run of one strategy, and a round has one turn of each (see `harness`). Each
round gives one sample of each figure, and strategies are compared within the same rounds. A point
is a percentage point of late frames.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._quantizing.measuring import margin_of
from .harness import Rounds, Turn

HOLDS_WITHIN = 0.5
"""A strategy "holds frames" if it adds at most this many points of late frames."""
# Rates that differ by less than this fraction count as equal.
SAME_RATE = 0.03
_NOTABLE_RATE, _NOTABLE_LATE = 0.1, 2.0
"""A difference larger than these matters: a fraction of the rate, and points of late frames.

A result whose intervals could hide such a difference is too noisy to tell.
"""
VARIANT = " *"
"""The suffix in the name of a strategy that runs the `--variant` model."""
ACROSS = f"{VARIANT} against the original"


Finding = Literal["ahead", "behind", "mixed", "too close to tell", "too noisy to tell"]


class Estimate(NamedTuple):
    value: float
    margin: float
    """Half the width of the 95% interval."""

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ±{self.margin:{spec.lstrip('+')}}"


@dataclass(frozen=True)
class Figures:
    """One strategy's results in one scene, which make one row of the report."""

    strategy: str
    late_percent: Estimate
    added_late: Estimate
    """The points of late frames that this strategy adds to no inference in the same rounds."""
    late_frames: int
    slowed_late_frames: int
    work_ms: Estimate
    added_work_ms: Estimate
    p99_ms: Estimate
    host_ms: Estimate
    """Render-thread time inside the strategy's own calls, per frame."""
    per_second: Estimate
    ratio: Estimate | None
    """asyncinfer's rate divided by this strategy's."""
    age_ms: Estimate | None
    sooner: Estimate | None
    """This strategy's time from input to result, divided by asyncinfer's."""
    cpu_percent: Estimate
    gpu_percent: Estimate | None
    frame_ms: list[float] = field(repr=False)


class Verdict(NamedTuple):
    outcome: Finding
    rival: str
    words: str


def estimate(samples: ArrayLike) -> Estimate:
    """The mean and 95% interval of samples, of which there is one from each round.

    Single frames cannot serve as samples, because the frames within a turn are not independent.
    """
    values = np.asarray(samples, float)
    return Estimate(float(values.mean()), margin_of(values))


def summarise(rounds: Rounds) -> list[Figures]:
    """Return the figures of each strategy, with no inference first and asyncinfer last."""
    control, *_, ours = rounds.turns.values()
    return [_figures(name, turns, control, ours) for name, turns in rounds.turns.items()]


def verdicts_of(results: dict[str, Rounds]) -> dict[str, Verdict]:
    """Judge each scene, comparing strategies that run the same model.

    With a variant there are two more verdicts: one among the strategies that run the variant, and
    one of asyncinfer on the variant against the rivals on the original.
    """
    verdicts = {}
    for title, rounds in results.items():
        control, *names = rounds.turns
        cases = {title: (plain := [name for name in names if not name.endswith(VARIANT)])}
        if starred := names[len(plain) :]:
            cases |= {title + VARIANT: starred, title + ACROSS: [*plain[:-1], starred[-1]]}
        for case, chosen in cases.items():
            verdicts[case] = judge(Rounds({n: rounds.turns[n] for n in (control, *chosen)}))
    return verdicts


def judge(rounds: Rounds) -> Verdict:
    """Compare asyncinfer with the fastest of the rivals that add the fewest late frames."""
    _, *rivals, ours = summarise(rounds)
    limit = max(0.0, min(rival.added_late.value for rival in rivals)) + HOLDS_WITHIN
    rival = min(rivals, key=lambda r: (max(r.added_late.value, limit), -r.per_second.value))
    assert rival.ratio is not None
    turns = rounds.turns
    later = _late(turns[ours.strategy], turns[rival.strategy])
    gains = [
        _beyond(rival.ratio.value - 1, max(rival.ratio.margin, SAME_RATE)),
        _beyond(-later.value, max(later.margin, HOLDS_WITHIN)),
    ]
    words = (
        f'{rival.ratio:.2f} times the rate of "{rival.strategy}", with {ours.added_late:+.1f} '
        f"points of late frames against its {rival.added_late:+.1f}"
    )
    may_lose = (
        rival.ratio.value - rival.ratio.margin < 1 - _NOTABLE_RATE
        or later.value + later.margin > _NOTABLE_LATE
    )
    may_win = (
        rival.ratio.value + rival.ratio.margin > 1 + _NOTABLE_RATE
        or later.value - later.margin < -_NOTABLE_LATE
    )
    outcome: Finding = "too noisy to tell" if may_lose or may_win else "too close to tell"
    if min(gains) < 0:
        outcome = "mixed" if max(gains) > 0 else "behind"
    elif max(gains) > 0 and not may_lose:
        outcome = "ahead"
    return Verdict(outcome, rival.strategy, words)


def _beyond(difference: float, margin: float) -> int:
    """Return 1 or -1 if the difference exceeds the margin in that direction, and otherwise 0."""
    return (difference > margin) - (difference < -margin)


def _figures(name: str, turns: list[Turn], control: list[Turn], ours: list[Turn]) -> Figures:
    work_ms = np.array([np.mean(turn.work_ms) for turn in turns])
    ages_ms = [np.mean(turn.ages_ms) for turn in turns if turn.ages_ms]
    gpu_percent = [turn.gpu_percent for turn in turns if turn.gpu_percent is not None]
    pairs = [] if turns is control or turns is ours else list(zip(ours, turns, strict=True))
    return Figures(
        strategy=name,
        late_percent=_late(turns, None),
        added_late=_late(turns, control),
        late_frames=sum(sum(turn.late) for turn in turns),
        slowed_late_frames=sum(turn.slowed_late for turn in turns),
        work_ms=estimate(work_ms),
        added_work_ms=estimate(work_ms - [np.mean(turn.work_ms) for turn in control]),
        p99_ms=estimate([np.percentile(turn.work_ms, 99) for turn in turns]),
        host_ms=estimate([np.mean(turn.host_ms) for turn in turns]),
        per_second=estimate([turn.per_second for turn in turns]),
        ratio=_ratio([(a.per_second, b.per_second) for a, b in pairs]),
        age_ms=estimate(ages_ms) if len(ages_ms) > 1 else None,
        sooner=_ratio(
            [(fmean(b.ages_ms), fmean(a.ages_ms)) for a, b in pairs if a.ages_ms and b.ages_ms]
        ),
        cpu_percent=estimate([turn.cpu_percent for turn in turns]),
        gpu_percent=estimate(gpu_percent) if gpu_percent else None,
        frame_ms=[round(ms, 2) for turn in turns for ms in turn.work_ms],
    )


def _late(turns: Sequence[Turn], others: Sequence[Turn] | None) -> Estimate:
    """The percentage of late frames in `turns`, less that in `others` if they are given."""
    late = np.array([np.mean(turn.late) for turn in turns])
    found = estimate(100 * (late - [np.mean(turn.late) for turn in others] if others else late))
    # If all rounds agree, as when none had a late frame, the margin would be zero. Use the rule of
    # three instead: an event not seen in n frames may still have a rate of 3 / n.
    return Estimate(found.value, found.margin or 300 / sum(len(turn.late) for turn in turns))


def _ratio(pairs: Sequence[tuple[float, float]]) -> Estimate | None:
    """The geometric mean of the pairs' ratios, or None if there are too few for an interval."""
    if len(pairs) < 2:
        return None
    logs = estimate([math.log(a / b) for a, b in pairs])
    return Estimate(math.exp(logs.value), math.exp(logs.value) * math.sinh(min(logs.margin, 5)))
