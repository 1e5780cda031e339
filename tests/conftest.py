import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import asyncinfer

from .helpers import SLICING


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
