"""For each kind of operator, the rule for computing its output in bands.

A band is a range of rows along one axis of a tensor (see `bands`). A rule says which rows of the
inputs each band of the output needs. A band of a convolution, for example, also needs the
neighbouring rows that its kernel overlaps.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from onnx import NodeProto

from .._vocabulary.plan import Shape
from .bands import Banded, Builder, Parting
from .graph import attribute

BLOCKED = "com.microsoft.nchwc"
"""The domain of ORT's NCHWc operators, whose tensors store their channels in blocks."""

ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "BiasGelu", "Cast", "Ceil", "Celu", "Clip", "Cos", "DequantizeLinear",
    "Div", "Elu", "Equal", "Erf", "Exp", "FastGelu", "Floor", "Gelu", "Greater", "HardSigmoid",
    "HardSwish", "IsNaN", "LeakyRelu", "Less", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not",
    "Or", "PRelu", "Pow", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QuantizeLinear",
    "QuickGelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus",
    "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where",
})  # fmt: skip
ROWWISE = frozenset({
    "Softmax", "LogSoftmax", "LayerNormalization", "SimplifiedLayerNormalization",
    "RMSNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
})  # fmt: skip
PRODUCTS = frozenset({
    "MatMul", "FusedMatMul", "Gemm", "FusedGemm", "MatMulInteger", "MatMulIntegerToFloat",
    "MatMulNBits", "QLinearMatMul",
})  # fmt: skip
WINDOWED = frozenset({
    "Conv", "FusedConv", "ConvInteger", "QLinearConv", "MaxPool", "NhwcMaxPool", "AveragePool",
})  # fmt: skip

Reach = Callable[[int, int], tuple[int, int, dict[str, Any]]]


@dataclass(frozen=True)
class Rule:
    """How to compute one node in bands."""

    output: Parting
    inputs: dict[int, Parting]
    """The inputs that are read in bands, by position. The others are read whole."""
    reach: Reach = field(default=lambda start, stop: (start, stop, {}))
    """Maps a range of output rows to the range needed from the first input.

    It also returns the attributes, such as padding, that differ for that band.
    """

    def apply(self, builder: Builder, node: NodeProto, bounds: list[int]) -> None:
        """Add a copy of `node` to the graph for each band between `bounds`."""
        bands = []
        for start, stop in pairwise(bounds):
            low, high, attributes = self.reach(start, stop)
            inputs = [
                builder.rows(name, self.inputs[index], *((start, stop) if index else (low, high)))
                if index in self.inputs
                else builder.whole(name)
                for index, name in enumerate(node.input)
            ]
            bands.append(builder.copy(node, inputs, **attributes))
        for name, names in zip(node.output, zip(*bands, strict=True), strict=True):
            if name:
                builder.banded[name] = Banded(self.output, bounds, list(names))


def find_rule(
    node: NodeProto, shapes: Mapping[str, Shape], offered: Parting | None, block: int
) -> Rule | None:
    """Return the rule for computing `node` in bands, or None if there is none.

    `offered` is how the node's input is already split, or how its blocked layout requires it to be.
    `block` is the number of channels in an NCHWc block on this processor.
    """
    operator, rank = node.op_type, len(shapes[node.output[0]])
    if operator in WINDOWED:
        return _window(node, shapes, block)
    if node.domain == BLOCKED:
        return _reorder(node, block)
    if operator in PRODUCTS:
        return _product(node, shapes)
    if operator == "Transpose":
        order = list(attribute(node, "perm", range(rank)[::-1]))
        layout = offered or _default_parting(shapes[node.input[0]])
        return Rule(Parting(order.index(layout.axis)), {0: layout}) if layout.block == 1 else None
    layout = offered or _default_parting(shapes[node.output[0]])
    if operator in ("Concat", "Split"):
        axis = attribute(node, "axis", 0) % rank
        tensors = node.input if operator == "Concat" else node.input[:1]
        aligned = all(shapes[name][1] % layout.block == 0 for name in tensors if rank > 1)
        if axis == layout.axis or (layout.block > 1 and not (axis == 1 and aligned)):
            return None
        return Rule(layout, dict.fromkeys(range(len(tensors)), layout))
    if operator in ROWWISE and layout.block == 1:
        return _broadcast(node, shapes, layout) if layout.axis < rank - 1 else None
    return _broadcast(node, shapes, layout) if operator in ELEMENTWISE else None


def _default_parting(shape: Shape) -> Parting:
    """Choose an axis to split: an image's height, or else the longest axis before the last."""
    if len(shape) == 4 and shape[2] >= 16:
        return Parting(2)
    return Parting(max(range(max(1, len(shape) - 1)), key=shape.__getitem__))


def _broadcast(node: NodeProto, shapes: Mapping[str, Shape], layout: Parting) -> Rule | None:
    """The rule for a node whose inputs broadcast. An input that lacks the rows is read whole."""
    output, inputs = shapes[node.output[0]], {}
    for index, name in enumerate(node.input):
        shape = shapes[name] if name else ()
        if layout.block > 1 and shape != output and math.prod(shape) != 1:
            return None
        axis = layout.axis - (len(output) - len(shape))
        if axis >= 0 and shape[axis] == output[layout.axis]:
            inputs[index] = Parting(axis, layout.block)
    return Rule(layout, inputs)


def _product(node: NodeProto, shapes: Mapping[str, Shape]) -> Rule | None:
    left, output = shapes[node.input[0]], shapes[node.output[0]]
    turned = attribute(node, "transA") or attribute(node, "transBatchA")
    if turned or min(len(left), len(output)) < 2 or left[-2] != output[-2]:
        return None
    inputs = {0: Parting(len(left) - 2)}
    if "Gemm" in node.op_type and len(node.input) > 2 and node.input[2]:
        bias = shapes[node.input[2]]
        if len(bias) == 2 and bias[0] == output[0]:
            inputs[2] = Parting(0)
    return Rule(Parting(len(output) - 2), inputs)


def _reorder(node: NodeProto, block: int) -> Rule | None:
    """The rule for ORT's conversions to and from NCHWc, and for its NCHWc Upsample."""
    blocked, plain = Parting(2, block), Parting(1 if attribute(node, "channels_last") else 2)
    if node.op_type == "ReorderInput":
        return Rule(blocked, {0: plain})
    if node.op_type == "ReorderOutput":
        return Rule(plain, {0: blocked})
    if node.op_type == "Upsample" and attribute(node, "mode", b"nearest") == b"nearest":
        scale = attribute(node, "scales")[2]
        return Rule(blocked, {0: blocked}, lambda start, stop: (start // scale, stop // scale, {}))
    return None


def _window(node: NodeProto, shapes: Mapping[str, Shape], block: int) -> Rule | None:
    """The rule for a convolution or pooling, which is split along its first spatial axis."""
    source, output = shapes[node.input[0]], shapes[node.output[0]]
    spatial = len(source) - 2
    if len(node.output) > 1:
        return None  # MaxPool's indices count from the corner of the whole tensor.
    last = "nhwc" in (node.domain + node.op_type).lower() or attribute(node, "channels_last")
    axis = 1 if last else 2
    kernel = attribute(node, "kernel_shape")
    kernel = kernel or shapes[node.input[3 if node.op_type == "QLinearConv" else 1]][2:]
    strides = attribute(node, "strides", [1] * spatial)
    dilations = attribute(node, "dilations", [1] * spatial)
    extents = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    pads = list(attribute(node, "pads", [0] * 2 * spatial))
    if (mode := attribute(node, "auto_pad", b"")).startswith(b"SAME"):
        for i in range(spatial):
            total = max(0, (output[axis + i] - 1) * strides[i] + extents[i] - source[axis + i])
            pads[i] = total // 2 if mode == b"SAME_UPPER" else total - total // 2
            pads[spatial + i] = total - pads[i]

    def reach(start: int, stop: int) -> tuple[int, int, dict[str, Any]]:
        low = start * strides[0] - pads[0]
        high = (stop - 1) * strides[0] - pads[0] + extents[0]
        own = list(pads)
        own[0], own[spatial] = max(0, -low), min(pads[spatial], max(0, high - source[axis]))
        return max(0, low), min(high, source[axis]), {"pads": own, "auto_pad": "NOTSET"}

    layout = Parting(axis, block if node.domain == BLOCKED else 1)
    # An NCHWc convolution reads an input with fewer channels than a block in the ordinary layout.
    inputs = {0: layout if source[1] % layout.block == 0 else Parting(axis)}
    if node.op_type in ("Conv", "FusedConv") and len(node.input) > 3 and node.input[3]:
        inputs[3] = layout  # The residual that was fused in.
    return Rule(layout, inputs, reach)


def reshape_bands(builder: Builder, node: NodeProto, axis: int, bounds: list[int]) -> bool:
    """Reshape each band separately. Return False if the bands do not fit the new shape.

    A Reshape may merge an outer axis into the split one, as a detector does with its anchors. Each
    band then becomes several, one for each index of that outer axis.
    """
    source, target = builder.shapes[node.input[0]], builder.shapes[node.output[0]]
    outer, row = math.prod(source[:axis]), math.prod(source[axis + 1 :])
    for new_axis in reversed(range(len(target))):
        before, new_row = math.prod(target[:new_axis]), math.prod(target[new_axis + 1 :])
        if outer % before == 0 and target[new_axis] > 1:
            break
    else:
        return False
    folded = outer // before
    if folded > 8 or any(bound * row % new_row for bound in bounds):
        return False
    bands = [builder.rows(node.input[0], Parting(axis), *span) for span in pairwise(bounds)]
    names, new_bounds = [], [0]
    for index in range(folded):
        for band, (start, stop) in zip(bands, pairwise(bounds), strict=True):
            if folded > 1:
                band = builder.slice(
                    builder.reshape(band, (before, folded, -1)), 1, index, index + 1
                )
            names.append(builder.reshape(band, (*target[:new_axis], -1, *target[new_axis + 1 :])))
            new_bounds.append(new_bounds[-1] + (stop - start) * row // new_row)
    builder.banded[node.output[0]] = Banded(Parting(new_axis), new_bounds, names)
    return True


def chain_bands(builder: Builder, node: NodeProto, axis: int, bounds: list[list[int]]) -> None:
    """Replace a Concat along the split axis by listing its inputs' bands one after another."""
    names, chained = [], [0]
    for name, own in zip(node.input, bounds, strict=True):
        names += [builder.rows(name, Parting(axis), *span) for span in pairwise(own)]
        offset = chained[-1]
        chained += [offset + bound for bound in own[1:]]
    builder.banded[node.output[0]] = Banded(Parting(axis), chained, names)
