"""A spotlight that follows what you click on in a video, from the features of Meta's DINOv2.

    python examples/video_mask.py [VIDEO FILE]

With no argument it films a pan over photographs. The video plays a little late, so that each mask
is drawn over the very frame that it was made from, or over one close to it.
"""

import itertools
import queue
import sys
import threading
import time
from collections import deque

import av
import glfw
import numpy as np
import published
from demo import Painter, open_glfw_window
from PIL import Image

import asyncinfer
from asyncinfer.gl import Upload

SIZE = 640, 360
DELAY_S = 0.5


def panning():
    world = np.asarray(Image.open(published.PHOTOGRAPHS))
    for number in itertools.count():
        x = round((world.shape[1] - 960) * (1 - np.cos(number / 240)) / 2)
        frame = av.VideoFrame.from_ndarray(world[:540, x : x + 960], "rgb24")
        yield frame.reformat(format="yuv420p"), 1 / 30


def playing(path):
    while True:
        with av.open(path) as film:
            period_s = 1 / float(film.streams.video[0].guessed_rate or 30)
            yield from ((frame, period_s) for frame in film.decode(video=0))


def decode(video):
    """On a thread: gives the model each frame as decoded, and the window a small RGB copy."""
    due_s = time.perf_counter()
    for frame, period_s in video:
        due_s += period_s
        time.sleep(max(0, due_s - time.perf_counter()))
        shrink = max(1, frame.width // SIZE[0])
        rgba = frame.reformat(frame.width // shrink, frame.height // shrink, "rgba").to_ndarray()
        size = frame.width, frame.height
        if matrix := frame.side_data.get("DISPLAYMATRIX"):  # Turn it upright, as Picture does.
            a, b, _, c, d = np.sign(np.frombuffer(matrix, np.int32)[:5])
            rgba, size = (
                (rgba.swapaxes(0, 1)[::b, ::c], size[::-1]) if b else (rgba[::d, ::a], size)
            )
        decoded.put((due_s, frame, rgba, size))


def likeness(job):
    """How much each patch is like the one that was clicked, and the part of the frame they cover."""
    global wanted, click
    features, region = job.unpad(job.result()[0], layout="nhwc")
    if click is not None:
        x, y = (np.multiply(click, size) - region[:2]) / region[2:] * features.shape[1::-1]
        row, column = np.clip([y, x], 0, np.subtract(features.shape[:2], 1)).astype(int)
        wanted, click = features[row, column], None
    return np.einsum("hwc,c->hw", features, wanted), region


def on_click(window, *_):
    global click
    click = np.divide(glfw.get_cursor_pos(window), glfw.get_window_size(window))


path, window, painter = published.features(), open_glfw_window(SIZE), Painter()
glfw.set_mouse_button_callback(window, on_click)
spotlight = painter.screen_pass("""
    uniform sampler2D video, mask;
    uniform vec4 region;  // The part of the frame that the mask covers.
    void main() {
        float likeness = texture(mask, (uv - region.xy) / region.zw).r;
        colour = vec4(texture(video, uv).rgb * mix(0.2, 1, smoothstep(0.2, 0.4, likeness)), 1);
    }""")
spotlight.program["mask"] = 1
decoded, waiting, jobs = queue.Queue(8), deque(), deque()
click, wanted = (0.4, 0.5), None
size = shown_size = SIZE
source = playing(sys.argv[1]) if sys.argv[1:] else panning()
decoder = threading.Thread(target=decode, args=[source], daemon=True)
decoder.start()

with asyncinfer.Runtime(path, fps=60) as runtime, Upload() as video, Upload() as mask:
    stream = runtime.stream()
    for unit, upload in enumerate((video, mask)):
        painter.use(upload.texture, unit)
    while not glfw.window_should_close(window):
        if not decoder.is_alive():
            sys.exit("the video cannot be played")
        began_s = time.perf_counter()
        with runtime.frame():
            glfw.poll_events()
            while not decoded.empty():
                due_s, frame, rgba, size = decoded.get()
                waiting.append((due_s, rgba))
                if stream.wants_input:
                    picture = asyncinfer.Picture(
                        frame, fit="letterbox", align="corner", **published.IMAGENET
                    )
                    stream.push(picture, tag=due_s)  # The tag ties a result to its frame.
            if job := stream.poll():
                jobs.append(job)
            while waiting and waiting[0][0] < began_s - DELAY_S:
                shown_s, rgba = waiting.popleft()
                video.write(rgba, borrow=True, tag=shown_s)
            video.poll()
            # A mask waits until its own frame is on the screen.
            while jobs and video.tag is not None and jobs[0].tag <= video.tag:
                cells, region = likeness(jobs.popleft())
                mask.write(cells)
                spotlight.program["region"] = tuple(np.divide(region, size * 2))
            if size != shown_size:  # The window takes the video's proportions.
                shown_size = size
                glfw.set_window_size(window, SIZE[1] * size[0] // size[1], SIZE[1])
            painter.gl.viewport = 0, 0, *glfw.get_framebuffer_size(window)
            spotlight.render(vertices=3)
        glfw.swap_buffers(window)
        time.sleep(max(0, began_s + 0.99 / 60 - time.perf_counter()))  # If there is no vsync.
