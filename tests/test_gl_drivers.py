"""tests/gl runs on llvmpipe with the rest. This runs it again on each other kind of context."""

import pytest

from .helpers import XVFB, ZINK, python

NO_STORAGE = "-GL_ARB_buffer_storage -GL_EXT_buffer_storage -GL_ARB_viewport_array"
DRIVERS = {
    "zink": ZINK | {"ASYNCINFER_TEST_RENDERER": "zink"},
    "3.3 core": {
        "MESA_GL_VERSION_OVERRIDE": "3.3", "MESA_EXTENSION_OVERRIDE": NO_STORAGE,
        "ASYNCINFER_TEST_RENDERER": "3.3 (Core",
    },
    "compatibility": {
        "MESA_GL_VERSION_OVERRIDE": "4.5COMPAT", "ASYNCINFER_TEST_RENDERER": "(Compatibility",
    },
    "gles 3.0": {
        "ASYNCINFER_TEST_GL": "gles", "MESA_GLES_VERSION_OVERRIDE": "3.0",
        "ASYNCINFER_TEST_RENDERER": "OpenGL ES 3.0",
    },
    "glx with wayland variables": {
        "ASYNCINFER_TEST_GL": "window", "WAYLAND_DISPLAY": "wayland-9", "XDG_SESSION_TYPE": "wayland",
        "PYGLFW_LIBRARY_VARIANT": "x11",
    },
}  # fmt: skip


@pytest.mark.parametrize("name", DRIVERS)
@pytest.mark.needs("mesa", "x11")
def test_gl(name):
    prefix = XVFB if "glx" in name else ()
    python(
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "tests/gl",
        env=DRIVERS[name],
        prefix=prefix,
    )


@pytest.mark.needs("gl")
def test_pyopengls_switches_and_the_hosts_debug_state_and_error_flag_are_left_alone():
    python("""
        import sys, OpenGL, asyncinfer.gl
        assert "OpenGL._configflags" not in sys.modules  # The host can still set its switches.
        OpenGL.ERROR_CHECKING = False
        from OpenGL import GL
        from asyncinfer._bench.context import Context
        from tests.gl.scenery import blank
        def look():
            flags = {name: value for name, value in vars(OpenGL).items() if name.isupper()}
            return flags, GL.glIsEnabled(GL.GL_DEBUG_OUTPUT), GL.glIsEnabled(GL.GL_DEBUG_OUTPUT_SYNCHRONOUS)
        with Context():
            blank(8, 8)
            before = look()
            GL.glEnable(0)
            with asyncinfer.gl.Readback() as readback:
                readback.request(size=(8, 8))
                while not readback.poll():
                    pass
            assert GL.glGetError() == GL.GL_INVALID_ENUM and look() == before
    """)
