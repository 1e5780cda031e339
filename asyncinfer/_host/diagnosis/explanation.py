"""Putting the findings about frames and about results into words."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .evidence import Cause, Evidence
from .late_frames import late_frame_findings
from .lateness import Beat
from .slow_results import slow_result_findings


@dataclass(frozen=True)
class Explanation:
    """Why frames were late or results slow in the last ten seconds. It prints as sentences."""

    causes: tuple[Cause, ...]
    """The causes, worst first. It is empty if all is well, or if no cause could be found."""
    sentences: tuple[str, ...]
    """The first sums things up. Each later one gives some evidence, and then its remedy."""

    def __str__(self) -> str:
        return "\n".join(self.sentences)


def explain(evidence: Evidence) -> Explanation:
    intervals_ms, samples = evidence.frames.interval_ms, evidence.samples
    slow_results, summary = list(slow_result_findings(evidence)), "There were no frames to judge"
    findings = slow_results.copy()
    if len(intervals_ms) and (beat := Beat.of(intervals_ms, evidence.fps)):
        findings += late_frame_findings(evidence, beat)
        late = np.count_nonzero(intervals_ms > beat.late_ms)
        summary = f"{late} of {len(intervals_ms)} frames {'was' if late == 1 else 'were'} late"

    weights: dict[Cause | None, float] = defaultdict(float)
    for finding in findings:
        weights[finding.cause] += finding.weight
    findings.sort(key=lambda finding: (-weights[finding.cause], -finding.weight))
    causes = tuple(dict.fromkeys(finding.cause for finding in findings if finding.cause))
    details = [f"{finding.evidence} {finding.remedy}" for finding in findings]
    if findings:
        cause = findings[0].cause
        why = f"mainly because of {_WORDS[cause]}" if cause else "for no clear reason"
        usual = f"and results are slow {why}" if findings[0] in slow_results else why
        summary += f", {findings[0].summary or usual}."
    else:
        summary += ", and nothing held inference up."
        if (busy := samples.busy_share) > 0.5:
            details.append(
                f"Inference was computing for {busy:.0%} of the time. If results are too slow, "
                "use a smaller model, a smaller input, or `asyncinfer quantize`."
            )
    return Explanation(causes, (summary, *details))


_WORDS: dict[Cause, str] = {
    "own frames": "your own code",
    "inference": "inference",
    "other programs": "other programs",
    "no frame cap": "a loop with no frame cap",
    "budget": "budget_ms",
    "other jobs": "competing jobs",
    "loading": "a model that is loading",
    "unused GPU": "a GPU that goes unused",
}
