"""Nodes computed in bands give the same bits. Costs are dictated, so that what splits is certain."""

import numpy as np
import onnx
import pytest

from asyncinfer._bench.network import detector
from asyncinfer._devices import open_device
from asyncinfer._devices.program import run_slice
from asyncinfer._devices.stage import to_host
from asyncinfer._planning import splitting
from asyncinfer._planning.cutting import choose_cuts, cut
from asyncinfer._planning.graph import Graph
from asyncinfer._planning.survey import Bench, survey

from .helpers import assert_identical, build, floats, plain, sliced


def split_and_run(source, x, folder):
    """Split every node that can be, then run the result. Gives it, and the operators left whole."""
    bench = Bench(open_device("cpu", {}), folder, 2)
    bench.device.save(source, folder, folder / "m.onnx", optimise=True)
    graph = Graph(onnx.load(folder / "m.onnx", load_external_data=False))
    facts = survey(graph, {"x": x}, bench, lambda _: None)
    facts.costs_ms = [2.0] * len(graph.nodes)
    result = splitting.split(graph, facts, 1.0, bench, lambda _: None)
    if result is None:
        return None, [node.op_type for node in graph.nodes]
    banded, values = survey(result.graph, {"x": x}, bench, lambda _: None), {"x": x}
    for part, model in zip(
        *cut(result.graph, banded, 0.05, result.pieces, on_gpu=False), strict=True
    ):
        run_slice(bench.stage(model), part, values, lambda _, dtype, shape: np.empty(shape, dtype))
    return to_host(values["y"]), [
        n.op_type for n in graph.nodes if any(n is m for m in result.graph.nodes)
    ]


def model(shape, body, **options):
    return build(f"g (float{list(shape)} x) => (y) {{ {body} }}", **options), floats(*shape)


IMAGE = 1, 32, 37, 29
K = floats(32, 32, 3, 3)
CASES = {
    "padded": model(IMAGE, "y = Conv<pads = [1, 1, 1, 1]>(x, k)", k=K),
    "lopsided, strided, dilated": model(IMAGE, "y = Conv<pads = [2, 0, 1, 3], strides = [2, 1], dilations = [2, 1]>(x, k)", k=K),
    "same upper": model(IMAGE, 'y = Conv<auto_pad = "SAME_UPPER", strides = [3, 2]>(x, k)', k=K),
    "same lower": model(IMAGE, 'y = Conv<auto_pad = "SAME_LOWER", strides = [3, 2]>(x, k)', k=K),
    "depthwise": model(IMAGE, "y = Conv<group = 32, pads = [2, 2, 2, 2]>(x, k)", k=floats(32, 1, 5, 5)),
    "three colours, two images": model((2, 3, 40, 40), "y = Conv(x, k)", k=floats(20, 3, 3, 3)),
    "one dimension": model((1, 8, 999), "y = Conv<pads = [6, 6], dilations = [2]>(x, k)", k=floats(8, 8, 7)),
    "residual": model(IMAGE, "a = Conv<pads = [1, 1, 1, 1]>(x, k) b = Conv<pads = [1, 1, 1, 1]>(a, k) c = Add(a, b) y = Relu(c)", k=K),
    "max pool": model(IMAGE, "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)"),
    "average pool": model((1, 5, 38, 29), "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)"),
    "old opset": model(IMAGE, "y = Conv(x, k)", k=K, opset=9),
    "matmul": model((2, 130, 48), "y = MatMul(x, w)", w=floats(48, 70)),
    "gemm": model((130, 48), "y = Gemm<transB = 1>(x, w, c)", w=floats(70, 48), c=floats(130, 70)),
    "one row, wide weights": model((1, 64), "y = MatMul(x, w)", w=floats(64, 1000)),
    "few rows, turned weights": model((3, 64), "y = Gemm<transB = 1>(x, w, c)", w=floats(1000, 64), c=floats(1000)),
    "broadcast": model((64, 3, 48), "a = Mul(x, s) b = Softmax(a) y = Transpose<perm = [1, 0, 2]>(b)", s=floats(64, 1, 1)),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_bands_give_the_same_bits(name, tmp_path):
    actual, left_whole = split_and_run(*CASES[name], tmp_path)
    assert left_whole == []
    assert_identical(actual, plain(*CASES[name]))


def test_a_rewrite_that_changes_the_answer_is_not_kept(tmp_path, monkeypatch):
    assert split_and_run(*CASES["padded"], tmp_path)[1] == []
    real = splitting._probe_block
    monkeypatch.setattr(splitting, "_probe_block", lambda *arguments: real(*arguments) * 2)
    assert "Conv" in split_and_run(*CASES["padded"], tmp_path)[1]


def test_shapes_that_depend_on_data_are_not_split(tmp_path):
    case = model((64, 64), "r = Relu(x) i = NonZero(r) f = Cast<to = 1>(i) y = Sin(f)")
    assert split_and_run(*case, tmp_path)[1] == ["NonZero", "Cast", "Sin"]


def test_cuts_prefer_few_live_bytes_and_never_leave_a_crumb():
    legal = [True] * 11
    assert choose_cuts([0.25] * 10, [0] * 11, legal, 1) == [0, 4, 8, 10]
    assert choose_cuts([0.25] * 10, [9, 9, 9, 1, 9, 9, 1, 9, 9, 9, 9], legal, 1) == [0, 3, 6, 10]
    assert choose_cuts([0.01, 5, 0.5, 5, 0.01], [0] * 6, legal, 1) == [0, 2, 3, 5]
    assert choose_cuts([1, 1, 1], [0] * 4, [True, False, True, True], 0) == [0, 2, 3]


def test_the_detector_in_bands_from_the_cache(shared_runtime, load):
    source, x = detector(320, 256), floats(1, 3, 256, 320)
    expected = plain(source, x)
    for _ in ("planned", "cached"):
        loaded = load(source, slice_ms=0.1)
        loaded.wait_ready()
        assert loaded.plan.split_nodes > 20
        assert any(part.pieces for part in loaded.plan.slices)
        assert_identical(sliced(shared_runtime, loaded, x).result(), expected)


def test_column_blocks_are_saved_once(tmp_path):
    for _ in range(2):
        actual, _ = split_and_run(*CASES["one row, wide weights"], tmp_path)
        assert_identical(actual, plain(*CASES["one row, wide weights"]))
    assert len(list(tmp_path.glob("*.weights"))) == 2 + 1  # The model twice, and its blocks.


def test_a_black_example_does_not_pass_a_slice_as_safe_on_fewer_threads(load):
    source = build(
        "g (float[1, 30, 8, 8] x) => (y) { y = Conv<pads = [1, 1, 1, 1]>(x, k) }",
        k=floats(30, 30, 3, 3),
    )
    verdicts = []
    for slice_ms, example in ((3, floats(1, 30, 8, 8)), (4, np.zeros((1, 30, 8, 8), np.float32))):
        loaded = load(source, slice_ms=slice_ms, example=example)
        loaded.wait_ready()
        verdicts.append(loaded.plan.slices[0].narrow_cost_ms is None)
    assert verdicts[0] == verdicts[1]
