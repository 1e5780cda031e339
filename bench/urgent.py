"""How long a small urgent job takes while other models load, first run and unload."""

import itertools
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import heading, inputs, model, plain, row

import asyncinfer

HEAVY = {name: inputs(name) for name in ("resnet50", "detector", "minilm", "dinov2-small")}
SMALL, ROUNDS = inputs("policy"), 3


def beside(churn, ask):
    """Gives what each request waited to start, which `ask` says, and until it was answered."""
    thread, dice, took_ms = threading.Thread(target=churn), random.Random(0), []
    thread.start()
    while thread.is_alive():
        pause_s = dice.uniform(0.002, 0.014)
        due = time.perf_counter() + pause_s
        time.sleep(pause_s)
        took_ms.append((ask(), (time.perf_counter() - due) * 1000))
    return took_ms


def second_thread():
    def churn():
        for name, feeds in HEAVY.items():
            session = plain(name)
            for _ in range(10):
                session.run(None, feeds)

    def run(asked):
        waited_ms = (time.perf_counter() - asked) * 1000
        small.run(None, SMALL)
        return waited_ms

    with ThreadPoolExecutor(1) as pool:
        small = plain("policy", 1)
        return beside(churn, lambda: pool.submit(run, time.perf_counter()).result())


def ours():
    def churn():
        for name, feeds in HEAVY.items():
            heavy = runtime.load(model(name))
            for _ in range(10):
                heavy.submit(feeds).wait()
            heavy.unload()

    def ask():
        (job := small.submit(SMALL, priority=1)).wait()
        return job.timing.start_ms

    with tempfile.TemporaryDirectory() as cache, asyncinfer.Runtime(cache_dir=cache) as runtime:
        small = runtime.load(model("policy"), example=SMALL)
        small.wait_ready()
        return beside(churn, ask)


ways = {"a second thread": second_thread, "asyncinfer": ours}
turns = [[way() for way in ways.values()] for _ in range(ROUNDS)]
heading("ms", "requests", "wait to start, median", "p99", "due to answered, median", "p99")
for name, own in zip(ways, zip(*turns, strict=True), strict=True):
    took_ms = list(itertools.chain(*own))
    row(name, len(took_ms), *np.percentile(took_ms, [50, 99], axis=0).T.flat)
