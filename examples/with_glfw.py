"""glfw and moderngl: the frame marks go around everything but swap_buffers()."""

import glfw
from demo import SIZE, Painter, edge_finder, open_glfw_window

import asyncinfer
from asyncinfer.gl import Capture, Upload

window, painter = open_glfw_window(SIZE), Painter()

with asyncinfer.Runtime(edge_finder()) as runtime:
    stream = runtime.stream()
    with Capture(stream, fit="stretch", scale=1 / 255) as capture, Upload(stream) as upload:
        while not glfw.window_should_close(window):
            with runtime.frame():
                glfw.poll_events()
                size = glfw.get_framebuffer_size(window)
                painter.gl.viewport = 0, 0, *size
                painter.draw_scene(glfw.get_time())
                capture.request(size=size)  # Before the overlay, which the model should not see.
                if job := stream.poll():
                    upload.write(job)
                upload.poll()
                painter.draw_overlay(upload.texture)
            glfw.swap_buffers(window)
