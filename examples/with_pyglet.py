"""pyglet: the frame marks go inside on_draw, since pyglet swaps after it.

The model is driven by a coroutine, which the marks step. It could await a second model as easily.
"""

import time

import pyglet
from demo import SIZE, Painter, edge_finder

import asyncinfer
from asyncinfer.gl import Capture, Upload

window, painter = pyglet.window.Window(*SIZE), Painter()
runtime = asyncinfer.Runtime(edge_finder(), fps=60)
stream = runtime.stream()
capture, upload = Capture(stream, fit="stretch", scale=1 / 255), Upload(stream)


async def show_results():
    async for job in stream:
        upload.write(job)


@window.event
def on_draw():
    with runtime.frame():
        painter.draw_scene(time.perf_counter() % 3600)
        capture.request(size=window.get_framebuffer_size())
        upload.poll()
        painter.draw_overlay(upload.texture)


@window.event
def on_close():  # The context is still alive here.
    for part in (runtime, capture, upload):
        part.close()


runtime.spawn(show_results)
pyglet.app.run(1 / 60)
