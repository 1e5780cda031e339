"""What slicing costs, and that it changes no bit: python bench/slicing.py [MODEL ...]"""

import sys
import time

import numpy as np
import psutil
from common import heading, inputs, model, plain, row, take_turns, timed_ms

import asyncinfer

NAMES = "resnet50 dinov2-small minilm minilm-int8 piper shufflenet detector detector-1080p"


def measure(name):
    def sliced():
        with runtime.frame():  # The thread that draws waits, so slices run back to back.
            jobs.append(runtime.submit(feeds))
            assert np.array_equal(jobs[-1].wait(), expected), "not bit-identical"
        return jobs.pop().timing.compute_ms

    def warm(call):
        """Both are timed on their second run in a row, when their threads are awake and apart."""
        return lambda: (call(), call())[1]

    session, feeds, jobs = plain(name), inputs(name), []
    expected = session.run(None, feeds)[0]
    with asyncinfer.Runtime(model(name), device="cpu", example=feeds, timeline=True) as runtime:
        runtime.wait_ready()
        sliced()
        while psutil.Process(runtime.statistics().worker_pid).children():
            time.sleep(0.2)  # The planner is still about.
        skipped = len(runtime.timeline().spans)
        rounds = int(np.clip(1200 / runtime.plan.whole_ms, 5, 30))
        ms, ratios = take_turns(
            rounds,
            whole=warm(lambda: timed_ms(lambda: session.run(None, feeds))),
            sliced=warm(sliced),
        )
        spans = [s for s in runtime.timeline().spans[skipped:] if s.name.startswith("slice")]
        plan = runtime.plan
    each = np.median(np.reshape([s.end_ms - s.start_ms for s in spans], (2 * rounds, -1)), axis=0)
    row(
        name,
        ms["whole"],
        len(plan.slices),
        plan.split_nodes,
        ratios["sliced"],
        np.percentile(each, 95),
        each.max(),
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
