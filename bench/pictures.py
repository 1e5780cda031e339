"""`Picture` against a bare copy and against OpenCV: python bench/pictures.py

Frames are BGR, as a camera's are, and are letterboxed. OpenCV resizes either with its default filter,
which aliases, or with INTER_AREA, which does not.
"""

import time

import cv2
import numpy as np
import psutil
from common import heading, model, row, take_turns, timed_ms

import asyncinfer
from asyncinfer import Picture

SIZES = {"720p": (720, 1280), "1080p": (1080, 1920), "4K": (2160, 3840)}
FRAMES = {n: np.random.default_rng(0).integers(0, 256, (*s, 3), np.uint8) for n, s in SIZES.items()}
OPTIONS = {"order": "bgr", "fit": "letterbox", "scale": 1 / 255}


def by_opencv(frame, side, interpolation):
    height = round(side * len(frame) / frame.shape[1])
    small, bar = cv2.resize(frame, (side, height), interpolation=interpolation), side - height
    boxed = cv2.copyMakeBorder(small, bar // 2, bar - bar // 2, 0, 0, cv2.BORDER_CONSTANT)
    return cv2.dnn.blobFromImage(boxed, 1 / 255, swapRB=True)


def callers_ms(call):
    """The worker is stopped meanwhile, so that only the caller's own work is timed."""

    def measure():
        worker.suspend()
        began = time.perf_counter()
        job = call()
        took_ms = (time.perf_counter() - began) * 1000
        worker.resume()
        if isinstance(job, asyncinfer.Job):
            job.wait()
        return took_ms

    return measure


def to_result(model, prepare):
    return lambda: timed_ms(lambda: model.submit(prepare()).wait())


def cpu_of_worker_ms(pushes, frame):
    began = sum(worker.cpu_times()[:2])
    for _ in range(10):
        worker.suspend()
        jobs = [stream.push(Picture(frame, size=(224, 224), **OPTIONS)) for _ in range(pushes)]
        worker.resume()
        jobs[-1].wait()
    return (sum(worker.cpu_times()[:2]) - began) * 100


def mean_of_any_batch():
    from onnx import parser

    text = "g (float[N, 3, H, W] x) => (y) { y = GlobalAveragePool(x) }"
    return parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> {text}'
    ).SerializeToString()


with asyncinfer.Runtime(device="cpu") as runtime:
    small = runtime.load(mean_of_any_batch(), example=np.zeros((1, 3, 224, 224), np.float32))
    models = {
        "resnet50": (runtime.load(model("resnet50")), 224),
        "detector": (runtime.load(model("detector")), 640),
    }
    for loaded in (small, *(loaded for loaded, _ in models.values())):
        loaded.wait_ready()
    stream, worker = small.stream(), psutil.Process(runtime.statistics().worker_pid)

    heading("ms", "a bare copy", "`push`", "OpenCV to 640, area", "worker, one push", "ten, of which nine are replaced")  # fmt: skip
    for name, frame in FRAMES.items():
        target = frame.copy()
        ms, _ = take_turns(
            21,
            copy=callers_ms(lambda: np.copyto(target, frame)),
            push=callers_ms(lambda: stream.push(Picture(frame, size=(224, 224), **OPTIONS))),
            opencv=callers_ms(lambda: by_opencv(frame, 640, cv2.INTER_AREA)),
        )
        row(name, *ms.values(), cpu_of_worker_ms(1, frame), cpu_of_worker_ms(10, frame))

    heading("frame to result", "ms", "over OpenCV's area filter", "over its default filter")
    for title, (loaded, side) in models.items():
        for name, frame in FRAMES.items():
            ms, ratios = take_turns(
                11,
                ours=to_result(loaded, lambda: Picture(frame, **OPTIONS)),
                area=to_result(loaded, lambda: by_opencv(frame, side, cv2.INTER_AREA)),
                default=to_result(loaded, lambda: by_opencv(frame, side, cv2.INTER_LINEAR)),
            )
            row(
                f"{title}, {name}",
                ms["ours"],
                *(f"{1 / ratios[k]:.2f}" for k in ("area", "default")),
            )

    heading("twenty crops of 1080p, ms", "bare copies", "making and submitting them")
    for side in (64, 128, 256):
        frame, regions = FRAMES["1080p"], [(80 * i, 40 * i, side, side) for i in range(20)]
        ms, _ = take_turns(
            21,
            copy=callers_ms(lambda: [frame[y : y + h, x : x + w].copy() for x, y, w, h in regions]),
            ours=callers_ms(
                lambda: small.submit(
                    [Picture(frame, region=r, size=(224, 224), **OPTIONS) for r in regions]
                )
            ),
        )
        row(f"{side} pixels a side", *ms.values())
