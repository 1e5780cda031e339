"""Estimating each node's harm and work, which decide the order in which nodes are quantised.

A node's harm is the error in the outputs if that node alone is quantised. Its work is its share of
the multiplications.

Quantising a model takes seconds, which is too slow to repeat for each node. Instead, one float
model gets a switch at every candidate node. Turning a switch on rounds that node's numbers as int8
would.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from .._planning.graph import attribute
from .._vocabulary import now_ms
from .._vocabulary.plan import Feeds
from .channels import Group
from .floats import CONVOLUTION, FloatModel
from .measuring import Distance

_WEIGHT_STEPS = 64
"""Weights are quantised to 7 bits, which gives this many steps on each side of zero."""
_MOST_SAMPLES, _TIME_BUDGET_MS = 4, 20_000


class Switchboard:
    """A session of the float model in which each candidate node's rounding can be turned on."""

    def __init__(self, source: FloatModel) -> None:
        self._source, model = source, onnx.load(source.path)
        graph, nodes = model.graph, []
        for node in graph.node:
            if node.name in source.candidates:
                nodes += _switched(node, graph)
            else:
                nodes.append(node)
        nodes = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(nodes)
        self._outputs = [spec.name for spec in source.signature.outputs]
        self._session = source.open(model)

    def work(self, feeds: Feeds) -> dict[str, float]:
        """Each node's share of the multiplications."""
        candidates, counts = self._source.candidates, {}
        sizes = self._session.run([f"{name}size" for name in candidates], feeds)
        for (name, node), size in zip(candidates.items(), sizes, strict=True):
            dims = self._source.graph.constants[node.input[1]].dims
            counts[name] = max(1, int(size) * math.prod(dims) // dims[_channel_axis(node)])
        return {name: count / sum(counts.values()) for name, count in counts.items()}

    def harm(
        self,
        samples: Sequence[Feeds],
        groups: Sequence[list[Group]],
        progress: Callable[[float], None],
    ) -> dict[str, float]:
        """Return each node's harm, which is the error in the worst group of output channels.

        Only a few samples are used, as time allows. They are too few to find the groups from, so
        the caller passes `groups`, with one list for each output.
        """
        candidates, began_ms = self._source.candidates, now_ms()
        expected = [self._session.run(self._outputs, samples[0])]
        count = int(_TIME_BUDGET_MS / len(candidates) / max(1e-3, now_ms() - began_ms))
        samples = samples[: max(1, min(count, _MOST_SAMPLES))]
        expected += [self._session.run(self._outputs, feeds) for feeds in samples[1:]]
        harm = {}
        for name, node in candidates.items():
            switched = {f"{name}on": np.array(True), node.input[1]: self._rounded(node)}
            actual = [self._session.run(self._outputs, feeds | switched) for feeds in samples]
            harm[name] = max(
                Distance(
                    [run[output] for run in expected], [run[output] for run in actual], group
                ).value
                for output, parts in enumerate(groups)
                for group in parts
            )
            progress(len(harm) / len(candidates))
        return harm

    def _rounded(self, node: NodeProto) -> Any:
        weights = numpy_helper.to_array(self._source.graph.constants[node.input[1]])
        others = tuple(np.delete(range(weights.ndim), _channel_axis(node)))
        step = np.abs(weights).max(others, keepdims=True).clip(1e-30) / _WEIGHT_STEPS
        return np.round(weights / step) * step


def _channel_axis(node: NodeProto) -> int:
    return 0 if node.op_type == CONVOLUTION or attribute(node, "transB") else -1


def _switched(node: NodeProto, graph: onnx.GraphProto) -> list[NodeProto]:
    """Return `node` with the nodes that switch its rounding and report its output's size.

    The switch and the weights become graph inputs with defaults, so that a run can override them.
    """
    name, given = node.name, node.input[0]
    graph.initializer.append(numpy_helper.from_array(np.array(False), f"{name}on"))
    graph.input.append(helper.make_tensor_value_info(f"{name}on", TensorProto.BOOL, []))
    if node.input[1] not in [value.name for value in graph.input]:
        graph.input.append(helper.make_tensor_value_info(node.input[1], TensorProto.FLOAT, None))
    graph.output.append(helper.make_tensor_value_info(f"{name}size", TensorProto.INT64, []))

    before, after = [_switch(name, given, f"{name}input")], []
    node.input[0] = f"{name}input"
    # Convolutions are only quantised statically, which rounds their output too.
    if node.op_type == CONVOLUTION:
        after.append(_switch(name, f"{name}output", node.output[0]))
        node.output[0] = f"{name}output"
    return [*before, node, *after, helper.make_node("Size", node.output, [f"{name}size"])]


def _switch(name: str, source: str, target: str) -> NodeProto:
    """Return an If node that passes `source` on, rounded to 8 bits when the switch is on."""

    def branch(*nodes: NodeProto) -> onnx.GraphProto:
        result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
        return helper.make_graph(nodes, name, [], [result])

    parts = [f"{target}#{part}" for part in ("bytes", "scale", "zero")]
    rounding = branch(
        helper.make_node("DynamicQuantizeLinear", [source], parts),
        helper.make_node("DequantizeLinear", parts, [f"{target}#rounded"]),
    )
    leaving = branch(helper.make_node("Identity", [source], [f"{target}#exact"]))
    return helper.make_node(
        "If", [f"{name}on"], [target], then_branch=rounding, else_branch=leaving
    )
