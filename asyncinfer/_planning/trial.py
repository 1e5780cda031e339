"""Testing that rewritten nodes give the same answer as the original ones.

The test uses random numbers, because a real input such as a black frame could hide a fault.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto, helper

from .._vocabulary.plan import Shape
from .compare import same
from .graph import Graph
from .survey import Bench, Survey


def agree(
    original: Sequence[NodeProto],
    rewritten: Sequence[NodeProto],
    outputs: Sequence[str],
    trials: Iterable[dict[str, Any]],
    graph: Graph,
    types: Mapping[str, TypeProto],
    bench: Bench,
) -> bool:
    """Say whether both lists of nodes give the same `outputs` on every input in `trials`."""
    stages = [bench.stage(graph.extract(nodes, outputs, types)) for nodes in (original, rewritten)]
    for feeds in trials:
        expected, actual = dict(feeds), dict(feeds)
        for stage, values in zip(stages, (expected, actual), strict=True):
            bench.time(stage, values)
        if not all(same(expected[n], actual[n], exact=not bench.device.is_gpu) for n in outputs):
            return False
    return True


def made_up(name: str, survey: Survey, shape: Shape | None = None) -> Any:
    """Return a random tensor with the type and shape that `name` had when the nodes were timed.

    `shape` overrides the shape. Without it, a small tensor keeps its actual value, because it may
    hold a shape or a scale.
    """
    if shape is None and name in survey.samples:
        return survey.samples[name]
    dtype = helper.tensor_dtype_to_np_dtype(survey.types[name].tensor_type.elem_type)
    random, shape = np.random.default_rng(list(name.encode())), shape or survey.shapes[name]
    if dtype.kind == "f":
        return (random.random(shape, np.float32) * 2 - 0.5).astype(dtype, copy=False)
    low, high = (0, 2) if dtype.kind == "b" else (1, 99)
    return random.integers(low, high, shape, dtype)
