"""A rival strategy that game engines offer: run a fixed number of layers in each frame.

The layers run on the render thread. The benchmark tries up to three counts, around the best one for
the scene.
"""

from pathlib import Path

from .._devices import open_device
from .._devices.stage import to_host
from .._planning.cutting import slices_between
from .._planning.optimise import load_graph
from .._planning.survey import Bench, survey
from .._vocabulary import now_ms
from .strategies import Strategy
from .subject import Subject


class Layers:
    """The optimised graph, ready to be cut every so many layers."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        self.subject, device = subject, open_device(subject.device, {})
        saved = folder / "model.onnx"
        device.save(subject.path, subject.path.parent, saved, subject.settings, optimise=True)
        self.graph = load_graph(saved)
        self.bench = Bench(device, folder, subject.threads, subject.settings)
        self.facts = survey(self.graph, subject.feeds(0), self.bench, lambda _: None)

    def strategies(self, spare_ms: float) -> list[Strategy]:
        """Strategies for the most layers that always fit in `spare_ms`, and for fewer and more."""
        costs, fitting = self.facts.costs_ms, 1
        for count in range(2, len(costs) + 1):
            if max(sum(costs[i : i + count]) for i in range(0, len(costs), count)) <= spare_ms:
                fitting = count
        counts = {max(1, fitting * 2 // 3), fitting, min(len(costs), fitting * 3 // 2 + 1)}
        return [FixedLayers(self, count) for count in sorted(counts)]


class FixedLayers(Strategy):
    """Runs the next `count` layers of the model at the end of each frame.

    One inference may outlast a turn (a strategy's short run in the benchmark), so each turn resumes
    where the last one stopped.
    """

    def __init__(self, layers: Layers, count: int) -> None:
        self.name = f"{count} layer{'s' * (count > 1)} a frame"
        graph, self._bench, self._subject = layers.graph, layers.bench, layers.subject
        ends = [*range(0, len(graph.nodes), count), len(graph.nodes)]
        self._slices, models = slices_between(graph, layers.facts, ends, [])
        self._stages = [self._bench.stage(model) for model in models]
        self._outputs = graph.outputs
        self._steps, self._taken_ms, self._paused_ms = 0, 0.0, 0.0
        self.start()
        for _ in self._stages:
            self.end_frame()

    def start(self) -> None:
        super().start()
        self._done = 0.0
        self._taken_ms += now_ms() - self._paused_ms

    def end_frame(self) -> None:
        number, index = divmod(self._steps, len(self._stages))
        if not index:
            self._values, self._taken_ms = dict(self._subject.feeds(number)), now_ms()
        self._bench.time(self._stages[index], self._values)
        for name in self._slices[index].frees:
            del self._values[name]
        self._steps += 1
        self._done += 1 / len(self._stages)  # Any shape takes the same number of frames.
        self._paused_ms = now_ms()
        if index == len(self._stages) - 1:
            for name in self._outputs:
                to_host(self._values[name])
            self.ages_ms.append(self._paused_ms - self._taken_ms)

    def per_second(self, until_ms: float) -> float:
        return self._done / (until_ms - self.began_ms) * 1000
