"""Reading the user's file, and saying what is wrong with it."""

import difflib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from .._vocabulary.errors import ModelError
from .._vocabulary.limits import MAX_NODES
from .._vocabulary.messages import Load
from .graph import all_graphs, all_nodes, needed_for

_EXPORT = "export it to ONNX first"
_MAGIC = [
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model; run `git lfs pull`"),
    (0, b"PK\x03\x04", f"a zip archive, such as a PyTorch or Keras checkpoint; {_EXPORT}"),
    (0, b"\x80\x02", f"a pickle, such as a PyTorch checkpoint; {_EXPORT}"),
    (0, b"\x89HDF", f"an HDF5 file, such as a Keras model; {_EXPORT}"),
    (0, b"GGUF", f"a GGUF model; {_EXPORT}"),
    (0, b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (0, b"<", "a web page, not the model; download the raw file"),
    (4, b"TFL3", f"a TensorFlow Lite model; {_EXPORT}"),
    (8, b'{"', f"a safetensors file, which holds weights and no graph; {_EXPORT}"),
]


def read(load: Load) -> onnx.ModelProto | None:
    """Parse a model without its external weights. Gives None for ORT's own format."""
    data = Path(load.path).read_bytes()
    if not data:
        raise ModelError(f"{load.label} is empty")
    if data[4:8] == b"ORTM":
        if load.outputs:
            raise ModelError(f"{load.label} is in ORT format, whose outputs cannot be changed")
        return None
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        for offset, magic, what in _MAGIC:
            if data.startswith(magic, offset):
                raise ModelError(f"{load.label} is {what}")
        what = "truncated or damaged" if data[0] == 0x08 else "not an ONNX model"
        raise ModelError(f"{load.label} is {what}: its {len(data):,} bytes do not parse")
    count = sum(1 for _ in all_nodes(model))
    if count > MAX_NODES:
        raise ModelError(f"{load.label} has {count:,} nodes, and the limit is {MAX_NODES:,}")
    return model


def data_files(model: onnx.ModelProto, load: Load) -> set[str]:
    """The external weights files, checked to exist and to lie in the model's folder."""
    path = Path(load.path)
    # Download caches link both model and weights into one other folder.
    homes = path.parent.resolve(), path.resolve().parent
    names = {
        item.value
        for tensor in _tensors(model)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for item in tensor.external_data
        if item.key == "location"
    }
    for name in names:
        spelt = PureWindowsPath(name)  # It understands both kinds of separator.
        inside = not spelt.anchor and ".." not in spelt.parts
        if not inside or not any(map((path.parent / name).resolve().is_relative_to, homes)):
            raise ModelError(f"{load.label} keeps weights in {name!r}, outside its own folder")
        if not (path.parent / name).is_file():
            raise ModelError(
                f"{load.label} keeps weights in {name!r}, which is missing; load the model by "
                "path, with that file beside it"
            )
    return names


def choose_outputs(model: onnx.ModelProto, load: Load, names: tuple[str, ...]) -> None:
    """Make `names` the outputs, and drop the nodes that they do not need."""
    graph = model.graph
    known = {name for node in graph.node for name in node.output} | {v.name for v in graph.input}
    declared = {value.name: value for value in graph.output}
    for name in names:
        if name not in known and name not in declared:
            near = difflib.get_close_matches(name, known) or list(declared)
            raise ModelError(f"{load.label} has no tensor {name!r}; did you mean one of {near}?")
    outputs = [declared.get(name, onnx.ValueInfoProto(name=name)) for name in names]
    nodes = needed_for(list(graph.node), names)
    graph.ClearField("output")
    graph.ClearField("node")
    graph.output.extend(outputs)
    graph.node.extend(nodes)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    sparse: list[onnx.SparseTensorProto] = []
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    for attribute in attributes + [a for f in model.functions for a in f.attribute_proto]:
        yield from (attribute.t, *attribute.tensors)
        sparse += (attribute.sparse_tensor, *attribute.sparse_tensors)
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
