"""Checks and figures that need a GPU, as one JSON report, in at most eight minutes.

    python bench/gpu.py [webgpu|cuda] [--short] > report.json

It needs only asyncinfer with that device's extra, and no network. Each part has a process and a
share of the time, so one that crashes or hangs is a finding. `--short` uses tiny models, for CI.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import layers, take_turns, timed_ms

import asyncinfer
from asyncinfer import _cli
from asyncinfer._bench.context import Context
from asyncinfer._bench.network import detector
from asyncinfer._bench.scene import SIZE, Renderer
from asyncinfer._bench.subject import Subject
from asyncinfer._planning.compare import relative_error

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("device", nargs="?", default="webgpu")
parser.add_argument("--short", action="store_true")
parser.add_argument("--part", help=argparse.SUPPRESS)
options = parser.parse_args()
DEVICE, IS_SHORT, PART = options.device, options.short, options.part
TOLERATED = 0.01


def saved(folder, model):
    (path := folder / "model.onnx").write_bytes(model)
    return path


def the_detector(folder):
    width, height = (64, 64) if IS_SHORT else (1280, 736)
    feeds = {"images": np.random.default_rng(0).random((1, 3, height, width), np.float32)}
    return saved(folder, detector(width, height)), feeds


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _cli.main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue() or sys.exit(1))


def doctor(_):
    return command("doctor")


def answers(folder):
    """Relative errors: of the detector against the CPU, and of `Capture` against `Picture`."""
    path, feeds = the_detector(folder)
    expected = Subject(path, [], "cpu", 0).plain_session().run(None, feeds)[0]
    fit = {"fit": "letterbox", "scale": 1 / 255}
    with Context() as context, asyncinfer.Runtime(path, device=DEVICE) as runtime:
        errors = {"detector": relative_error(expected, runtime.submit(feeds).wait())}
        renderer, stream = Renderer(context), runtime.stream()
        with asyncinfer.gl.Capture(stream, **fit) as capture, asyncinfer.gl.Readback() as readback:
            renderer.draw(200, 0)
            readback.request(size=SIZE)
            while not (pixels := readback.poll()):
                time.sleep(0.001)
            for _ in range(3 if IS_SHORT else 60):  # The direct path takes a while to open.
                capture.request(size=SIZE)
                while not (job := stream.poll()):
                    time.sleep(0.001)
            reference = runtime.submit(asyncinfer.Picture(pixels.array, **fit))
            errors["capture"] = relative_error(reference.inputs["images"], job.inputs["images"])
        found = {"plan": runtime.plan.reason, "gl_path": runtime.statistics().gl_path}
    return found | {"errors": errors, "failed": max(errors.values()) > TOLERATED}


def throughput(path, feeds, jobs):
    """With no frames. The aims: 1.05 times plain ORT's time, 95% busy, and a fifth of a core."""

    def ours():
        used_s, busy_ms = sum(worker.cpu_times()[:2]), runtime.statistics().compute_ms
        took_ms = timed_ms(lambda: [runtime.submit(feeds) for _ in range(jobs)][-1].wait())
        cores.append((sum(worker.cpu_times()[:2]) - used_s) * 1000 / took_ms)
        shares.append((runtime.statistics().compute_ms - busy_ms) / took_ms)
        return took_ms / jobs

    cores, shares = [], []
    with asyncinfer.Runtime(path, device=DEVICE, example=feeds) as runtime:
        runtime.wait_ready()
        session = Subject(path, [feeds], runtime.device, 0).plain_session()
        worker = psutil.Process(runtime.statistics().worker_pid)
        medians, ratios = take_turns(
            2 if IS_SHORT else 7,
            plain=lambda: timed_ms(lambda: [session.run(None, feeds) for _ in range(jobs)]) / jobs,
            ours=ours,
        )
    busy = {"busy_share": float(np.median(shares)), "worker_cores": float(np.median(cores))}
    return {"ms": medians, "over_plain": ratios["ours"], **busy}


def small_jobs(folder):
    width = 32 if IS_SHORT else 1024
    feeds = {"t0": np.ones((width // 4, width), np.float32)}
    return throughput(saved(folder, layers(24, width)), feeds, 5 if IS_SHORT else 200)


def large_jobs(folder):
    return throughput(*the_detector(folder), 2 if IS_SHORT else 20)


def pixels(_):
    sizes = ["720p"] if IS_SHORT else []
    command = sys.executable, Path(__file__).with_name("pixels.py"), *sizes
    return {"table": subprocess.check_output(command, text=True).strip().splitlines()}


def frames(folder, scenes="light,heavy,gpu-bound", *more):
    options = ("light", "--seconds", 0.25) if IS_SHORT else (scenes, "--seconds", 3)
    report = command(
        "bench", the_detector(folder)[0], "--device", DEVICE, "--scenes", *options, *more
    )
    for row in (row for rows in report["scenes"].values() for row in rows):
        del row["frame_ms"]
    return report


def pipeline(folder):
    return frames(folder, "gpu-bound", "--pipeline")


PARTS = {
    doctor: 25,
    answers: 90,
    small_jobs: 45,
    large_jobs: 45,
    pixels: 65,
    frames: 130,
    pipeline: 70,
}
"""With their seconds. What one leaves goes to the next."""


def run_part(name, until_s):
    began_s, arguments = time.monotonic(), [DEVICE, "--part", name, *["--short"] * IS_SHORT]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = psutil.Popen([sys.executable, __file__, *arguments], stdout=out, stderr=errors)
        try:
            status = process.wait(max(0, until_s - began_s))
        except psutil.TimeoutExpired:
            status = "out of time"
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        out.seek(0), errors.seek(0)
        found = (
            {"failed": f"{status}: {errors.read()[-1500:]}"}
            if status
            else json.loads(out.readlines()[-1])
        )
    failure = str(found.get("failed") or "").strip().rpartition("\n")[2]
    print(name, f"failed: {failure}" if failure else "done", file=sys.stderr)
    return found | {"took_s": round(time.monotonic() - began_s, 1)}


if __name__ == "__main__" and PART:
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(globals()[PART](Path(scratch))))
elif __name__ == "__main__":
    ends_s = time.monotonic() + np.cumsum(list(PARTS.values()))
    report = {
        part.__name__: run_part(part.__name__, end_s)
        for part, end_s in zip(PARTS, ends_s, strict=True)
    }
    print(json.dumps({"device": DEVICE, "short": IS_SHORT} | report, indent=1))
    sys.exit(any(found.get("failed") for found in report.values()))
