"""Deciding which nodes to compute in bands, and checking each rewrite against the original.

A graph can be cut only between nodes, so a slow node makes a long slice. Such a node is replaced by
several copies, each of which computes one band (a range of rows) of its output. The decisions use
the survey, which holds each node's measured cost and each tensor's shape. `rules` knows how to
split each operator, and `bands` builds the new graph.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from .._vocabulary.plan import Piece
from .bands import Banded, Builder, Parting, even_bounds
from .dataflow import trace
from .graph import Graph, attribute, reads
from .rounding import Rounding
from .rules import BLOCKED, PRODUCTS, WINDOWED, Rule, chain_bands, find_rule, reshape_bands
from .survey import Bench, Survey, produced_by
from .trial import agree, made_up

OVERSIZE = 1.4
"""A node that takes longer than this many slices is split.

Splitting a shorter node would add more overhead than the frame would gain.
"""
BAND_SHARE = 0.6
"""The share of a slice that one band should take. It is under 1 so that slices fill evenly."""
LEAST_BAND_ROWS = 16
"""The fewest rows in a band of a matrix product.

Each band reads all the weights, and fewer rows would not be worth that cost.
"""
_BAND_BYTES_PER_MS = 1 << 20
"""The size to aim for in a band on the CPU, for each millisecond of a slice."""
_GPU_SPEED = 64  # Roughly how much faster a GPU moves memory.

Rewrite = Callable[[Builder], bool | None]
"""Adds one node's bands to a graph, or returns False if the node cannot be split after all."""


class Split(NamedTuple):
    """A graph with bands, the bands to copy into its outputs, and how many nodes were split."""

    graph: Graph
    pieces: list[Piece]
    nodes: int


def split(
    graph: Graph, survey: Survey, slice_ms: float, bench: Bench, progress: Callable[[float], None]
) -> Split | None:
    """Give a graph for the surveyed shapes alone, or None if no node needs or allows splitting."""
    if max(survey.costs_ms) <= slice_ms * OVERSIZE:
        return None
    chooser = _Chooser(graph, survey, slice_ms, bench)
    builder, count = chooser.builder, 0
    for index, (node, cost_ms) in enumerate(zip(graph.nodes, survey.costs_ms, strict=True)):
        verified = None
        with bench.setbacks.noting("a node could not be split into bands"):
            rewrite = chooser.choose(node, cost_ms)
            if rewrite and _preserves(node, rewrite, graph, survey, bench):
                verified = rewrite
        if verified:
            verified(builder)
            count += 1
        else:
            builder.keep(node)
        progress((index + 1) / len(graph.nodes))
    if not count:
        return None

    outputs: list[str] = []
    pieces: list[Piece] = []
    free = set(produced_by(builder.nodes)).difference(graph.outputs)
    for name in graph.outputs:
        held = None if name in builder.joined else builder.banded.get(name)
        # A band can be copied to one place only, by the slice that computes it.
        if (
            held
            and len(free.intersection(held.names)) == len(held.names)
            and not bench.device.is_gpu
        ):
            free.difference_update(held.names)
            outputs += held.names
            starts = zip(held.names, held.bounds, strict=False)
            pieces += [Piece(n, name, survey.shapes[name], held.layout.axis, s) for n, s in starts]
        else:
            outputs.append(builder.whole(name))
    return Split(graph.rewritten(builder.nodes, outputs), pieces, count)


class _Chooser:
    """Decides how to split each node. It must be given the nodes in the graph's order."""

    def __init__(self, graph: Graph, survey: Survey, slice_ms: float, bench: Bench) -> None:
        self.builder = Builder(graph, survey.shapes)
        self._graph, self._survey, self._slice_ms, self._bench = graph, survey, slice_ms, bench
        self._unsteady = trace(graph).unsteady
        self._band_bytes = (
            slice_ms * _BAND_BYTES_PER_MS * (_GPU_SPEED if bench.device.is_gpu else 1)
        )
        self._block = _probe_block(graph, bench)
        self._blocked: set[str] = set()
        self._rounding = Rounding(graph, survey, bench)

    def choose(self, node: NodeProto, cost_ms: float) -> Rewrite | None:
        """Return a rewrite that computes `node` in bands, or None to leave the node whole."""
        shapes, nbytes = self._survey.shapes, self._survey.nbytes
        names = [name for name in (*reads(node), *node.output) if name]
        inherits = self._follow_blocked_layout(node)
        if self._unsteady.intersection(names) or not all(name in shapes for name in names):
            return None
        # Give up if the first output is a scalar, which has no rows, or is an omitted optional one.
        if not shapes.get(node.output[0]):
            return None
        arriving = [name for name in node.input if name in self.builder.banded]
        held = self.builder.banded[max(arriving, key=nbytes.__getitem__)] if arriving else None
        largest = max(nbytes.get(name, 0) for name in names)
        # A quick node is split too if it is large and its input arrives in bands. Joining those
        # bands would itself take too long.
        if cost_ms <= self._slice_ms * OVERSIZE and not (held and largest > self._band_bytes):
            return None
        if not self._rounding.survives_splitting(node):
            return None

        if node.op_type == "Reshape":
            if held is None or held.layout.block > 1:
                return None
            return lambda builder: reshape_bands(builder, node, held.layout.axis, held.bounds)
        output = shapes[node.output[0]]
        if node.op_type == "Concat" and not inherits:
            axis = attribute(node, "axis") % len(output)
            if held is None or held.layout == Parting(axis):
                each = [self._own_bounds(name, axis) for name in node.input]
                return lambda builder: chain_bands(builder, node, axis, each)

        offered = Parting(2, self._block) if inherits and len(output) == 4 else None
        if held and (node.op_type == "Transpose" or len(shapes[arriving[0]]) == len(output)):
            offered = held.layout
        rule = find_rule(node, shapes, offered, self._block)
        count = max(cost_ms / (self._slice_ms * BAND_SHARE), largest / self._band_bytes, 2)
        # Round up to a power of two, so that the bounds of neighbouring layers line up.
        count = 2 ** math.ceil(math.log2(count))
        rows = output[rule.output.axis] if rule else 0
        if node.op_type in PRODUCTS:
            count = min(count, 1 << (rows // LEAST_BAND_ROWS).bit_length() >> 1)
        if rule is None or min(rows, count) < 2:
            return None

        bounds = self._bounds(node, cost_ms, rule, held, rows, count)
        return lambda builder: rule.apply(builder, node, bounds)

    def _follow_blocked_layout(self, node: NodeProto) -> bool:
        """Record which tensors are in ORT's NCHWc layout, which stores channels in blocks.

        Return True if `node` is an ordinary operator that reads such a tensor, so that its outputs
        inherit the layout.
        """
        inherits = node.domain != BLOCKED and not self._blocked.isdisjoint(node.input)
        if inherits or (node.domain == BLOCKED and node.op_type != "ReorderOutput"):
            self._blocked.update(node.output)
        return inherits

    def _bounds(
        self,
        node: NodeProto,
        cost_ms: float,
        rule: Rule,
        held: Banded | None,
        rows: int,
        count: int,
    ) -> list[int]:
        """Choose the output's bounds. Reuse the input's where possible, since that saves a copy."""
        if node.domain == BLOCKED and node.op_type == "Upsample":
            scale = attribute(node, "scales")[2]
            return [bound * scale for bound in even_bounds(rows // scale, count)]
        if held and held.layout in rule.inputs.values() and held.bounds[-1] == rows:
            needs_other_rows = node.op_type in WINDOWED and rule.reach(1, 2)[:2] != (1, 2)
            if not needs_other_rows and cost_ms / len(held.names) <= self._slice_ms:
                return held.bounds
        return even_bounds(rows, count)

    def _own_bounds(self, name: str, axis: int) -> list[int]:
        """Return the bounds that a tensor has along `axis`, or else choose some by its size."""
        held = self.builder.banded.get(name)
        if held and held.layout == Parting(axis):
            return held.bounds
        count = math.ceil(self._survey.nbytes.get(name, 1) / self._band_bytes)
        return even_bounds(self._survey.shapes[name][axis], count)


def _preserves(
    node: NodeProto, rewrite: Rewrite, graph: Graph, survey: Survey, bench: Bench
) -> bool:
    """Say whether the rewrite gives the same answer as `node` on random inputs."""
    builder = Builder(graph, survey.shapes)
    if rewrite(builder) is False:
        return False
    outputs = [builder.whole(name) for name in node.output if name]
    feeds = {name: made_up(name, survey) for name in reads(node) if name not in graph.constants}
    return agree([node], builder.nodes, outputs, [feeds], graph, survey.types, bench)


def _probe_block(graph: Graph, bench: Bench) -> int:
    """Find how many channels are in an NCHWc block, which depends on the processor.

    ReorderInput pads the channels up to a whole block, so its output shape reveals the size.
    """
    if all(node.domain != BLOCKED for node in graph.nodes):
        return 1
    source, target = "asyncinfer:plain", "asyncinfer:blocked"
    node = helper.make_node("ReorderInput", [source], [target], domain=BLOCKED)
    values: dict[str, Any] = {source: np.zeros((1, 4, 1, 1), np.float32)}
    types = {source: helper.make_tensor_type_proto(1, [1, 4, 1, 1])}
    bench.time(bench.stage(graph.extract([node], [target], types)), values)
    return int(values[target].shape()[1])
