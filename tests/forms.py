"""The planner in this process, with costs that are dictated, so that a seed repeats its plans."""

from unittest import mock

import numpy as np

from asyncinfer._devices import open_device
from asyncinfer._devices.program import run_slice
from asyncinfer._devices.stage import to_host
from asyncinfer._planning import planner
from asyncinfer._planning.cache import Cache
from asyncinfer._planning.optimise import optimise
from asyncinfer._planning.survey import Bench, survey
from asyncinfer._vocabulary.messages import Configure, Load
from asyncinfer._vocabulary.settings import DEFAULTS


def cache_in(folder, limit=1 << 40):
    fields = dict.fromkeys(Configure._fields) | {"max_cache_bytes": limit}
    fields |= {"cache_dir": str(folder / "cache"), "scratch_dir": str(folder / "scratch")}
    return Cache(Configure(**fields), "hardware")


def load_of(path):
    return Load(1, str(path), "the model", 2.0, None, None, DEFAULTS, False)


class Forms:
    def __init__(self, source, folder, threads):
        (folder / "m.onnx").write_bytes(source)
        device, self._cache = open_device("cpu", {}), cache_in(folder)
        self._entry = self._cache.open(optimise(load_of(folder / "m.onnx"), device, self._cache))
        self._bench = Bench(device, self._entry.folder, threads)

    def plan(self, feeds, slice_ms):
        def dictated(graph, *arguments):
            facts = survey(graph, *arguments)
            facts.costs_ms = [0.05 if "asyncinfer:" in n.output[0] else 1.0 for n in graph.nodes]
            return facts

        load = load_of("")._replace(slice_ms=slice_ms)
        cutter = planner.Planner(self._cache, self._entry, load, 500, self._bench, lambda *_: None)
        with mock.patch.object(planner, "survey", dictated):
            return cutter.plan(feeds, 10.0)

    def runner(self, stored):
        """Gives what `infer` would, from a plan's slices, or with None from the whole model."""
        bench, entry = self._bench, self._entry
        assert entry.reason is None
        stages = list(map(bench.stage, stored.graphs if stored else [entry.folder / entry.graph]))

        def run(feeds):
            values = dict(feeds)
            if stored is None:
                stages[0].run(values, bench.options)
            for stage, part in zip(
                stages, stored.plan.slices if stored else (), strict=bool(stored)
            ):
                run_slice(
                    stage, part, values, bench.options, lambda _, kind, shape: np.empty(shape, kind)
                )
            results = {spec.name: to_host(values[spec.name]) for spec in entry.signature.outputs}
            return results if len(results) > 1 else results.popitem()[1]

        return run
