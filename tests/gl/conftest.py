"""Every GL test runs on a real driver, under a layer that fails wherever a driver would stall."""

import os

import numpy as np
import pytest

from asyncinfer._bench.context import Context
from asyncinfer.gl import Capture, _api

from ..helpers import echo, until
from .scenery import IS_GLES, state
from .strict import StrictDriver

API = os.environ.get("ASYNCINFER_TEST_GL", "egl")


@pytest.fixture
def context():
    with Context((64, 64) if API == "window" else None, gles=IS_GLES) as context:
        assert os.environ.get("ASYNCINFER_TEST_RENDERER", "") in context.renderer + context.version
        yield context


@pytest.fixture(autouse=True)
def driver(context, monkeypatch):
    from OpenGL import GL

    strict = StrictDriver(_api.find, _api.find("glGetIntegerv", "vup"))
    monkeypatch.setattr(_api, "find", strict.find)
    yield strict
    assert GL.glGetError() == 0


@pytest.fixture(params=["gpu", "software"])
def either_renderer(request, driver):
    """`Capture` takes another path on a software renderer, and must give the same results."""
    driver.is_software = request.param == "software"


@pytest.fixture
def grab(load, driver):
    """Capture once, with a model that gives its input back."""

    def grab(kind, source, *, fit="stretch", scale=1, **options):
        model = load(echo(kind))
        model.wait_ready()
        stream, before = model.stream(), state()
        with Capture(stream, fit=fit, scale=scale, **options) as capture:
            assert capture.request(**source)
            assert state() == before
            job = until(stream.poll)
        assert state() == before and not +driver.alive
        assert np.array_equal(job.inputs["x"], job.result(), equal_nan=True)
        return job

    return grab
