import array
import collections
import math

import numpy as np
import pytest

import asyncinfer

from .helpers import assert_identical, build, chain, echo, floats, plain

TYPED = build("""g (float[N] f, int32[N] i, bool[N] b) => (float[N] g, int32[N] j, bool[N] c) {
    g = Neg(f) j = Neg(i) c = Not(b) }""")
GOOD = {"f": np.ones(1, np.float32), "i": np.ones(1, np.int32), "b": np.ones(1, bool)}


@pytest.fixture(params=["early", "late"])
def answer(request, load):
    """Inputs take another road before the model has been read."""

    def answer(source, inputs):
        model = load(source)
        if request.param == "late":
            model.wait_ready()
        return model.submit(inputs).wait()

    return answer


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize("rows", [8, 2000])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.T.copy().T,
        lambda x: x[::-1, ::-1],
        lambda x: x[::2],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x[:0],
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        np.asfortranarray,
        np.ndarray.tolist,
        np.ma.array,
        memoryview,
        lambda x: [array.array("f", row) for row in x],
        lambda x: collections.deque(map(memoryview, x)),
        read_only,
    ],
)
def test_any_arrangement_gives_the_result_of_a_contiguous_copy(answer, arrange, rows):
    x = arrange(floats(rows, 8))
    assert_identical(answer(chain(), x), plain(chain(), np.ascontiguousarray(x, np.float32)))


def test_casts_that_keep_the_meaning_are_made(answer):
    result = answer(TYPED, {"b": [0, 1], "f": [1, 2], "i": np.array([2**31 - 1, -5])})
    assert [value.tolist() for value in result.values()] == [
        [-1, -2],
        [1 - 2**31, 5],
        [True, False],
    ]
    scalar = build("g (float x) => (float y) { s = Sin(x) y = Neg(s) }")
    for x in (floats(), floats(1), floats(2, 3)):  # ORT takes any shape for a declared [].
        assert_identical(answer(scalar, x), plain(scalar, x))
    assert answer(build("g (float x) => (float y) { y = Neg(x) }"), 2.5) == -2.5


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("i", np.array([1.0]), "'i' is float64, but the model takes int32"),
        ("i", np.array([2**31]), "'i' is int64, but the model takes int32.*do not all fit"),
        ("f", np.array([255], np.uint8), "'f' is uint8, but the model takes float32.*/ 255"),
        ("f", np.array([1e300]), "'f' is float64, but the model takes float32.*overflow"),
        ("f", np.array([1j]), "'f' is complex128"),
        ("b", np.array([2]), "'b' is int64, but the model takes bool"),
        ("f", "text", "'f' is str"),
        ("f", None, "'f' is NoneType"),
        ("f", [[1], [2, 3]], "cannot be made from list"),
        ("f", np.ones((1, 1), np.float32), r"shape \(1, 1\), but the model takes \('N',\)"),
        ("z", 1, "unknown input 'z'.*takes 'f' float32"),
    ],
)
def test_bad_input_is_named(answer, name, value, words):
    with pytest.raises(asyncinfer.InputError, match=words):
        answer(TYPED, GOOD | {name: value})


def test_the_next_job_works_after_each_kind_of_bad_one(load):
    model = load(
        build("g (float[1,3,8,6] a, int64[1] b) => (float[?,?,?,?] y) { y = Gather(a, b) }")
    )
    good = {"a": floats(1, 3, 8, 6), "b": [0]}
    for inputs, error, words in [
        ({"a": good["a"]}, asyncinfer.InputError, "missing input 'b'"),
        (good["a"], asyncinfer.InputError, "give a dict"),
        (good | {"a": floats(3, 8, 6)}, asyncinfer.InputError, r"array\[None\]"),
        (good | {"a": floats(1, 8, 6, 3)}, asyncinfer.InputError, "channels-last"),
        (good | {"b": [7]}, asyncinfer.InferenceError, "out of data bounds"),
    ]:
        with pytest.raises(error, match=words):
            model.submit(inputs).wait()
        assert_identical(model.submit(good).wait(), good["a"])


@pytest.mark.parametrize("rows", [1, 2000])
@pytest.mark.parametrize("early", [True, False])
def test_the_caller_may_overwrite_its_array_at_once(load, rows, early):
    model, x = load(chain()), floats(rows, 8)
    if not early:
        model.wait_ready()
    job = model.submit(x)
    x[:] = 0
    assert_identical(job.wait(), plain(chain(), floats(rows, 8)))
    assert_identical(job.inputs["x"], floats(rows, 8))
    assert not job.inputs["x"].flags.writeable


def test_odd_strings_and_maps_harm_only_their_own_job(answer):
    with pytest.raises(asyncinfer.InputError, match="not UTF-8"):
        answer(build("g (string[1] x) => (string[1] y) { y = Identity(x) }"), np.array([b"\xff"]))
    source = build("""g (map(string, float) x) => (y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }""")
    counts = collections.defaultdict(lambda: 0.0, b=np.float32(2))
    assert answer(source, counts).tolist() == [[0, 2]]


def test_a_tensor_past_the_limit_is_refused_without_being_copied(load):
    with pytest.raises(asyncinfer.LimitError, match="limit is 4,294,967,296"):
        load(chain()).submit(np.broadcast_to(np.float32(0), (1 << 40, 8)))


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 0}, {"budget_ms": float("nan")}, {"threads": 1.5}, {"max_pending": "9"},
        {"device": "cuda:x"}, {"slice_ms": 1}, {"provider_options": {"a": 1}},
        {"model": 5}, {"model": "m", "slice_ms": -1}, {"model": "m", "outputs": []},
        {"cache_dir": 5}, {"cache_dir": "a\0"}, {"device": "cuda", "provider_options": "a=b"},
        {"model": "m", "outputs": 5}, {"max_restarts": 0.5}, {"timeline": "t.json"}, {"fps": 10**400},
    ],
)  # fmt: skip
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(asyncinfer.UsageError):
        asyncinfer.Runtime(**options)


def test_other_calls_name_a_wrong_option_too(load):
    model, x = load(chain()), floats(1, 8)
    job = model.submit(x)
    for call in (
        lambda: model.stream(state=["y"]),
        lambda: model.stream(deadline_ms=-1),
        lambda: model.stream(keep="last"),
        lambda: model.submit(x, priority=1 << 80),
        lambda: model.wait_ready("1"),
        lambda: job.wait(math.nan),
        lambda: job.add_done_callback(None),
    ):
        with pytest.raises(asyncinfer.UsageError, match="must be"):
            call()
    assert model.wait_ready(math.inf) and model.submit(x).wait(1e300).shape == (1, 8)


@pytest.mark.parametrize(
    "value",
    [[floats(200_000)] * 2, ["a" * 2000] * 1000, np.array(["a" * 2000] * 1000, object), [[0.5] * 1000] * 300],
    ids=["sequence", "strings", "array of strings", "lists"],
)  # fmt: skip
def test_every_kind_of_input_counts_towards_the_limit_on_bytes(value):
    with asyncinfer.Runtime(echo("float"), max_pending_bytes=1 << 20) as runtime:
        for call in (runtime.submit, runtime.stream().push):
            with pytest.raises(asyncinfer.LimitError, match="max_pending_bytes"):
                call({"x": value})
