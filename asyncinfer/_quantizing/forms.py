"""Calling ORT's tools to quantise chosen nodes, and correcting the model that they write.

Static quantisation fixes the range of each activation beforehand, by calibrating on samples.
Dynamic quantisation finds the range in each run. A "form", described by a `Scheme`, says which
operators are quantised in which way.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from .._planning.graph import attribute
from .._vocabulary.plan import Feeds
from .floats import CONVOLUTION, PRODUCTS, FloatModel

_ACTIVATIONS = "Relu", "Clip"
_LINKS = frozenset({
    *_ACTIVATIONS, "Add", "Mul", "Sigmoid", "LeakyRelu", "Concat", "Split", "Slice", "Resize",
    "MaxPool", "AveragePool", "GlobalAveragePool", "Reshape", "Flatten", "Transpose",
})  # fmt: skip
"""Operators that can work in int8, which saves converting between two quantised nodes."""

# Without VNNI instructions, x86 adds pairs of byte products in 16 bits, and the sum can
# saturate. `reduce_range` prevents that by using 7-bit weights, so the error measured here also
# holds on the end user's processor.
_WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}


class Scheme(NamedTuple):
    """A form of quantisation: the operators to quantise statically, and those dynamically."""

    name: str
    static: tuple[str, ...]
    dynamic: tuple[str, ...]

    def nodes_of(self, source: FloatModel) -> list[str]:
        """The names of the nodes that ORT's tools can quantise in this way."""
        return [name for name, node in source.candidates.items() if self._takes(node, source)]

    def _takes(self, node: onnx.NodeProto, source: FloatModel) -> bool:
        if node.op_type in self.static:
            # The static tool would find the channels of a stack of matrices on the wrong axis.
            return (
                node.op_type == CONVOLUTION or len(source.graph.constants[node.input[1]].dims) == 2
            )
        scales = attribute(node, "alpha", 1), attribute(node, "beta", 1)
        return node.op_type in self.dynamic and scales == (1, 1) and not attribute(node, "transA")


STATIC = Scheme("static", (CONVOLUTION, *PRODUCTS), ())
DYNAMIC = Scheme("dynamic", (), PRODUCTS)
MIXED = Scheme("static convolutions, dynamic products", (CONVOLUTION,), PRODUCTS)


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, samples: Sequence[Feeds]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def quantised(
    source: FloatModel, form: Scheme, names: Collection[str], samples: Sequence[Feeds]
) -> onnx.ModelProto:
    """Return the model with the nodes in `names` quantised in the given form.

    The first call with static nodes calibrates on `samples`. Later calls reuse its ranges, which
    are saved in `source.folder`.
    """
    static = [name for name in names if source.candidates[name].op_type in form.static]
    dynamic = [name for name in names if source.candidates[name].op_type in form.dynamic]
    path, target = source.path, source.folder / "quantised.onnx"
    with _quietly():
        if static:
            quantization.quantize_static(
                path,
                path := target,
                _Reader(samples),
                op_types_to_quantize=[*STATIC.static, *_LINKS],
                nodes_to_quantize=static + _links_between(source, set(static)),
                activation_type=quantization.QuantType.QUInt8,
                calibration_cache_path=source.folder / "ranges.json",
                **_WEIGHTS,
            )
        if dynamic:
            # ORT's tool turns each Gemm into a MatMul, and adds this suffix to its name.
            dynamic += [f"{name}_MatMul" for name in dynamic]
            quantization.quantize_dynamic(
                path, target, ["MatMul"], nodes_to_quantize=dynamic, **_WEIGHTS
            )
    source.dress(model := onnx.load(target))
    _shield(model.graph, source.candidates.keys() - names)
    _repeat_for_stacks(model.graph)
    return model


def _repeat_for_stacks(graph: onnx.GraphProto) -> None:
    """Give weights of three or more axes a row of scales and zero points for each matrix.

    ORT's tool writes one row for the whole stack, which ORT then refuses to run.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "MatMulInteger" and len(dims := constants[node.input[1]].dims) > 2:
            weights = node.input[1].removesuffix("_quantized")
            for name in (f"{weights}_scale", f"{weights}_zero_point"):
                row = numpy_helper.to_array(constants[name])
                rows = np.broadcast_to(row, (*dims[:-2], 1, dims[-1]))
                constants[name].CopyFrom(numpy_helper.from_array(rows, name))


def _shield(graph: onnx.GraphProto, spared: Collection[str]) -> None:
    """Keep ORT from quantising the `spared` nodes, which are meant to stay in float.

    When ORT loads a model, it quantises a float node that lies between two int8 ones, and uses
    8-bit weights for it. A Sum with one input changes no value, but hides that pattern.
    """
    rounded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.name in spared and node.input[0] in rounded:
            shield = onnx.helper.make_node("Sum", node.input[:1], [f"{node.name}float"])
            node.input[0] = shield.output[0]
            graph.node.insert(index, shield)


def _links_between(source: FloatModel, chosen: set[str]) -> list[str]:
    """Return the names of the `_LINKS` nodes to quantise along with the chosen nodes.

    These are the links on a path between two chosen nodes, and the activations that follow one. A
    link is left out if it reads directly from a candidate that stays in float, or from an input
    with a default.
    """
    nodes = source.graph.nodes
    spared = {node.output[0] for name, node in source.candidates.items() if name not in chosen}
    spared |= source.defaults
    fed, feeding, links = set[str](), set[str](), list[Any]()
    for node in nodes:
        is_link = node.op_type in _LINKS and spared.isdisjoint(node.input) and fed & {*node.input}
        if is_link or node.name in chosen:
            fed.update(node.output)
    for node in reversed(nodes):
        is_wanted = feeding & {*node.output} or node.op_type in _ACTIVATIONS
        if node.name in chosen or (is_wanted and fed & {*node.output}):
            feeding.update(node.input)
            links += [node.name] * (node.name not in chosen)
    return links


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence ORT's tools, which warn about steps that this package does in another way."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
