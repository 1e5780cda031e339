"""The host's side of the GL tests, written with PyOpenGL as a host would."""

import ctypes
import os

import numpy as np
from OpenGL import GL

IS_GLES = os.environ.get("ASYNCINFER_TEST_GL") == "gles"
IS_COMPATIBILITY = "COMPAT" in os.environ.get("MESA_GL_VERSION_OVERRIDE", "")
_TYPES = {"uint8": GL.GL_UNSIGNED_BYTE, "float32": GL.GL_FLOAT}


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)


def texture_of(image, internal=GL.GL_RGBA8):
    """`image` is top-down, and is stored bottom-up, as drawing would leave it."""
    texture = int(GL.glGenTextures(1))
    GL.glBindTexture(GL.GL_TEXTURE_2D, texture)
    data = np.ascontiguousarray(image[::-1])
    GL.glTexImage2D(
        GL.GL_TEXTURE_2D,
        0,
        internal,
        *image.shape[1::-1],
        0,
        GL.GL_RGBA,
        _TYPES[data.dtype.name],
        data,
    )
    return texture


def show(image, internal=GL.GL_RGBA8):
    """Bind a new framebuffer that holds `image`."""
    framebuffer = int(GL.glGenFramebuffers(1))
    GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, framebuffer)
    texture = texture_of(image, internal)
    GL.glFramebufferTexture2D(
        GL.GL_FRAMEBUFFER, GL.GL_COLOR_ATTACHMENT0, GL.GL_TEXTURE_2D, texture, 0
    )
    return framebuffer


def blank(width, height, samples=0, colour=GL.GL_RGBA8, depth=GL.GL_DEPTH24_STENCIL8):
    framebuffer = int(GL.glGenFramebuffers(1))
    GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, framebuffer)
    for internal, point in ((colour, GL.GL_COLOR_ATTACHMENT0), (depth, GL.GL_DEPTH_ATTACHMENT)):
        GL.glBindRenderbuffer(GL.GL_RENDERBUFFER, store := GL.glGenRenderbuffers(1))
        GL.glRenderbufferStorageMultisample(GL.GL_RENDERBUFFER, samples, internal, width, height)
        GL.glFramebufferRenderbuffer(GL.GL_FRAMEBUFFER, point, GL.GL_RENDERBUFFER, store)
    fill((0, 0, 0))
    return framebuffer


def fill(colour, box=None, depth=1.0):
    if box:
        GL.glEnable(GL.GL_SCISSOR_TEST)
        GL.glScissor(*box)
    GL.glClearColor(*(level / 255 for level in colour), 1)
    GL.glClearBufferfv(GL.GL_DEPTH, 0, (ctypes.c_float * 1)(depth))
    GL.glClear(GL.GL_COLOR_BUFFER_BIT)
    GL.glDisable(GL.GL_SCISSOR_TEST)


_SWITCHES = [
    GL.GL_SCISSOR_TEST,
    GL.GL_BLEND,
    GL.GL_CULL_FACE,
    GL.GL_RASTERIZER_DISCARD,
    GL.GL_DEPTH_TEST,
]
_STORE = {
    GL.GL_PACK_ALIGNMENT: 8, GL.GL_PACK_ROW_LENGTH: 4001, GL.GL_PACK_SKIP_ROWS: 2, GL.GL_PACK_SKIP_PIXELS: 3,
    GL.GL_UNPACK_ALIGNMENT: 8, GL.GL_UNPACK_ROW_LENGTH: 4001, GL.GL_UNPACK_SKIP_ROWS: 1, GL.GL_UNPACK_SKIP_PIXELS: 5,
}  # fmt: skip
_STATE = [
    GL.GL_READ_FRAMEBUFFER_BINDING, GL.GL_DRAW_FRAMEBUFFER_BINDING, GL.GL_PIXEL_PACK_BUFFER_BINDING,
    GL.GL_PIXEL_UNPACK_BUFFER_BINDING, GL.GL_COPY_READ_BUFFER, GL.GL_CURRENT_PROGRAM, GL.GL_VERTEX_ARRAY_BINDING,
    GL.GL_ACTIVE_TEXTURE, GL.GL_VIEWPORT, GL.GL_SCISSOR_BOX, GL.GL_COLOR_WRITEMASK, GL.GL_READ_BUFFER,
    GL.GL_DRAW_BUFFER0, *_STORE,
]  # fmt: skip
if not IS_GLES:
    _SWITCHES += [GL.GL_FRAMEBUFFER_SRGB, GL.GL_COLOR_LOGIC_OP, GL.GL_CLIP_DISTANCE1]
    _STATE += [GL.GL_POLYGON_MODE, GL.GL_CLAMP_READ_COLOR]
_TRANSFER = {
    GL.GL_RED_SCALE: 2, GL.GL_GREEN_BIAS: 1, GL.GL_BLUE_SCALE: 0, GL.GL_ALPHA_BIAS: -1, GL.GL_DEPTH_SCALE: 0,
    GL.GL_DEPTH_BIAS: 1, GL.GL_MAP_COLOR: 1,
}  # fmt: skip
if IS_COMPATIBILITY:
    _SWITCHES += [
        GL.GL_POLYGON_STIPPLE,
        GL.GL_POLYGON_SMOOTH,
        GL.GL_ALPHA_TEST,
        GL.GL_FOG,
        GL.GL_LIGHTING,
    ]
    _STATE += _TRANSFER


def make_awkward():
    """Set every piece of state that could spoil a transfer, but leave the draw framebuffer."""
    for switch in _SWITCHES:
        GL.glEnable(switch)
    GL.glScissor(1, 1, 1, 1)
    GL.glViewport(3, 4, 5, 6)
    GL.glBlendFunc(GL.GL_ZERO, GL.GL_ONE)
    GL.glCullFace(GL.GL_FRONT_AND_BACK)
    GL.glColorMask(0, 1, 0, 0)
    if not IS_GLES:
        GL.glLogicOp(GL.GL_CLEAR)
        GL.glPolygonMode(GL.GL_FRONT_AND_BACK, GL.GL_LINE)
        GL.glClampColor(GL.GL_CLAMP_READ_COLOR, GL.GL_TRUE)
    if IS_COMPATIBILITY:
        GL.glPolygonMode(GL.GL_FRONT, GL.GL_FILL)
        GL.glFrontFace(GL.GL_CW)
        GL.glBindBuffer(GL.GL_PIXEL_UNPACK_BUFFER, 0)
        GL.glPolygonStipple(b"\xaa" * 128 * 4096)
        GL.glAlphaFunc(GL.GL_NEVER, 0)
        for name in (GL.GL_CLAMP_FRAGMENT_COLOR, GL.GL_CLAMP_VERTEX_COLOR):
            GL.glClampColor(name, GL.GL_TRUE)
        for name, value in _TRANSFER.items():
            GL.glPixelTransferf(name, value)
    for name, value in _STORE.items():
        GL.glPixelStorei(name, value)
    for target in (GL.GL_PIXEL_PACK_BUFFER, GL.GL_PIXEL_UNPACK_BUFFER, GL.GL_COPY_READ_BUFFER):
        GL.glBindBuffer(target, GL.glGenBuffers(1))
    GL.glBindFramebuffer(GL.GL_READ_FRAMEBUFFER, GL.glGenFramebuffers(1))
    GL.glBindVertexArray(GL.glGenVertexArrays(1))
    GL.glBindSampler(0, GL.glGenSamplers(1))
    GL.glActiveTexture(GL.GL_TEXTURE3)


def state():
    def ask(name):
        values = (ctypes.c_int * 4)()
        GL.glGetIntegerv(name, values)
        return list(values)

    found = {name: ask(name) for name in _STATE} | {s: bool(GL.glIsEnabled(s)) for s in _SWITCHES}
    for unit in (GL.GL_TEXTURE0, GL.GL_TEXTURE3):
        GL.glActiveTexture(unit)
        found[unit] = ask(GL.GL_TEXTURE_BINDING_2D), ask(GL.GL_SAMPLER_BINDING)
    GL.glActiveTexture(found[GL.GL_ACTIVE_TEXTURE][0])
    return found
