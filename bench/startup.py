"""Start-up time, memory, idle load, threads, and how planning grows with the graph."""

import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
from common import heading, inputs, layers, model, row, take_turns

import asyncinfer

PLAIN = """
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {session.get_inputs()[0].name: np.zeros((1, 3, 224, 224), "f")})
print(flush=True); input()
"""
OURS = """
import sys, numpy as np, asyncinfer
runtime = asyncinfer.Runtime(sys.argv[1], cache_dir=sys.argv[2])
runtime.submit(np.zeros((1, 3, 224, 224), "f")).wait()
print(flush=True); input()
"""
IMPORT = """
import time, numpy, trio
began = time.perf_counter()
import asyncinfer
print((time.perf_counter() - began) * 1000)
"""
PATH = model("resnet50")


def to_first_result(script, cache=None):
    """From launching a fresh Python."""
    with tempfile.TemporaryDirectory() as empty:
        began, pipes = time.perf_counter(), {"stdin": -1, "stdout": -1}
        with psutil.Popen([sys.executable, "-c", script, PATH, cache or empty], **pipes) as process:
            process.stdout.readline()
            took_ms = (time.perf_counter() - began) * 1000
            megabytes[script] = process.memory_full_info().pss / 1e6
            process.communicate(b"\n")
    return took_ms


def frames(runtime, count, work_ms):
    for _ in range(count):
        with runtime.frame():
            time.sleep(work_ms / 1000)
            if stream.wants_input:
                stream.push(np.zeros((1, 3, 224, 224), "f"))
        time.sleep(0.016 - work_ms / 1000)


megabytes = {}
with tempfile.TemporaryDirectory() as warm:
    subprocess.run(
        [sys.executable, "-m", "asyncinfer", "plan", PATH, "--cache-dir", warm],
        capture_output=True,
        check=True,
    )
    ms, ratios = take_turns(
        7,
        plain=lambda: to_first_result(PLAIN),
        warm=lambda: to_first_result(OURS, warm),
        cold=lambda: to_first_result(OURS),
    )
    heading("ResNet-50, fresh process to first result", "ms", "against plain ORT")
    for name in ms:
        row(name, ms[name], ratios[name])

    with asyncinfer.Runtime(PATH, cache_dir=warm) as runtime:
        runtime.submit(np.zeros((1, 3, 224, 224), "f")).wait()
        stream, worker = runtime.stream(), psutil.Process(runtime.statistics().worker_pid)
        frames(runtime, 200, 8)
        stream.close()
        heading("", "measured", "plain ORT")
        row(
            "worker memory after runs with frames and without (PSS, MB)",
            worker.memory_full_info().pss / 1e6,
            megabytes[PLAIN],
        )
        time.sleep(1)
        before = sum(worker.cpu_times()[:2]) + time.process_time()
        time.sleep(10)
        row(
            "idle host and worker, % of a core",
            (sum(worker.cpu_times()[:2]) + time.process_time() - before) * 10,
            "",
        )
row(
    "import asyncinfer after numpy and trio, ms",
    float(
        np.median(
            [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(7)]
        )
    ),
    "",
)

heading("threads=", "slices of four models", "the worker's most threads")
for threads in (16, 32):
    with asyncinfer.Runtime(threads=threads, budget_ms=1000, fps=60) as runtime:
        counts, most = [], 0
        for name in ("resnet50", "dinov2-small", "minilm", "detector-1080p"):
            loaded = runtime.load(model(name), example=(feeds := inputs(name)))
            loaded.wait_ready()
            loaded.submit(feeds).wait()
            with runtime.frame():  # With a budget, this one runs in slices.
                job = loaded.submit(feeds)
            while not job.done():
                with runtime.frame():
                    worker = psutil.Process(runtime.statistics().worker_pid)
                    most = max(most, worker.num_threads())
                time.sleep(0.01)
            counts.append(str(job.timing.slices))
        row(threads, ", ".join(counts), most)

heading("nodes", "planning, s", "ms per node", "planner's peak memory, MB")
for count in (2500, 5000, 10_000, 20_000):
    with tempfile.TemporaryDirectory() as cache, asyncinfer.Runtime(cache_dir=cache) as runtime:
        loaded, peak = runtime.load(layers(count, 64), example=np.ones((16, 64))), 0
        while not loaded.wait_ready(0.1):
            if pid := runtime.statistics().worker_pid:
                peak = max(
                    [peak, *(child.memory_info().rss for child in psutil.Process(pid).children())]
                )
        planning_ms = sum(
            ms for step, ms in loaded.status.spent_ms if step != "starting the planner"
        )
        row(f"{count:,}", planning_ms / 1000, planning_ms / count, peak / 1e6)
