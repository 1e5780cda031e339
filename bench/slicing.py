"""What slicing costs by the wall clock, and that it changes no bit: python bench/slicing.py [MODEL ...]"""

import sys
import time

import numpy as np
import psutil
from common import heading, inputs, model, plain, row, take_turns, timed_ms

import asyncinfer

NAMES = "resnet50 dinov2-small minilm minilm-int8 piper shufflenet detector detector-1080p"


def measure(name):
    def contend():
        """For a while after two priorities have met, jobs run in slices."""
        jobs = [runtime.submit(feeds, priority=priority) for priority in (0, 1)]
        for job in jobs:
            assert np.array_equal(job.wait(), expected), "not bit-identical"
        return jobs[0].timing.slices

    def whole():
        session.run(None, feeds)  # Both sides are timed with their threads awake and apart.
        return timed_ms(lambda: session.run(None, feeds))

    def sliced():
        contend()
        began = time.perf_counter()
        (job := runtime.submit(feeds)).wait()
        took_ms = (time.perf_counter() - began) * 1000
        assert job.timing.slices == len(runtime.plan.slices)
        return took_ms

    session, feeds = plain(name), inputs(name)
    expected = session.run(None, feeds)[0]
    with asyncinfer.Runtime(model(name), device="cpu", example=feeds, timeline=True) as runtime:
        runtime.wait_ready()
        while contend() < len(runtime.plan.slices) or runtime.status.is_planning:
            pass
        while psutil.Process(runtime.statistics().worker_pid).children():
            time.sleep(0.2)  # The planner is still about.
        skipped, plan = len(runtime.timeline().spans), runtime.plan
        rounds = int(np.clip(1200 / plan.whole_ms, 5, 30))
        ms, ratios = take_turns(rounds, whole=whole, sliced=sliced)
        spans = runtime.timeline().spans[skipped:]
    each = [
        np.median([span.end_ms - span.start_ms for span in spans if span.name == f"slice {index}"])
        for index in range(len(plan.slices))
    ]
    row(
        name,
        ms["whole"],
        len(plan.slices),
        plan.split_nodes,
        ratios["sliced"],
        np.percentile(each, 95),
        max(each),
    )


heading(
    "model",
    "plain ORT, ms",
    "slices",
    "nodes split",
    "sliced / plain",
    "p95 slice, ms",
    "longest, ms",
)
for name in sys.argv[1:] or NAMES.split():
    measure(name)
