import os
import re

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import asyncinfer

from .helpers import SLICING
from .needs import missing

IS_UNDER_WINE = "ASYNCINFER_UNDER_WINE" in os.environ


def needs_of(item):
    return [name for mark in item.iter_markers("needs") for name in mark.args]


def pytest_collection_modifyitems(items):
    def suits_wine(item):
        return set(needs_of(item)) <= {"gl"} and not re.search(r"trio[]-]", item.name)

    if IS_UNDER_WINE:  # trio does not start on Wine 8, which lacks a call of the socket driver.
        items[:] = filter(suits_wine, items)


def pytest_runtest_setup(item):
    if lacking := next(filter(None, map(missing, needs_of(item))), None):
        pytest.skip(f"it needs {lacking}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("ASYNCINFER_NO_SKIPS"):
        report.outcome, report.longrepr = (
            "failed",
            f"nothing may be skipped here: {report.longrepr}",
        )
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"], home = (
        str(tmp_path_factory.mktemp("cache")),
        os.path.expanduser("~"),
    )
    os.environ.setdefault("HF_HOME", os.path.join(home, ".cache", "huggingface"))


@pytest.fixture(scope="module")
def shared_runtime():
    with asyncinfer.Runtime(device="cpu", **SLICING) as runtime:
        yield runtime


@pytest.fixture
def load(shared_runtime):
    """Load models into a runtime that the module shares, which saves starting one for each test."""
    loaded = []

    def load(model, **options):
        loaded.append(shared_runtime.load(model, **options))
        return loaded[-1]

    yield load
    for model in loaded:
        model.unload()


@pytest.fixture(params=["trio", "asyncio"])
def run(request):
    """Run an async function under each library in turn."""
    import anyio

    return lambda function: anyio.run(function, backend=request.param)
