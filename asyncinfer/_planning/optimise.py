"""The first half of planning: have ORT optimise the model, and save the result in the cache.

This half does not depend on input shapes. Its result is a cache entry: a folder with the graph, its
weights and a description of the model. If the optimised graph cannot be saved and loaded again, the
entry holds the original model, which then runs uncut.
"""

import secrets
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from .._devices import Device
from .._devices.device import explain
from .._vocabulary.decoder import FIRST_ROW, Decoder, Integers
from .._vocabulary.errors import ModelError
from .._vocabulary.messages import Load
from .._vocabulary.plan import Signature, TensorSpec
from .cache import Cache, Entry
from .dataflow import trace
from .decoders import add_first_row, recognise
from .graph import Graph
from .mending import mend
from .source import ModelFile

_Save = Callable[[ModelFile, Device, Path], tuple[str, Any]]
"""Writes the model into a folder, and returns the graph's file name and an ORT session."""


def optimise(load: Load, device: Device, cache: Cache, *, is_named: bool = False) -> Path:
    """Publish a cache entry for the model, and give its folder.

    `is_named` says that the caller chose the device, so the CPU will not be tried in its place.
    """
    source = ModelFile(load)
    name = cache.name(load, source.content, source.digests)
    if load.folder and name != Path(load.folder).name:
        raise ModelError(
            f"{load.label} has changed since it was loaded, in its files or its operator "
            "libraries, and what it was then is no longer to be had; load it again"
        )
    reason = "it is in ORT format, whose graph cannot be edited" if source.is_ort_format else None
    saves: list[_Save] = [_save_original] if reason else [_save_optimised, _save_original]

    # A full disk cannot be told from a graph that ORT is unable to save. So try the optimised graph
    # in every folder before falling back on the original.
    failure: Exception = OSError("there is no folder to write to")
    for save in saves:
        for root in cache.space.places_to_build(source.nbytes):
            try:
                with cache.space.staging(root) as staged:
                    (folder := staged / name).mkdir()
                    draft = _draft(source, device, folder, *save(source, device, folder), reason)
                    source.check_unchanged()
                    # `load.folder` is set if the entry was lost while the model was in use. Putting
                    # it back in the user's cache would only evict another entry, so it goes to the
                    # scratch folder.
                    return cache.publish(draft, name, source.digests, lasting=not load.folder)
            except Exception as error:
                source.check_unchanged()
                failure = error
        reason = f"ONNX Runtime cannot reload its own optimised graph ({explain(failure)})"
    hint = "; name its library in custom_ops=" * ("not a registered function/op" in str(failure))
    if not hint and device.is_gpu and is_named:
        hint = f"; that was on {device.name}, so try device='cpu'"
    raise ModelError(f"ONNX Runtime cannot load {load.label}: {explain(failure)}{hint}")


def load_graph(path: Path) -> Graph:
    return Graph(onnx.load_model_from_string(path.read_bytes()))


def _save_optimised(source: ModelFile, device: Device, folder: Path) -> tuple[str, Any]:
    target, settings = folder / "model.onnx", source.load.settings
    session = device.save(source.graph, source.folder, target, settings, optimise=True)
    mend(target)
    # This raises if ORT cannot load the graph that it has just saved.
    device.surveyor.session(target, folder, 1, settings)
    return target.name, session


def _save_original(source: ModelFile, device: Device, folder: Path) -> tuple[str, Any]:
    name = secrets.token_hex(8) + (".ort" if source.is_ort_format else ".onnx")
    for path in source.files:
        (copy := folder / path.relative_to(source.folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    (folder / name).write_bytes(source.graph)
    return name, device.session(folder / name, folder, 1, source.load.settings, raw=True)


def _draft(
    source: ModelFile, device: Device, folder: Path, name: str, session: Any, reason: str | None
) -> Entry:
    """Describe a saved model as an entry that is ready to publish.

    A language model's saved graph also gets the input `FIRST_ROW` here, where possible.
    """
    signature, is_steady = signature_of(session, source.ranked), False
    decoder: Decoder | str = "it is in ORT format"
    if not source.is_ort_format:
        graph = load_graph(folder / name)
        is_steady = trace(graph).unsteady.isdisjoint(graph.outputs)
        decoder = recognise(signature, graph)
    if isinstance(decoder, Decoder):
        more = (
            {FIRST_ROW: Integers("int64", 1)} if not reason and add_first_row(folder / name) else {}
        )
        appends = decoder.appends and not device.is_gpu
        decoder = replace(decoder, integers=decoder.integers | more, appends=appends)
    facts = source.is_random, source.seeded, is_steady, decoder
    return Entry(folder, name, signature, reason, *facts, secrets.token_hex(8))


def signature_of(session: Any, ranked: set[str]) -> Signature:
    """Describe a session's inputs and outputs. `ranked` names those with a declared shape."""

    def spec(arg: Any, optional: bool = False) -> TensorSpec:
        # ORT gives [] both for a scalar and for an unknown rank.
        shape = tuple(None if isinstance(n, int) and n < 0 else n for n in arg.shape)
        known = bool(shape) or arg.name in ranked
        optional = optional or arg.type.startswith("optional")
        return TensorSpec(arg.name, arg.type, shape if known else None, optional)

    defaults = [spec(arg, True) for arg in session.get_overridable_initializers()]
    inputs = [*map(spec, session.get_inputs()), *defaults]
    outputs = dict.fromkeys(map(spec, session.get_outputs()))
    return Signature(tuple(inputs), tuple(outputs), _metadata(session))


def _metadata(session: Any) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(session.get_modelmeta().custom_metadata_map.items()))
