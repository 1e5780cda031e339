"""A published detector beside a 60 Hz window. SPACE switches: asyncinfer, a blocking call, a thread.

    python examples/side_by_side.py [VIDEO FILE | CAMERA NUMBER]

With no argument it pans over photographs. The others need: pip install opencv-python
It has never been run with a real camera.
"""

import itertools
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import published
import pygame
from frame_graph import FrameGraph

import asyncinfer

SIZE = 960, 540


def panning():
    """Yields a picture, and where in the world it lies, so that boxes can follow it."""
    world, began = pygame.image.load(published.PHOTOGRAPHS).convert(), time.perf_counter()
    while True:
        x = round((world.width - SIZE[0]) * (1 - np.cos((time.perf_counter() - began) / 8)) / 2)
        yield world.subsurface((x, 0), SIZE), x


def filming(name):
    """Reading waits for the camera, so a thread does it."""
    import cv2

    def read():
        time.sleep(0 if name.isdigit() else 1 / (video.get(cv2.CAP_PROP_FPS) or 30))
        if (frame := video.read()[1]) is None and video.set(cv2.CAP_PROP_POS_FRAMES, 0):
            frame = video.read()[1]
        if frame is None:
            sys.exit(f"no picture can be read from {name}")
        return pygame.image.frombuffer(cv2.resize(frame, SIZE), SIZE, "BGR")

    video = cv2.VideoCapture(int(name) if name.isdigit() else name)
    with ThreadPoolExecutor(1) as reader:
        picture, reading = read(), reader.submit(read)
        while True:
            if reading.done():
                picture, reading = reading.result(), reader.submit(read)
            yield picture, 0


# Each strategy is given every picture, and now and then gives labelled boxes in the world.


def with_asyncinfer(picture, x):
    if stream.wants_input:
        stream.push(asyncinfer.Picture(picture, fit="stretch", **published.IMAGENET), tag=x)
    if job := stream.poll():
        classes, scores, boxes = published.detections(job.result())
        return classes, scores, job.to_source(boxes) + np.array([job.tag, 0] * 2)
    return None


def blocking(picture, x):
    small = pygame.surfarray.array3d(pygame.transform.smoothscale(picture, published.DETECTOR_SIZE))
    pixels = (small / 255 - published.IMAGENET["mean"]) / published.IMAGENET["std"]
    outputs = session.run(
        ["scores", "boxes"], {session.get_inputs()[0].name: np.float32(pixels.T[None])}
    )
    classes, scores, boxes = published.detections({"scores": outputs[0], "boxes": outputs[1]})
    return classes, scores, boxes * (SIZE[0] / published.DETECTOR_SIZE[0]) + np.array([x, 0] * 2)


def thread(picture, x):
    if running and not running[0].done():
        return None
    running.append(pool.submit(blocking, picture.copy(), x))
    return running.popleft().result() if len(running) > 1 else None


def write(text, corner, colour="white", behind="black"):
    screen.blit(font.render(f" {text} ", True, colour, behind), corner)


def draw(picture, x):
    screen.blit(picture)
    for number, score, (left, top, right, bottom) in zip(*found, strict=True):
        box = pygame.Rect(left - x, top, right - left, bottom - top).clip(screen.get_rect())
        if box.width > 20:
            pygame.draw.rect(screen, "yellow", box, 3)
            write(f"{names[number]} {score:.2f}", box.topleft, "black", "yellow")
    strip = screen.fill("black", (0, SIZE[1], SIZE[0], 110))
    write(
        f"{strategy.__name__.replace('_', ' ')}: frame times (SPACE switches)", (4, strip.top + 6)
    )
    graph.draw(screen)


path, names = published.detector(), published.labels(published.DETECTOR)
session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
pygame.font.init()
screen, font = pygame.display.set_mode((SIZE[0], SIZE[1] + 110)), pygame.Font(size=26)
strategies = itertools.cycle([with_asyncinfer, blocking, thread])
found, running = ((), (), ()), deque()
pygame.event.post(pygame.Event(pygame.KEYDOWN, key=pygame.K_SPACE))

with asyncinfer.Runtime(path, fps=60) as runtime, ThreadPoolExecutor(1) as pool:
    stream, graph = runtime.stream(), FrameGraph(runtime, SIZE[0])
    for picture, x in filming(sys.argv[1]) if sys.argv[1:] else panning():
        with runtime.frame():
            for event in pygame.event.get():
                if event.type == pygame.QUIT:
                    sys.exit()
                if event.type == pygame.KEYDOWN and event.key == pygame.K_SPACE:
                    strategy, found = next(strategies), ((), (), ())
                    stream.reset()
                    print(strategy.__name__, flush=True)
            found = strategy(picture, x) or found
            draw(picture, x)
        pygame.display.flip()
        graph.wait()
