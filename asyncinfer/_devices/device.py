"""The base class of all devices, and the CPU device.

A device makes ONNX Runtime (ORT) sessions for one execution provider. Devices differ in how they
make a session, where tensors stay between slices, and how to wait for a run and time it.
"""

import functools
import os
import platform
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import psutil

from .._transport import system
from .._vocabulary import now_ms
from .._vocabulary.errors import DeviceError
from .._vocabulary.messages import DeviceBuffer, Load
from .._vocabulary.settings import DEFAULTS, DETERMINISTIC, LEVEL, LEVELS, Settings
from .probes import PROBE, PROBE_FEEDS, WORKOUT

_LEVELS = ort.GraphOptimizationLevel


class Device:
    name: str
    is_gpu = False
    in_flight = 1
    """How many grants (stretches of work that the scheduler allows) the device can have queued.

    With more than one, the device does not sit idle between them.
    """
    waits_every = 0
    """If not 0, one in this many runs of a session must wait for the device to finish."""
    most_sessions: int | None = None
    """The most sessions at once, on a device where each holds resources besides its weights."""
    cuts_first = False
    """Whether the model is cut before it is fully optimised, as the provider compiles each slice.
    """
    shares_arena = False
    """Whether all sessions allocate from one arena. WebGPU computes wrong answers if they do."""
    memory = ("cpu", 0)
    """Where tensors stay between slices, as IOBinding names it."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = dict(options)
        self.host_copies = 0
        _share_arena()

    @property
    def hardware(self) -> str:
        """A text that identifies everything that an optimised graph and its timings depend on."""
        features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
        present = [name for name, has in features.items() if has]
        return repr((self.name, self.options, ort.__version__, platform.machine(), present))

    @property
    def is_software(self) -> bool:
        return False

    def session(
        self,
        graph: bytes | Path,
        folder: Path,
        threads: int,
        settings: Settings = DEFAULTS,
        *,
        raw: bool = False,
        spins: bool = False,
        overlaps: bool = False,
    ) -> Any:
        """Load a graph whose weights lie in `folder`. `raw` says that it is not yet optimised.

        `overlaps` says that several runs may be under way at once, on shapes that come again.
        """
        options = self._session_options(
            threads, folder if isinstance(graph, bytes) else None, settings
        )
        if not raw and not self.cuts_first:
            options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
        # With a memory pattern, each run allocates one block for its tensors. Without one, parallel
        # runs keep trading buffers through the arena, and so cache lines between cores.
        options.enable_mem_pattern = overlaps and not self.is_gpu
        if spins:
            # By default, a thread pool spins for tens of milliseconds after each run.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
        else:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return self.create(graph, options)

    def save(
        self,
        graph: bytes | Path,
        folder: Path,
        target: Path,
        settings: Settings = DEFAULTS,
        *,
        optimise: bool,
    ) -> Any:
        """Write `graph` to `target`, with weights beside it in the layout that kernels use."""
        options = self._session_options(1, folder if isinstance(graph, bytes) else None, settings)
        options.optimized_model_filepath = os.fspath(target)
        if not optimise:
            options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
        elif self.cuts_first and options.graph_optimization_level != _LEVELS.ORT_DISABLE_ALL:
            options.graph_optimization_level = _LEVELS.ORT_ENABLE_BASIC
        # The name is unique so that a graph can never meet weights that were saved for another.
        entries = {
            "optimized_model_external_initializers_file_name": f"{secrets.token_hex(8)}.weights",
            "optimized_model_external_initializers_min_size_in_bytes": "1024",
            "save_external_prepacked_constant_initializers": "0" if self.is_gpu else "1",
        }
        for key, value in entries.items():
            options.add_session_config_entry(f"session.{key}", value)
        return self.surveyor.create(graph, options)

    def work_out(self, size: int = 4, runs: int = 1) -> float:
        """Run a convolution and a product of `size` rows, and give the best time in ms."""
        feeds = {"x": np.ones((1, 4, 3, 3), np.float32), "m": np.ones((size, size), np.float32)}
        session, times_ms = self.session(WORKOUT, Path(), 1), []
        for _ in range(runs):
            began_ms = now_ms()
            session.run(None, feeds)
            times_ms.append(now_ms() - began_ms)
        return min(times_ms)

    @property
    def surveyor(self) -> Device:
        """The device on which single nodes are timed."""
        return self

    def for_model(self, load: Load) -> Device:
        return Cpu({}) if load.mismatch else self

    def run_options(self) -> Any:
        """Make run options. Setting `terminate`, from any thread, stops a run at its next node."""
        return ort.RunOptions()

    def wait_in_runs(self, options: Any, waits: bool) -> None:
        """Set whether runs with these options wait for the device, on a device that can choose."""

    def upload(self, values: dict[str, Any]) -> None:
        """Put a job's inputs on the device ahead of its runs, where that is a choice."""

    def adopt(self, array: Any) -> Any:
        """Upload an array once, if the device can, and give a value for any number of runs."""
        self.upload(values := {"": array})
        return values[""]

    def begin(self) -> Any:
        """Start timing the runs that follow. Gives what `end` and `finish` take."""
        return now_ms()

    def end(self, began: Any) -> None:
        """Mark the end of the timed runs without waiting, so that more work can be queued."""

    def finish(self, began: Any) -> float:
        """Sleep until the timed runs are over, and give what they cost."""
        return float(now_ms() - began)

    def drain(self) -> None:
        """Wait for all launched work. If the GPU has been lost, end this process.

        A lost GPU stays lost for the life of the process, so the host has to start a new worker.
        """
        try:
            self.finish(self.begin())
        except Exception as error:
            cause = " ".join(explain(error).split())[:300]
            print(f"the GPU was lost: {cause}", file=sys.stderr, flush=True)
            os._exit(1)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """If the block raises, wait for the launched work and check that the GPU is not lost."""
        try:
            yield
        except Exception:
            self.drain()
            raise

    def trim(self) -> None:
        """Give the system the memory that no run is using."""
        system.trim_heap()

    # Only CUDA can share its memory with the host, and the host asks no other device to.

    def address(self, buffer: DeviceBuffer) -> int:
        """Where memory that the host shares lies in this process."""
        raise NotImplementedError

    def mirror(self, value: Any, buffer: DeviceBuffer) -> None:
        """Queue a copy of an output into memory that the host shares."""
        raise NotImplementedError

    def echo(self, source: DeviceBuffer, target: DeviceBuffer) -> bool:
        """Copy between two buffers that the host shares, and say whether that could be done."""
        return False

    def forget(self, buffers: list[DeviceBuffer]) -> bool:
        """Let go of memory that the host shares, if it was ever opened."""
        return True

    def _not_loaded(self, error: Exception, remedy: str) -> DeviceError:
        """Make the error for a provider that does not load.

        It suggests both remedies, as a missing library and a refused option fail in the same way.
        """
        if self.options:
            remedy = f"check provider_options={self.options}; if those are right, {remedy}"
        return DeviceError(
            f"device {self.name!r} does not load: {explain(error).rstrip('.')}; {remedy}"
        )

    def _session_options(
        self, threads: int, folder: Path | None = None, settings: Settings = DEFAULTS
    ) -> Any:
        options = ort.SessionOptions()
        if folder is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, os.fspath(folder))
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # Without a memory pattern, a run reuses the block that was freed last, which is probably
        # still in the CPU's cache.
        options.enable_mem_pattern = False
        if self.shares_arena:
            options.add_session_config_entry("session.use_env_allocators", "1")
        apply(settings, options)
        return options

    def create(self, graph: bytes | Path, options: Any) -> Any:
        """Make a session on this device from ORT's own `SessionOptions`, or raise."""
        raise NotImplementedError


class Cpu(Device):
    name = "cpu"
    shares_arena = True

    # The calling thread works or spins throughout a run. So its clock gives what the run would
    # take if nothing came between, which is all that plans and gaps need to know.

    def begin(self) -> float:
        return system.running_ms()

    def finish(self, began: float) -> float:
        return system.running_ms() - began

    def trim(self) -> None:
        options = self.run_options()  # An arena can be shrunk only at the end of a run.
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self.session(PROBE, Path(), 1).run(None, PROBE_FEEDS, options)
        super().trim()

    def create(self, graph: bytes | Path, options: Any) -> Any:
        providers = [("CPUExecutionProvider", self.options)]
        return ort.InferenceSession(graph, options, providers, enable_fallback=0)


def on_provider(session: Any, provider: str) -> Any:
    """Give the session back, unless ORT has quietly left the provider out."""
    if session.get_providers()[0] != provider:
        raise DeviceError("ONNX Runtime fell back to the CPU, as it does if libraries are missing")
    return session


def apply(settings: Settings, options: Any) -> None:
    for key, value in settings.options:
        if key == LEVEL:
            options.graph_optimization_level = getattr(_LEVELS, LEVELS[value])
        elif key == DETERMINISTIC:
            options.use_deterministic_compute = value == "1"
        else:
            options.add_session_config_entry(key, value)
    for path in settings.libraries:
        options.register_custom_ops_library(path)


@functools.cache
def _share_arena() -> None:
    """Let each slice reuse the memory that the one before has just freed."""
    info = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # Without a limit, one absurdly large request makes the arena's next growth take all memory,
    # which Windows commits at once.
    limit = {"max_mem": 4 * psutil.virtual_memory().total}
    ort.create_and_register_allocator(info, ort.OrtArenaCfg(limit))


def explain(error: BaseException) -> str:
    """An ORT error without its status code, source paths and C++ signatures."""
    if isinstance(error, LookupError):  # Its text is only the key.
        return repr(error)
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"^Load model from .*? failed:", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return text.strip() or type(error).__name__
