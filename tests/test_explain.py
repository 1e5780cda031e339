"""The figures about frames and jobs, and the explanations that are made from them."""

import itertools
import mmap
import re
import time

import numpy as np
import pytest

import asyncinfer
from asyncinfer._host.diagnosis.evidence import Evidence, FrameTimes, Samples
from asyncinfer._host.diagnosis.explanation import explain
from asyncinfer._host.diagnosis.lateness import Lateness
from asyncinfer._transport import counters
from asyncinfer._vocabulary.messages import Block

from .helpers import FOREVER, chain, count, counter, draw_until, floats, stopped, until, worker

PERIOD = 1000 / 60


def marked(intervals_ms, fps=None, ask=Lateness.keep_up):
    """Gives the count of late frames and the worst interval."""
    shared = counters.Counters(mmap.mmap(-1, counters.BYTES), Block(0, 0, counters.BYTES))
    lateness = Lateness(shared, fps)
    for at_ms in itertools.accumulate(intervals_ms, initial=1000.0):
        shared.mark(at_ms), shared.mark(at_ms + 1), ask(lateness)
    return lateness.count()


@pytest.mark.parametrize("fps", [60, None])
def test_every_frame_that_a_player_would_feel_is_counted(fps):
    assert marked(([PERIOD] * 60 + [400]) * 5, fps) == (5, pytest.approx(400))
    # Most frames of this loop are slow, and there are more of them than the ring holds.
    uneven = np.random.default_rng(0).uniform(5, 35, 10_000).clip(PERIOD)
    assert marked(uneven, fps)[0] == (uneven > 1.25 * PERIOD).sum() > 4000
    # A loop that keeps to a timetable makes up for a late frame with a short one.
    assert marked([PERIOD] * 8 + ([PERIOD] * 8 + [25, 8.3]) * 30, fps)[0] == 30


def test_a_slow_loop_is_late_only_against_the_rate_that_was_asked_for():
    assert marked([2 * PERIOD] * 100, 60)[0] == 100 and marked([2 * PERIOD] * 100)[0] == 0
    assert marked([2, 3, 5, 2] * 100 + [40, 2])[0] == 1  # With no frame cap.
    assert marked([]) == (0, 0) and marked([30, 50]) == (0, 50)


def test_the_count_does_not_depend_on_when_it_is_read():
    intervals_ms = [2 * PERIOD] * 100 + [PERIOD] * 700 + [2 * PERIOD] * 900
    assert marked(intervals_ms) == marked(intervals_ms, ask=Lateness.count) > (400,)


def test_an_old_pause_counts_only_for_its_last_part():
    shared = counters.Counters(mmap.mmap(-1, counters.BYTES), Block(0, 0, counters.BYTES))
    for at_ms in (10, 20, 60_000, 60_020):
        shared.mark(at_ms), shared.mark(at_ms + 1)
    assert FrameTimes.since(shared, 59_000).interval_ms.tolist() == [1000, 20]


def story(late={}, usual={}, activity={}, while_late={}, pauses=False, calls=False, **facts):  # noqa: B006
    """Ten seconds in which every tenth frame is as `late` says, and a sample spans one frame."""
    frames, samples, waits, at_ms = [], [], [], 0.0
    for number in range(600):
        is_paused, is_late = pauses and number // 50 % 2, bool(late) and number % 10 == 5
        is_late &= not is_paused
        frame = {"interval": PERIOD, "thread": 6} | usual | (late if is_late else {})
        frame["thread"] /= pauses if is_paused else 1
        thread = frame["thread"]
        frames.append((at_ms, frame["interval"], frame.get("span", thread), thread, thread + frame.get("siblings", 0)))  # fmt: skip
        sample = dict.fromkeys(counters.Sample._fields, 0) | {"overlaps": 1}
        sample |= {} if is_paused else {"runs": 1, "running_jobs": 1, "our_cores": 1} | activity
        sample |= {"began_ms": at_ms, "ended_ms": at_ms + frame["interval"] + 1e-6}
        samples.append(counters.Sample(**sample | (while_late if is_late else {})))
        waits += [(at_ms + 6, at_ms + frame["interval"])] * (
            calls == "always" or (is_late and calls)
        )
        at_ms += frame["interval"]
    usual_facts = {"fps": None, "is_on_gpu": False, "labels": {1: "'a.onnx'"}, "loading": [], "unused_gpu": None}  # fmt: skip
    columns = FrameTimes(*np.array(frames, float).T), Samples(*np.array(samples, float).T)
    return explain(Evidence(*columns, waits, **usual_facts | facts))


MISSED = {"interval": 2 * PERIOD}
WAITED = {"core_wait_ms": 12}
HELD = {"runs": 0, "waiting_jobs": 1, "running_jobs": 0, "overlaps": 0}
STORIES = {
    "all is well": ({}, None, "0 of 600 frames were late, and nothing held"),
    "heavy frames": ({"late": MISSED | {"thread": 30}}, "own frames", "In 60 late frames of up to 33 ms, your own code took over 16.7 ms. .* disk.$"),
    "heavy frames that also waited": ({"late": MISSED | {"thread": 30}, "while_late": {"core_wait_ms": 3}}, "own frames", "own code"),
    "narrowly heavy frames": ({"late": MISSED | {"thread": 18}}, "own frames", "no telling"),
    "a sleep in the frame": ({"late": {"interval": 400, "span": 399}}, "own frames", "own code"),
    "a sleep outside it": ({"late": {"interval": 400}}, "own frames", "stood still"),
    "the host's threads": ({"late": MISSED | {"siblings": 60}, "while_late": WAITED}, "own frames", "behind other threads of your own"),
    "wait()": ({"late": {"interval": 90, "span": 89}, "calls": True}, "inference", "waiting for a job"),
    "a core taken": ({"late": MISSED | {"span": 18}, "while_late": WAITED}, "inference", "core beside inference"),
    "shared caches": ({"usual": {"thread": 14}, "late": MISSED | {"thread": 18}, "pauses": 1.4}, "inference", "40% more slowly"),
    "a busy GPU": ({"late": MISSED | {"span": 30}, "pauses": 1, "is_on_gpu": True}, "inference", "rarer without it.*FrameTimer"),
    "a GPU with no comparison": ({"late": MISSED | {"span": 30}, "is_on_gpu": True}, None, "cannot be told"),
    "a slow swap": ({"late": MISSED}, None, "60 of 600 frames were late, for no clear reason"),
    "a swap within the marks": ({"usual": {"span": 16.6}, "late": MISSED | {"span": 33}}, None, "cannot be told"),
    "others take the render core": ({"late": MISSED, "while_late": WAITED | {"others_cores": 3}}, "other programs", "core while other programs used"),
    "others starve inference": ({"activity": {"others_cores": 12, "our_cores": 3, "is_full": 1}}, "other programs", "12.0 cores, which left inference 3.0"),
    "others on a large machine": ({"activity": {"others_cores": 2, "our_cores": 7}}, None, "nothing held"),
    "no cap": ({"usual": {"interval": 5, "thread": 5}, "activity": HELD | {"gap_wait_ms": 4.5}}, "no frame cap", "90% .* 200 frames a second"),
    "no cap, and cores to spare": ({"usual": {"interval": 5, "thread": 5}, "activity": {"our_cores": 15, "is_full": 1}}, None, "nothing held"),
    "full frames": ({"usual": {"thread": 14}, "activity": HELD | {"gap_wait_ms": 14}}, "own frames", "14.0 of its 16.7 ms"),
    "backed off": ({"usual": {"thread": 2}, "activity": HELD | {"gap_wait_ms": 10}}, "inference", "would otherwise make frames late"),
    "always too heavy for vsync": ({"usual": MISSED | {"thread": 19}, "fps": 60}, "own frames", "600 of 600 frames were late, mainly because of your own code"),
    "the same with no processor clock": ({"usual": MISSED | {"thread": 0, "span": 19}, "fps": 60}, "own frames", "own code took"),
    "vsync with no processor clock": ({"usual": {"thread": 0, "span": 16.6}, "activity": HELD | {"gap_wait_ms": 15}}, "own frames", "results are slow"),
    "the GIL": ({"late": MISSED | {"span": 30, "siblings": 25}}, "own frames", "GIL"),
    "a cap below fps": ({"usual": MISSED, "fps": 60}, "own frames", "steady 30 frames a second, and not 60"),
    "a capped loop that is nearly full": ({"usual": {"thread": 15}, "activity": {"is_full": 1}}, None, "nothing held"),
    "wait() in every frame": ({"usual": {"interval": 100, "span": 99}, "calls": "always"}, "inference", "loop to 10 frames a second"),
    "one slow start": ({"activity": HELD | {"waiting_jobs": 0}, "late": {"interval": 4, "thread": 1}, "while_late": {"gap_wait_ms": 4}}, None, "nothing held"),
    "a budget": ({"activity": HELD | {"budget_wait_ms": 15}}, "budget", "90% of their time"),
    "a higher priority": ({"activity": {"outranked_model": 1}}, "other jobs", "'a.onnx' waited"),
    "a queue": ({"activity": {"waiting_jobs": 50}}, "other jobs", "about 50"),
    "too many models": ({"activity": {"runs": 4, "running_jobs": 4, "is_full": 1}}, "other jobs", "4 jobs at a time shared 1.0"),
    "planning": ({"activity": HELD | {"unloaded_model": 1}}, "loading", "'a.onnx' to be loaded"),
    "a GPU that is not needed": ({"activity": {"runs": 0, "running_jobs": 0}, "unused_gpu": "it is unused"}, None, "nothing held"),
}  # fmt: skip


@pytest.mark.parametrize("name", STORIES)
def test_each_story_gets_its_cause_and_no_other(name):
    options, cause, words = STORIES[name]
    found = story(**options)
    assert found.causes == ((cause,) if cause else ())
    assert re.search(words, str(found), re.MULTILINE)


def test_the_weightiest_cause_comes_first():
    budget = {"activity": HELD | {"budget_wait_ms": 12}}
    assert story(late={"interval": 22, "thread": 21}, **budget).causes == ("budget", "own frames")
    assert story(late={"interval": 90, "thread": 89}, **budget).causes == ("own frames", "budget")


# The rest run a real worker, and wait until its evidence shows what was planted.


def test_loading_is_explained_without_the_worker_and_a_closed_runtime_still_answers():
    with asyncinfer.Runtime() as runtime:
        assert runtime.explain().causes == () and "no frames" in str(runtime.explain())
        until(lambda: runtime.device)
        with stopped(runtime):
            runtime.load(chain())
            assert runtime.explain().causes == ("loading",)
    assert "loading" not in runtime.explain().causes


def test_a_budget_is_named(frames_never_stop, full_priority):
    with asyncinfer.Runtime(chain(64, 256, 256), budget_ms=0.001, fps=5, threads=1) as runtime:
        runtime.wait_ready()
        stream, x = runtime.stream(), floats(256, 256)
        draw_until(runtime, lambda: "budget" in runtime.explain().causes, lambda: stream.push(x))


def test_a_higher_priority_and_an_unused_gpu_are_named(patch_children):
    patch_children(
        "_worker", "import asyncinfer._devices.hardware as h; h.gpu_makers = lambda: ['AMD']"
    )
    with asyncinfer.Runtime(counter(), example=count(1)) as runtime:
        other = runtime.load(counter(), example=count(1))
        runtime.wait_ready(), other.wait_ready()
        runtime.submit(count(FOREVER), priority=1), other.submit(count(FOREVER))
        until(lambda: {"other jobs", "unused GPU"} <= set(runtime.explain().causes))
        assert "the AMD GPU goes unused" in str(runtime.explain())


def test_missed_deadlines_are_named():
    with asyncinfer.Runtime(counter(), example=count(1)) as runtime:
        runtime.wait_ready()
        for job in [runtime.submit(count(FOREVER), deadline_ms=50) for _ in range(30)]:
            until(job.done)
        until(lambda: "could not meet their deadline_ms" in str(runtime.explain()))


def test_a_wait_on_the_render_thread_is_blamed_on_inference():
    with asyncinfer.Runtime(counter(), example=count(1), fps=60) as runtime:
        runtime.wait_ready()
        with runtime.frame(), pytest.raises(asyncinfer.UnfinishedError):
            runtime.submit(count(FOREVER)).wait(0.4)
        runtime.begin_frame()
        found = runtime.statistics()
        assert found.late_frames == 1 and found.worst_frame_ms >= 400
        assert "waiting for a job" in str(runtime.explain())


@pytest.mark.needs("posix")
def test_time_without_a_core_does_not_count_as_computing():
    with asyncinfer.Runtime(counter(), example=count(1), threads=1) as runtime:
        runtime.wait_ready()
        process, job = worker(runtime), runtime.submit(count(FOREVER), deadline_ms=3000)
        began_s = process.cpu_times().user
        until(lambda: process.cpu_times().user > began_s + 0.05)
        with stopped(runtime):
            time.sleep(3)
        until(job.done)
        used_ms = 1000 * (sum(process.cpu_times()[:2]) - began_s)
        assert job.timing.core_wait_ms > 2900 and 0 < job.timing.compute_ms < used_ms
