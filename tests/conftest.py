import os
import re
import textwrap

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A mirror's settings may give years here, and then connecting raises OverflowError in httpcore2.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

import asyncinfer
from asyncinfer._transport.children import ROLE

from .helpers import SLICING, Clock
from .needs import missing

IS_UNDER_WINE = "ASYNCINFER_UNDER_WINE" in os.environ

# `-m quick` runs the tests that are neither in these files nor need more than the basics.
SLOW_FILES = {
    "backend_cases", "cache", "capture", "cli", "conversations", "corruption", "devices", "examples", "formats",
    "generators", "groups", "held", "interrupts", "lifecycle", "loading", "memory", "models", "quantize",
    "real_models", "replanning", "scheduler", "servers", "splitting", "state_machine", "worker",
}  # fmt: skip
BASIC_NEEDS = {"gl", "linux", "posix", "trio"}


def needs_of(item):
    return [name for mark in item.iter_markers("needs") for name in mark.args]


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    def suits_wine(item):
        # Each model takes seconds to plan there, so captures take only the GPU's path.
        is_left_out = re.search(r"(trio|software)[]-]", item.name)
        return set(needs_of(item)) <= {"gl"} and not is_left_out

    for item in items:
        is_slow = item.path.stem.removeprefix("test_") in SLOW_FILES or item.get_closest_marker(
            "gpu"
        )
        item.add_marker("slow" if is_slow or set(needs_of(item)) - BASIC_NEEDS else "quick")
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


@pytest.fixture
def patch_children(tmp_path_factory, monkeypatch):
    """Have each worker or planner that starts from now on run some code first."""

    def patch_children(module, code):
        with (folder / "sitecustomize.py").open("a") as file:
            file.write(f"import os\nif os.environ.get({ROLE!r}) == 'asyncinfer.{module}':\n")
            file.write(textwrap.indent(textwrap.dedent(code), "    ") + "\n")

    monkeypatch.syspath_prepend(folder := tmp_path_factory.mktemp("patches"))
    return patch_children


@pytest.fixture
def never_starved(patch_children):
    """Other tests may take every core, which would make workers give up idle priority."""
    patch_children(
        "_worker", "import asyncinfer._worker.usage as u; u.Meter.read = lambda *_, **__: None"
    )


@pytest.fixture
def full_priority(patch_children, never_starved):
    """While other tests take every core, a job at idle priority is a hundred times slower."""
    code = "import asyncinfer._transport.threads as t; t.lower = lambda *_, idle: None"
    patch_children("_worker", code)


@pytest.fixture
def clock(patch_children, monkeypatch, tmp_path):
    """The clock of this process and of the workers that it starts."""
    clock = Clock(tmp_path / "clock")
    monkeypatch.setattr("asyncinfer._vocabulary.perf_counter", clock.seconds)
    monkeypatch.setattr("asyncinfer._transport.counters.processor_ms", lambda: (0.0, 0.0))
    patch_children(
        "_worker",
        f"""
        import time, numpy, asyncinfer._worker.controller as controller
        import asyncinfer._vocabulary as vocabulary
        cell = numpy.memmap({str(tmp_path / "clock")!r}, float, "r")
        vocabulary.perf_counter = lambda: float(cell[0]) or time.perf_counter()
        controller._TICK_MS = 0.5
        """,
    )
    return clock


@pytest.fixture
def frames_never_stop(patch_children):
    """A stall of this process would pass for their end, which lifts every limit."""
    patch_children("_worker", "import asyncinfer._scheduling.frames as f; f.STOPPED_MS = 1e9")


@pytest.fixture(params=["trio", "asyncio"])
def run(request):
    """Run an async function under each library in turn."""
    import anyio

    return lambda function: anyio.run(function, backend=request.param)
