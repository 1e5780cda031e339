"""Panda3D: one task begins the frame ahead of all others, and one ends it before the swap.

A second camera films the scene into memory, so that the model does not see its own overlay.
"""

import numpy as np
from demo import SIZE, edge_finder
from direct.gui.OnscreenImage import OnscreenImage
from direct.showbase.ShowBase import ShowBase
from panda3d.core import ClockObject, Texture, TransparencyAttrib, loadPrcFileData

import asyncinfer

loadPrcFileData("", f"win-size {SIZE[0]} {SIZE[1]}\naudio-library-name null\ntextures-power-2 none")
game, clock = ShowBase(), ClockObject.get_global_clock()
clock.set_mode(ClockObject.M_limited)
clock.set_frame_rate(60)
game.set_background_color(0.05, 0.06, 0.12)
balls = [game.loader.load_model("models/misc/sphere") for _ in range(5)]
for ball in balls:
    ball.reparent_to(game.render)
    ball.set_color(0.2, 0.5, 1)

film, edges = Texture(), Texture()
buffer = game.win.make_texture_buffer("film", 384, 216, film, to_ram=True)
buffer.set_clear_color(game.get_background_color())
game.make_camera(buffer, lens=game.camLens)
edges.setup_2d_texture(190, 106, Texture.T_unsigned_byte, Texture.F_rgba)
edges.make_ram_image()
OnscreenImage(edges, parent=game.render2d).set_transparency(TransparencyAttrib.M_alpha)


def update(task):
    runtime.begin_frame()
    for i, ball in enumerate(balls):
        x, z = np.sin(task.time * np.array([0.5, 0.35]) + [1.3 * i, 2.4 * i])
        ball.set_pos(7 * x, 20, 4 * z)
    if stream.wants_input and film.has_ram_image():
        rows = np.frombuffer(film.get_ram_image(), np.uint8).reshape(
            film.get_y_size(), film.get_x_size(), -1
        )
        stream.push(asyncinfer.Picture(rows[::-1], order="bgr", fit="stretch", scale=1 / 255))
    if job := stream.poll():
        overlay = np.full((106, 190, 4), (0, 230, 255, 0), np.uint8)
        overlay[..., 3] = job.result()[0, 0, ::-1].clip(0, 1) * 255
        edges.set_ram_image(overlay.tobytes())
    return task.cont


def finish(task):
    runtime.end_frame()
    return task.cont


with asyncinfer.Runtime(edge_finder(), fps=60) as runtime:
    stream = runtime.stream()
    game.task_mgr.add(update, sort=-100)
    game.task_mgr.add(finish, sort=49)  # Panda3D draws, swaps and sleeps in one task, at 50.
    game.run()
