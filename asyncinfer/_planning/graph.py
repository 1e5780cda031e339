"""An ONNX graph as an ordered list of nodes, and helpers for walking it.

Any run of the nodes can be extracted as a model of its own. The planner uses this to time single
nodes and to make slices.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import onnx
from onnx import NodeProto, TypeProto, ValueInfoProto, helper

ALIASES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
"""Operators whose output shares its input's memory, unless it is an output of the slice."""
_COPIES = "MemcpyFromHost", "MemcpyToHost"


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        graph = model.graph
        self.constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        self.constants |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        # Before IR version 4, every constant had to be listed as an input too. From version 4, a
        # constant that is listed as an input is the default value of that input.
        self.inputs = {
            value.name: value
            for value in graph.input
            if model.ir_version >= 4 or value.name not in self.constants
        }
        self.outputs = list(dict.fromkeys(value.name for value in graph.output))
        self._declared_types = {
            v.name: v.type for v in (*graph.value_info, *graph.output) if v.HasField("type")
        }
        self.copied = {node.input[0] for node in graph.node if node.op_type in _COPIES}
        """Values that are copied between host and device even when the model runs uncut."""
        self.nodes = _without_copies(list(graph.node), self.outputs)
        versions = (o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
        self.opset = max(versions, default=0)

    def rewritten(self, nodes: list[NodeProto], outputs: list[str]) -> Self:
        """Return a copy with these outputs, and with those of `nodes` that the outputs need."""
        other = copy.copy(self)
        other.nodes, other.outputs = needed_for(nodes, outputs), outputs
        return other

    def with_constants(self, constants: dict[str, Any]) -> Self:
        other = copy.copy(self)
        other.constants = constants
        return other

    def extract(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], types: Mapping[str, TypeProto]
    ) -> bytes:
        """Serialise a model of just `nodes`. Its outputs are untyped, since ORT infers them."""
        made = {name for node in nodes for name in node.output}
        wanted = [*(name for node in nodes for name in reads(node)), *outputs]
        # A Loop with zero iterations takes the shape of its empty outputs from declared types. So
        # the values that a subgraph reads keep their declared shapes.
        captured = {name for node in nodes if any(subgraphs(node)) for name in reads(node)}
        model = onnx.ModelProto(
            ir_version=max(4, self._model.ir_version),
            opset_import=self._model.opset_import,
            functions=self._model.functions,
        )
        graph = model.graph
        graph.name = "slice"
        graph.node.extend(nodes)
        graph.output.extend(ValueInfoProto(name=name) for name in outputs)
        for name in dict.fromkeys(name for name in wanted if name not in made):
            constant = self.constants.get(name)
            if isinstance(constant, onnx.SparseTensorProto):
                graph.sparse_initializer.append(constant)
            elif constant is not None:
                graph.initializer.append(constant)
            if name in self.inputs:
                graph.input.append(self.inputs[name])
            elif constant is None:
                known = self._declared_types.get(name) if name in captured else None
                graph.input.add(name=name, type=known or types[name])
        return bytes(model.SerializeToString())


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for node in all_nodes(model):
        yield from subgraphs(node)


def all_nodes(model: onnx.ModelProto) -> Iterator[NodeProto]:
    stack = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while stack:
        yield (node := stack.pop())
        stack += [inner for graph in subgraphs(node) for inner in graph.node]


def reads(node: NodeProto) -> list[str]:
    """Return the names that a node reads, including outer values that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {value.name for value in graph.input} | {t.name for t in graph.initializer}
        local |= {tensor.values.name for tensor in graph.sparse_initializer}
        local |= {name for inner in graph.node for name in inner.output}
        used = [name for inner in graph.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in local]
    return names


def last_reads(groups: Iterable[Iterable[NodeProto]]) -> dict[str, int]:
    """Map each value to the index of the last group of nodes that reads it."""
    return {name: i for i, group in enumerate(groups) for node in group for name in reads(node)}


def needed_for(nodes: list[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """Return the nodes that `outputs` depend on, in an order in which they can run.

    The order is depth first, so that each tensor is used, and can be freed, soon after it is made.
    An alias such as Reshape comes right before its first reader, so that the two can stay in one
    slice and the alias need not copy.
    """
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}

    def depth_first(
        roots: Iterable[str], follow: Callable[[int], bool], seen: set[int]
    ) -> list[int]:
        order, stack = [], [(producers.get(name), False) for name in reversed(list(roots))]
        while stack:
            index, expanded = stack.pop()
            if expanded:
                assert index is not None
                order.append(index)
            elif index is not None and index not in seen and follow(index):
                seen.add(index)
                stack.append((index, True))
                stack += [(producers.get(name), False) for name in reversed(reads(nodes[index]))]
        return order

    def is_alias(index: int) -> bool:
        return nodes[index].op_type in ALIASES

    def is_any(index: int) -> bool:
        return True

    found: set[int] = set()
    placed: set[int] = set()
    order: list[int] = []
    for output in outputs:
        for index in depth_first([output], is_any, found):
            if not is_alias(index):
                order += *depth_first(reads(nodes[index]), is_alias, placed), index
        order += depth_first([output], is_alias, placed)
    return [nodes[index] for index in order]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = [helper.get_attribute_value(a) for a in node.attribute if a.name == name]
    return found[0] if found else default


def parse_type(text: str) -> TypeProto:
    """Turn ORT's `seq(tensor(float))` into a type with no shape."""
    kind, _, rest = text.partition("(")
    inner = rest[:-1]
    if kind == "seq":
        return helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parse_type(inner))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_element(key), parse_type(value))
    make = helper.make_sparse_tensor_type_proto if kind == "sparse_tensor" else None
    return (make or helper.make_tensor_type_proto)(_element(inner or kind), None)


def _element(name: str) -> int:
    return int(onnx.TensorProto.DataType.Value(name.upper()))


def _without_copies(nodes: list[NodeProto], outputs: Collection[str]) -> list[NodeProto]:
    """Drop the Memcpy nodes of a graph saved for a GPU. ORT adds them again to each slice."""
    sources: dict[str, str] = {}
    kept = []
    for node in nodes:
        if sources:
            rename_reads(node, sources)
        is_copy = node.op_type in _COPIES
        if is_copy and node.output[0] not in outputs:
            sources[node.output[0]] = node.input[0]
        else:
            kept.append(helper.make_node("Identity", node.input, node.output) if is_copy else node)
    return needed_for(kept, outputs)


def rename_reads(node: NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    for graph in subgraphs(node):
        for inner in graph.node:
            rename_reads(inner, names)
