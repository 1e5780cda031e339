"""Detect on the screen, then classify each object from a crop of the very same frame, at full size."""

import time

import glfw
import published
from demo import SIZE, Painter, open_glfw_window
from PIL import Image

import asyncinfer
from asyncinfer.gl import Capture


async def recognise():
    while True:
        job = await capture.infer(size=glfw.get_framebuffer_size(window))  # At the end mark.
        classes, _, boxes = published.detections(job.result())
        corners = job.to_source(boxes).clip(0, job.source.shape[1::-1] * 2)
        crops = [
            asyncinfer.Picture(
                job.source,
                region=(x, y, right - x, bottom - y),
                fit="letterbox",
                **published.IMAGENET,
            )
            for x, y, right, bottom in corners
        ]
        if crops:
            for number, logits in zip(classes, await classifier.infer(crops), strict=True):
                print(f"{kinds[number]}: {species[logits.argmax()]}", flush=True)


paths = published.detector(), published.classifier()
kinds, species = map(published.labels, (published.DETECTOR, published.CLASSIFIER))
window, painter, photo = open_glfw_window(SIZE), Painter(), Image.open(published.PHOTOGRAPHS)
texture = painter.gl.texture(photo.size, 3, photo.tobytes())
scene = painter.screen_pass("""
    uniform sampler2D photo;
    uniform float time;
    void main() { colour = texture(photo, vec2(uv.x * 0.44 + 0.28 - 0.28 * cos(time / 8), uv.y)); }""")

with asyncinfer.Runtime(fps=60) as runtime:
    detector, classifier = map(runtime.load, paths)
    with Capture(
        detector.stream(), fit="stretch", keep_source=True, **published.IMAGENET
    ) as capture:
        runtime.spawn(recognise)
        while not glfw.window_should_close(window):
            began = time.perf_counter()
            with runtime.frame():
                glfw.poll_events()
                painter.gl.viewport = 0, 0, *glfw.get_framebuffer_size(window)
                scene.program["time"] = glfw.get_time()
                texture.use()
                scene.render(vertices=3)
            glfw.swap_buffers(window)
            time.sleep(max(0, began + 0.99 / 60 - time.perf_counter()))  # If there is no vsync.
