"""Loading a model with a progress bar, and finding inputs to run it with."""

import re
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from .. import Model, Runtime, TensorSpec, UsageError
from .._bench.replies import made_up_prompt, settle
from .._devices.program import made_up_feeds
from .._host.model import behind_model
from .._vocabulary.decoder import Decoder
from .._vocabulary.plan import Shape, Signature

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def progress_bar() -> Progress:
    """Make a progress bar that is redrawn only on request, so no thread disturbs a measurement."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    options: Any = {"transient": True, "auto_refresh": False, "disable": not console.is_terminal}
    return Progress(*columns, TimeElapsedColumn(), console=console, **options)


class Loaded(NamedTuple):
    model: Model
    feeds: dict[str, Any]
    """The inputs that the model was planned for."""
    spent_ms: dict[str, float]
    decoder: Decoder | None = None
    """Set for a language model that was given no inputs, and was planned for a reply instead."""


def open_runtime(arguments: Namespace, *, timeline: bool = False) -> Runtime:
    return Runtime(
        device=arguments.device,
        threads=arguments.threads,
        cache_dir=arguments.cache_dir,
        timeline=timeline,
    )


def load_options(arguments: Namespace) -> dict[str, Any]:
    return {
        "slice_ms": arguments.slice_ms,
        "session_options": dict(arguments.session_option),
        "custom_ops": arguments.custom_ops,
    }


def load(runtime: Runtime, path: Path, arguments: Namespace) -> Loaded:
    """Load a model and wait for its plan, with inputs from `--example` or made-up ones."""
    model = runtime.load(path, **load_options(arguments))
    _watch(model, lambda: model.inputs is not None)
    assert model.inputs is not None
    decoder = behind_model(model).load.decoder
    if isinstance(decoder, Decoder) and not arguments.example and not arguments.shape:
        settle(model, made_up_prompt(decoder, 16))
        return Loaded(model, {}, dict(model.status.spent_ms), decoder)
    feeds = (
        read_arrays(arguments.example) if arguments.example else _made_up(model.inputs, arguments)
    )
    if arguments.example or not all(spec.is_static or spec.optional for spec in model.inputs):
        earlier_ms = model.status.spent_ms
        model.unload()
        model = runtime.load(path, example=feeds, **load_options(arguments))
    else:
        earlier_ms = ()
    _watch(model, lambda: model.status.phase == "ready")
    # Run one job, which also checks the inputs. Its error says more than a missing plan would.
    job = model.submit(feeds)
    job.wait()
    _watch(model, lambda: model.plan is not None and not model.status.is_planning)
    steps: dict[str, float] = {}
    for step, spent_ms in (*earlier_ms, *model.status.spent_ms):
        steps[step] = steps.get(step, 0.0) + spent_ms
    return Loaded(model, job.inputs, steps)


def _watch(model: Model, is_over: Callable[[], bool]) -> None:
    """Show the model's progress until `is_over` returns true."""
    with progress_bar() as bar:
        task = bar.add_task("", total=1)
        while not is_over():
            if model.wait_ready(0.1):
                time.sleep(0.02)
            status = model.status
            bar.update(task, description=status.phase, completed=status.progress, refresh=True)


def read_arrays(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as archive:
            return dict(archive)
    except ValueError, TypeError, EOFError, zipfile.BadZipFile:
        raise UsageError(
            f"'{path}' is not an .npz file of plain arrays; make one with np.savez(name=...)"
        ) from None


def _made_up(specs: tuple[TensorSpec, ...], arguments: Namespace) -> dict[str, Any]:
    names, given = [spec.name for spec in specs], {}
    for text in arguments.shape:
        name, _, sizes = text.rpartition("=")
        if not re.fullmatch(r"\d+([x,]\d+)*", sizes := re.sub(r"[\s()\[\]]", "", sizes.lower())):
            raise UsageError(f"--shape {text!r} is not like 1x3x224x224 or name=1x128")
        if name and name not in names:
            raise UsageError(f"--shape names {name!r}, but the model's inputs are {names}")
        given[name] = tuple(map(int, re.split("[x,]", sizes)))
    shapes = {}
    for spec in (spec for spec in specs if not spec.optional):
        unnamed = given.get("") if len(specs) == 1 or not spec.is_static else None
        shapes[spec.name] = given.get(spec.name) or unnamed or _guess(spec)
    return made_up_feeds(Signature(specs, ()), shapes, 1)


def _guess(spec: TensorSpec) -> Shape:
    if spec.shape is None or not spec.type.startswith("tensor"):
        raise UsageError(f"no input can be made up for {spec}; give --shape or --example")
    usual = (1, 3, 224, 224) if len(spec.shape) == 4 else (1, *[128] * len(spec.shape))
    shape = tuple(n if isinstance(n, int) else usual[i] for i, n in enumerate(spec.shape))
    if not spec.is_static:
        console.print(f"Taking {spec} as {shape}; --shape changes that.")
    return shape
