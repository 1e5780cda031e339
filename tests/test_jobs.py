import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import onnx
import pytest

import asyncinfer

from .helpers import (
    FOREVER,
    assert_balanced,
    assert_identical,
    build,
    chain,
    count,
    counter,
    echo,
    floats,
    is_gone,
    parse,
    plain,
    python,
    session,
    stopped,
    until,
)


def test_many_tasks_each_get_their_own_answer(run):
    reference, answered = session(chain()), []

    async def main():
        async def ask(number):
            x = floats(1 + number * 37 % 900, 8, seed=number)
            assert_identical(await runtime.infer(x), plain(reference, x))
            answered.append(number)

        async with asyncinfer.Runtime(chain(), max_pending=5) as runtime:
            for _ in ("while it loads", "once it has"):
                async with anyio.create_task_group() as group:
                    for number in range(32):
                        group.start_soon(ask, number)
            assert (runtime.device, runtime.statistics().done) == ("cpu", 64)

    run(main)
    assert len(answered) == 64


@pytest.mark.needs("trio")
def test_one_runtime_serves_several_loops_and_threads_at_once(load):
    model, reference = load(chain()), session(chain())

    def client(number):
        async def main():
            return await model.infer(x)

        x = floats(3, 8, seed=number)
        result = anyio.run(main, backend=("trio", "asyncio")[number % 2]) if number % 3 else None
        assert_identical(model.submit(x).wait() if result is None else result, plain(reference, x))

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(client, range(120)))) == 120


def test_cancelling_the_await_cancels_the_job(run):
    async def main():
        async with asyncinfer.Runtime(counter(), example=count(1)) as runtime:
            await runtime.ready()
            with anyio.move_on_after(0.1) as scope:
                await runtime.infer(count(FOREVER))
            assert scope.cancelled_caught
            assert_identical(await runtime.submit(count(3)), plain(counter(), count(3)))
            assert runtime.statistics().cancelled == 1

    run(main)


def test_a_job_cancelled_in_its_second_slice_starts_no_more():
    with asyncinfer.Runtime(counter(), slice_ms=0) as runtime:
        runtime.wait_ready()
        assert len(runtime.plan.slices) == 10
        a, b = runtime.submit(count(FOREVER)), runtime.submit(count(2))
        until(lambda: runtime.statistics().slices == 1)
        with pytest.raises(asyncinfer.UnfinishedError):
            a.wait(0.1)
        assert a.cancel() and not a.cancel()
        assert_identical(b.wait(), plain(counter(), count(2)))
        assert runtime.statistics().slices == 1 + 10
        with pytest.raises(asyncinfer.JobCancelled):
            a.result()
        assert not b.cancel()


@pytest.mark.parametrize("rows", [2, 5000])
def test_a_result_outlives_later_jobs_and_the_runtime(rows):
    with asyncinfer.Runtime(chain()) as runtime:
        kept = runtime.submit(floats(rows, 8)).wait()[1:]
        for seed in range(1, 51):
            runtime.submit(floats(rows, 8, seed=seed)).wait()[:] = 0
    assert_identical(kept, plain(chain(), floats(rows, 8))[1:])


def test_priorities_and_deadlines(shared_runtime, load, monkeypatch):
    # A callback that stalled would be overtaken by the next.
    monkeypatch.setattr("asyncinfer._host.loops.callbacks.PATIENCE_MS", 60_000)
    # Jobs of a seeded model take turns once their cost is known, and so end as they start.
    seeded = build("g (float[1, 8] x) => (float[1, 8] y) { y = RandomUniformLike<seed = 1.0>(x) }")
    model, order = load(seeded), []
    model.submit(floats(1, 8)).wait()
    with stopped(shared_runtime):
        jobs = [model.submit(floats(1, 8), priority=p, tag=p) for p in (0, -1, 2, np.int64(1))]
        late = model.submit(floats(1, 8), deadline_ms=1e-6)
        timely = model.submit(floats(1, 8), deadline_ms=1e6, tag="timely")
        for job in (*jobs, timely):
            job.add_done_callback(lambda job: order.append(job.tag))
    until(lambda: len(order) == 5)
    assert order == [2, 1, "timely", 0, -1]
    with pytest.raises(asyncinfer.JobDropped, match="deadline"):
        late.result()
    assert_balanced(shared_runtime)


def test_limits_refuse_submit_and_host_calls_go_on_while_the_worker_is_stopped():
    with asyncinfer.Runtime(chain(), max_pending=600, max_pending_bytes=10_000_000) as runtime:
        runtime.wait_ready()
        x = floats(500, 8)  # These travel inside the socket, and overfill it many times.
        with stopped(runtime):
            jobs = [runtime.submit(x) for _ in range(599)]
            with pytest.raises(asyncinfer.LimitError, match="max_pending_bytes=10,000,000"):
                runtime.submit(floats(50_000, 8))
            jobs.append(runtime.submit(x))
            with pytest.raises(asyncinfer.LimitError, match="max_pending=600"):
                runtime.submit(x)
            with runtime.frame(), pytest.raises(asyncinfer.UnfinishedError):
                jobs[0].result()
        expected = plain(chain(), x)
        for job in reversed(jobs):
            assert_identical(job.wait(), expected)
        assert runtime.statistics().pending_bytes == 0


def test_a_callback_may_fail_or_wait(shared_runtime, load, monkeypatch):
    errors, results = [], []
    monkeypatch.setattr("sys.excepthook", lambda kind, *_: errors.append(kind))
    model, x = load(chain()), floats(1, 8)
    with stopped(shared_runtime):
        job = model.submit(x)
        job.add_done_callback(lambda _: sys.exit())
        job.add_done_callback(lambda _: results.append(model.submit(x).wait()))
    assert_identical(until(lambda: results)[0], job.result())
    assert errors == [SystemExit]
    threads = []
    job.add_done_callback(lambda _: threads.append(threading.current_thread()))
    assert threads == [threading.current_thread()]


def test_blocked_callbacks_hold_up_neither_results_nor_other_callbacks_nor_closing():
    gate, called = threading.Event(), []
    with asyncinfer.Runtime(counter()) as runtime:
        runtime.wait_ready()
        with stopped(runtime) as process:
            jobs = [runtime.submit(count(n)) for n in (1, 2, 3, FOREVER, FOREVER)]
            for index, job in enumerate(jobs):
                job.add_done_callback(called.append if index == 2 else lambda _: gate.wait())
        jobs[2].wait()
        until(lambda: called)
        assert jobs[3].cancel()
    assert is_gone(process) and jobs[4].state == "cancelled"
    gate.set()


def test_metadata_is_the_models_own_and_read_only(shared_runtime, load):
    source, pairs = (
        parse("g (float x) => (float y) { y = Neg(x) }"),
        {"names": "{0: 'cät'}", "x": ""},
    )
    onnx.helper.set_model_props(source, pairs)
    for _ in ("optimised", "cached"):
        with stopped(shared_runtime):
            model = load(source.SerializeToString())
            assert model.metadata is None
        model.wait_ready()
        assert model.metadata == pairs
    with pytest.raises(TypeError):
        model.metadata["x"] = "y"


@pytest.mark.parametrize("count", [0, 3, 20_000])
def test_strings_and_sequences_of_any_size_go_there_and_back(load, count):
    strings = load(echo("string[N, 2]"))
    text = "g (seq(float[?]) x) => (seq(float[?]) y) { y = Identity(x) }"
    sequences, texts = (
        load(build(text)),
        np.array([f"é{n}" * (n % 9) for n in range(2 * count)], object),
    )
    arrays = [floats(50_000 if n % 5000 == 1 else n % 7, seed=n) for n in range(max(1, count))]
    for _ in ("while it loads", "once it has"):
        for model, x in ((strings, texts.reshape(-1, 2)), (sequences, arrays)):
            job = model.submit(x)
            kept = job.wait()
            model.submit(x[::-1]).wait()
            assert_identical(kept, x)
            assert_identical(job.inputs["x"], x)


def test_outputs_picks_inner_tensors(load):
    x = floats(2, 8)
    result = load(chain(), outputs=["t0"]).submit(x).wait()
    assert_identical(result, {"t0": -x})
    with pytest.raises(asyncinfer.ModelError, match=r"no tensor 't00'.*'t0'"):
        load(chain(), outputs=["t00"]).wait_ready()


def test_unloading_cancels_one_models_jobs_only(shared_runtime, load):
    endless, other = load(counter()), load(chain())
    endless.wait_ready()
    job = endless.submit(count(FOREVER))
    endless.unload()
    for call in (job.result, lambda: endless.submit(count(1)), endless.stream):
        with pytest.raises(asyncinfer.ClosedError, match="unloaded"):
            call()
    assert_identical(other.submit(floats(1, 8)).wait(), plain(chain(), floats(1, 8)))
    assert endless.status.phase == "unloaded"


def test_waiting_jobs_of_one_shape_run_as_a_batch(shared_runtime, load):
    text = "g (int64[N, L] i) => (float[N, L] y, int64[N, L] j) { y = Gather(table, i) j = Neg(i) }"
    source = build(text, table=floats(100))
    model = load(source, max_batch=8, example=[[1, 2]])
    model.wait_ready()
    lone = model.submit([[5, 6]])
    lone.wait()
    assert lone.timing.batch == 1
    with stopped(shared_runtime):  # The first runs alone, to show that outputs follow the rows.
        jobs = [model.submit([[5, 6]]) for _ in range(3)]
    assert [(job.wait(), job.timing.batch)[1] for job in jobs] == [1, 2, 2]
    requests = [[[n, n + 1]] for n in range(7)] + [[[1, 2, 3]], [[1, 2], [3, 4]], [[7, 8]]]
    with stopped(shared_runtime):
        jobs = [model.submit(request) for request in requests]
        jobs[3].cancel()
    for job, request in zip(jobs, requests, strict=True):
        if job is not jobs[3]:
            assert_identical(job.wait(), plain(source, np.array(request)))
    assert [jobs[i].timing.batch for i in (0, 7, 8, 9)] == [7, 1, 2, 2]

    with stopped(shared_runtime):
        good, bad = model.submit([[1]]), model.submit([[1000]])
    assert_identical(good.wait(), plain(source, np.array([[1]])))
    with pytest.raises(asyncinfer.InferenceError):
        bad.wait()


def test_a_model_that_cannot_batch_is_refused_or_run_singly(shared_runtime, load):
    with pytest.raises(asyncinfer.ModelError, match="dynamic first axis"):
        load(chain(batch=1), max_batch=4).wait_ready()
    model = load(
        build("g (float[N] x) => (float[M] y) { y = Concat<axis = 0>(x, x) }"), max_batch=4
    )
    model.wait_ready()
    with stopped(shared_runtime):
        jobs = [model.submit([n]) for n in range(3)]
    assert [job.wait().tolist() for job in jobs] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    "body",
    [
        "k = Greater(x, zero) f = Flatten<axis = 0>(k) i = NonZero(f) y = Transpose(i)",
        "y = Transpose(x)",
        "t = Transpose(x) y = ReduceMax<axes = [1]>(t)",
        "t = Transpose(x) y = MatMul(x, t)",
    ],
    ids=["detections", "rows last", "no rows", "rows twice"],
)
def test_an_output_that_is_as_long_as_the_batch_by_chance_is_not_shared_out(
    shared_runtime, load, body
):
    source = build(f"g (float[N, L] x) => (y) {{ {body} }}", opset=17, zero=np.float32(0))
    model, requests = load(source, max_batch=2), np.float32([[[1, 0]], [[2, 3]], [[0, 0]]] * 3)
    model.wait_ready()
    with stopped(shared_runtime):
        jobs = [model.submit(request) for request in requests]
    for job, request in zip(jobs, requests, strict=True):
        assert_identical(job.wait(), plain(source, request))


def test_an_input_whose_first_axis_is_not_the_batch_is_not_stacked(shared_runtime, load):
    source = build("""g (float[N, 2] x, float[K, 2] c) => (float[N] y) {
        p = Gemm<transB = 1>(x, c) y = ReduceMax<axes = [1], keepdims = 0>(p) }""", opset=17)  # fmt: skip
    model, requests = load(source, max_batch=8), [{"x": x, "c": c} for x, c in floats(6, 2, 2, 2)]
    model.wait_ready()
    with stopped(shared_runtime):
        jobs = [model.submit(request) for request in requests]
    for job, request in zip(jobs, requests, strict=True):
        assert_identical(job.wait(), plain(source, request))


def test_the_host_is_left_as_it_was(tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain())
    (tmp_path / "onnx.py").write_text("raise SystemExit('the worker was shadowed')")
    (tmp_path / "game.py").write_text("""if True:
        import os, signal, sys
        before = dict(os.environ), [signal.getsignal(s) for s in signal.valid_signals()]
        import asyncinfer
        with asyncinfer.Runtime("m.onnx") as runtime:
            runtime.submit([[0] * 8]).wait()
        assert before == (dict(os.environ), [signal.getsignal(s) for s in signal.valid_signals()])
        print(sorted({"onnx", "onnxruntime", "OpenGL", "trio", "asyncio"} & set(sys.modules)))
    """)
    assert python("game.py", cwd=tmp_path, env={"ORT_DISABLE_TELEMETRY": None}) == "[]\n"


def test_the_public_names():
    assert {name for name in asyncinfer.__all__ if not issubclass(getattr(asyncinfer, name), asyncinfer.Error)} == {
        "Chat", "ChatReply", "Explanation", "Generator", "Held", "Job", "Model", "Picture", "Plan", "Reply", "Runtime", "Slice", "Spawned", "Statistics", "Status", "Stream",
        "TensorSpec", "Timeline", "Timing",
    }  # fmt: skip
    assert asyncinfer.gl.__all__ == ["Capture", "FrameTimer", "Pixels", "Readback", "Upload"]
