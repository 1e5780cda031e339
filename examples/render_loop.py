"""The shape of a game loop, with no window: frames stay at 60 Hz while a model runs beside them."""

import time

import numpy as np
from demo import edge_finder

import asyncinfer

frame = np.zeros((720, 1280, 3), np.uint8)  # As from a camera.

with asyncinfer.Runtime(edge_finder()) as runtime:
    stream, results = runtime.stream(), 0
    while results < 10:
        began = time.perf_counter()
        with runtime.frame():
            sum(range(200_000))  # Update and draw.
            if stream.wants_input:
                stream.push(asyncinfer.Picture(frame, fit="stretch", scale=1 / 255))
            if job := stream.poll():
                results += 1
                print(f"frame {job.frame}: {job.result().shape} after {job.timing.total_ms:.0f} ms")
        time.sleep(max(0, began + 1 / 60 - time.perf_counter()))  # The swap.
    print(runtime.explain())
