"""Repairing a graph that ORT has optimised and saved, so that it loads and runs correctly.

Names that clash between a subgraph and the graph around it are made unique. Random operators
without a seed get a placeholder, which is replaced by a fresh seed in each session.
"""

from itertools import count
from pathlib import Path

import onnx

from .._devices.seeds import OPEN_SEED
from .graph import all_nodes, attribute, rename_reads, subgraphs


def mend(path: Path) -> None:
    model = onnx.load_model_from_string(path.read_bytes())
    _unshadow(model.graph, set(), count())
    for node in all_nodes(model):
        # ORT would seed each node by its index in its graph. Nodes in two branches can have the
        # same index, and would then draw the same numbers.
        if node.op_type.startswith(("Random", "Multinomial")) and attribute(node, "seed") is None:
            node.attribute.append(onnx.helper.make_attribute("seed", OPEN_SEED))
    path.write_bytes(model.SerializeToString())


def _unshadow(graph: onnx.GraphProto, outer: set[str], serial: count[int]) -> None:
    """Rename the values of a subgraph that have the same name as one in an outer graph.

    When ORT inlines a function both inside and outside a branch, it uses the same names for both.
    It then refuses to load the graph that it saved.
    """
    own = {name for node in graph.node for name in node.output if name}
    own.update(tensor.name for tensor in graph.initializer)
    clashes = own.intersection(outer).difference(value.name for value in graph.input)
    if names := {name: f"{name}:{next(serial)}" for name in sorted(clashes)}:
        for node in graph.node:
            rename_reads(node, names)
            node.output[:] = [names.get(name, name) for name in node.output]
        for values in (graph.initializer, graph.output, graph.value_info):
            for value in values:
                value.name = names.get(value.name, value.name)
    for node in graph.node:
        for inner in subgraphs(node):
            _unshadow(inner, outer | own, serial)
