"""Reading the user's model file and its external weights, and explaining why one is unusable."""

import difflib
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from .._vocabulary.errors import ModelError
from .._vocabulary.limits import MAX_NODES
from .._vocabulary.messages import Load
from .cache import digest, read_file
from .graph import all_graphs, all_nodes, needed_for

_RANDOM = (
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial",
    "Bernoulli", "Dropout",
)  # fmt: skip
_EXPORT = "export it to ONNX first"
# Files that are often mistaken for a model: an offset, the bytes there, and what to say.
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


class ModelFile:
    """A snapshot of a model's files.

    The model's own file is read once, so ORT gets the same content that was hashed. ORT reads
    external weights from disk itself. So links to them are resolved once, and `check_unchanged`
    checks the files again after ORT has finished.
    """

    def __init__(self, load: Load) -> None:
        self.load = load
        self.content: bytes = read_file(load.path, load.label, Path.read_bytes)
        model = _parse(self.content, load)
        self.is_ort_format = model is None
        paths = _data_files(model, load) if model else {}
        self.files = {path: _state(path) for path in paths.values()}
        self.digests = {name: self.files[path][0] for name, path in paths.items()}
        self.nbytes = len(self.content) + sum(map(os.path.getsize, self.files))
        folders = [path.parent for path in self.files] or [Path(load.path).parent]
        self.folder = Path(os.path.commonpath(folders))
        self.graph = self.content
        """The serialised model to give ORT. It names external weights relative to `folder`."""
        self.ranked: set[str] = set()
        """The inputs and outputs that declare a shape, and so have a known rank."""
        if model is None:
            # ORT's format is not parsed here, so search its bytes. A false match does no harm.
            self.is_random = any(name.encode() in self.content for name in _RANDOM)
            self.seeded = self.is_random and b"seed" in self.content
            return
        moved = {name: path.relative_to(self.folder).as_posix() for name, path in paths.items()}
        for item in _locations(model):
            item.value = moved[item.value]
        if load.outputs:
            _choose_outputs(model, load, load.outputs)
        if load.outputs or any(old != new for old, new in moved.items()):
            self.graph = model.SerializeToString()
        nodes = list(all_nodes(model))
        self.is_random = any(node.op_type in _RANDOM for node in nodes)
        self.seeded = any(item.name == "seed" for node in nodes for item in node.attribute)
        values = *model.graph.input, *model.graph.output
        self.ranked = {value.name for value in values if value.type.tensor_type.HasField("shape")}

    def check_unchanged(self) -> None:
        for path, state in self.files.items():
            if not path.is_file() or _state(path) != state:
                raise ModelError(f"{self.load.label} changed while it was being loaded")


def _state(path: Path) -> tuple[str, int, int]:
    """Return a file's digest, inode and change time. The time reveals an edit that was undone."""
    status = path.stat()
    return digest(path), status.st_ino, status.st_ctime_ns


def _parse(data: bytes, load: Load) -> onnx.ModelProto | None:
    """Parse a model without loading its external weights. Return None for ORT's own format."""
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


def _data_files(model: onnx.ModelProto, load: Load) -> dict[str, Path]:
    """Map each external weights file to its real path. It must exist and be kept with the model.

    Without this check, a stranger's model could name any of the user's files as its weights and
    reveal the content in its outputs. An archive or a repository can contain symbolic links, so the
    check applies to a link's target.
    """
    path = Path(load.path)
    names = {item.value for item in _locations(model)}
    files = {name: (path.parent / name).resolve() for name in names}
    for name, file in files.items():
        spelt = PureWindowsPath(name)  # It understands both kinds of separator.
        if spelt.anchor or ".." in spelt.parts or not _is_kept_with(path, file):
            raise ModelError(f"{load.label} keeps weights in {name!r}, outside its own folder")
        if not file.is_file():
            raise ModelError(
                f"{load.label} keeps weights in {name!r}, which is missing; load the model by "
                "path, with that file beside it"
            )
    return files


def _is_kept_with(model: Path, file: Path) -> bool:
    """Say whether a weights file is in the model's folder or in the same Hugging Face cache.

    The caller has resolved the links in `file`, but not those in `model`.
    """
    real = model.resolve()
    # Download caches link both model and weights into one other folder.
    if file.is_relative_to(model.parent.resolve()) or file.is_relative_to(real.parent):
        return True
    cache = _hub_cache_of(real)
    return cache is not None and cache == _hub_cache_of(file)


def _hub_cache_of(file: Path) -> Path | None:
    """Return the Hugging Face cache that holds this file, if that cache has a shared blob store.

    Such a cache spreads one model's files over `blobs/<prefix>/` and `<repository>/blobs/`.
    """
    folder = file.parent
    cache = folder.parent.parent
    is_blob = "blobs" in (folder.name, folder.parent.name)
    return cache if is_blob and (cache / "blobs/.huggingface-shared-blobs").is_file() else None


def _locations(model: onnx.ModelProto) -> Iterator[onnx.StringStringEntryProto]:
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            yield from (item for item in tensor.external_data if item.key == "location")


def _choose_outputs(model: onnx.ModelProto, load: Load, names: tuple[str, ...]) -> None:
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
