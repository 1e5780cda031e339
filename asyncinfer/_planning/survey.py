"""Surveying a graph: running it one node at a time, to learn what each costs and produces.

ONNX's shape inference does not know ORT's fused operators, and on a GPU ORT's profiler times only
the launch of the work. Running each node as a model of its own gives both the shapes and the costs,
on any device.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto

from .._devices import Device, Stage
from .._devices.probes import PROBE, PROBE_FEEDS
from .._devices.stage import OrtValue
from .._vocabulary.plan import Shape
from .._vocabulary.settings import DEFAULTS, Settings
from .graph import ALIASES, Graph, last_reads, parse_type, reads
from .setbacks import Setbacks

_SAMPLE_BYTES = 1024
_NODE_FLOOR_MS = 0.002
# On a GPU, one short kernel is lost in the noise of waiting for it. So a node that takes less than
# `_SHORT_MS` is timed over `_REPEATS` runs.
_SHORT_MS, _REPEATS = 0.4, 4


@dataclass
class Survey:
    """The cost of each node, in the graph's order, and facts about each tensor, by name."""

    costs_ms: list[float] = field(default_factory=list)
    types: dict[str, TypeProto] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    nbytes: dict[str, int] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)
    """The actual values of small tensors. Random numbers cannot stand in for shapes or scales."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """The graph's outputs. They are kept only if `survey` was given `limit_s`."""

    def note(self, name: str, value: Any) -> None:
        if type(value) is OrtValue:
            self.shapes[name], self.nbytes[name] = (
                tuple(value.shape()),
                value.tensor_size_in_bytes(),
            )
        elif type(value) is np.ndarray:
            self.shapes[name], self.nbytes[name] = value.shape, value.nbytes
        if self.nbytes.get(name, 0) <= _SAMPLE_BYTES:
            self.samples[name] = value
            if type(value) is OrtValue and value.device_name().lower() == "cpu":
                # Copy to numpy, because an OrtValue keeps its session and that session's threads
                # alive.
                with suppress(RuntimeError):  # numpy lacks its type.
                    self.samples[name] = np.array(value.numpy())


class Bench:
    """Runs and times parts of one model, with a given device, weights folder and thread count."""

    def __init__(
        self, device: Device, folder: Path, threads: int, settings: Settings = DEFAULTS
    ) -> None:
        self.device, self.folder, self.threads, self.settings = device, folder, threads, settings
        self.options = device.run_options()
        self.setbacks = Setbacks()

    def stage(self, graph: bytes | Path, *, raw: bool = False) -> Stage:
        session = self.device.session(graph, self.folder, self.threads, self.settings, raw=raw)
        return Stage(self.device, session)

    def time(self, stage: Stage, values: dict[str, Any], repeats: int = 1) -> float:
        """Run a stage, add its outputs to `values`, and return the total milliseconds taken."""
        began = self.device.begin()
        for _ in range(repeats):
            stage.run(values, self.options)
        return self.device.finish(began)

    def overhead_ms(self) -> float:
        """What running and waiting cost when there is nothing to compute."""
        probe = self.stage(PROBE)
        return min(self.time(probe, dict(PROBE_FEEDS)) for _ in range(5))

    @contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """Make ORT abort any run in this block once `seconds` have passed."""
        timer = threading.Timer(seconds, setattr, (self.options, "terminate", True))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self.options.terminate = False


def survey(
    graph: Graph,
    feeds: dict[str, Any],
    bench: Bench,
    progress: Callable[[float], None],
    limit_s: float | None = None,
) -> Survey:
    """Run and time each node of `graph`, starting from the inputs `feeds`.

    Pass `limit_s` if the model has not yet run on these inputs. It limits each node's first run,
    and also makes the survey keep the graph's outputs.
    """
    result, values = Survey(), dict(feeds)
    result.shapes |= {name: tuple(tensor.dims) for name, tensor in graph.constants.items()}
    for name, value in feeds.items():
        result.types[name] = graph.inputs[name].type
        result.note(name, value)
    kept = set(graph.outputs) if limit_s else set()
    last = last_reads([node] for node in graph.nodes)
    overhead_ms = bench.overhead_ms()
    for index, node in enumerate(graph.nodes):
        outputs = [name for name in node.output if name]
        stage = bench.stage(graph.extract([node], outputs, result.types))
        with bench.limited(limit_s) if limit_s else nullcontext():
            cost_ms = bench.time(stage, values)
        if node.op_type in ALIASES:
            cost_ms = 0
        else:
            cost_ms = min(cost_ms, bench.time(stage, values) - overhead_ms)
            if bench.device.is_gpu and cost_ms < _SHORT_MS:
                cost_ms = (bench.time(stage, values, _REPEATS) - overhead_ms) / _REPEATS
        result.costs_ms.append(max(cost_ms, _NODE_FLOOR_MS))
        for arg in stage.session.get_outputs():
            result.types[arg.name] = parse_type(arg.type)
            result.note(arg.name, values[arg.name])
        for name in (*reads(node), *outputs):
            if last.get(name, index) == index and name not in kept:
                values.pop(name, None)
        progress((index + 1) / len(graph.nodes))
    result.outputs = {name: values[name] for name in kept if name in values}
    return result


def produced_by(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]
