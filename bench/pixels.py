"""Render-thread time per frame for Readback, Capture and Upload. The environment picks the driver."""

import ctypes
import sys
import time

import numpy as np
from common import heading, row, timed_ms
from onnx import parser
from OpenGL import GL
from OpenGL.raw.GL.VERSION.GL_1_0 import glReadPixels

import asyncinfer
from asyncinfer._bench.context import Context
from asyncinfer._bench.pipeline import to_tensor
from asyncinfer._bench.scene import Renderer
from asyncinfer._pictures.fitting import ImageInput

FRAMES, ROUNDS = 12, 3
MODEL = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    g (float[1, 3, 640, 640] x) => (float y) { y = ReduceMax<keepdims = 0>(x) }""").SerializeToString()
RGBA = GL.GL_RGBA, GL.GL_UNSIGNED_BYTE


def contenders(size, runtime):
    pixels, image = (
        np.empty((size[1], size[0], 4), np.uint8),
        ImageInput.read(runtime.inputs, None, None, None),
    )
    picture, stream = np.full_like(pixels, 7), runtime.stream()
    readback, upload = asyncinfer.gl.Readback(), asyncinfer.gl.Upload()
    capture = asyncinfer.gl.Capture(stream, fit="stretch", scale=1 / 255)
    buffers = list(GL.glGenBuffers(2))
    for buffer in buffers:
        GL.glBindBuffer(GL.GL_PIXEL_PACK_BUFFER, buffer)
        GL.glBufferData(GL.GL_PIXEL_PACK_BUFFER, pixels.nbytes, None, GL.GL_STREAM_READ)
    GL.glBindBuffer(GL.GL_PIXEL_PACK_BUFFER, 0)
    GL.glBindTexture(GL.GL_TEXTURE_2D, GL.glGenTextures(1))
    GL.glTexImage2D(GL.GL_TEXTURE_2D, 0, GL.GL_RGBA8, *size, 0, *RGBA, None)

    def read():
        glReadPixels(0, 0, *size, *RGBA, ctypes.c_void_p(pixels.ctypes.data))
        return pixels

    def two_pbos():
        buffers.reverse()
        GL.glBindBuffer(GL.GL_PIXEL_PACK_BUFFER, buffers[0])
        glReadPixels(0, 0, *size, *RGBA, ctypes.c_void_p(0))
        GL.glBindBuffer(GL.GL_PIXEL_PACK_BUFFER, buffers[1])
        ctypes.memmove(
            pixels.ctypes.data,
            GL.glMapBuffer(GL.GL_PIXEL_PACK_BUFFER, GL.GL_READ_ONLY),
            pixels.nbytes,
        )
        GL.glUnmapBuffer(GL.GL_PIXEL_PACK_BUFFER)
        GL.glBindBuffer(GL.GL_PIXEL_PACK_BUFFER, 0)

    # Ours give whether they did the work, and frames where they did not are left out.
    return {
        "glReadPixels": lambda: read() is not None,
        "two plain PBOs": lambda: two_pbos() or True,
        "Readback": lambda: (readback.poll(), readback.request(size=size))[1],
        "glReadPixels and a CPU resize": lambda: to_tensor(read(), size, image) is not None,
        "Capture": lambda: (stream.poll(), capture.request(size=size))[1],
        "glTexSubImage2D": lambda: (
            GL.glTexSubImage2D(GL.GL_TEXTURE_2D, 0, 0, 0, *size, *RGBA, picture) or True
        ),
        "Upload": lambda: upload.write(picture),
        "Upload, borrowed": lambda: upload.write(picture, borrow=True),
    }, (readback, capture, upload)


def measure(context, size, runtime):
    renderer, (ways, owned) = Renderer(context, size), contenders(size, runtime)
    times = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            for frame in range(FRAMES):
                renderer.draw(40, frame / 60, flush=False)
                worked = []
                took_ms = timed_ms(lambda: worked.append(way()))  # noqa: B023
                renderer.present()
                time.sleep(0.008)
                if worked[0] and frame > 1:
                    times[name].append(took_ms)
    for part in owned:
        part.close()
    return {name: float(np.median(ms)) for name, ms in times.items()}


sizes = {"720p": (1280, 720), "1080p": (1920, 1080), "4K": (3840, 2160)}
sizes = {name: sizes[name] for name in sys.argv[1:] or sizes}
with Context() as context, asyncinfer.Runtime(MODEL) as runtime:
    runtime.wait_ready()
    time.sleep(1.5)
    columns = [measure(context, size, runtime) for size in sizes.values()]
    heading(f"median ms; {context.renderer}", *sizes)
    for name in columns[0]:
        row(name, *(column[name] for column in columns))
