"""`asyncinfer bench`: the frame-budget benchmark."""

import json
import platform
import tempfile
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .. import UsageError
from .._bench import network, pipeline, strategies
from .._bench.context import Context, NoContext
from .._bench.harness import Figures, compare, gpu_meter, warm_up
from .._bench.scene import LOADS, SIZE, Renderer, Scene
from .._bench.subject import Subject
from .._devices import open_device
from .._transport import system
from .loading import console, load, open_runtime, progress_bar


def run(arguments: Namespace) -> int:
    if unknown := set(arguments.scenes or ()) - set(LOADS):
        raise UsageError(f"there is no scene {unknown.pop()!r}; choose from {', '.join(LOADS)}")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path, name = arguments.model, arguments.model and arguments.model.name
        if path is None:
            path, name = folder / "detector.onnx", "a YOLOv5s-shaped network at 640x640"
            path.write_bytes(network.detector())
            console.print(f"No model given: running {name}, with seeded random weights.")
        timeline = bool(arguments.plot or arguments.trace)
        runtime = stack.enter_context(open_runtime(arguments, timeline=timeline))
        model, feeds, _ = load(runtime, path, arguments)
        assert model.plan is not None
        subject = Subject(path, feeds, model.plan.device, model.plan.threads)
        scenes = arguments.scenes or [
            s for s in LOADS if s != "gpu-bound" or subject.device != "cpu"
        ]
        try:
            context = stack.enter_context(Context(SIZE if arguments.window else None))
            renderer, driver = Renderer(context), context.renderer
        except NoContext as reason:
            if arguments.pipeline:
                raise UsageError(f"--pipeline needs OpenGL: {reason}") from None
            console.print(f"There is no OpenGL ({reason}), so only the logic scene is run.")
            renderer, driver, scenes = None, None, ["logic"]

        layers = None
        if arguments.pipeline:
            assert renderer is not None
            rivals = pipeline.lineup(runtime, model, subject, renderer)
        else:
            rivals = strategies.lineup(runtime, model, subject)
            if model.plan.reason is None:
                layers = strategies.Layers(subject, open_device(subject.device, {}), folder)
        for strategy in rivals:
            stack.enter_context(closing(strategy))

        period_ms, last_frames = 1000 / arguments.fps, {}
        results: dict[str, list[Figures]] = {}
        gpu_percent = gpu_meter(subject.device)
        with progress_bar() as bar:
            task = bar.add_task("", total=len(scenes))
            for title in scenes:
                bar.update(task, description=f"{title} scene", refresh=True)
                scene = Scene(title, period_ms, renderer)
                fixed = layers.strategies(period_ms - scene.work_ms) if layers else []
                if not results:
                    warm_up(scene, rivals[-1], period_ms, min(1.5, 2 * arguments.seconds))
                results[title] = compare(
                    scene,
                    [*rivals[:-1], *fixed, rivals[-1]],
                    period_ms,
                    arguments.seconds,
                    lambda share: bar.update(task, advance=share, refresh=True),
                    gpu_percent,
                )
                last_frames[title] = runtime.statistics().frames - 1
        setting = {
            "model": name,
            "device": subject.device,
            "whole_ms": round(model.plan.whole_ms, 1),
            "slices": len(model.plan.slices),
            "fps": arguments.fps,
            "seconds": arguments.seconds,
            "renderer": driver,
            "machine": f"{system.usable_cores()} cores, {platform.machine()} {platform.system()}",
        }
        if arguments.json:
            rows = {title: [asdict(row) for row in figures] for title, figures in results.items()}
            print(json.dumps(setting | {"scenes": rows}))
        else:
            _print_table(setting, results)
        if arguments.trace:
            runtime.timeline().save(arguments.trace)
        if arguments.plot:
            from .._bench.plot import draw

            draw(arguments.plot, setting, results, runtime.timeline(), last_frames)
    return 0


def _print_table(setting: dict[str, Any], results: dict[str, list[Figures]]) -> None:
    columns = {
        "late\n%": "late_percent", "p50\nms": "p50_ms", "p99\nms": "p99_ms", "max\nms": "max_ms",
        "host\nms": "host_p50_ms", "infer\n/s": "per_second", "age\nms": "age_ms",
        "CPU\n%": "cpu_percent",
    }  # fmt: skip
    if any(row.gpu_percent is not None for rows in results.values() for row in rows):
        columns["GPU\n%"] = "gpu_percent"
    digits = {"host_p50_ms": 2, "age_ms": 0, "cpu_percent": 0, "gpu_percent": 0}
    table = Table("scene and strategy", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in columns:
        table.add_column(heading, justify="right")
    for title, rows in results.items():
        table.add_row(title, style="bold underline")
        for row in rows:
            values = [(getattr(row, name), digits.get(name, 1)) for name in columns.values()]
            cells = ["-" if value is None else f"{value:.{places}f}" for value, places in values]
            table.add_row(f" {row.strategy}", *cells, style="bold" * (row.strategy == "asyncinfer"))
    out = Console(markup=False, highlight=False)
    out.print(
        "{model} on {device}: {whole_ms} ms whole, {slices} slices. {fps:g} Hz; {renderer}; "
        "{machine}.".format(**setting)
    )
    out.print(table)
    frames = round(setting["seconds"] * setting["fps"])
    out.print(
        f"A steady row is about {frames} frames; --seconds buys precision. A frame is late if it "
        "misses its refresh. Host is the median time per frame inside the strategy's calls. Age "
        "runs from an input to its result."
    )
