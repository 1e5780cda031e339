"""The source of a read: a framebuffer or a texture of the user's, perhaps multisampled.

`Surface` binds a source and finds out its format. `Target` is a texture of our own to draw into,
such as the single-sampled copy through which a multisampled source must be read.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from .._pictures.fitting import Rectangle
from .._vocabulary.errors import GLError, UsageError
from . import _enums as E
from ._api import Api, lost
from ._state import Borrowed


class Format(NamedTuple):
    """The arguments of glTexImage2D."""

    internal: int
    layout: int
    type: int


RGBA8 = Format(E.RGBA8, E.RGBA, E.UNSIGNED_BYTE)
SRGB = Format(E.SRGB8_ALPHA8, E.RGBA, E.UNSIGNED_BYTE)
WORDS = Format(E.RGBA32UI, E.RGBA_INTEGER, E.UNSIGNED_INT)

# Resolving a multisampled source needs a target of exactly the same format. These two tables give
# that format for the source's bits of red, green, blue and alpha.
_FIXED = {
    (8, 8, 8, 8): RGBA8,
    (8, 8, 8, 0): Format(E.RGB8, E.RGB, E.UNSIGNED_BYTE),
    (8, 8, 0, 0): Format(E.RG8, E.RG, E.UNSIGNED_BYTE),
    (8, 0, 0, 0): Format(E.R8, E.RED, E.UNSIGNED_BYTE),
    (5, 6, 5, 0): Format(E.RGB565, E.RGB, E.UNSIGNED_BYTE),
    (10, 10, 10, 2): Format(E.RGB10_A2, E.RGBA, E.UNSIGNED_INT_2_10_10_10_REV),
    (16, 16, 16, 16): Format(E.RGBA16, E.RGBA, E.UNSIGNED_SHORT),
}
_FLOATING = {
    (11, 11, 10, 0): Format(E.R11F_G11F_B10F, E.RGB, E.FLOAT),
    (16, 0, 0, 0): Format(E.R16F, E.RED, E.FLOAT),
    (16, 16, 0, 0): Format(E.RG16F, E.RG, E.FLOAT),
    (16, 16, 16, 16): Format(E.RGBA16F, E.RGBA, E.FLOAT),
    (32, 0, 0, 0): Format(E.R32F, E.RED, E.FLOAT),
    (32, 32, 0, 0): Format(E.RG32F, E.RG, E.FLOAT),
    (32, 32, 32, 32): Format(E.RGBA32F, E.RGBA, E.FLOAT),
}
_CHANNEL_BITS = (
    E.FRAMEBUFFER_ATTACHMENT_RED_SIZE,
    E.FRAMEBUFFER_ATTACHMENT_GREEN_SIZE,
    E.FRAMEBUFFER_ATTACHMENT_BLUE_SIZE,
    E.FRAMEBUFFER_ATTACHMENT_ALPHA_SIZE,
)
# The same for depth sources, by their bits of depth and whether they have a stencil.
_DEPTH = {
    (16, False): Format(E.DEPTH_COMPONENT16, E.DEPTH_COMPONENT, E.UNSIGNED_INT),
    (24, False): Format(E.DEPTH_COMPONENT24, E.DEPTH_COMPONENT, E.UNSIGNED_INT),
    (32, False): Format(E.DEPTH_COMPONENT32F, E.DEPTH_COMPONENT, E.FLOAT),
    (24, True): Format(E.DEPTH24_STENCIL8, E.DEPTH_STENCIL, E.UNSIGNED_INT_24_8),
    (32, True): Format(E.DEPTH32F_STENCIL8, E.DEPTH_STENCIL, E.FLOAT_32_UNSIGNED_INT_24_8_REV),
}


class Target:
    """A texture with a framebuffer around it, made anew only when its size or format changes."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.texture = self.framebuffer = 0
        self._made: tuple[Format, int, int] | None = None

    def draw_to(self, state: Borrowed, format: Format, width: int, height: int) -> None:
        api = self._api
        if self._made != (format, width, height):
            self.delete()
            state.forget()
            self.texture, self.framebuffer = (
                api.make(api.GenTextures),
                api.make(api.GenFramebuffers),
            )
            allocate(state, self.texture, format, width, height, E.NEAREST)
            state.draw_to(self.framebuffer)
            is_depth = format in _DEPTH.values()
            point = E.DEPTH_ATTACHMENT if is_depth else E.COLOR_ATTACHMENT0
            api.FramebufferTexture2D(E.DRAW_FRAMEBUFFER, point, E.TEXTURE_2D, self.texture, 0)
            # Before GL 4.1, a framebuffer is incomplete if it draws to a colour buffer that it
            # lacks.
            if is_depth:
                api.DrawBuffers(0, None)
            self._made = format, width, height
        state.draw_to(self.framebuffer)

    def delete(self) -> None:
        if self.texture:
            self._api.delete(self._api.DeleteFramebuffers, self.framebuffer)
            self._api.delete(self._api.DeleteTextures, self.texture)
        self.texture, self.framebuffer, self._made = 0, 0, None


def allocate(
    state: Borrowed, texture: int, format: Format, width: int, height: int, filter: int
) -> None:
    api = state.api
    state.texture(texture)
    state.buffer(E.PIXEL_UNPACK_BUFFER, 0)
    api.TexImage2D(E.TEXTURE_2D, 0, format.internal, width, height, 0, *format[1:], None)
    for name in (E.TEXTURE_MIN_FILTER, E.TEXTURE_MAG_FILTER):
        api.TexParameteri(E.TEXTURE_2D, name, filter)
    for name in (E.TEXTURE_WRAP_S, E.TEXTURE_WRAP_T):
        api.TexParameteri(E.TEXTURE_2D, name, E.CLAMP_TO_EDGE)


def rectangle(
    api: Api, size: Sequence[int], region: Sequence[int] | None, top_down: bool
) -> Rectangle:
    """Turn a region counted from the top left into GL's coordinates."""
    try:
        width, height = map(operator.index, size)
        x, y, w, h = map(operator.index, (0, 0, width, height) if region is None else region)
    except TypeError, ValueError:
        raise UsageError(
            f"size is (width, height) and region (x, y, width, height), in whole pixels; "
            f"not {size!r} and {region!r}"
        ) from None
    if not width or not height:  # A minimised window.
        return Rectangle(0, 0, 0, 0)
    if min(x, y, w, h) < 0 or x + w > width or y + h > height or max(width, height) > api.max_size:
        raise UsageError(
            f"{(x, y, w, h)} does not lie within {width}x{height}, or that is past the driver's "
            f"limit of {api.max_size}"
        )
    area = Rectangle(x, y, w, h)
    return area if top_down else area.flipped(height)


class Surface:
    """Binds a source for reading, and makes single-sampled copies of it."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._holder = api.make(api.GenFramebuffers)
        self.copy = Target(api)
        self.format = RGBA8
        self.is_multisampled = self.is_grey = self.is_float = False
        self.fits_bytes = True

    @property
    def is_srgb(self) -> bool:
        return self.format == SRGB

    def bind(
        self, state: Borrowed, framebuffer: int | None, texture: int | None, depth: bool
    ) -> None:
        """Check the source, bind it for reading, and record its format in this object's fields."""
        api = self._api
        if framebuffer is not None and texture is not None:
            raise UsageError("give a framebuffer or a texture, not both")
        if texture is not None:
            if not api.IsTexture(texture := gl_name(texture)):
                raise GLError(f"{texture} is not a texture in this context")
            framebuffer = self._holder
        elif framebuffer is None:
            framebuffer = api.integer(E.DRAW_FRAMEBUFFER_BINDING)
        elif (framebuffer := gl_name(framebuffer)) and not api.IsFramebuffer(framebuffer):
            raise GLError(f"{framebuffer} is not a framebuffer in this context")
        state.read_from(framebuffer)
        state.draw_to(framebuffer)  # Only the draw binding tells the number of samples.
        if texture is not None:
            point = E.DEPTH_ATTACHMENT if depth else E.COLOR_ATTACHMENT0
            api.ReadBuffer(0 if depth else point)
            api.DrawBuffers(0, None)
            self._attach(point, texture)
            # A texture that stayed attached could not be freed when its owner deletes it.
            state.later("detach", self._attach, point, 0)
        status = api.CheckFramebufferStatus(E.READ_FRAMEBUFFER)
        if not status:
            raise lost("glCheckFramebufferStatus failed")
        if status != E.FRAMEBUFFER_COMPLETE:
            what = (
                f"framebuffer {framebuffer}"
                if texture is None
                else f"a framebuffer of texture {texture}"
            )
            raise GLError(f"{what} is incomplete (status {status:#x}), so it cannot be read")
        self.is_multisampled = bool(api.integer(E.SAMPLE_BUFFERS))
        self.format = self._depth_format(framebuffer) if depth else self._colour_format(framebuffer)
        state.plain_copies()

    def resolve(self, state: Borrowed, area: Rectangle, size: Sequence[int]) -> None:
        """Blit `area` to the same place in `self.copy`, and bind that copy for reading."""
        api, is_depth = self._api, self.format in _DEPTH.values()
        self.copy.draw_to(state, self.format, *size)
        corners = area.x, area.y, area.x + area.width, area.y + area.height
        api.BlitFramebuffer(
            *corners, *corners, E.DEPTH_BUFFER_BIT if is_depth else E.COLOR_BUFFER_BIT, E.NEAREST
        )
        state.read_from(self.copy.framebuffer)
        if is_depth:
            api.ReadBuffer(0)

    def delete(self) -> None:
        self.copy.delete()
        self._api.delete(self._api.DeleteFramebuffers, self._holder)

    def _attach(self, point: int, texture: int) -> None:
        api = self._api
        api.BindFramebuffer(E.READ_FRAMEBUFFER, self._holder)
        if api.is_gles and api.version < (3, 2):
            api.FramebufferTexture2D(E.READ_FRAMEBUFFER, point, E.TEXTURE_2D, texture, 0)
        else:
            api.FramebufferTexture(E.READ_FRAMEBUFFER, point, texture, 0)  # Any kind of texture.

    def _ask(self, point: int, name: int) -> int:
        api = self._api
        return api.query(api.GetFramebufferAttachmentParameteriv, E.READ_FRAMEBUFFER, point, name)

    def _colour_format(self, framebuffer: int) -> Format:
        point = self._api.integer(E.READ_BUFFER)
        if not self._api.is_gles:
            point = {E.BACK: E.BACK_LEFT, E.FRONT: E.FRONT_LEFT}.get(point, point)
        if not point or not self._ask(point, E.FRAMEBUFFER_ATTACHMENT_OBJECT_TYPE):
            raise GLError(
                f"framebuffer {framebuffer} has no colour buffer selected by glReadBuffer"
            )
        kind = self._ask(point, E.FRAMEBUFFER_ATTACHMENT_COMPONENT_TYPE)
        if kind in (E.INT, E.UNSIGNED_INT):
            raise GLError(
                "the source holds integers; only normalised and float colours can be read"
            )
        red, green, blue, alpha = (self._ask(point, name) for name in _CHANNEL_BITS)
        self.is_grey, self.is_float = not green, kind in (E.FLOAT, E.SIGNED_NORMALIZED)
        self.fits_bytes = red <= 8 and not self.is_float
        if self._ask(point, E.FRAMEBUFFER_ATTACHMENT_COLOR_ENCODING) == E.SRGB:
            return SRGB
        known = {E.FLOAT: _FLOATING, E.SIGNED_NORMALIZED: {}}.get(kind, _FIXED)
        if exact := known.get((red, green, blue, alpha)):
            return exact
        if self.is_multisampled and self._api.is_gles:
            raise GLError("OpenGL ES cannot resolve this format's samples; resolve it first")
        if self.is_float:
            return _FLOATING[32, 32, 32, 32]
        return RGBA8 if self.fits_bytes else _FIXED[16, 16, 16, 16]

    def _depth_format(self, framebuffer: int) -> Format:
        point = E.DEPTH_ATTACHMENT if framebuffer else E.DEPTH
        if not self._ask(point, E.FRAMEBUFFER_ATTACHMENT_OBJECT_TYPE):
            raise GLError(f"framebuffer {framebuffer} has no depth buffer")
        bits = self._ask(point, E.FRAMEBUFFER_ATTACHMENT_DEPTH_SIZE)
        has_stencil = bool(self._ask(point, E.FRAMEBUFFER_ATTACHMENT_STENCIL_SIZE))
        return _DEPTH.get((bits, has_stencil), _DEPTH[24, True])


def gl_name(value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(
            f"give the GL name, an integer, not {type(value).__name__} "
            "(.glo in moderngl, .id in pyglet)"
        ) from None
