"""The first seconds of a game that is half busy: python bench/launch.py [--fps N] [MODEL ...]

Each contender is a fresh Python. The rival starts its idle process as asyncinfer starts its worker.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import heading, inputs, model, row

PLAIN = """
import json, sys, time, numpy as np, onnxruntime as ort
ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"]).run(None, dict(np.load(sys.argv[2])))
print(json.dumps([[time.monotonic()], []]))
"""
IDLE = """
import os, sys, time
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
import numpy as np, onnxruntime as ort
options, feeds = ort.SessionOptions(), dict(np.load(sys.argv[2]))
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
while session.run(None, feeds):
    print(time.monotonic(), flush=True)
"""
GAME = """
import contextlib, json, os, subprocess, sys, time, numpy as np
feeds, period, ended, late = dict(np.load(sys.argv[2])), 1 / float(sys.argv[4]), [], []
{start}
due = time.monotonic()
while not ended or due < ended[0] + 3:
    with frame():
        until = time.thread_time() + period / 2
        while time.thread_time() < until:
            pass
        ended += exchange()
    missed = (time.monotonic() - due) // period
    late.append(missed > 0)
    due += period * (missed + 1)
    time.sleep(max(0, due - time.monotonic()))
stop()
print(json.dumps([ended, late]))
"""
RIVAL = f"""
child = subprocess.Popen([sys.executable, "-c", {IDLE!r}, *sys.argv[1:]], stdout=-1)
os.set_blocking(child.stdout.fileno(), False)
frame, stop = contextlib.nullcontext, child.kill
exchange = lambda: list(map(float, (child.stdout.read() or b"").split()))
"""
OURS = """
import asyncinfer
runtime, jobs, ahead = asyncinfer.Runtime(sys.argv[1], cache_dir=sys.argv[3]), [], 2
frame, stop = runtime.frame, runtime.close
def exchange():
    global ahead
    done = [jobs.pop(0) for job in list(jobs) if job.done() and job is jobs[0]]
    ahead = max(ahead, 2 * len(done))
    jobs.extend(runtime.submit(feeds, tag=time.monotonic()) for _ in range(ahead - len(jobs)))
    return [job.tag + job.timing.total_ms / 1000 for job in done]
"""


def launch(script, path, example, cache, fps):
    """Gives the time to the first result, the results in 1 s and 3 s after it, and late frames."""
    with tempfile.TemporaryDirectory() as empty:
        time.sleep(0.3)
        command = [sys.executable, "-c", script, path, example, cache or empty, str(fps)]
        began = time.monotonic()
        ended, late = json.loads(subprocess.check_output(command))
    done = np.interp([ended[0] + 1, ended[0] + 2.9], ended, range(len(ended)))
    return 1000 * (ended[0] - began), *done, 100 * np.mean(late or [0])


def measure(name, fps, folder):
    np.savez(example := f"{folder}/inputs.npz", **inputs(name))
    plan = "-m", "asyncinfer", "plan", model(name), "--example", example, "--cache-dir", folder
    subprocess.run([sys.executable, *plan], capture_output=True, check=True)
    ours = GAME.format(start=OURS)
    ways = (PLAIN, None), (GAME.format(start=RIVAL), None), (ours, None), (ours, folder)
    turns = [[launch(s, model(name), example, cache, fps) for s, cache in ways] for _ in range(5)]
    plain, rival, *both = np.transpose(turns, (1, 2, 0))
    for cache, found in zip(("cold", "warm"), both, strict=True):
        ratios = found[0] / plain[0], *(found[:3] / rival[:3])
        late = f"{found[3].mean():.1f}", f"{rival[3].mean():.1f}"
        row(
            f"{name}, {cache}", np.median(found[0]), *(f"{np.median(r):.2f}" for r in ratios), *late
        )


parser = argparse.ArgumentParser()
parser.add_argument("models", nargs="*", default=["detector", "resnet50", "minilm", "dinov2-small"])
parser.add_argument("--fps", type=float, default=60)
arguments = parser.parse_args()
heading(
    "cache",
    "first result, ms",
    "over plain ORT with no frames",
    "over the idle process",
    "rate over it in the next second",
    "in the next three",
    "late, %",
    "its late, %",
)
for name in arguments.models:
    with tempfile.TemporaryDirectory() as folder:
        measure(name, arguments.fps, folder)
