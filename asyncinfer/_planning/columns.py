"""Splitting a product of few rows and large weights into blocks of columns."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from .bands import Banded, Builder, Layout, even_bounds, fresh_name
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
    """Saves the blocks beside the model's own weights, pre-packed like them."""

    def __init__(self, node: NodeProto, count: int, graph: Graph, survey: Survey, bench: Bench):
        self._node = node
        self._layout = Layout(len(survey.shapes[node.output[0]]) - 1)
        columns = survey.shapes[node.output[0]][-1]
        panels = even_bounds(-(-columns // _PANEL), count)
        self._bounds = [min(columns, bound * _PANEL) for bound in panels]
        self._weights: list[list[str]] = [[] for _ in panels[1:]]
        for position, name in enumerate(node.input[1:]):
            whole = _read(graph.constants[name], bench.folder) if name else np.zeros(())
            axis = 0 if position == 0 and attribute(node, "transB") else -1
            for names, span in zip(self._weights, pairwise(self._bounds), strict=True):
                block = name
                if whole.ndim and whole.shape[axis] == columns:
                    block = fresh_name()
                    array = whole.take(range(*span), axis)
                    graph.constants[block] = numpy_helper.from_array(array, block)
                names.append(block)
        self.files = self._save(graph, survey, bench)

    def apply(self, builder: Builder) -> None:
        source = builder.whole(self._node.input[0])
        bands = [builder.copy(self._node, [source, *names])[0] for names in self._weights]
        builder.banded[self._node.output[0]] = Banded(self._layout, self._bounds, bands)

    def _save(self, graph: Graph, survey: Survey, bench: Bench) -> list[Path]:
        builder = Builder(graph, survey.shapes)
        self.apply(builder)
        model = graph.extract(builder.nodes, produced_by(builder.nodes), survey.types)
        staged = bench.folder / f"blocks-{np.random.default_rng().bytes(8).hex()}"
        staged.mkdir()
        try:
            bench.device.save(model, bench.folder, staged / "blocks.onnx", optimise=False)
            saved = onnx.load(staged / "blocks.onnx", load_external_data=False)
            own = {name for names in self._weights for name in names} - set(self._node.input)
            graph.constants |= {t.name: t for t in saved.graph.initializer if t.name in own}
            return [file.rename(bench.folder / file.name) for file in staged.glob("*.weights")]
        finally:
            shutil.rmtree(staged)


def _read(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    where = {item.key: item.value for item in tensor.external_data}
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    offset = int(where.get("offset", 0))
    return np.memmap(folder / where["location"], dtype, "r", offset, tuple(tensor.dims))
