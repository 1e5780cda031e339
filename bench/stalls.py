"""The longest that a thread which wakes every millisecond is held up: python bench/stalls.py

Each case is timed from after the caller's own call, which may cost a copy, until all is quiet.
The worker leaves one core free, so that what shows is the host's own doing.
"""

import contextlib
import os
import time

import numpy as np
from common import heading, row
from onnx import parser

import asyncinfer

ROUNDS = 5


def build(text):
    return parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> {text}'
    ).SerializeToString()


def longest_gap_ms(is_over, seconds=1.0):
    last, longest = time.perf_counter(), 0
    until = last + seconds
    while last < until or not is_over():
        time.sleep(0.001)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    return longest * 1000


def nothing(runtime):
    return lambda: longest_gap_ms(lambda: True)


def freeing_inputs(runtime, forks=False):
    model = runtime.load(build("g (float[N] x) => (int64[1] y) { y = Shape(x) }"))
    x = np.ones(3 * 2160 * 3840, np.float32)

    def measure():
        jobs = [model.submit(x) for _ in range(10)]
        jobs[-1].wait()
        time.sleep(0.5)
        if forks:
            os.wait() if os.fork() else os._exit(0)
        del jobs
        return longest_gap_ms(lambda: True, 1.5)

    return measure


def zero_state(runtime):
    text = "g (float[1] x, float[50000000] h) => (y, next) { next = Add(h, x) y = Neg(x) }"
    (model := runtime.load(build(text))).wait_ready()

    def measure():
        with contextlib.closing(model.stream(state={"next": "h"})) as stream:
            began = time.perf_counter()
            job = stream.push([1])
            return max((time.perf_counter() - began) * 1000, longest_gap_ms(job.done))

    return measure


def result_of(text, x):
    def prepare(runtime):
        def measure():
            gap_ms = longest_gap_ms((job := model.submit(x)).done)
            job.result()
            return gap_ms

        model = runtime.load(build(text))
        model.submit(x).wait()
        while model.status.is_planning:
            time.sleep(0.1)
        return measure

    return prepare


SPLIT = """g (int64[2] n) => (seq(float[?, ?]) y) {
    zeros = ConstantOfShape(n) y = SplitToSequence(zeros) }"""
TEXTS = "g (int64[1] n) => (string[?] y) { zeros = ConstantOfShape(n) y = Cast<to = 8>(zeros) }"
CASES = {
    "nothing": nothing,
    "dropping ten 4K inputs, 1 GB": freeing_inputs,
    "the same, after a fork": lambda runtime: freeing_inputs(runtime, forks=True),
    "a zero state of 200 MB, with its push": zero_state,
    "a result of 20 arrays, 200 MB": result_of(SPLIT, [20, 2_500_000]),
    "a result of 50,000 small arrays": result_of(SPLIT, [50_000, 16]),
    "a result of 500,000 strings": result_of(TEXTS, [500_000]),
}

heading("longest gap, ms", f"median of {ROUNDS}", "worst")
for name, prepare in CASES.items():
    with asyncinfer.Runtime(device="cpu", threads=max(1, os.cpu_count() - 1)) as runtime:
        measure = prepare(runtime)
        time.sleep(1.5)
        gaps_ms = [measure() for _ in range(ROUNDS)]
    row(name, np.median(gaps_ms), max(gaps_ms))
