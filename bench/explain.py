"""Plants each cause of trouble in a real loop, and counts how often `explain` names it first.

    python bench/explain.py [TRIALS] [CASE ...]

Each trial has a new runtime, and draws at 60 Hz for three seconds. The frame rate is not given.
"""

import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from common import heading, inputs, model, row

import asyncinfer

PERIOD_S = 1 / 60
PATH, FEEDS = model("resnet50"), inputs("resnet50")
# No machine here has a GPU that cannot be used, so the worker is told of one.
PRETEND = "import asyncinfer._devices.hardware as h; h.gpu_makers = lambda: ['NVIDIA']"


def compute(ms):
    until_s = time.thread_time() + ms / 1000
    while time.thread_time() < until_s:
        pass


def draw(runtime, work=lambda number: compute(5), seconds=3.0, is_capped=True, priority=0):
    stream, until_s = runtime.stream(priority=priority), time.perf_counter() + seconds
    for number in itertools.count():
        if (began_s := time.perf_counter()) > until_s:
            return runtime.explain()
        with runtime.frame():
            work(number)
            stream.poll()
            if stream.wants_input:
                stream.push(FEEDS)
        time.sleep(is_capped * max(0, began_s + PERIOD_S - time.perf_counter()))


@contextlib.contextmanager
def ready(**options):
    with asyncinfer.Runtime(PATH, **{"device": "cpu"} | options) as runtime:
        runtime.wait_ready()
        yield runtime


def plainly(options=(), **loop):
    with ready(**dict(options)) as runtime:
        return draw(runtime, **loop)


def waiting_for_jobs():
    with ready() as runtime:
        return draw(runtime, lambda n: compute(5) or n % 20 or runtime.submit(FEEDS).wait())


@contextlib.contextmanager
def patched_worker(code):
    with tempfile.TemporaryDirectory() as folder:
        guard = "import os\nif 'asyncinfer._worker' in os.environ.values():\n    "
        Path(folder, "sitecustomize.py").write_text(guard + code)
        sys.path.append(folder)
        try:
            yield
        finally:
            sys.path.remove(folder)


def taking_the_core():
    """The scheduler is good at preventing this, so its priorities and its pinning are broken."""
    code = "import asyncinfer._transport.threads as t; t.lower = t.pin = t.give_way = t.never_preempt = lambda *_, **__: None"
    with patched_worker(code):
        return plainly({"threads": 4 * psutil.cpu_count()}, work=lambda _: compute(11))


def busy_programs():
    with ready() as runtime, contextlib.ExitStack() as stack:
        for _ in range(psutil.cpu_count()):
            program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(program.kill)
        return draw(runtime)


def outranked():
    def work(_):
        compute(5)
        while sum(not job.done() for job in jobs[-3:]) < 3:
            jobs.append(urgent.submit(FEEDS, priority=1))

    with ready() as runtime:
        urgent, jobs = runtime.load(PATH), []
        urgent.wait_ready()
        return draw(runtime, work)


def loading():
    with (
        tempfile.TemporaryDirectory() as folder,
        asyncinfer.Runtime(PATH, device="cpu", cache_dir=folder) as runtime,
    ):
        return draw(runtime, seconds=1)


def unused_gpu():
    with patched_worker(PRETEND):
        return plainly({"device": "auto"})


dice = random.Random(0)
CASES = {
    "a healthy loop, 30% busy": (None, plainly),
    "a healthy loop, 70% busy": (None, lambda: plainly(work=lambda _: compute(11.7))),
    "a freeze of 400 ms each second": ("own frames", lambda: plainly(work=lambda n: compute(5) or time.sleep(0.4 * (n % 40 == 20)))),
    "uneven frames of 5 to 28 ms": ("own frames", lambda: plainly(work=lambda _: compute(dice.uniform(5, 28)))),
    "wait() in every 20th frame": ("inference", waiting_for_jobs),
    "inference on the render thread's core": ("inference", taking_the_core),
    "a busy program for each core": ("other programs", busy_programs),
    "no sleep between frames": ("no frame cap", lambda: plainly(is_capped=False)),
    "budget_ms=2": ("budget", lambda: plainly({"budget_ms": 2})),
    "a busy model of higher priority": ("other jobs", outranked),
    "a model's first load": ("loading", loading),
    "a GPU without its driver": ("unused GPU", unused_gpu),
}  # fmt: skip

trials = int(sys.argv[1]) if sys.argv[1:] else 10
heading("planted", "expected", "named first", "named first in its place")
for title, (expected, plant) in CASES.items():
    if sys.argv[2:] and not any(word in title for word in sys.argv[2:]):
        continue
    found = [plant() for _ in range(trials)]
    firsts = Counter(next(iter(each.causes), None) for each in found)
    row(title, expected or "nothing", f"{firsts.pop(expected, 0)} of {trials}", dict(firsts) or "")
    wrong = [each for each in found if next(iter(each.causes), None) != expected]
    print(*(wrong or found[:1]), sep="\n", file=sys.stderr)

with ready() as runtime:
    draw(runtime, seconds=10.5)
    costs_ms = []
    for _ in range(20):
        began_s = time.perf_counter()
        runtime.explain()
        costs_ms.append((time.perf_counter() - began_s) * 1000)
        time.sleep(PERIOD_S)
    print(f"\nexplain() takes {np.median(costs_ms):.2f} ms")
