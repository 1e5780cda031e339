"""Finding which tensors, and which of their shapes, depend on the values in a job's inputs.

A shape is "steady" if it follows from the input shapes alone. The output of NonZero, for example,
is unsteady. Only steady tensors can be split into bands (fixed ranges of rows).
"""

from typing import NamedTuple

from .graph import Graph, reads
from .rules import BLOCKED, ELEMENTWISE, PRODUCTS, ROWWISE, WINDOWED

# The output shapes of these operators follow from their input shapes.
_SHAPED_BY_SHAPES = ELEMENTWISE | PRODUCTS | ROWWISE | WINDOWED | frozenset({
    "Concat", "Transpose", "Gather", "GatherElements", "GatherND", "ScatterND", "Einsum",
    "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization", "LRN",
    "GroupNormalization", "BatchNormalization", "DepthToSpace", "SpaceToDepth", "GridSample",
    "ReorderInput", "ReorderOutput", "Attention", "MultiHeadAttention", "CumSum", "Trilu",
    "EmbedLayerNormalization", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "ArgMax",
    "Flatten", "Identity", "Shape", "Size", "RandomNormalLike", "RandomUniformLike", "LSTM", "GRU",
    "RNN", "ArgMin", "Acos", "Asin", "Atan", "Tan", "Sinh", "Cosh", "Softsign", "Mean", "Mod",
    "Xor", "GreaterOrEqual", "LessOrEqual", "IsInf", "ThresholdedRelu", "Shrink", "Hardmax",
    "CastLike", "Dropout", "ScatterElements", "LpNormalization", "LpPool", "GlobalLpPool",
    "RotaryEmbedding", "GatherBlockQuantized", "BiasSoftmax", "QAttention", "QGemm",
    "QEmbedLayerNormalization", "DynamicQuantizeLSTM", "QLinearAveragePool", "QLinearConcat",
    "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearWhere",
    "ArrayFeatureExtractor", "Binarizer", "Imputer", "LabelEncoder", "LinearClassifier",
    "LinearRegressor", "Normalizer", "OneHotEncoder", "Scaler", "SVMClassifier", "SVMRegressor",
    "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor",
})  # fmt: skip
# The output shapes of these also depend on the values of inputs after the first, such as the target
# shape of a Reshape.
_SHAPED_BY_LATER_INPUTS = frozenset({
    "Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Split", "Tile", "Pad", "Resize",
    "Upsample", "TopK", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2",
    "ReduceProd", "ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare", "OneHot",
    "DFT", "STFT",
})  # fmt: skip

_KNOWN_DOMAINS = "", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.ms.internal.nhwc", BLOCKED


class Dataflow(NamedTuple):
    from_data: set[str]
    """Values that are not just arithmetic on constants and shapes."""
    unsteady: set[str]
    """Values whose shape may differ between two jobs of the same input shapes."""


def trace(graph: Graph) -> Dataflow:
    """Follow the inputs' values through the graph.

    To be safe, an operator that is not listed here is assumed to have output shapes that depend on
    the values of all its inputs.
    """
    from_data, unsteady = set(graph.inputs), set(graph.inputs) & set(graph.constants)
    for node in graph.nodes:
        names = reads(node)
        if node.domain not in _KNOWN_DOMAINS:  # A custom operator may have any name.
            deciding = names
        elif node.op_type in _SHAPED_BY_SHAPES:
            deciding = []
        else:
            deciding = names[1:] if node.op_type in _SHAPED_BY_LATER_INPUTS else names
        if unsteady.intersection(names) or from_data.intersection(deciding):
            unsteady.update(node.output)
            from_data.update(node.output)
        elif node.op_type.startswith("Random") or (
            node.op_type not in ("Shape", "Size") and from_data.intersection(names)
        ):
            from_data.update(node.output)
    return Dataflow(from_data, unsteady)
