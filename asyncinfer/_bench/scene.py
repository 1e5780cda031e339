"""A stand-in for a game: Python logic, then real drawing, each a fixed amount of work.

The amounts are calibrated to fill set shares of a frame on an idle machine. Since the work is fixed
and not the time, a frame takes longer when inference gets in its way. A turn is one short run of
the scene beside one strategy, and a round has one turn of each (see `harness`).
"""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from .._transport import system
from .._vocabulary import now_ms
from .context import Context

SIZE = 640, 360

_VERTEX = """#version 330 core
uniform float time;
out vec2 local;
flat out vec3 tint;
void main() {
    float id = float(gl_InstanceID);
    local = vec2(gl_VertexID & 1, gl_VertexID >> 1) * 2.0 - 1.0;
    tint = 0.6 + 0.4 * cos(id + vec3(0, 2, 4));
    vec2 centre = 0.85 * sin(vec2(1.7, 2.9) * id + time * vec2(0.9, 0.6));
    gl_Position = vec4(centre + local * vec2(0.09, 0.16), 0, 1);
}"""
_FRAGMENT = """#version 330 core
in vec2 local;
flat in vec3 tint;
out vec4 colour;
void main() {
    float height = sqrt(max(0.0, 1.0 - dot(local, local)));
    float light = max(0.15, dot(vec3(local, height), vec3(-0.4, 0.5, 0.77)));
    colour = vec4(tint * light + pow(light, 40.0), smoothstep(0.0, 0.2, height));
}"""


@dataclass(frozen=True)
class Workload:
    """A kind of scene. `logic` and `drawing` are shares of the frame period on an idle machine."""

    logic: float
    drawing: float
    burst: float = 1.0
    """Now and then, a few frames take this many times as long."""
    spread: float = 0.0
    """Each frame takes up to this share more or less."""
    spell: int = 0
    """Each turn opens with this many overloaded frames, which are always late and not counted."""


LOADS = {
    "light": Workload(0.15, 0.15),
    "medium": Workload(0.25, 0.25),
    "heavy": Workload(0.35, 0.35),
    "tight": Workload(0.425, 0.425),
    "logic": Workload(0.55, 0),
    "bursty": Workload(0.15, 0.15, burst=2.5),
    "varied": Workload(0.275, 0.275, spread=0.5),
    "spell": Workload(0.35, 0.35, spell=20),
    "shapes": Workload(0.25, 0.25),
    "gpu-bound": Workload(0.05, 0.70),
}
_SPELL_LOAD = 1.25


class Frame(NamedTuple):
    number: int
    scale: float
    is_counted: bool


class Renderer:
    """Shaded balls, drawn into a framebuffer of its own."""

    def __init__(self, context: Context, size: tuple[int, int] = SIZE) -> None:
        from OpenGL import GL
        from OpenGL.GL import shaders

        gl: Any = GL
        self.gl, self.size, self._context = gl, size, context
        gl.glBindVertexArray(gl.glGenVertexArrays(1))
        self._program = shaders.compileProgram(
            shaders.compileShader(_VERTEX, gl.GL_VERTEX_SHADER),
            shaders.compileShader(_FRAGMENT, gl.GL_FRAGMENT_SHADER),
        )
        self._time = gl.glGetUniformLocation(self._program, "time")
        self.framebuffer, target = int(gl.glGenFramebuffers(1)), gl.glGenRenderbuffers(1)
        gl.glBindRenderbuffer(gl.GL_RENDERBUFFER, target)
        gl.glRenderbufferStorage(gl.GL_RENDERBUFFER, gl.GL_RGBA8, *size)
        gl.glBindFramebuffer(gl.GL_FRAMEBUFFER, self.framebuffer)
        gl.glFramebufferRenderbuffer(
            gl.GL_FRAMEBUFFER, gl.GL_COLOR_ATTACHMENT0, gl.GL_RENDERBUFFER, target
        )
        gl.glViewport(0, 0, *size)
        gl.glEnable(gl.GL_BLEND)
        gl.glBlendFunc(gl.GL_SRC_ALPHA, gl.GL_ONE_MINUS_SRC_ALPHA)
        gl.glUseProgram(self._program)

    def draw(self, balls: int, time_s: float, *, flush: bool = True) -> None:
        """Hand the frame to the driver, which is still drawing when this returns."""
        gl = self.gl
        gl.glClear(gl.GL_COLOR_BUFFER_BIT)
        gl.glUniform1f(self._time, time_s)
        gl.glDrawArraysInstanced(gl.GL_TRIANGLE_STRIP, 0, 4, balls)
        if flush:
            gl.glFlush()

    def present(self) -> None:
        gl = self.gl
        if self._context.is_visible:
            gl.glBindFramebuffer(gl.GL_DRAW_FRAMEBUFFER, 0)
            gl.glBlitFramebuffer(
                0, 0, *self.size, 0, 0, *self.size, gl.GL_COLOR_BUFFER_BIT, gl.GL_NEAREST
            )
            gl.glBindFramebuffer(gl.GL_DRAW_FRAMEBUFFER, self.framebuffer)
            if not self._context.has_vsync:  # Otherwise the swap is the loop's wait.
                self._context.swap()
        gl.glFinish()
        # After a flush, Zink's `glFinish` can return early. Reading a pixel cannot.
        gl.glReadPixels(0, 0, 1, 1, gl.GL_RGBA, gl.GL_UNSIGNED_BYTE)


class Scene:
    def __init__(self, name: str, period_ms: float, renderer: Renderer | None) -> None:
        self._load = load = LOADS[name]
        self._renderer = renderer if load.drawing else None
        self._period_ms, self._usual_ms = period_ms, (load.logic + load.drawing) * period_ms
        self.longest_ms = self._usual_ms * (load.burst + load.spread)
        self._steps = self._balls = 0
        self.calibrate()

    def calibrate(self) -> None:
        """Measure how much logic and drawing fill the workload's shares of a frame.

        Call this with nothing else running, and again when the machine has changed speed.
        """
        load, period_ms = self._load, self._period_ms
        self._steps = _refine(_think, self._steps, load.logic * period_ms, period_ms)
        if self._renderer:
            self._balls = _refine(self._render, self._balls, load.drawing * period_ms, period_ms)

    def frames(self, seed: int) -> Iterator[Frame]:
        """The frames of one turn. Every strategy in a round meets the same ones."""
        load, dice = self._load, random.Random(seed)
        for number in range(load.spell):
            yield Frame(number, _SPELL_LOAD / (load.logic + load.drawing), False)
        for start in itertools.count(0, 30):
            burst = range(8, 8 + dice.randint(1, 5))
            for index in range(30):
                scale = load.burst if index in burst else 1 + load.spread * dice.uniform(-1, 1)
                yield Frame(start + index, scale, True)

    def speed(self, seed: int, work_ms: Sequence[float]) -> float:
        """How fast the machine ran a turn, where 1 is as calibrated."""
        scales = (frame.scale for frame in self.frames(seed) if frame.is_counted)
        return median(
            self._usual_ms * scale / ms for ms, scale in zip(work_ms, scales, strict=False)
        )

    def update_and_draw(self, frame: Frame) -> float:
        """Run one frame. Returns the logic's processor time over its calibrated time."""
        began_ms = system.running_ms()
        _think(int(self._steps * frame.scale))
        took_ms = system.running_ms() - began_ms
        if self._renderer:
            self._renderer.draw(int(self._balls * frame.scale), frame.number / 60)
        return took_ms / (self._load.logic * self._period_ms * frame.scale)

    def present(self) -> None:
        if self._renderer:
            self._renderer.present()

    def _render(self, balls: int) -> None:
        assert self._renderer is not None
        self._renderer.draw(balls, 0)
        self._renderer.present()


def _think(steps: int) -> None:
    position, speed = 0.0, 1.0
    for _ in range(steps):
        speed -= position * 0.01
        position += speed * 0.01


def _refine(work: Callable[[int], None], amount: int, target_ms: float, period_ms: float) -> int:
    """Find the amount of `work` that takes `target_ms`, starting from the guess `amount`.

    It sleeps between measurements as a render loop does, because a core that was idle wakes slowly.
    """

    def cost_ms(amount: int, rest: bool) -> float:
        began = now_ms()
        work(amount)
        took_ms = now_ms() - began
        time.sleep(rest * max(0, period_ms / 2 - took_ms) / 1000)
        return took_ms

    if not amount:
        amount = 8
        while min(cost_ms(amount, False) for _ in range(3)) < target_ms / 2:
            amount *= 2
    return max(1, round(amount * target_ms / median(cost_ms(amount, True) for _ in range(11))))
