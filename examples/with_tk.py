"""A window that redraws on demand: draw with the mouse, and see the model's edges beside it.

There are no frames to mark, so a timer advances the coroutine that shows each result.
"""

import tkinter as tk

import numpy as np
from demo import edge_finder
from PIL import Image, ImageDraw, ImageTk

import asyncinfer

SIZE = 384, 216


def show(label, image):
    label.photo = ImageTk.PhotoImage(image)  # Tk keeps no reference of its own.
    label.configure(image=label.photo)


def paint(x, y):
    ImageDraw.Draw(sketch).ellipse((x - 20, y - 20, x + 20, y + 20), (50, 130, 255))
    show(left, sketch)
    stream.push(asyncinfer.Picture(sketch, fit="stretch", scale=1 / 255))


async def show_edges():
    async for job in stream:  # This runs on Tk's thread, so it may touch widgets.
        edges = job.result()[0, 0, ..., None].clip(0, 1) * (255, 230, 60)
        show(right, Image.fromarray(edges.astype(np.uint8)).resize(SIZE))


def step():
    window.after(10, step)
    runtime.step()


window, sketch = tk.Tk(className="asyncinfer"), Image.new("RGB", SIZE)
left, right = tk.Label(borderwidth=0), tk.Label(borderwidth=0)
left.pack(side="left")
right.pack(side="left")
left.bind("<B1-Motion>", lambda event: paint(event.x, event.y))

with asyncinfer.Runtime(edge_finder()) as runtime:
    stream = runtime.stream()
    runtime.spawn(show_edges)
    for x in range(60, 360, 60):
        paint(x, 50 + x // 3)
    step()
    window.mainloop()
