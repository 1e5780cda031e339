"""Finding which nodes give exactly the same bits however their tensors are split.

A CPU kernel processes most elements in whole SIMD vectors, and the few that are left over with
different code, which may round differently. Splitting a tensor changes which elements are left
over. There are so few of them that testing the split on random numbers (see `trial`) would seldom
show a difference, although a later input might. So this file checks the kernel itself.

Splitting can also change the order in which a matrix product or a convolution adds its terms. That
affects whole rows, so the test of each split does catch it.
"""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from .._devices.stage import to_host
from .graph import Graph, attribute
from .rules import ELEMENTWISE
from .survey import Bench, Survey

_EXACT = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "DequantizeLinear", "Div", "Equal", "Floor",
    "Greater", "IsNaN", "LeakyRelu", "Less", "Max", "Min", "Mul", "Neg", "Not", "Or", "PRelu",
    "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QuantizeLinear", "Relu", "Round", "Sign", "Sub",
    "Sum", "Where",
})  # fmt: skip
"""Operators whose result is fixed by IEEE 754 or by a lookup table, and so cannot vary."""
_BY_ROW = "BiasGelu", "FastGelu"
"""Given a bias, these operators run along the last axis one row at a time. Rows stay whole."""
_SAMPLES = 4096


class Rounding:
    def __init__(self, graph: Graph, survey: Survey, bench: Bench) -> None:
        self._graph, self._survey, self._bench = graph, survey, bench
        self._verdicts: dict[str, bool] = {}

    def survives_splitting(self, node: NodeProto) -> bool:
        if self._bench.device.is_gpu:
            return True  # A GPU's results are allowed to differ by rounding anyway.
        if node.op_type not in ELEMENTWISE:
            return attribute(node, "activation", b"Relu").decode() in _EXACT
        if node.op_type in _EXACT or len(node.input) > 1:
            return node.op_type in _EXACT or node.op_type in _BY_ROW
        element = self._survey.types[node.input[0]].tensor_type.elem_type
        key = repr((node.domain, node.op_type, list(node.attribute), element))
        if key not in self._verdicts:
            self._verdicts[key] = self._is_alike_everywhere(node, element)
        return self._verdicts[key]

    def _is_alike_everywhere(self, node: NodeProto, element: int) -> bool:
        """Say whether this processor's kernel rounds alike at every position in a tensor.

        The kernel runs on many numbers at once, and then on each number alone, which makes that
        number a leftover element. The results must have the same bits.
        """

        def run(numbers: Any) -> bytes:
            values = {source: numbers}
            stage.run(values, self._bench.options)
            return bytes(to_host(values[target]).tobytes())

        source, target = "asyncinfer:numbers", "asyncinfer:results"
        twin = helper.make_node(node.op_type, [source], [target], domain=node.domain)
        twin.attribute.extend(node.attribute)
        types = {source: helper.make_tensor_type_proto(element, None)}
        stage = self._bench.stage(self._graph.extract([twin], [target], types))
        dice = np.random.default_rng(0)
        numbers = dice.standard_normal(_SAMPLES) * 10 ** dice.uniform(-2, 2, _SAMPLES)
        numbers = numbers.astype(helper.tensor_dtype_to_np_dtype(element))
        return run(numbers) == b"".join(map(run, np.split(numbers, _SAMPLES)))
