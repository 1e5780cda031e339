"""Audio beside a game: python bench/audio.py [SECONDS]

A thread pushes a chunk every 32 ms to a recurrent model, while a 60 Hz loop that is 70% busy keeps
the detector running. The loop's work is either Python, which holds the GIL, or numpy, which does not.
Between chunks, the same thread sends one byte through `cat`: the least that any process can cost.
"""

import subprocess
import sys
import threading
import time

import numpy as np
from common import heading, inputs, model, row, timed_ms
from onnx import numpy_helper, parser

import asyncinfer

SECONDS = float(sys.argv[1]) if sys.argv[1:] else 20
CHUNK_S, PERIOD_S = 0.032, 1 / 60


def listener():
    """About the size of a voice detector: 512 samples in, and a state of 128."""
    graph = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[1, N, 512] x, float[1, N, 128] h) => (y, next) {
            features = MatMul(x, filters) all, next = GRU<hidden_size = 128>(features, w, r, "", "", h)
            y = ReduceMean(next) }""")
    for name, shape in {"filters": (512, 256), "w": (1, 384, 256), "r": (1, 384, 128)}.items():
        weights = np.random.default_rng(0).standard_normal(shape, np.float32) / 20
        graph.graph.initializer.append(numpy_helper.from_array(weights, name))
    return graph.SerializeToString()


def measure(work):
    def record():
        for number in range(round(SECONDS / CHUNK_S)):
            time.sleep(max(0, began + number * CHUNK_S - time.perf_counter()))
            pushed.append(audio.push(chunk))
            time.sleep(max(0, began + (number + 0.5) * CHUNK_S - time.perf_counter()))
            echoes_ms.append(timed_ms(lambda: (echo.stdin.write(b"!"), echo.stdout.read(1))))

    image, chunk, pushed, polled = inputs("detector"), np.ones((1, 1, 512), np.float32), [], []
    echo, echoes_ms = subprocess.Popen("cat", 0, stdin=-1, stdout=-1), []
    with echo, asyncinfer.Runtime(model("detector"), device="cpu") as runtime:
        voice = runtime.load(listener(), example={"x": chunk, "h": chunk[..., :128]})
        runtime.wait_ready(), voice.wait_ready()
        frames, audio = runtime.stream(), voice.stream(state={"next": "h"}, priority=1)
        began, detections = time.perf_counter() + 1, 0
        (microphone := threading.Thread(target=record)).start()
        while microphone.is_alive() or not pushed[-1].done():
            due = time.perf_counter()
            with runtime.frame():
                while time.perf_counter() < due + 0.7 * PERIOD_S:
                    work()
                if frames.wants_input:
                    frames.push(image)
                detections += frames.poll() is not None
                polled += iter(audio.poll, None)
            time.sleep(max(0, due + PERIOD_S - time.perf_counter()))
        polled += iter(audio.poll, None)
    assert polled == pushed
    total_ms = [job.timing.total_ms for job in pushed]
    computed_ms = [job.timing.start_ms + job.timing.compute_ms for job in pushed]
    figures = (
        *np.percentile(total_ms, [50, 99, 100]),
        *np.percentile([computed_ms, echoes_ms], 99, axis=1),
    )
    return f"{len(polled)} of {len(pushed)}", *figures, detections / (SECONDS + 1)


numbers = np.ones(200_000)
heading("frames of", "results", "push to result, median ms", "p99", "worst", "push to computed, p99", "a bare pipe, p99", "detections a second")  # fmt: skip
row("numpy", *measure(lambda: np.sin(numbers[:20_000])))
row("Python", *measure(lambda: sum(range(1000))))
sys.setswitchinterval(0.0005)
row("Python, `sys.setswitchinterval(0.0005)`", *measure(lambda: sum(range(1000))))
