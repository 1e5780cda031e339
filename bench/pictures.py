"""`Picture` against a bare copy and against OpenCV: python bench/pictures.py [yuv]

Frames are BGR, as a camera's are, and are letterboxed. OpenCV resizes either with its default filter,
which aliases, or with INTER_AREA, which does not. With `yuv`, frames are pushed as YUV, or
converted by OpenCV or PyAV first.
"""

import sys
import time

import av
import cv2
import numpy as np
import psutil
from common import heading, model, ratio, row, shuffled_turns, take_turns, timed_ms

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


def in_frames(**calls):
    """Median ms of each call. They take turns, one in every other frame of a 60 Hz loop."""
    times = {name: [] for name in calls}
    for name in [turn for call in calls for turn in (call, None)] * 40:
        due = time.perf_counter() + 1 / 60
        with runtime.frame():
            sum(range(200_000))
            if name:
                made = None  # Freeing the last one's is no part of this call.
                began = time.perf_counter()
                made = calls[name]()
                times[name].append((time.perf_counter() - began) * 1000)
            elif isinstance(made, asyncinfer.Job):
                made.wait()
        time.sleep(max(0, due - time.perf_counter()))
    return [np.median(ms) for ms in times.values()]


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


def yuv_frames(height, width):
    """Each format as a picture's arguments, and the quickest way that we know to make BGR of it."""
    dice = np.random.default_rng(0)
    planar = dice.integers(16, 236, (height * 3 // 2, width), np.uint8)
    packed, bgr = (
        dice.integers(16, 236, (height, width, 2), np.uint8),
        np.empty((height, width, 3), np.uint8),
    )
    for order, array in (("nv12", planar), ("i420", planar), ("yuyv", packed)):
        code = getattr(cv2, f"COLOR_YUV2BGR_{order.upper()}")
        yield order.upper(), array, order, lambda: cv2.cvtColor(array, code, bgr)
    frame, scaler = (
        av.VideoFrame.from_ndarray(planar, "yuv420p"),
        av.video.reformatter.VideoReformatter(),
    )
    yield "PyAV", frame, "i420", lambda: scaler.reformat(frame, format="bgr24").to_ndarray()


def compare_yuv():
    heading(
        "", "`push` in ms", "over converting first", "to the result in ms", "over converting first"
    )
    for name, size in SIZES.items():
        for title, frame, order, convert in yuv_frames(*size):
            ways = {
                "ours": lambda: Picture(frame, size=(640, 640), **OPTIONS | {"order": order}),
                "converted": lambda: Picture(convert(), size=(640, 640), **OPTIONS),
            }
            ours, theirs = in_frames(
                **{k: lambda make=make: stream.push(make()) for k, make in ways.items()}
            )
            ms = shuffled_turns(15, {k: to_result(small, make) for k, make in ways.items()})
            row(f"{name} {title}", ours, ours / theirs, np.median(ms["ours"]), ratio(*ms.values()))


with asyncinfer.Runtime(device="cpu") as runtime:
    small = runtime.load(mean_of_any_batch(), example=np.zeros((1, 3, 224, 224), np.float32))
    models = {
        "resnet50": (runtime.load(model("resnet50")), 224),
        "detector": (runtime.load(model("detector")), 640),
    }
    for loaded in (small, *(loaded for loaded, _ in models.values())):
        loaded.wait_ready()
    stream, worker = small.stream(), psutil.Process(runtime.statistics().worker_pid)
    if sys.argv[1:] == ["yuv"]:
        sys.exit(compare_yuv())

    heading("ms", "a bare copy", "`push` of a picture", "`push` of 1 KB", "OpenCV's area filter to 640", "the worker, for one push", "for ten, nine of them replaced")  # fmt: skip
    for name, frame in FRAMES.items():
        target, speck = frame.copy(), np.zeros((1, 3, 9, 9), np.float32)
        ms = in_frames(
            copy=lambda: np.copyto(target, frame),
            push=lambda: stream.push(Picture(frame, size=(224, 224), **OPTIONS)),
            speck=lambda: stream.push(speck),
            opencv=lambda: by_opencv(frame, 640, cv2.INTER_AREA),
        )
        time.sleep(0.3)
        row(name, *ms, cpu_of_worker_ms(1, frame), cpu_of_worker_ms(10, frame))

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
        ms = in_frames(
            copy=lambda: [frame[y : y + h, x : x + w].copy() for x, y, w, h in regions],
            ours=lambda: small.submit(
                [Picture(frame, region=r, size=(224, 224), **OPTIONS) for r in regions]
            ),
        )
        row(f"{side} pixels a side", *ms)
