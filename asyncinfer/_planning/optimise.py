"""The first half of planning, which no input shape affects: let ORT optimise, and keep that."""

import secrets
import shutil
from pathlib import Path
from typing import Any

import onnx

from .._devices import Device
from .._devices.device import explain
from .._vocabulary.errors import ModelError
from .._vocabulary.messages import Load
from .._vocabulary.plan import Signature, TensorSpec
from . import source
from .cache import Cache, Entry, digest
from .graph import all_nodes


def optimise(load: Load, device: Device, cache: Cache) -> Path:
    """Publish a cache entry for the model, and give its folder."""
    path = Path(load.path)
    key = cache.key(load)
    model = source.read(load)
    files = source.data_files(model, load) if model else set()
    sources = {name: digest(path.parent / name) for name in files}
    graph: bytes | Path = path
    if model and load.outputs:
        source.choose_outputs(model, load, load.outputs)
        graph = model.SerializeToString()
    seeded = model is not None and any(
        attribute.name == "seed" for node in all_nodes(model) for attribute in node.attribute
    )
    values = [*model.graph.input, *model.graph.output] if model else []
    ranked = {value.name for value in values if value.type.tensor_type.HasField("shape")}
    reason = None if model else "it is in ORT format, whose graph cannot be edited"
    del model, values

    def save_optimised(folder: Path) -> tuple[str, Any]:
        session = device.save(graph, path.parent, folder / "model.onnx", optimise=True)
        device.surveyor.session(folder / "model.onnx", folder, 1)
        return "model.onnx", session

    def save_original(folder: Path) -> tuple[str, Any]:
        name = secrets.token_hex(8) + (".ort" if _is_ort_format(path) else ".onnx")
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path.parent / file, folder / file)
        (folder / name).write_bytes(graph if isinstance(graph, bytes) else path.read_bytes())
        return name, device.session(folder / name, folder, 1, raw=True)

    # A full disk and a graph that ORT cannot save look alike, so try each place with each form.
    failure: Exception = OSError("there is no folder to write to")
    for save in (save_original,) if reason else (save_optimised, save_original):
        for root in cache.roots():
            try:
                with cache.staging(root) as folder:
                    name, session = save(folder)
                    signature = _signature(session, ranked)
                    del session
                    if cache.key(load) != key:
                        raise ModelError(f"{load.label} changed while it was being loaded")
                    draft = Entry(folder, name, signature, reason, seeded, secrets.token_hex(8))
                    return cache.publish(draft, key, sources)
            except ModelError:
                raise
            except Exception as error:
                failure = error
        reason = f"ONNX Runtime cannot reload its own optimised graph ({explain(failure)})"
    raise ModelError(f"ONNX Runtime cannot load {load.label}: {explain(failure)}")


def _is_ort_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"ORTM"


def _signature(session: Any, ranked: set[str]) -> Signature:
    def spec(arg: Any, optional: bool = False) -> TensorSpec:
        # ORT gives [] both for a scalar and for an unknown rank.
        shape = tuple(None if isinstance(n, int) and n < 0 else n for n in arg.shape)
        known = bool(shape) or arg.name in ranked
        optional = optional or arg.type.startswith("optional")
        return TensorSpec(arg.name, arg.type, shape if known else None, optional)

    defaults = [spec(arg, True) for arg in session.get_overridable_initializers()]
    inputs = [*map(spec, session.get_inputs()), *defaults]
    return Signature(tuple(inputs), tuple(dict.fromkeys(map(spec, session.get_outputs()))))


def load_graph(entry: Entry) -> onnx.ModelProto:
    return onnx.load_model_from_string((entry.folder / entry.graph).read_bytes())
