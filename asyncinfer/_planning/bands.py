"""Building a graph in which some tensors exist only as bands.

A band is a range of a tensor's rows, held as a tensor of its own. "Rows" are the indices along
whichever axis is split, and "bounds" are the rows at which bands begin and end. Computing a slow
node band by band turns it into several short nodes, between which the graph can be cut.

If a layer wants the same bounds that the previous layer produced, each band passes straight on.
Otherwise the rows that the layer wants are gathered from the bands that hold them. The whole tensor
is put together only for a node that cannot read these bands.
"""

import itertools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from .._vocabulary.plan import Shape
from .graph import Graph, reads

_serial = itertools.count()


class Parting(NamedTuple):
    """The axis along which a tensor is split into bands, and how its channels are stored."""

    axis: int
    block: int = 1
    """The number of channels in a block, or 1 for an ordinary tensor.

    ORT's NCHWc kernels store [N, C, H, W] as [N, C/block, H, W, block].
    """


class Banded(NamedTuple):
    """A tensor held as bands. The band `names[i]` has rows `bounds[i]` up to `bounds[i + 1]`."""

    layout: Parting
    bounds: list[int]
    names: list[str]


class Builder:
    """Collects the nodes of the new graph, and tracks which tensors exist as bands."""

    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        self.nodes: list[NodeProto] = []
        self.banded: dict[str, Banded] = {}
        self.shapes = shapes
        self.joined: set[str] = set()
        """The banded tensors that have also been put together under their original names."""
        self._graph = graph

    def keep(self, node: NodeProto) -> None:
        """Add `node` unchanged, after joining any of its inputs that exist only as bands."""
        for name in reads(node):
            self.whole(name)
        self.nodes.append(node)

    def whole(self, name: str) -> str:
        """Make sure that the whole tensor exists, joining its bands if needed. Return `name`."""
        if name in self.banded and name not in self.joined:
            self.joined.add(name)
            held = self.banded[name]
            self._gather(name, held, 0, held.bounds[-1])
            self.nodes[-1].output[0] = name
        return name

    def rows(self, name: str, layout: Parting, start: int, stop: int) -> str:
        """The name of a tensor that holds just these rows of `name`."""
        held = self.banded.get(name)
        if held is None or held.layout != layout:
            held = Banded(layout, [0, self.shapes[name][layout.axis]], [self.whole(name)])
        index = bisect_right(held.bounds, start) - 1
        if held.bounds[index : index + 2] == [start, stop]:
            return held.names[index]
        return self._gather(name, held, start, stop)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [fresh_name()], **attributes))
        return str(self.nodes[-1].output[0])

    def copy(self, node: NodeProto, inputs: Sequence[str], **attributes: Any) -> list[str]:
        """Add `node` again with other inputs and attributes, and give its outputs."""
        outputs = [name and fresh_name() for name in node.output]
        twin = helper.make_node(node.op_type, inputs, outputs, domain=node.domain, **attributes)
        twin.name = f"{node.name} {outputs[0]}"
        twin.attribute.extend(a for a in node.attribute if a.name not in attributes)
        self.nodes.append(twin)
        return outputs

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", name, self._integers(*shape))

    def slice(self, name: str, axis: int, start: int, stop: int) -> str:
        if self._graph.opset < 10:
            return self.add("Slice", name, starts=[start], ends=[stop], axes=[axis])
        return self.add("Slice", name, *map(self._integers, (start, stop, axis)))

    def _gather(self, name: str, held: Banded, start: int, stop: int) -> str:
        """Add nodes that collect rows `start` up to `stop`, and return the result's name."""
        (axis, block), shape = held.layout, self.shapes[name]
        parts = []
        for band, (low, high) in zip(held.names, itertools.pairwise(held.bounds), strict=True):
            if low < stop and start < high:
                if block > 1:
                    band = self.reshape(band, (shape[0], shape[1] // block, -1, shape[3] * block))
                if low < start or stop < high:
                    band = self.slice(band, axis, max(start, low) - low, min(stop, high) - low)
                parts.append(band)
        result = parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=axis)
        return self.reshape(result, resized(shape, axis, stop - start)) if block > 1 else result

    def _integers(self, *values: int) -> str:
        """Return the name of an int64 constant with these values, adding it if it is new."""
        name = f"asyncinfer:{list(values)}"
        if name not in self._graph.constants:
            self._graph.constants[name] = numpy_helper.from_array(np.array(values, np.int64), name)
        return name


def fresh_name() -> str:
    return f"asyncinfer:{next(_serial)}"


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def even_bounds(size: int, count: int) -> list[int]:
    """Return the bounds that divide `size` rows evenly into at most `count` bands."""
    count = min(size, count)
    return [size * index // count for index in range(count + 1)]
