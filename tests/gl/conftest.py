"""Every GL test runs on a real driver, under a layer that fails wherever a driver would stall."""

import os

import pytest

from asyncinfer._bench.context import Context
from asyncinfer.gl import _api

from .strict import StrictDriver

API = os.environ.get("ASYNCINFER_TEST_GL", "egl")


@pytest.fixture
def context():
    with Context((64, 64) if API == "window" else None, gles=API == "gles") as context:
        assert os.environ.get("ASYNCINFER_TEST_RENDERER", "") in context.renderer + context.version
        yield context


@pytest.fixture(autouse=True)
def driver(context, monkeypatch):
    from OpenGL import GL

    strict = StrictDriver(_api.find, _api.find("glGetIntegerv", "vup"))
    monkeypatch.setattr(_api, "find", strict.find)
    yield strict
    assert GL.glGetError() == 0
