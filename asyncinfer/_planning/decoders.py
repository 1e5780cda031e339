"""Recognising a language model's decoder, and letting it skip the logits that nobody reads.

A decoder is recognised by the conventional names of its inputs and outputs. In this file "cache"
means its key-value cache, and a "past" is one input of that cache. The graph is also inspected to
learn what the worker may safely do, such as write the cache in place.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from .._vocabulary.decoder import (
    FIRST_ROW,
    HAS_CACHE,
    IDS,
    KEPT_LOGITS,
    LENGTH,
    LOGITS,
    MASK,
    PLACES,
    POSITIONS,
    Decoder,
    Integers,
    Past,
)
from .._vocabulary.plan import Signature, TensorSpec
from .graph import Graph, attribute, needed_for, reads

_PAST, _PRESENT, _CROSS = "past_key_values.", "present.", ".encoder."
_ENCODED = "encoder_hidden_states"
_PRODUCTS = "MatMul", "FusedMatMul", "MatMulNBits"
_PER_POSITION = "Cast", "Identity", "Add", "Mul", "Div", "Tanh"
_ATTENTION, _ATTENTION_PASTS, _ATTENTION_COSINES = "GroupQueryAttention", slice(3, 5), slice(7, 8)
_ATTENTION_LENGTHS = slice(5, 6)
_ATTENTION_MAY_READ_MASK = range(5, 9)
"""The inputs of attention that may depend on the mask without preventing ragged batches.

They are each row's length, the longest length, and the rotary tables, which Phi-3 chooses by the
longest length.
"""
_ROTARY = {_ATTENTION: slice(7, 10), "RotaryEmbedding": slice(1, 4)}
"""Which inputs are the rotary tables and the positions in them."""
_INTEGERS = onnx.TensorProto.INT32, onnx.TensorProto.INT64


class _CannotGenerate(Exception):
    """The model lacks something that generating needs. The message says what."""


def recognise(signature: Signature, graph: Graph) -> Decoder | str:
    """Describe the model, or say what keeps it from generating."""
    try:
        return _describe(signature, graph)
    except _CannotGenerate as reason:
        return str(reason)


def add_first_row(path: Path) -> bool:
    """Add the input `FIRST_ROW` to a saved graph, and say whether that was possible.

    The input is the first position to compute logits for. A reply needs only the last position, so
    it can skip most of the final matrix product. The input is added after optimising and defaults
    to 0, so ORT's fusions and the model's default outputs stay the same.
    """
    model = onnx.load_model_from_string(path.read_bytes())
    view, graph = Graph(model), model.graph
    head = list(_head(view))
    if not head or head[-1].op_type not in _PRODUCTS or model.ir_version < 4 or view.opset < 10:
        return False
    index, product = next((i, n) for i, n in enumerate(graph.node) if n.output == head[-1].output)
    bounds = {FIRST_ROW: 0, f"{FIRST_ROW}.end": np.iinfo(np.int64).max, f"{FIRST_ROW}.axis": 1}
    graph.initializer.extend(
        numpy_helper.from_array(np.array([value], np.int64), name) for name, value in bounds.items()
    )
    graph.input.append(helper.make_tensor_value_info(FIRST_ROW, onnx.TensorProto.INT64, [1]))
    rows = helper.make_node("Slice", [product.input[0], *bounds], [f"{FIRST_ROW}.rows"])
    product.input[0] = rows.output[0]
    graph.node.insert(index, rows)
    # ORT reuses one tensor's memory for another that is declared to have the same shape. The
    # tensors after the Slice may now be shorter than declared, so drop their declarations.
    shortened = {node.output[0] for node in head}
    for value in [value for value in graph.value_info if value.name in shortened]:
        graph.value_info.remove(value)
    path.write_bytes(model.SerializeToString())
    return True


def _describe(signature: Signature, graph: Graph) -> Decoder:
    inputs = {spec.name: spec for spec in signature.inputs if not spec.optional}
    outputs = {spec.name: spec for spec in signature.outputs}
    pasts = [spec for name, spec in inputs.items() if name.startswith(_PAST)]
    if IDS not in inputs or LOGITS not in outputs:
        missing = [f"input {IDS!r}"] * (IDS not in inputs)
        missing += [f"output {LOGITS!r}"] * (LOGITS not in outputs)
        raise _CannotGenerate(f"it has no {' and no '.join(missing)}")
    if (_ENCODED in inputs or any(_CROSS in s.name for s in pasts)) and HAS_CACHE not in inputs:
        raise _CannotGenerate(
            "it is only one half of an encoder-decoder's decoder; load decoder_model_merged.onnx, "
            "which optimum writes for a task that ends in -with-past"
        )
    if not pasts:
        raise _CannotGenerate(
            f"it has no cache, that is no inputs like '{_PAST}0.key'; export it with "
            "`optimum-cli export onnx --task text-generation-with-past`"
        )
    names = IDS, MASK, POSITIONS, PLACES, HAS_CACHE, LENGTH, *KEPT_LOGITS
    integers = {name: inputs[name] for name in names if name in inputs}
    given = tuple(name for name in inputs if name not in integers and not name.startswith(_PAST))
    if state := [name for name in given if name.startswith("past")]:
        raise _CannotGenerate(
            f"it has recurrent state in {state}, which a generator cannot carry on"
        )
    for spec in integers.values():
        if spec.name in (PLACES, HAS_CACHE):
            continue
        if spec.name in (*KEPT_LOGITS, LENGTH):
            if spec.shape not in (None, (), (1,)) or "int" not in spec.dtype:
                raise _CannotGenerate(f"its input {spec} does not take one integer")
        elif len(spec.shape or ()) != 2 or not _is_open(spec, 1) or "int" not in spec.dtype:
            raise _CannotGenerate(f"its input {spec} does not take a row of integers of any length")
    *leading, vocabulary = outputs[LOGITS].shape or [None]
    if len(leading) != 2 or not isinstance(vocabulary, int):
        raise _CannotGenerate(
            f"its output {outputs[LOGITS]} is not [batch, tokens, a fixed vocabulary]"
        )
    readers: dict[str, list[NodeProto]] = {}
    for node in graph.nodes:
        for name in reads(node):
            readers.setdefault(name, []).append(node)
    both = [_past(spec, outputs, readers, graph) for spec in pasts]
    cache = tuple(past for past in both if _CROSS not in past.input)
    return Decoder(
        pasts=cache,
        integers={n: Integers(spec.dtype, len(spec.shape or ())) for n, spec in integers.items()},
        vocabulary=vocabulary,
        max_length=min([*_table_lengths(graph), *_table_switches(graph)], default=None),
        appends=MASK in integers and all(_appends(past, readers) for past in cache),
        given=given,
        crosses=tuple(past for past in both if _CROSS in past.input),
        takes_ragged_batches=PLACES not in integers
        and all(_is_open(spec, 0) for spec in (inputs[IDS], outputs[LOGITS], *pasts))
        and _mask_only_gives_lengths(graph),
    )


def _is_open(spec: TensorSpec, axis: int) -> bool:
    """Say whether the size along `axis` is dynamic."""
    return not isinstance((spec.shape or ())[axis], int)


def _past(
    spec: TensorSpec,
    outputs: dict[str, TensorSpec],
    readers: dict[str, list[NodeProto]],
    graph: Graph,
) -> Past:
    """Describe one input of the key-value cache, and the output that gives its next value."""
    if (output := _PRESENT + spec.name.removeprefix(_PAST)) not in outputs:
        raise _CannotGenerate(f"it has no output {output!r} to give {spec.name!r} its next value")
    if spec.shape and len(spec.shape) == 4 and _is_open(spec, 2):
        _, heads, _, width = spec.shape
        if not isinstance(width, int):
            width = next(_head_widths(spec.name, readers, graph), None)
        if isinstance(heads, int) and width:
            window = max(map(_window, readers.get(spec.name, ())), default=0)
            token_bytes = heads * width * np.dtype(spec.dtype).itemsize
            return Past(spec.name, output, spec.dtype, heads, width, window, token_bytes)
    raise _CannotGenerate(
        f"its cache {spec} is not [batch, fixed heads, any tokens, a fixed width]"
    )


def _window(reader: NodeProto) -> int:
    is_windowed = reader.op_type == _ATTENTION and attribute(reader, "sliding_window_cache")
    return int(attribute(reader, "local_window_size")) if is_windowed else 0


def _head_widths(past: str, readers: dict[str, list[NodeProto]], graph: Graph) -> Iterator[int]:
    """Yield the width of an attention head, for a cache input that does not declare it.

    Exports by onnxruntime-genai leave that size dynamic. The product that follows attention reveals
    it, because its depth is the width times the number of heads.
    """
    for attention in (node for node in readers.get(past, ()) if node.op_type == _ATTENTION):
        for node in readers.get(attention.output[0], ()):
            if node.op_type in _PRODUCTS and node.input[1] in graph.constants:
                depth = attribute(node, "K", graph.constants[node.input[1]].dims[0])
                yield depth // attribute(attention, "num_heads")


def _appends(past: Past, readers: dict[str, list[NodeProto]]) -> bool:
    """Say whether this part of the cache can be written in place, in a buffer with spare room.

    GroupQueryAttention must be its only reader. Any other node would mistake the spare room for
    tokens.
    """
    match readers.get(past.input):
        case [node] if node.op_type == _ATTENTION and past.output not in readers:
            pairs = zip(node.input[_ATTENTION_PASTS], node.output[1:], strict=False)
            return (past.input, past.output) in pairs
    return False


def _mask_only_gives_lengths(graph: Graph) -> bool:
    """Whether attention takes each row's length from the mask, and nothing else depends on it.

    A graph that worked out positions or a bias from the mask might expect padding on the left.
    """
    lengths = [node.input[_ATTENTION_LENGTHS] for node in graph.nodes if node.op_type == _ATTENTION]
    sources = needed_for(graph.nodes, (names[0] for names in lengths))
    dependent = {MASK}
    for node in needed_for(graph.nodes, [LOGITS]):
        names = list(reads(node))
        if node.op_type == _ATTENTION:
            names = [n for i, n in enumerate(node.input) if i not in _ATTENTION_MAY_READ_MASK]
        if not dependent.isdisjoint(names):
            dependent.update(node.output)
    return LOGITS not in dependent and any(node.op_type == "ReduceSum" for node in sources)


def _table_lengths(graph: Graph) -> Iterator[int]:
    """Yield the length of each constant that has a row per position, which limits the text."""
    for node in graph.nodes:
        if node.op_type == _ATTENTION:
            tables = node.input[_ATTENTION_COSINES]
        elif node.op_type == "RotaryEmbedding" and node.domain == "com.microsoft":
            tables = node.input[2:3]
        else:
            tables = node.input[:1] if node.op_type == "Gather" and POSITIONS in node.input else []
        yield from (graph.constants[name].dims[0] for name in tables if name in graph.constants)


def _table_switches(graph: Graph) -> Iterator[int]:
    """The lengths past which a model changes its rotary table, as Phi-3 does for long texts.

    The cache of the tokens so far was made with the other table, so a reply cannot go on from it.
    The graph compares the text's length, or its last position, with a constant to choose.
    """
    rotary = [
        name for node in graph.nodes for name in node.input[_ROTARY.get(node.op_type, slice(0))]
    ]
    for node in needed_for(graph.nodes, filter(None, rotary)):
        if node.op_type.startswith("Greater") and (limit := graph.constants.get(node.input[1])):
            is_integer = not limit.dims and limit.data_type in _INTEGERS
            if is_integer and (length := int(numpy_helper.to_array(limit))) > 1:
                yield length


def _head(graph: Graph) -> Iterator[NodeProto]:
    """Yield the nodes from the logits back to the final matrix product.

    The walk stops early at a node that might mix positions, or whose output has another use,
    because such a node must still compute every position.
    """
    producers = {name: node for node in graph.nodes for name in node.output}
    uses = [*graph.outputs, *(name for node in graph.nodes for name in reads(node))]
    name = LOGITS
    while (node := producers.get(name)) and uses.count(name) == 1:
        varying = [given for given in node.input if given and given not in graph.constants]
        if node.op_type in _PRODUCTS and varying == node.input[:1]:
            if not any(attribute(node, key) for key in ("transA", "transBatchA")):
                yield node
            return
        if node.op_type not in _PER_POSITION or len(varying) != 1:
            return
        yield node
        (name,) = varying
