import numpy as np
import pytest

import asyncinfer

from .helpers import (
    FOREVER,
    RECURRENT,
    assert_balanced,
    assert_identical,
    chain,
    count,
    counter,
    floats,
    plain,
    session,
    stopped,
    until,
)


def test_a_push_replaces_only_an_input_that_has_not_started(shared_runtime, load):
    model = load(counter(), slice_ms=0)
    model.wait_ready()
    stream, slices = model.stream(), shared_runtime.statistics().slices
    assert stream.wants_input
    running = stream.push(count(FOREVER))
    until(lambda: shared_runtime.statistics().slices > slices)
    assert not stream.wants_input
    later = [stream.push(count(n), tag=n) for n in range(100)]
    until(lambda: all(job.done() for job in later[:-1]))
    assert {job.state for job in later[:-1]} == {"dropped"}
    assert running.cancel()
    assert until(stream.poll) is later[-1]
    assert_identical(later[-1].result(), plain(counter(), count(99)))
    assert stream.poll() is None


def test_a_flood_with_no_consumer_holds_bounded_memory(shared_runtime, load):
    model, x = load(chain()), floats(4000, 8)
    stream = model.stream()
    for _ in ("while it loads", "once it has"):
        with stopped(shared_runtime):
            for tag in range(500):
                last = stream.push(x, tag)
                assert shared_runtime.statistics().pending_bytes <= 17 * x.nbytes
        last.wait()
        assert stream.poll().tag == 499
        assert_balanced(shared_runtime)


def test_poll_raises_a_failure_once_and_a_later_success_does_not_hide_it(load):
    stream = load(RECURRENT).stream()
    with pytest.raises(asyncinfer.InferenceError):
        stream.push({"x": floats(2, 4), "h": floats(3, 4)}).wait()
    stream.push({"x": floats(2, 4), "h": floats(2, 4)}, tag="good").wait()
    with pytest.raises(asyncinfer.InferenceError):
        stream.poll()
    assert stream.poll().tag == "good"
    with pytest.raises(asyncinfer.ModelError):
        until(load("missing.onnx").stream().poll)


def test_async_for_ends_when_the_stream_closes(load, run):
    async def main():
        stream, tags = load(chain()).stream(), []
        stream.push(floats(1, 8), tag=0)
        async for job in stream:
            tags.append(job.tag)
            stream.push(floats(1, 8), tag=job.tag + 1) if job.tag < 3 else stream.close()
        assert tags == [0, 1, 2, 3]

    run(main)


@pytest.mark.parametrize("slice_ms", [None, 0])
@pytest.mark.parametrize("rows", [2, 3000])
def test_a_recurrent_stream_equals_the_model_stepped_by_hand(shared_runtime, load, rows, slice_ms):
    stream, by_hand = (
        load(RECURRENT, slice_ms=slice_ms).stream(state={"next": "h"}),
        session(RECURRENT),
    )
    for initial in (floats(rows, 4, seed=99), None, floats(rows, 4, seed=98)):
        jobs = []
        with stopped(shared_runtime):  # The push that brings the state is itself dropped.
            first = {"x": floats(rows, 4)} | ({} if initial is None else {"h": initial})
            jobs += [stream.push(first), stream.push(floats(rows, 4, seed=1))]
        for seed in range(2, 60):
            jobs.append(stream.push(floats(rows, 4, seed=seed)))
            if seed % 5 == 4:
                jobs[-1].wait()
        state = np.zeros((rows, 4), np.float32) if initial is None else initial
        assert jobs[0].state == "dropped"
        for job in (job for job in jobs if job.state != "dropped"):
            step = plain(by_hand, {"x": job.inputs["x"], "h": state})
            assert_identical(job.result(), {"y": step["y"]})
            state = step["next"]
        with pytest.raises(asyncinfer.InputError, match="only the first push"):
            stream.push({"x": floats(rows, 4), "h": state})
        stream.reset()


def test_state_must_name_an_output_and_an_input(load):
    model = load(RECURRENT)
    with pytest.raises(asyncinfer.UsageError, match="'h' is no output"):
        model.stream(state={"h": "next"}).push(floats(1, 4)).wait()
    with pytest.raises(asyncinfer.UsageError, match="'g' is no input"):
        model.stream(state={"next": "g"})
