"""Splitting a matrix product with few rows and large weights into blocks of columns.

Most slow nodes are split into bands, which are ranges of rows, but such a product has too few rows
for that. Instead its weights are divided by column. Each block gets a product of its own, and a
Concat joins the results.

The blocks depend only on the weights. So they serve inputs of any shape, and all plans share one
copy of them in the model's cache folder (its entry).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import xxhash
from onnx import NodeProto, helper, numpy_helper

from .._vocabulary.plan import Piece
from .bands import Builder, fresh_name
from .cache import Cache, Entry
from .graph import Graph, attribute, reads
from .rounding import Rounding
from .splitting import BAND_SHARE, LEAST_BAND_ROWS, OVERSIZE
from .survey import Bench, Survey, produced_by
from .trial import agree, made_up

_PER_COLUMN = {
    "MatMul": (1,),
    "FusedMatMul": (1,),
    "Gemm": (1, 2),
    "FusedGemm": (1, 2),
    "MatMulInteger": (1, 3),
    "MatMulIntegerToFloat": (1, 3, 5, 6),
    "DynamicQuantizeMatMul": (1, 2, 3, 4),
    "QLinearMatMul": (3, 4, 5),
    "MatMulNBits": (1, 2, 3, 5),
}
"""For each operator, the positions of its weights and of their scales, zero points and bias."""
_BLOCK_WEIGHTS = 1 << 19
"""The number of weights that a block should hold, before its width is rounded up."""
_PANEL_COLUMNS = 256
"""A block's width is a multiple of this many columns.

The number is a multiple of what any kernel takes at once, and is enough to occupy many threads.
"""
# ORT chooses a kernel by the number of rows, so a split is tested with several row counts.
_TRIAL_ROWS = 1, 2, 7, 35
_NOT_SPLIT = "a product could not be split into blocks of columns"


class Blocked(NamedTuple):
    """A graph whose products have been split, and the cache files that hold the blocks."""

    graph: Graph
    joins: list[NodeProto]
    """For each product, the Concat that puts its blocks together."""
    files: list[Path]


def split_products(
    graph: Graph, survey: Survey, slice_ms: float, bench: Bench, cache: Cache, entry: Entry
) -> Blocked | None:
    """Split each slow product that has too few rows for bands. Return None if none was split.

    `survey` holds the measured cost of each node and the shape of each tensor.
    """
    rounding, nodes = Rounding(graph, survey, bench), list[NodeProto]()
    joins, files = [], set[Path]()
    for node, cost_ms in zip(graph.nodes, survey.costs_ms, strict=True):
        replacement = [node]
        if cost_ms > slice_ms * OVERSIZE and _can_split(node, graph):
            rows = math.prod(survey.shapes[node.output[0]][:-1])
            has_few_rows = rows < LEAST_BAND_ROWS * cost_ms / (slice_ms * BAND_SHARE)
            with bench.setbacks.noting(_NOT_SPLIT):
                product = _Product(node, graph, survey, bench)
                is_worth_it = has_few_rows and len(product.bounds) > 2
                if is_worth_it and rounding.survives_splitting(node) and product.load(cache, entry):
                    replacement = product.nodes(node.input[0], node.output[0])
                    joins.append(replacement[-1])
                    files.update(product.files)
        nodes += replacement
    return Blocked(graph.rewritten(nodes, graph.outputs), joins, sorted(files)) if joins else None


def in_pieces(blocked: Blocked, survey: Survey) -> tuple[Graph, Survey, list[Piece]]:
    """Drop the Concat of each split product that is a model output and that no node reads.

    Joining large blocks in one node would take long. Instead each block becomes a `Piece`, which
    the slice that computes it copies into place in the output.
    """
    graph, pieces = blocked.graph, []
    joins = {join.output[0]: join for join in blocked.joins}
    read = {name for node in graph.nodes for name in reads(node)}
    outputs = []
    for output in graph.outputs:
        if output not in joins or output in read:
            outputs.append(output)
            continue
        start = 0
        for name in joins[output].input:
            outputs.append(name)
            pieces.append(Piece(name, output, survey.shapes[output], -1, start))
            start += survey.shapes[name][-1]
    costs_ms = {tuple(n.output): ms for n, ms in zip(graph.nodes, survey.costs_ms, strict=True)}
    graph = graph.rewritten(graph.nodes, outputs)
    return graph, replace(survey, costs_ms=[costs_ms[tuple(n.output)] for n in graph.nodes]), pieces


def _weights_of(node: NodeProto) -> list[str]:
    return [name for i, name in enumerate(node.input) if name and i in _PER_COLUMN[node.op_type]]


def _can_split(node: NodeProto, graph: Graph) -> bool:
    if node.op_type not in _PER_COLUMN or attribute(node, "transA"):
        return False
    weights = _weights_of(node)
    are_fixed = all(name in graph.constants and name not in graph.inputs for name in weights)
    return are_fixed and (
        node.op_type == "MatMulNBits" or len(graph.constants[weights[0]].dims) == 2
    )


class _Product:
    """One matrix product, and its division into blocks of columns."""

    def __init__(self, node: NodeProto, graph: Graph, survey: Survey, bench: Bench) -> None:
        self._node, self._graph, self._survey, self._bench = node, graph, survey, bench
        self._columns = columns = survey.shapes[node.output[0]][-1]
        depth = survey.shapes[node.input[0]][-1]
        width = _PANEL_COLUMNS * math.ceil(_BLOCK_WEIGHTS / depth / _PANEL_COLUMNS)
        self.bounds = [*range(0, columns, width), columns]
        self.files: list[Path] = []
        # One scale or zero point may serve all columns.
        self._split_weights = [n for n in _weights_of(node) if math.prod(survey.shapes[n]) > 1]
        identity = node.op_type, self._split_weights, list(node.attribute), self.bounds
        self._key = f"blocks-{xxhash.xxh3_64_hexdigest(repr(identity).encode())}"

    def load(self, cache: Cache, entry: Entry) -> bool:
        """Add the blocks to the graph's constants, and say whether they give the same answers.

        The blocks are first saved in the cache, unless an earlier plan has saved them.
        """
        folder = entry.folder / self._key
        if is_new := not folder.exists():
            nbytes = sum(self._read(name).nbytes for name in self._split_weights)
            cache.add(entry, self._key, nbytes, self._save)
        for tensor in onnx.load(folder / "blocks.onnx", load_external_data=False).graph.initializer:
            if tensor.name.startswith(self._key):
                self._graph.constants[tensor.name] = tensor
                for item in tensor.external_data:
                    if item.key == "location":
                        item.value = f"{self._key}/{item.value}"
        self.files = list(folder.iterdir())
        with self._bench.setbacks.noting(_NOT_SPLIT):
            if self._agrees():
                return True
        if is_new:
            cache.space.remove(folder)
        return False

    def nodes(self, source: str, target: str) -> list[NodeProto]:
        """Return a product for each block, and then the Concat that joins them into `target`."""
        builder, blocks = Builder(self._graph, self._survey.shapes), []
        for start, stop in pairwise(self.bounds):
            others = (self._block(name, start) for name in self._node.input[1:])
            size = {"N": stop - start} if self._node.op_type == "MatMulNBits" else {}
            blocks += builder.copy(self._node, [source, *others], **size)
        axis = -1 if self._graph.opset > 10 else len(self._survey.shapes[self._node.output[0]]) - 1
        return [*builder.nodes, helper.make_node("Concat", blocks, [target], axis=axis)]

    def _block(self, name: str, start: int) -> str:
        return f"{self._key}:{name}:{start}" if name in self._split_weights else name

    def _agrees(self) -> bool:
        """Say whether the blocks match the original product on random inputs."""
        node, survey, source = NodeProto(), self._survey, fresh_name()
        node.CopyFrom(self._node)
        # Use a new input name, because a model's own input may have a fixed shape.
        given, node.input[0] = node.input[0], source
        element = survey.types[given].tensor_type.elem_type
        types = survey.types | {source: helper.make_tensor_type_proto(element, None)}
        others = {n: made_up(n, survey) for n in node.input[1:] if n in survey.types}
        *outer, depth = survey.shapes[given]
        shapes = [(*[1] * (len(outer) - 1), rows, depth) for rows in _TRIAL_ROWS]
        trials = [others | {source: made_up(given, survey, shape)} for shape in shapes]
        blocks = self.nodes(source, node.output[0])
        return agree([node], blocks, node.output, trials, self._graph, types, self._bench)

    def _save(self, folder: Path) -> None:
        """Save the blocks through ORT, so that it packs them as it does the model's own weights."""
        constants, node, bench = dict(self._graph.constants), self._node, self._bench
        for name in self._split_weights:
            take = self._column_reader(name)
            for start, stop in pairwise(self.bounds):
                block = self._block(name, start)
                constants[block] = numpy_helper.from_array(take(start, stop), block)
        shared = {name for name in node.input if name in constants}.difference(self._split_weights)
        constants |= {name: numpy_helper.from_array(self._read(name), name) for name in shared}
        nodes = self.nodes(node.input[0], node.output[0])[:-1]
        graph = self._graph.with_constants(constants)
        model = graph.extract(nodes, produced_by(nodes), self._survey.types)
        folder.mkdir()
        bench.device.save(model, folder, folder / "blocks.onnx", bench.settings, optimise=False)

    def _column_reader(self, name: str) -> Callable[[int, int], np.ndarray]:
        """Return a function that gives columns `start` up to `stop` of the constant `name`."""
        whole, node = self._read(name), self._node
        # MatMulNBits stores each column's numbers together, whatever shape the tensor declares.
        if node.op_type == "MatMulNBits":
            columns = whole.reshape(self._columns, -1)
            return lambda start, stop: columns[start:stop].reshape(-1, *whole.shape[1:])
        if name == self._split_weights[0] and attribute(node, "transB"):
            return lambda start, stop: whole[start:stop]
        return lambda start, stop: whole[..., start:stop]

    def _read(self, name: str) -> np.ndarray:
        tensor = self._graph.constants[name]
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        where = {item.key: item.value for item in tensor.external_data}
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        path, offset = self._bench.folder / where["location"], int(where.get("offset", 0))
        return np.memmap(path, dtype, "r", offset, tuple(tensor.dims))
