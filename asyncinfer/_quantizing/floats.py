"""Loading the float model, preparing it for quantisation, and finding its candidate nodes.

A candidate is a convolution or matrix product whose weights are float32 constants.
"""

from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from onnx import NodeProto, version_converter

from .._devices.device import Cpu, apply, explain
from .._planning.graph import Graph, all_nodes
from .._planning.optimise import signature_of
from .._planning.source import ModelFile
from .._vocabulary.errors import ModelError
from .._vocabulary.messages import Load
from .._vocabulary.settings import DEFAULTS, LEVEL, Settings

CONVOLUTION, PRODUCTS = "Conv", ("MatMul", "Gemm")
_QUANTISED = "Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention"
_FLOAT, _PER_CHANNEL_OPSET = onnx.TensorProto.FLOAT, 13
# An ONNX file is one protobuf message, which cannot exceed 2 GB.
_MOST_BYTES = 2_000_000_000


class FloatModel:
    def __init__(self, path: Path, folder: Path, threads: int) -> None:
        """Load the model at `path`. Temporary files are written to `folder`."""
        self.label, self.folder, self._threads = f"'{path}'", folder, threads
        source = ModelFile(Load(0, str(path), self.label, 0, None, None, DEFAULTS, False))
        if source.is_ort_format or source.nbytes > _MOST_BYTES:
            raise ModelError(f"{self.label} must be in ONNX format, and under 2 GB")
        self.files = [path, *source.files]
        self.original = original = onnx.load_model_from_string(source.graph)
        operators = {node.op_type for node in all_nodes(original)}
        if found := sorted(name for name in operators if any(q in name for q in _QUANTISED)):
            raise ModelError(f"{self.label} is already quantised: it has {found}; use its original")
        try:
            self.session = Cpu({}).session(source.graph, source.folder, threads, raw=True)
            self.path = folder / "float.onnx"
            self.graph = Graph(self._prepared(source))
        except Exception as error:
            raise ModelError(f"cannot load {self.label}: {explain(error)}") from None
        self.signature = signature_of(self.session, source.ranked)
        self.defaults = {spec.name for spec in self.signature.inputs if spec.optional}
        """The inputs that have default values.

        Nodes that read them stay in float, because ORT's tools would turn them into constants.
        """
        self.candidates = {node.name: node for node in self.graph.nodes if self._has_weights(node)}
        if not self.candidates:
            hint = "; export it without keep_initializers_as_inputs"
            raise ModelError(
                f"{self.label} has no convolution or product with constant float32 weights"
                + hint * (len(self.defaults) > 1)
            )

    def open(self, model: onnx.ModelProto | Path) -> Any:
        """Make a CPU session like those that the runtime uses while frames are being drawn."""
        graph = model if isinstance(model, Path) else model.SerializeToString()
        return Cpu({}).session(graph, self.folder, self._threads, raw=True)

    def dress(self, model: onnx.ModelProto) -> None:
        """Restore the original's inputs, outputs and metadata in a model derived from it."""
        original, graph = self.original, model.graph
        taken = {value.name for value in graph.input}
        for field, values in (
            (model.metadata_props, original.metadata_props),
            (graph.input, [value for value in original.graph.input if value.name in taken]),
            (graph.output, original.graph.output),
        ):
            del field[:]
            field.extend(values)
        used = {"", *(node.domain for node in all_nodes(model))}
        for opset in [opset for opset in model.opset_import if opset.domain not in used]:
            model.opset_import.remove(opset)
        model.doc_string, model.domain = original.doc_string, original.domain
        model.model_version, graph.name = original.model_version, original.graph.name

    def _prepared(self, source: ModelFile) -> onnx.ModelProto:
        """Return the model in the state that quantising needs, and save it at `self.path`.

        Constants are folded, and normalisations are merged into the weights before them. Each node
        gets a unique name, because ORT's tools select nodes by name.
        """
        model = onnx.load_model_from_string(source.graph)
        onnx.load_external_data_for_model(model, str(source.folder))
        if model.ir_version < 4:  # Such a model had to list its weights as inputs.
            inputs, model.ir_version = list(Graph(model).inputs.values()), 4
            del model.graph.input[:]
            model.graph.input.extend(inputs)
        if Graph(model).opset < _PER_CHANNEL_OPSET:
            model = version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        options = ort.SessionOptions()
        apply(Settings(((LEVEL, "basic"),)), options)
        options.optimized_model_filepath, options.log_severity_level = str(self.path), 4
        # This optimiser would fuse a MatMul and its bias into a Gemm, which has no dynamically
        # quantised operator of its own.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "MatMulAddFusion"
        )
        Cpu({}).create(model.SerializeToString(), options)
        model = onnx.load(self.path)
        for number, node in enumerate(model.graph.node):
            node.name = f"{node.name or node.op_type}#{number}#"
        onnx.save(model, self.path)
        return model

    def _has_weights(self, node: NodeProto) -> bool:
        graph = self.graph
        if node.op_type not in (CONVOLUTION, *PRODUCTS) or node.input[0] in graph.constants:
            return False
        weights = graph.constants.get(node.input[1])
        is_fixed = isinstance(weights, onnx.TensorProto) and self.defaults.isdisjoint(node.input)
        return bool(is_fixed and weights and weights.data_type == _FLOAT and len(weights.dims) > 1)
