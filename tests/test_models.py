"""Whatever an exporter wrote, cut at every node, gives what plain ONNX Runtime gives."""

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest
from onnx import TensorProto, helper

import asyncinfer

from .helpers import (
    assert_identical,
    beside_frames,
    build,
    floats,
    parse,
    plain,
    session,
    until,
    worker,
)

X = floats(2, 4)
W = floats(4, 4)

CONTROL_FLOW = build(
    """g (float[2, 4] x, int64 n, bool c) => (float[2, 4] y) {
        early = Sin(x) a = Cos(early) b = Neg(a)
        looped = Loop(n, "", b) <body = b (int64 i, bool go, float[2, 4] v) => (bool on, float[2, 4] o) {
            on = Identity(go)
            o = If(c) <then_branch = t () => (float[2, 4] p) { p = Add(v, early) },
                       else_branch = e () => (float[2, 4] q) { q = MatMul(v, only_here) }> }>
        y = Tanh(looped) }""",
    only_here=W,
)
FUNCTIONS = build("""g (float[2, 4] x, bool c) => (float[2, 4] y) {
        a = Cos(x)
        b = If(c) <then_branch = t () => (float[2, 4] p) { p = local.Outer(a) },
                   else_branch = e () => (float[2, 4] q) { q = Neg(a) }>
        y = Sin(b) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]> Outer (v) => (r) { t = local.Inner(v) r = Exp(t) }
    <domain: "local", opset_import: ["" : 18]> Inner (v) => (r) { r = Mul(v, v) }""")
DEFAULTED = build(
    "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { a = MatMul(x, w) b = Sin(a) y = MatMul(b, w) }",
    w=W,
)
OPTIONAL = build("""g (float[2, 4] x, optional(float[2, 4]) o) => (float[2, 4] y, bool has) {
    wrapped = Optional(x) a = Sin(x) has = OptionalHasElement(o) b = OptionalGetElement(wrapped) y = Add(a, b) }""")

CASES = {
    **{
        f"loop {n} {c}": (CONTROL_FLOW, {"x": X, "n": np.array(n), "c": np.array(c)})
        for n in (0, 3)
        for c in (True, False)
    },
    "empty scan output": (
        build("""g (float[2, 4] x, int64 n) => (y) {
            a = Sin(x) b = Cos(a)
            y = Loop(n, "") <body = l (int64 i, bool go) => (bool on, float[?, ?] o) { on = Identity(go) o = Neg(b) }> }"""),
        {"x": X, "n": np.array(0)},
    ),
    "nested functions": (FUNCTIONS, {"x": X, "c": np.array(True)}),
    "data-dependent shapes, contrib operator, inner output": (
        build("""g (float[2, 4] x) => (float[?] y, float[2, 4] a) {
            a = com.microsoft.Gelu(x) r = Relu(a) i = NonZero(r) n = Size(i) z = Constant<value_ints = [0]>()
            s = Unsqueeze(n, z) flat = Reshape(i, s) y = Cast<to = 1>(flat) }"""),
        {"x": X},
    ),
    "quantise groups": (
        build(
            """g (float[2, 4] x) => (float[2, 4] y) {
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) v = DequantizeLinear(w, s, z)
            m = MatMul(d, v) r = QuantizeLinear(m, s, z) e = DequantizeLinear(r, s, z) y = Sin(e) }""",
            s=np.array(0.02, np.float32), z=np.array(128, np.uint8), w=(W * 40 + 128).astype(np.uint8),
        ),
        {"x": X},
    ),
    "sequences": (
        build("""g (float[2, 4] x, seq(float[?, ?]) given) => (seq(float[?, ?]) all, float[?, ?] y) {
            parts = SplitToSequence(x) a = Sin(x) more = SequenceInsert(parts, a) all = SequenceInsert(given, a)
            y = ConcatFromSequence<axis = 0>(more) }"""),
        {"x": X, "given": [W, X]},
    ),
    "optional given": (OPTIONAL, {"x": X, "o": X}),
    "optional left out": (OPTIONAL, {"x": X}),
    "strings": (
        build("""g (string[N] text) => (string[N] back, float[N] y) {
            n = Cast<to = 1>(text) y = Neg(n) t = Cast<to = 8>(y) back = StringConcat(t, text) }""", opset=20),
        {"text": np.array(["1.5", "-20"], object)},
    ),
    "maps": (
        build("""g (float[2, 4] x) => (seq(map(int64, float)) y) {
            p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2, 3, 4]>(p) }"""),
        {"x": X},
    ),
    "bool, float16 and bfloat16 at cuts": (
        build("""g (float16[2, 4] x) => (float[2, 4] y, float16[2, 4] h) {
            h = Tanh(x) up = Greater(h, x) b = Cast<to = 16>(h) t = Transpose(b) f = Cast<to = 1>(t)
            s = Sin(f) u = Transpose(s) n = Neg(u) y = Where(up, u, n) }"""),
        {"x": X.astype(np.float16)},
    ),
    "opset 7, with weights listed as inputs": (
        build("g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { a = MatMul(x, w) y = Sin(a) }", opset=7, ir=3, w=W),
        {"x": X},
    ),
    "a default left alone": (DEFAULTED, {"x": X}),
    "a default overridden": (DEFAULTED, {"x": X, "w": -W}),
    "inputs and weights as outputs": (
        build("g (float[2, 4] x, float unused) => (float[2, 4] y, float[2, 4] x, float[4, 4] w) { a = Sin(x) y = Cos(a) }", w=W),
        {"x": X, "unused": np.array(1, np.float32)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_every_cut_gives_the_whole_models_answer(load, name):
    source, feeds = CASES[name]
    model = load(source, slice_ms=0)
    job = model.submit(feeds)
    assert_identical(job.wait(), plain(source, feeds))
    assert model.plan.reason is None
    assert job.timing.slices == len(model.plan.slices) > 1


def test_a_model_of_no_nodes_or_in_ort_format_runs_whole_and_says_why(load, tmp_path):
    constant = load(build("g () => (float[4, 4] y) { y = Neg(w) }", w=W), slice_ms=0)
    assert_identical(constant.submit({}).wait(), -W)
    assert "no nodes" in constant.plan.reason

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    ort.InferenceSession(CASES["quantise groups"][0], options, ["CPUExecutionProvider"])
    model = load(tmp_path / "m.ort", slice_ms=0)
    assert_identical(model.submit(X).wait(), plain(*CASES["quantise groups"]))
    assert "runs whole: it is in ORT format" in str(model.plan)


def test_seeded_random_operators_give_orts_own_sequence(shared_runtime, load):
    source = build(
        "g (float[2, 4] x) => (float[2, 4] y) { r = RandomNormalLike<seed = 3.0>(x) y = Add(r, x) }"
    )
    model, reference = load(source), session(source)
    assert_identical(model.submit(X).wait(), plain(reference, X))
    model.wait_ready()
    for _ in range(2):
        assert_identical(beside_frames(shared_runtime, model, X).result(), plain(reference, X))


@pytest.mark.parametrize("operator", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_unseeded_draws_are_independent_between_nodes_jobs_forms_and_restarts(operator):
    def draw(i):
        sides = (
            f"{side}_branch = b () => ({side}{i}) {{ {side}{i} = {operator}(x) }}"
            for side in ("then", "else")
        )
        return f"If(c) <{', '.join(sides)}>" if i % 2 else f"{operator}(x)"

    layers = "m = ReduceMax(x) c = Cast<to = 9>(m) "
    layers += " ".join(f"n{i} = {draw(i)} s{i + 1} = Add(s{i}, n{i})" for i in range(6))
    outputs = ", ".join(f"n{i}" for i in range(6))
    source = build(f"g (float[4096] x) => ({outputs}, s6) {{ s0 = Neg(x) {layers} }}")
    x, draws = np.full(4096, 0.5, np.float32), []
    with asyncinfer.Runtime(device="cpu", fps=10) as runtime:
        whole, twin, sliced = (runtime.load(source, slice_ms=ms) for ms in (2, 2, 0))
        for restarts in range(2):
            until(lambda restarts=restarts: runtime.statistics().restarts == restarts)
            for model in (whole, twin, sliced):
                for job in (model.submit(x), beside_frames(runtime, model, x), model.submit(x)):
                    draws += list(job.wait().values())[:-1]
            assert job.timing.slices > 6
            worker(runtime).kill()
    likeness = np.corrcoef(draws) - np.eye(len(draws))
    assert np.abs(likeness).max() < 0.2


@pytest.mark.needs("linux")
def test_a_weight_that_the_first_and_last_layer_read_is_held_once(shared_runtime, load):
    text = """g (int64[N] i) => (float[N, 1024] y) {
        a = Gather(table, i) b = Sin(a) j = ArgMax<axis = 1, keepdims = 0>(b) y = Gather(table, j) }"""
    source, rows = build(text, table=floats(16384, 1024)), np.arange(16384)
    process = psutil.Process(worker(shared_runtime).pid)
    before = process.memory_full_info().pss
    model = load(source, slice_ms=0, example=rows[:64])
    for start in range(0, len(rows), 64):  # Every page is touched.
        last = model.submit(rows[start : start + 64]).wait()
    assert_identical(last, plain(source, rows[-64:]))
    assert len(model.plan.slices) == 4
    assert process.memory_full_info().pss - before < 1.3 * 64 * 2**20


def test_external_weights_over_two_gigabytes(load, tmp_path):
    rows, columns = 2**19 + 4096, 1024
    with open(tmp_path / "w.data", "wb") as file:
        file.seek((rows - 1) * columns * 4)  # The rest is a hole.
        file.write(floats(columns).tobytes())
    model = parse("g (int64[1] i) => (float[1, 1024] y) { a = Gather(w, i) y = Neg(a) }")
    weight = model.graph.initializer.add(
        name="w", data_type=TensorProto.FLOAT, dims=[rows, columns]
    )
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    loaded = load(tmp_path / "m.onnx", slice_ms=0)
    assert_identical(loaded.submit([rows - 1]).wait(), -floats(1, columns))
    assert len(loaded.plan.slices) == 2


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_with_random_cuts(shared_runtime, load, seed):
    dice, names, nodes = np.random.default_rng(seed), ["x"], []
    unary = ["Sin", "Relu", "Softmax", "Transpose", "Identity", "Sigmoid", "Abs"]
    for number in range(dice.integers(2, 40)):
        operator = dice.choice([*unary, "Add", "Mul", "MatMul", "Max", "If"])
        inputs = [str(name) for name in dice.choice([*names[-6:], "x", "w"], 2)]
        attributes = {}
        if operator == "If":
            for branch, name in zip(("then_branch", "else_branch"), inputs, strict=True):
                inner = helper.make_node("Cos", [name], [f"{branch}{number}"])
                attributes[branch] = helper.make_graph(
                    [inner], branch, [], [onnx.ValueInfoProto(name=inner.output[0])]
                )
        inputs = ["c"] if operator == "If" else inputs[: 1 if operator in unary else 2]
        names.append(f"t{number}")
        nodes.append(helper.make_node(str(operator), inputs, names[-1:], **attributes))
    model = parse(
        "g (float[N, N] x, bool c) => (float[?, ?] y) { y = Neg(x) }", w=floats(96, 96) / 9
    )
    model.graph.node.extend(nodes)
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in sorted({names[-1], str(dice.choice(names[1:]))})
    )
    source = model.SerializeToString()
    loaded = load(source, slice_ms=float(dice.choice([0, 0.005, 0.02, 0.1])))
    for c in (True, False):
        feeds = {"x": floats(96, 96, seed=seed + c) / 9, "c": np.array(c)}
        for job in (beside_frames(shared_runtime, loaded, feeds), loaded.submit(feeds)):
            assert_identical(job.wait(), plain(source, feeds))
    assert loaded.plan.reason is None
