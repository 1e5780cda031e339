"""An OpenGL context for the benchmark and for `doctor`, with or without a window."""

import ctypes
import sys
from typing import Any, Self

_SURFACELESS, _DEVICE = 0x31DD, 0x313F


class NoContext(Exception):
    """No OpenGL context could be made. The message says why, and what to install."""


class Context:
    """GL 3.3 core, or GLES 3, current on the calling thread until closed."""

    def __init__(
        self, window: tuple[int, int] | None = None, *, gles: bool = False, vsync: bool = False
    ) -> None:
        self.window: Any = None
        self.is_visible, self.has_vsync = window is not None, vsync
        try:
            if window is None and sys.platform == "linux":
                self._open_egl(gles)
            else:
                self._open_glfw(window or (64, 64))
            from OpenGL import GL

            self.renderer: str = GL.glGetString(GL.GL_RENDERER).decode()
            self.version: str = GL.glGetString(GL.GL_VERSION).decode()
        except Exception as error:
            packages = "on Debian or Ubuntu, install libegl1 libopengl0 libgl1-mesa-dri"
            raise NoContext(f"{' '.join(str(error).split())}; {packages}") from None

    def swap(self) -> None:
        if self.is_visible:
            import glfw

            glfw.swap_buffers(self.window)
            glfw.poll_events()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.window:
            import glfw

            glfw.destroy_window(self.window)
        else:
            self._egl.eglMakeCurrent(
                self._display, *[self._egl.EGL_NO_SURFACE] * 2, self._egl.EGL_NO_CONTEXT
            )
            self._egl.eglDestroyContext(self._display, self._context)

    def _open_glfw(self, size: tuple[int, int]) -> None:
        import glfw

        glfw.ERROR_REPORTING = "raise"
        glfw.init()
        glfw.window_hint(glfw.CONTEXT_VERSION_MAJOR, 3)
        glfw.window_hint(glfw.CONTEXT_VERSION_MINOR, 3)
        glfw.window_hint(glfw.OPENGL_PROFILE, glfw.OPENGL_CORE_PROFILE)
        glfw.window_hint(glfw.OPENGL_FORWARD_COMPAT, True)
        glfw.window_hint(glfw.VISIBLE, self.is_visible)
        self.window = glfw.create_window(*size, "asyncinfer", None, None)
        glfw.make_context_current(self.window)
        glfw.swap_interval(int(self.has_vsync))

    def _open_egl(self, gles: bool) -> None:
        from OpenGL import EGL

        egl: Any = EGL
        self._egl = egl
        failure = Exception("EGL offers no display")
        for platform, device in [*((_DEVICE, d) for d in _devices()[:1]), (_SURFACELESS, None)]:
            try:
                self._display = egl.eglGetPlatformDisplay(platform, device, None)
                egl.eglInitialize(self._display, None, None)
                egl.eglBindAPI(egl.EGL_OPENGL_ES_API if gles else egl.EGL_OPENGL_API)
                wanted = [egl.EGL_CONTEXT_MAJOR_VERSION, 3]
                if not gles:
                    wanted += [egl.EGL_CONTEXT_MINOR_VERSION, 3]
                    wanted += [egl.EGL_CONTEXT_OPENGL_PROFILE_MASK, 1]
                attributes = (ctypes.c_int * 7)(*wanted, egl.EGL_NONE)
                self._context = egl.eglCreateContext(
                    self._display, egl.EGLConfig(), egl.EGL_NO_CONTEXT, attributes
                )
                egl.eglMakeCurrent(self._display, *[egl.EGL_NO_SURFACE] * 2, self._context)
                return
            except Exception as error:
                failure = error
        raise failure


def _devices() -> list[Any]:
    """The GPUs that EGL can open without a display server, less Mesa's software device."""
    from OpenGL.EGL import EGL_EXTENSIONS
    from OpenGL.EGL.EXT import device_enumeration, device_query

    devices, count = (ctypes.c_void_p * 8)(), ctypes.c_int()
    query: Any = device_enumeration.eglQueryDevicesEXT
    describe: Any = device_query.eglQueryDeviceStringEXT
    query(8, ctypes.cast(devices, query.argtypes[1]), ctypes.byref(count))
    found = [ctypes.c_void_p(device) for device in devices[: count.value]]
    return [d for d in found if b"EGL_MESA_device_software" not in describe(d, EGL_EXTENSIONS)]
