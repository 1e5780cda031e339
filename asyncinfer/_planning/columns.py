"""Splitting a product of few rows and large weights into blocks of columns."""

import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import xxhash
from onnx import NodeProto, helper, numpy_helper

from .bands import Banded, Builder, Layout, even_bounds
from .graph import Graph, attribute
from .survey import Bench, Survey, produced_by

_PANEL = 16  # Kernels work on this many columns at a time.


def can_split(node: NodeProto, graph: Graph) -> bool:
    weights = [name for name in node.input[1:] if name]
    return (
        node.op_type in ("MatMul", "Gemm", "FusedGemm")
        and all(name in graph.constants and name not in graph.inputs for name in weights)
        and len(graph.constants[weights[0]].dims) == 2
    )


class ColumnBlocks:
    """The blocks lie beside the model's own weights, pre-packed like them, for any plan to use."""

    def __init__(self, node: NodeProto, count: int, graph: Graph, survey: Survey, bench: Bench):
        self._node = node
        self._layout = Layout(len(survey.shapes[node.output[0]]) - 1)
        columns = survey.shapes[node.output[0]][-1]
        panels = even_bounds(-(-columns // _PANEL), count)
        self._bounds = [min(columns, bound * _PANEL) for bound in panels]
        self._key = f"blocks-{xxhash.xxh3_64_hexdigest(repr((node.output[0], panels)).encode())}"
        self._axes = {
            name: axis
            for position, name in enumerate(node.input[1:])
            for axis in [0 if position == 0 and attribute(node, "transB") else -1]
            if name and survey.shapes[name] and survey.shapes[name][axis] == columns
        }
        index = bench.folder / f"{self._key}.onnx"
        if not index.exists():
            self._save(index, graph, survey, bench)
        saved = onnx.load(index, load_external_data=False).graph.initializer
        blocks = {tensor.name: tensor for tensor in saved if tensor.name.startswith(self._key)}
        graph.constants |= blocks
        places = (item for tensor in blocks.values() for item in tensor.external_data)
        self.files = list({bench.folder / item.value for item in places if item.key == "location"})

    def apply(self, builder: Builder) -> None:
        source, *weights = self._node.input
        builder.whole(source)
        bands = [
            builder.copy(self._node, [source, *(self._block(name, start) for name in weights)])[0]
            for start in self._bounds[:-1]
        ]
        builder.banded[self._node.output[0]] = Banded(self._layout, self._bounds, bands)

    def _block(self, name: str, start: int) -> str:
        return f"{self._key}:{name}:{start}" if name in self._axes else name

    def _save(self, index: Path, graph: Graph, survey: Survey, bench: Bench) -> None:
        for name, axis in self._axes.items():
            whole = _read(graph.constants[name], bench.folder)
            for start, stop in pairwise(self._bounds):
                block = self._block(name, start)
                graph.constants[block] = numpy_helper.from_array(
                    whole.take(range(start, stop), axis), block
                )
        builder = Builder(graph, survey.shapes)
        self.apply(builder)
        model = graph.extract(builder.nodes, produced_by(builder.nodes), survey.types)
        with tempfile.TemporaryDirectory(dir=bench.folder) as staged:
            bench.device.save(model, bench.folder, Path(staged, index.name), optimise=False)
            for file in (*Path(staged).glob("*.weights"), Path(staged, index.name)):
                file.replace(bench.folder / file.name)


def _read(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    where = {item.key: item.value for item in tensor.external_data}
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    offset = int(where.get("offset", 0))
    return np.memmap(folder / where["location"], dtype, "r", offset, tuple(tensor.dims))
