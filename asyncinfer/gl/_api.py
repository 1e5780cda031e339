"""A private table of GL entry points, found through PyOpenGL and called through ctypes.

PyOpenGL's own wrappers read and clear the GL error flag, obey global switches and turn on debug
output. All of those belong to the host (the program that uses asyncinfer), so this package calls
the driver directly. It never calls glGetError, and so it checks every argument beforehand, with
queries that cannot fail.
"""

import ctypes
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._vocabulary.errors import GLError
from . import _enums as E

_TYPES = {
    "v": None,
    "b": ctypes.c_ubyte,
    "u": ctypes.c_uint,
    "i": ctypes.c_int,
    "f": ctypes.c_float,
    "z": ctypes.c_ssize_t,
    "q": ctypes.c_uint64,
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
}
# Each letter is a key of `_TYPES`. The first is the result's type, and the rest are the arguments'.
_SIGNATURES = {
    "ActiveTexture": "vu", "AttachShader": "vuu", "BindBuffer": "vuu", "BindFramebuffer": "vuu",
    "BindSampler": "vuu", "BindTexture": "vuu", "BindVertexArray": "vu",
    "BlitFramebuffer": "viiiiiiiiuu", "BufferData": "vuzpu", "BufferStorage": "vuzpu",
    "CheckFramebufferStatus": "uu", "ClientWaitSync": "upuq", "ColorMask": "vbbbb",
    "ColorMaski": "vubbbb", "CompileShader": "vu", "CopyBufferSubData": "vuuzzz",
    "CreateProgram": "u", "CreateShader": "uu", "DeleteBuffers": "vip", "DeleteFramebuffers": "vip",
    "DeleteProgram": "vu", "DeleteQueries": "vip", "DeleteShader": "vu", "DeleteSync": "vp",
    "DeleteTextures": "vip", "DeleteVertexArrays": "vip", "Disable": "vu", "Disablei": "vuu",
    "DrawArrays": "vuii", "Enable": "vu", "Enablei": "vuu", "FenceSync": "puu", "Flush": "v",
    "FramebufferTexture": "vuuui", "FramebufferTexture2D": "vuuuui", "GenBuffers": "vip",
    "GenFramebuffers": "vip", "GenQueries": "vip", "GenTextures": "vip", "GenVertexArrays": "vip",
    "GetBufferParameteri64v": "vuup", "GetFloatv": "vup",
    "GetFramebufferAttachmentParameteriv": "vuuup", "GetInteger64v": "vup", "GetIntegerv": "vup",
    "GetProgramInfoLog": "vuipp", "GetProgramiv": "vuup", "GetQueryObjectui64v": "vuup",
    "GetQueryiv": "vuup",
    "GetString": "su", "GetStringi": "suu", "GetUniformLocation": "ius", "IsBuffer": "bu",
    "IsEnabled": "bu", "IsFramebuffer": "bu", "IsTexture": "bu", "LinkProgram": "vu",
    "MapBufferRange": "puzzu", "PixelStorei": "vui", "PolygonMode": "vuu", "QueryCounter": "vuu",
    "ReadBuffer": "vu", "DrawBuffers": "vip", "ReadPixels": "viiiiuup", "ShaderSource": "vuipp",
    "TexImage2D": "vuiiiiiuup", "TexParameteri": "vuui", "TexSubImage2D": "vuiiiiiuup",
    "Uniform4fv": "viip", "UnmapBuffer": "bu", "UseProgram": "vu", "Viewport": "viiii",
    "ViewportIndexedfv": "vup", "ClampColor": "vuu", "PixelTransferf": "vuf",
}  # fmt: skip
_EXTENSIONS_ON_GLES = {"BufferStorage", "QueryCounter", "GetQueryiv", "GetQueryObjectui64v"}

if sys.platform == "win32":
    _prototype = ctypes.WINFUNCTYPE
else:
    _prototype = ctypes.CFUNCTYPE


def find(name: str, signature: str) -> Callable[..., Any]:
    """Look up a GL function. `signature` is written as in `_SIGNATURES`."""
    from OpenGL.platform import PLATFORM

    platform: Any = PLATFORM
    # Windows exports GL 1.1 from the library and the rest through the context.
    address = platform.getExtensionProcedure(name.encode()) or getattr(platform.GL, name)
    types: list[Any] = [_TYPES[letter] for letter in signature]
    return _prototype(*types)(ctypes.cast(address, ctypes.c_void_p).value or 0)


def current_context() -> int:
    try:
        from OpenGL.platform import PLATFORM

        platform: Any = PLATFORM
        return ctypes.cast(platform.GetCurrentContext(), ctypes.c_void_p).value or 0
    except (ImportError, AttributeError) as error:
        raise GLError(f"no OpenGL context is current, and OpenGL does not load: {error}") from None


class Api:
    """The functions and capabilities of the context that is current when this object is made.

    Functions are looked up on first use, and lose their prefix: `api.BindBuffer` is `glBindBuffer`.
    """

    def __init__(self) -> None:
        self._context, self._thread = current_context(), threading.get_ident()
        self.is_gles = False
        self._integers, self._reals = (ctypes.c_int * 4)(), (ctypes.c_float * 4)()
        text = (self._context and self.GetString(E.VERSION)) or b""
        found = re.search(rb"(\d+)\.(\d+)", text)
        if not found:
            raise GLError("no OpenGL context is current on this thread; make one current first")
        self.is_gles = text.startswith(b"OpenGL ES")
        self.version = int(found[1]), int(found[2])
        if self.version < ((3, 0) if self.is_gles else (3, 3)):
            raise GLError(
                f"this needs OpenGL 3.3 or OpenGL ES 3, but the context is {text.decode()}"
            )
        names = (self.GetStringi(E.EXTENSIONS, i) for i in range(self.integer(E.NUM_EXTENSIONS)))
        self.extensions = {name.decode() for name in names}
        self.maps_persistently = self.has((4, 4), "GL_ARB_buffer_storage", "GL_EXT_buffer_storage")
        self.has_viewports = self.has((4, 1), "GL_ARB_viewport_array")
        profile = 0 if self.is_gles else self.integer(E.CONTEXT_PROFILE_MASK)
        self.is_compatibility = bool(profile & E.CONTEXT_COMPATIBILITY_PROFILE_BIT)
        renderer = self.GetString(E.RENDERER) or b""
        self.is_software = renderer.startswith((b"llvmpipe", b"softpipe"))
        """The driver draws on the CPU, and finishes its drawing whenever pixels are read."""
        self.max_size = self.integer(E.MAX_TEXTURE_SIZE)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        suffix = "EXT" if self.is_gles and name in _EXTENSIONS_ON_GLES else ""
        function = self.__dict__[name] = find(f"gl{name}{suffix}", _SIGNATURES[name])
        return function

    def has(self, version: tuple[int, int], *extensions: str) -> bool:
        """Whether the context is desktop GL of at least `version`, or has one of `extensions`."""
        in_core = not self.is_gles and self.version >= version
        return in_core or not self.extensions.isdisjoint(extensions)

    def is_current(self) -> bool:
        return current_context() == self._context

    def check(self) -> None:
        """Raise `GLError` unless this object's context is current on the calling thread."""
        context = current_context()
        if context == self._context:
            return
        if threading.get_ident() != self._thread:
            raise GLError("called from the wrong thread: this object's context is not current here")
        which = "another OpenGL context" if context else "no OpenGL context"
        raise GLError(f"{which} is current; make current the one that this object was made in")

    def integer(self, name: int) -> int:
        self.GetIntegerv(name, self._integers)
        return int(self._integers[0])

    def integers(self, name: int) -> list[int]:
        self.GetIntegerv(name, self._integers)
        return list(self._integers)

    def real(self, name: int) -> float:
        self.GetFloatv(name, self._reals)
        return float(self._reals[0])

    def query(self, function: Callable[..., Any], *arguments: int) -> int:
        """Call a GL function whose last argument receives an integer, and return that integer."""
        function(*arguments, self._integers)
        return int(self._integers[0])

    def wide_query(self, function: Callable[..., Any], *arguments: int) -> int:
        """Like `query`, for a 64-bit integer."""
        value = ctypes.c_int64()
        function(*arguments, ctypes.byref(value))
        return value.value

    def make(self, generate: Callable[..., Any]) -> int:
        """Create one GL object with a function such as `GenBuffers`, and return its name."""
        return self.query(generate, 1)

    def delete(self, delete: Callable[..., Any], name: int) -> None:
        self._integers[0] = name
        delete(1, self._integers)


def lost(what: str) -> GLError:
    return GLError(
        f"{what}, so the OpenGL context has been lost; make this object again in a new one"
    )
