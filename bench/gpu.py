"""Every check that needs a GPU, in one run: python bench/gpu.py [cuda|webgpu]"""

import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from common import heading, inputs, model, row, take_turns, timed_ms

import asyncinfer
from asyncinfer._bench.harness import gpu_meter
from asyncinfer._bench.subject import Subject

DEVICE = sys.argv[1] if sys.argv[1:] else "cuda"
NAME, JOBS = sys.argv[2] if sys.argv[2:] else "detector-1080p", 20


def without_frames():
    def ours():
        with_cpu, began = sum(worker.cpu_times()[:2]), time.perf_counter()
        sampler = threading.Timer(
            JOBS * runtime.plan.whole_ms / 1000 * 0.9, lambda: meter and busy.append(meter())
        )
        sampler.start()
        for job in [runtime.submit(feeds) for _ in range(JOBS)]:
            job.wait()
        took_s = time.perf_counter() - began
        sampler.join()
        cores.append((sum(worker.cpu_times()[:2]) - with_cpu) / took_s * 100)
        return took_s * 1000

    feeds, busy, cores = inputs(NAME), [], []
    with asyncinfer.Runtime(model(NAME), device=DEVICE, example=feeds) as runtime:
        runtime.wait_ready()
        session = Subject(model(NAME), [feeds], runtime.device, 0).plain_session()
        worker, meter = psutil.Process(runtime.statistics().worker_pid), gpu_meter(runtime.device)
        _, ratios = take_turns(
            5,
            plain=lambda: timed_ms(lambda: [session.run(None, feeds) for _ in range(JOBS)]),
            ours=ours,
        )
    heading(
        "no frames", "against plain ORT (aim: 1.05)", "GPU busy, % (95)", "worker, % of a core (20)"
    )
    row(
        NAME,
        ratios["ours"],
        sum(busy) / len(busy) if busy else "not known",
        sum(cores) / len(cores),
    )


def step(*arguments):
    print("\n$ python", *arguments, flush=True)
    return subprocess.run([sys.executable, *arguments], cwd=Path(__file__).parent.parent).returncode


other = "webgpu" if DEVICE == "cuda" else "cuda"
failures = [
    step("-m", "asyncinfer", "doctor"),
    step("-m", "pytest", "-q", "-m", "gpu", "-k", f"not {other}"),
    step("-m", "pytest", "-q", "tests/gl"),
    step("bench/pixels.py"),
    step("bench/frames.py", NAME, "--device", DEVICE, "--scenes", "gpu-bound", "--seconds", "6"),
    step(
        "bench/frames.py",
        NAME,
        "--device",
        DEVICE,
        "--scenes",
        "gpu-bound",
        "--seconds",
        "4",
        "--pipeline",
    ),
]
without_frames()
sys.exit(any(failures))
