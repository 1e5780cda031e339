"""Changing GL state for the length of a `with` block, and restoring it afterwards.

The GL context belongs to the host (the program that uses asyncinfer), which may have left any state
set and expects to find it unchanged.
"""

import ctypes
from collections.abc import Callable
from typing import Any, Self

from . import _enums as E
from ._api import Api

_BUFFER_BINDINGS = {
    E.PIXEL_PACK_BUFFER: E.PIXEL_PACK_BUFFER_BINDING,
    E.PIXEL_UNPACK_BUFFER: E.PIXEL_UNPACK_BUFFER_BINDING,
    E.COPY_READ_BUFFER: E.COPY_READ_BUFFER,
    E.QUERY_BUFFER: E.QUERY_BUFFER_BINDING,
}
_PACKING = (
    E.PACK_ALIGNMENT,
    E.PACK_ROW_LENGTH,
    E.PACK_SKIP_ROWS,
    E.PACK_SKIP_PIXELS,
    E.PACK_SWAP_BYTES,
)
_UNPACKING = (
    E.UNPACK_ALIGNMENT, E.UNPACK_ROW_LENGTH, E.UNPACK_SKIP_ROWS, E.UNPACK_SKIP_PIXELS,
    E.UNPACK_SWAP_BYTES,
)  # fmt: skip
_PIXEL_TRANSFER = {
    E.RED_SCALE: 1, E.GREEN_SCALE: 1, E.BLUE_SCALE: 1, E.ALPHA_SCALE: 1, E.DEPTH_SCALE: 1,
    E.RED_BIAS: 0, E.GREEN_BIAS: 0, E.BLUE_BIAS: 0, E.ALPHA_BIAS: 0, E.DEPTH_BIAS: 0,
    E.MAP_COLOR: 0,
}  # fmt: skip


class Borrowed:
    """Sets GL state, remembers the old values, and restores them in reverse order on exit."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self._values: dict[int, int] = {}
        self._undo: dict[object, tuple[Callable[..., Any], tuple[Any, ...]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for function, arguments in reversed(self._undo.values()):
            function(*arguments)

    def later(self, key: object, function: Callable[..., Any], *arguments: Any) -> None:
        """Call `function` on exit, before those registered earlier. A repeated `key` is ignored."""
        self._undo.setdefault(key, (function, arguments))

    def forget(self) -> None:
        """Drop the cached bindings. Call this after deleting a GL object.

        Deleting an object unbinds it, and GL may give its name to a new object, so the cache could
        wrongly say that the new one is bound.
        """
        self._values.clear()

    def buffer(self, target: int, name: int) -> None:
        self._set(_BUFFER_BINDINGS[target], self.api.BindBuffer, target, name)

    def read_from(self, name: int) -> None:
        self._set(E.READ_FRAMEBUFFER_BINDING, self.api.BindFramebuffer, E.READ_FRAMEBUFFER, name)

    def draw_to(self, name: int) -> None:
        self._set(E.DRAW_FRAMEBUFFER_BINDING, self.api.BindFramebuffer, E.DRAW_FRAMEBUFFER, name)

    def texture(self, name: int) -> None:
        """Bind a 2D texture to unit 0."""
        self._set(E.ACTIVE_TEXTURE, self.api.ActiveTexture, E.TEXTURE0)
        self._set(E.TEXTURE_BINDING_2D, self.api.BindTexture, E.TEXTURE_2D, name)

    def program(self, name: int) -> None:
        self._set(E.CURRENT_PROGRAM, self.api.UseProgram, name)

    def tight_rows(self, *, packing: bool) -> None:
        """Make reads (if `packing`) or uploads use rows without padding, skips or swapped bytes."""
        api = self.api
        names = _PACKING if packing else _UNPACKING
        for name, wanted in zip(names[: 4 if api.is_gles else 5], (1, 0, 0, 0, 0), strict=False):
            if (old := api.integer(name)) != wanted:
                self.later(name, api.PixelStorei, name, old)
                api.PixelStorei(name, wanted)

    def plain_values(self) -> None:
        """Let colours and depths pass to and from memory unchanged. Integers always do."""
        api = self.api
        if not api.is_gles:
            self._set(E.CLAMP_READ_COLOR, api.ClampColor, E.CLAMP_READ_COLOR, E.FIXED_ONLY)
        for name, wanted in _PIXEL_TRANSFER.items() if api.is_compatibility else ():
            if (old := api.real(name)) != wanted:
                self.later(name, api.PixelTransferf, name, old)
                api.PixelTransferf(name, wanted)

    def plain_copies(self) -> None:
        """Turn off the state that would clip, discard or convert the pixels of a blit or a read."""
        self._disable(E.SCISSOR_TEST, indexed=self.api.has_viewports)
        self._disable(E.RASTERIZER_DISCARD)
        if self.api.has((3, 0), "GL_EXT_sRGB_write_control"):
            self._disable(E.FRAMEBUFFER_SRGB)

    def plain_drawing(self, vertex_array: int) -> None:
        """Turn off the state that could keep a draw from writing every texel of its target.

        Blending and dithering are left alone, because GL does not apply them to integer targets.
        """
        api = self.api
        self._set(E.VERTEX_ARRAY_BINDING, api.BindVertexArray, vertex_array)
        self._set(E.ACTIVE_TEXTURE, api.ActiveTexture, E.TEXTURE0)
        self._set(E.SAMPLER_BINDING, api.BindSampler, 0, 0)
        self._disable(E.CULL_FACE)
        if not all(mask := api.integers(E.COLOR_WRITEMASK)):
            indexed = not api.is_gles or api.version >= (3, 2)
            function, index = (api.ColorMaski, [0]) if indexed else (api.ColorMask, [])
            self.later(E.COLOR_WRITEMASK, function, *index, *mask)
            function(*index, 1, 1, 1, 1)
        if not api.is_gles:
            for capability in (E.COLOR_LOGIC_OP, *range(E.CLIP_DISTANCE0, E.CLIP_DISTANCE0 + 8)):
                self._disable(capability)
            faces = (E.FRONT, E.BACK) if api.is_compatibility else (E.FRONT_AND_BACK,)
            for face, mode in zip(faces, api.integers(E.POLYGON_MODE), strict=False):
                if mode != E.FILL:
                    self.later((E.POLYGON_MODE, face), api.PolygonMode, face, mode)
                    api.PolygonMode(face, E.FILL)
        if api.is_compatibility:
            self._disable(E.POLYGON_STIPPLE)

    def viewport(self, width: int, height: int) -> None:
        api = self.api
        if not api.has_viewports:
            self.later(E.VIEWPORT, api.Viewport, *api.integers(E.VIEWPORT))
            api.Viewport(0, 0, width, height)
            return
        # glViewport would overwrite all the host's viewports, and round the first.
        if E.VIEWPORT not in self._undo:
            old = (ctypes.c_float * 4)()
            api.GetFloatv(E.VIEWPORT, old)
            self.later(E.VIEWPORT, api.ViewportIndexedfv, 0, old)
        api.ViewportIndexedfv(0, (ctypes.c_float * 4)(0, 0, width, height))

    def _set(self, state: int, function: Callable[..., Any], *arguments: int) -> None:
        """Set `state` to the last of `arguments` with `function`, unless it has that value."""
        current = self._values.get(state)
        if current is None:
            current = self.api.integer(state)
        if current != arguments[-1]:
            self._undo.setdefault(state, (function, (*arguments[:-1], current)))
            function(*arguments)
        self._values[state] = arguments[-1]

    def _disable(self, capability: int, *, indexed: bool = False) -> None:
        api = self.api
        if api.IsEnabled(capability):
            arguments = (capability, 0) if indexed else (capability,)
            self.later(capability, api.Enablei if indexed else api.Enable, *arguments)
            (api.Disablei if indexed else api.Disable)(*arguments)
