"""Why results were slow. Each cause is weighed by the share of the jobs' time that it took."""

from collections.abc import Iterator

import numpy as np

from .evidence import Column, Evidence, Finding, Mask, typical

_LEAST_SHARE = 1 / 3
"""A cause is worth reporting if it took this share of the time."""
_LEAST_DELAY_MS = 300.0
"""It must also have taken this long, so that one slow start among quick jobs is not reported."""
_BACKLOG = 4
"""This many waiting jobs for each running one count as a queue, and not just the next input."""
_BACKLOG_WEIGHT, _UNUSED_GPU_WEIGHT = 0.4, 0.5
"""These two causes cannot be measured as time lost, so they rank below those that can.

A queue is often only a symptom, since whatever slows jobs also makes them queue.
"""
_NO_REST_SHARE = 0.85
"""A thread must compute for this share of a frame to count as not resting in it."""
_SLOWEST_UNCAPPED_MS = 20.0
"""A loop that never rests and is slower than this would gain nothing from a frame cap."""
_LOADING_WEIGHT = 0.6
"""Nobody may be waiting for that model yet, so serious trouble with frames comes first."""

_LOAD_EARLY = "Wait for ready() on a loading screen, or run `asyncinfer plan` when you install."


def slow_result_findings(evidence: Evidence) -> Iterator[Finding]:
    for label in evidence.loading:
        what = f"Jobs cannot run yet, because {label} is still loading."
        yield Finding("loading", _LOADING_WEIGHT, what, _LOAD_EARLY)
    samples = evidence.samples
    has_work = samples.is_computing | (samples.running_jobs + samples.waiting_jobs > 0)
    has_work |= samples.gap_wait_ms + samples.budget_wait_ms > 0
    if (missed := samples.missed_deadlines.sum()) > max(2, samples.ended_runs.sum() / 2):
        what = f"{missed:.0f} jobs were dropped, because they could not meet their deadline_ms."
        remedy = "Lengthen the deadline, or use a smaller model."
        yield Finding(None, _LEAST_SHARE, what, remedy, "but most jobs miss their deadline")
    if work_ms := samples.length_ms[has_work].sum():
        findings = [*_waits(evidence, has_work), _hosts_share(evidence, has_work)]
        findings += () if evidence.is_on_gpu else _lack_of_cores(evidence, has_work)
        least = max(_LEAST_SHARE, _LEAST_DELAY_MS / work_ms)
        yield from (finding for finding in findings if finding.weight >= least)


def _waits(evidence: Evidence, has_work: Mask) -> Iterator[Finding]:
    samples = evidence.samples

    def label(models: Column) -> str:
        number = int(typical(models[models > 0]))
        return evidence.labels.get(number, "a model that has since been unloaded")

    share = samples.mean(samples.unloaded_model > 0, has_work)
    remedy = "Wait for ready(). New input shapes are planned once, when a job first has them."
    what = f"Jobs waited for {label(samples.unloaded_model)} to be loaded or planned"
    yield Finding("loading", share, f"{what} for {share:.0%} of their time.", remedy)

    share = float(samples.budget_wait_ms.sum() / samples.length_ms[has_work].sum())
    what = f"Jobs waited for {share:.0%} of their time because budget_ms was spent."
    yield Finding("budget", share, what, "Raise budget_ms, or leave it out.")

    share = samples.mean(samples.outranked_model > 0, has_work)
    what = f"The jobs of {label(samples.outranked_model)} waited behind another model's"
    remedy = "Raise their priority=, or give the other model less to do."
    yield Finding("other jobs", share, f"{what} for {share:.0%} of the time.", remedy)

    is_queue = (samples.running_jobs > 0) & (
        samples.waiting_jobs >= _BACKLOG * samples.running_jobs
    )
    waiting = samples.mean(samples.waiting_jobs, is_queue)
    what = f"Jobs came faster than they ran, and about {waiting:.0f} were waiting."
    remedy = "Submit fewer, use a stream that keeps the newest, or load the model with max_batch=."
    yield Finding("other jobs", _BACKLOG_WEIGHT * samples.mean(is_queue, has_work), what, remedy)

    if evidence.unused_gpu:
        share = samples.busy_share
        what = f"Inference was computing for {share:.0%} of the time, but {evidence.unused_gpu}."
        remedy = "Run `asyncinfer doctor`, and read model.plan.reason."
        yield Finding("unused GPU", _UNUSED_GPU_WEIGHT * share, what, remedy)


def _lack_of_cores(evidence: Evidence, has_work: Mask) -> Iterator[Finding]:
    samples = evidence.samples
    others, ours, is_full = samples.others_cores, samples.our_cores, samples.is_full > 0
    is_crowded = samples.is_computing & is_full & (others >= 0.5)
    share = samples.mean(is_crowded * others / (others + ours).clip(0.5), has_work)
    theirs, left = samples.mean(others, is_crowded), samples.mean(ours, is_crowded)
    what = f"Other programs used {theirs:.1f} cores, which left inference {left:.1f}."
    yield Finding("other programs", share, what, "Close those programs, or lower their priority.")

    # The machine is full, but not with other programs, so the runs take cores from each other.
    is_shared = (samples.runs > 1) & is_full & ~is_crowded
    share = samples.mean(is_shared * (1 - ours / samples.runs.clip(1)).clip(0), has_work)
    runs, cores = samples.mean(samples.runs, is_shared), samples.mean(ours, is_shared)
    what = f"{runs:.0f} jobs at a time shared {cores:.1f} cores."
    yield Finding("other jobs", share, what, "Give the one that matters a higher priority=.")


def _hosts_share(evidence: Evidence, has_work: Mask) -> Finding:
    """Find how much the host's loop slows inference, by leaving no gaps or by using the cores."""
    frames, samples = evidence.frames, evidence.samples
    interval_ms = typical(frames.interval_ms) or 1.0
    # Where the system does not count processor time, the marks are all there is to go by.
    busy_ms = frames.thread_ms if frames.thread_ms.any() else frames.span_ms
    # Time between the marks proves nothing by itself, since it may hold a wait for vsync.
    is_restless = np.maximum(frames.thread_ms, frames.span_ms) > 0.97 * frames.interval_ms
    is_restless &= frames.thread_ms > _NO_REST_SHARE * frames.interval_ms
    never_rests = is_restless.sum() > 0.75 * len(is_restless)

    held = float(samples.gap_wait_ms.sum() / samples.length_ms[has_work].sum())
    held_back = f"Jobs were held back for {held:.0%} of their time"
    hosts = typical(frames.process_ms) / interval_ms
    ours, others = (samples.mean(c, has_work) for c in (samples.our_cores, samples.others_cores))
    share, what = held, held_back
    is_short_of_cores = not evidence.is_on_gpu and samples.mean(samples.is_full, has_work) > 0.5
    if is_short_of_cores and hosts > held * (hosts + ours + others):
        share, what = hosts / (hosts + ours + others), f"Inference got only {ours:.1f} cores"

    slowest_ms = 1.05 * 1000 / evidence.fps if evidence.fps else _SLOWEST_UNCAPPED_MS
    if never_rests and interval_ms < slowest_ms:
        why = f"your loop never rests: it draws {1000 / interval_ms:.0f} frames a second"
        remedy = "Turn on vsync, or sleep until the next frame is due. Do not wait by spinning."
        return Finding("no frame cap", share, f"{what}, because {why}.", remedy)
    lighten = "Make the frames and your other threads lighter, or lower the frame rate."
    if never_rests or hosts > 1.5:
        why = f"your program keeps {max(hosts, 1):.1f} cores busy"
        return Finding("own frames", share, f"{what}, because {why}.", lighten)
    # A loop that rests is entitled to its core, so only the time that jobs were held back counts.
    if typical(busy_ms) > interval_ms * held / 2:
        why = f"a frame's own work takes {typical(busy_ms):.1f} of its {interval_ms:.1f} ms"
        return Finding("own frames", held, f"{held_back}, because {why}.", lighten)
    why = "they would otherwise make frames late"
    remedy = "Use a smaller or a quantised model, or a shorter slice_ms=."
    return Finding("inference", held, f"{held_back}, because {why}.", remedy)
