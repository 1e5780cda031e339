"""`asyncinfer doctor`: report which devices and GL drivers load, and how to fix the others."""

import json
import os
import platform
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from typing import Any

from .. import Error, Runtime
from .._bench.context import Context, NoContext
from .._devices.hardware import gpu_makers
from .._host.graphics import RuntimePort
from .._planning import space
from .._transport import system
from ..gl._api import Api
from ..gl._cuda import Bridge

_BUILDS = "onnxruntime-directml", "onnxruntime", "onnxruntime-gpu"
"""The builds of ONNX Runtime. If several are installed, the latest in this list should stay."""
_PACKAGES = (
    "asyncinfer", *reversed(_BUILDS), "onnxruntime-ep-webgpu", "cuda-bindings",
    "onnx", "numpy", "trio", "PyOpenGL",
)  # fmt: skip
_PATIENCE_S = 30


def run(arguments: Namespace) -> int:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    devices = {name: _try_device(name) for name in ("cpu", "cuda", "webgpu", "auto")}
    folder = space.location(arguments.cache_dir)
    problems = [] if devices["cpu"]["loads"] else [devices["cpu"]["detail"]]
    builds = [name for name in _BUILDS if name in versions]
    if len(builds) > 1:
        problems.append(
            f"{' and '.join(builds)} overwrite each other's files; run "
            f"`pip uninstall -y {' '.join(builds)}`, then `pip install {builds[-1]}`"
        )
    if folder.exists() and not (system.is_private(folder) and os.access(folder, os.W_OK)):
        problems.append(f"the cache {folder} is read-only or open to others, and unused; delete it")
    if devices["auto"]["detail"] == "cpu":
        problems += [_unused(maker, devices) for maker in gpu_makers()]
    report: dict[str, Any] = {
        "versions": versions,
        "devices": devices,
        "gl": _try_gl("cuda" if devices["cuda"]["loads"] else "cpu"),
        "cache": {"folder": str(folder), "megabytes": round(space.size_of(folder) / 1e6)},
        "problems": problems,
    }
    print(json.dumps(report) if arguments.json else _as_text(report))
    return bool(problems)


def _unused(maker: str, devices: dict[str, dict[str, Any]]) -> str:
    """Explain why the GPU from `maker` is not being used."""
    found = devices["cuda" if maker == "NVIDIA" else "webgpu"]
    lacking = "WebGPU found only a software adapter; install the GPU's own Vulkan driver"
    return f"this machine's {maker} GPU is unused: {lacking if found['loads'] else found['detail']}"


def _try_device(name: str) -> dict[str, Any]:
    """Open the device in a worker, as a program would, so that a driver may crash safely."""
    with Runtime(device=name, max_restarts=0) as runtime:
        _wait_for(lambda: runtime.device or RuntimePort.of(runtime).error)
        detail = runtime.device or RuntimePort.of(runtime).error or "the worker does not answer"
        return {"loads": runtime.device is not None, "detail": str(detail)}


def _try_gl(device: str) -> dict[str, Any]:
    try:
        with Context() as context, Runtime(device=device) as runtime:
            api = Api()
            with ThreadPoolExecutor(1) as helper:
                bridge = Bridge(api, RuntimePort.of(runtime), helper)
                _wait_for(lambda: bridge.is_open() or bridge.is_decided)
            bridge.delete()
            return {
                "renderer": context.renderer,
                "version": context.version,
                "persistent mapping": api.maps_persistently,
                "path": f"{'cuda' if bridge.is_open() else 'pbo'} ({bridge.verdict})",
            }
    except (NoContext, Error) as error:
        return {"renderer": f"none: {error}"}


def _wait_for(condition: Callable[[], object]) -> None:
    until_s = time.monotonic() + _PATIENCE_S
    while not condition() and time.monotonic() < until_s:
        time.sleep(0.01)


def _as_text(report: dict[str, Any]) -> str:
    devices = {
        name: f"runs on {found['detail']}" if found["loads"] else f"no: {found['detail']}"
        for name, found in report["devices"].items()
    }
    lines = []
    for title in ("versions", "devices", "gl", "cache"):
        rows = devices if title == "devices" else report[title]
        lines += [title, *(f"  {name:22} {value}" for name, value in rows.items())]
    lines += [f"problem: {problem}" for problem in report["problems"]] or ["no problems found"]
    return "\n".join(lines)
