"""See the difference: SPACE switches between asyncinfer, a blocking call and a thread.

    python examples/side_by_side.py [MODEL.onnx]

A model of your own takes one float image of fixed size, channels first, from 0 to 1. Its first
output is laid over the scene: as it is if it is an image, and otherwise as a grid of its values.
"""

import itertools
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import glfw
import numpy as np
import onnxruntime
from demo import SIZE, Painter, edge_finder, open_glfw_window
from PIL import Image, ImageDraw

import asyncinfer
from asyncinfer.gl import Capture, Upload

PERIOD_MS = 1000 / 60
source = sys.argv[1] if sys.argv[1:] else edge_finder()
session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
(image_input,) = session.get_inputs()


def as_picture(output):
    output = next(iter(output.values())) if isinstance(output, dict) else output
    if output.ndim == 4 and output.shape[1] <= 4:
        return output[0, 0]
    side = min(64, int(output.size**0.5))
    return output.ravel()[: side * side].reshape(side, side) / 2


def plain_inference(pixels, size):
    small = Image.frombytes("RGB", size, pixels).resize(image_input.shape[:1:-1], Image.BILINEAR)
    tensor = np.float32(small)[None, ::-1].transpose(0, 3, 1, 2) / 255
    return session.run(None, {image_input.name: tensor})[0]


def with_asyncinfer(size):
    capture.request(size=size)
    return (job := stream.poll()) and job.result()


def blocking(size):
    return plain_inference(painter.gl.screen.read((0, 0, *size)), size)


def thread(size):
    if running and not running[0].done():
        return None
    running.append(pool.submit(plain_inference, painter.gl.screen.read((0, 0, *size)), size))
    return running.popleft().result() if len(running) > 1 else None


def caption(text):
    image = Image.new("L", SIZE)
    ImageDraw.Draw(image).text((10, 6), text, 255, font_size=17)
    return np.asarray(image)


def on_key(window, key, scancode, action, modifiers):
    global mode
    if key == glfw.KEY_SPACE and action == glfw.PRESS:
        mode = next(modes)
        stream.reset()
        label.write(caption(f"{mode.__name__.replace('_', ' ')} (SPACE switches)"))
        print(mode.__name__, flush=True)


window, painter = open_glfw_window(SIZE), Painter()
graph = painter.screen_pass("""
    uniform sampler2D times;  // In periods. The strip is four tall, with a line at one.
    void main() {
        float height = (1 - uv.y) * 16, bar = texelFetch(times, ivec2(uv.x * 160, 0), 0).r;
        vec3 ink = bar > 1.2 ? vec3(1, 0.25, 0.2) : vec3(0.2, 0.8, 0.4);
        colour = abs(height - 1) < 0.03 ? vec4(1) : vec4(height < bar ? ink : vec3(0), height < 4 ? 0.7 : 0.0);
    }""")
times, times_texture = deque([0.0] * 160, 160), painter.gl.texture((160, 1), 1, dtype="f4")
modes, running = itertools.cycle([with_asyncinfer, blocking, thread]), deque()

with asyncinfer.Runtime(source, fps=60) as runtime, ThreadPoolExecutor(1) as pool:
    stream = runtime.stream()
    with (
        Capture(stream, fit="stretch", scale=1 / 255) as capture,
        Upload() as upload,
        Upload() as label,
    ):
        glfw.set_key_callback(window, on_key)
        on_key(window, glfw.KEY_SPACE, 0, glfw.PRESS, 0)
        while not glfw.window_should_close(window):
            began = time.perf_counter()
            with runtime.frame():
                glfw.poll_events()
                size = glfw.get_framebuffer_size(window)
                painter.gl.viewport = 0, 0, *size
                painter.draw_scene(glfw.get_time())
                if (output := mode(size)) is not None:
                    upload.write(as_picture(output))
                painter.draw_overlay(upload.texture)
                painter.draw_overlay(label.texture)
                times_texture.write(np.float32(times))
                times_texture.use()
                graph.render(vertices=3)
            glfw.swap_buffers(window)
            time.sleep(
                max(0, began + 0.99 * PERIOD_MS / 1000 - time.perf_counter())
            )  # If no vsync.
            times.append((time.perf_counter() - began) * 1000 / PERIOD_MS)
