import asyncio
import signal
import threading

import pytest
import trio

import asyncinfer

from .helpers import (
    FOREVER,
    assert_identical,
    chain,
    count,
    counter,
    floats,
    plain,
    python,
    stopped,
    until,
)


def step_until(runtime, condition):
    def frame():
        with runtime.frame():
            return condition()

    until(frame)


def test_a_two_stage_pipeline_moves_on_in_the_first_frame_after_each_result():
    async def pipeline(x):
        threads.add(threading.get_ident())
        return await runtime.infer(await runtime.infer(x))

    threads, interrupt = set(), signal.getsignal(signal.SIGINT)
    with asyncinfer.Runtime(chain(batch=1), fps=60, step_budget_ms=1000) as runtime:
        runtime.wait_ready()
        task = runtime.spawn(pipeline, floats(1, 8))
        for submitted in (1, 2):
            # On a busy machine the job could otherwise end within the mark that submits it.
            with stopped(runtime), runtime.frame():
                assert runtime.statistics().submitted == submitted
            # The gap: the job ends, and trio's helper thread reports it.
            until(
                lambda n=submitted: (
                    runtime.statistics().done == n and runtime._frames.guest._run.ticks
                )
            )
        runtime.begin_frame()
        assert_identical(task.result(), plain(chain(), plain(chain(), floats(1, 8))))
        assert signal.getsignal(signal.SIGINT) is interrupt
    assert threads == {threading.get_ident()}
    assert trio.run(trio.sleep, 0) is None  # The thread is free for trio again.


def test_exceptions_reach_the_host_and_other_coroutines_go_on():
    async def fail():
        await trio.sleep(0)
        raise KeyError("boom")

    with asyncinfer.Runtime() as runtime:
        runtime.spawn(fail)
        sleeper = runtime.spawn(trio.sleep, 0.05)
        with pytest.raises(KeyError, match="boom"):
            step_until(runtime, lambda: False)
        step_until(runtime, sleeper.done)
        assert sleeper.result() is None


def test_a_busy_coroutine_gets_only_its_budget(monkeypatch):
    clock = [0]

    async def spin():
        while True:
            clock[0] += 1
            await trio.sleep(0)

    monkeypatch.setattr("asyncinfer._host.loops.guest.now_ms", lambda: clock[0])
    with asyncinfer.Runtime(step_budget_ms=5) as runtime:
        runtime.spawn(spin)
        with runtime.frame():
            assert clock[0] == 5
        assert clock[0] == 10


def test_cancelling_and_closing_run_clean_up():
    cleaned = []

    async def wait(name):
        try:
            await runtime.infer(count(FOREVER))
        finally:
            cleaned.append(name)

    with asyncinfer.Runtime(counter()) as runtime, asyncinfer.Runtime() as other:
        first, _ = runtime.spawn(wait, "cancelled"), runtime.spawn(wait, "closed")
        step_until(other, other.spawn(trio.sleep, 0.01).done)
        step_until(runtime, lambda: runtime.statistics().submitted == 2)
        first.cancel()
        step_until(runtime, first.done)
        with pytest.raises(asyncinfer.JobCancelled):
            first.result()
    assert cleaned == ["cancelled", "closed"]


@pytest.mark.parametrize("library", [trio, asyncio])
def test_spawn_works_inside_another_event_loop(library):
    async def main():
        async with asyncinfer.Runtime(chain()) as runtime:
            task = runtime.spawn(runtime.infer, floats(1, 8))
            while not task.done():
                with runtime.frame():
                    pass
                await library.sleep(0.005)
            assert_identical(task.result(), await runtime.infer(floats(1, 8)))

    trio.run(main) if library is trio else asyncio.run(main())


def test_step_advances_coroutines_and_marks_no_frame():
    with asyncinfer.Runtime(chain()) as runtime:
        task = runtime.spawn(runtime.infer, floats(1, 8))
        until(lambda: runtime.step() or task.done())
        assert_identical(task.result(), plain(chain(), floats(1, 8)))
        assert (runtime.statistics().frames, runtime.statistics().mode) == (0, "no frames")


def test_after_draw_resumes_within_each_end_mark():
    async def watch():
        while True:
            await runtime.after_draw()
            seen.append(drawn)

    seen = []
    with asyncinfer.Runtime(step_budget_ms=60_000) as runtime:
        runtime.spawn(watch)
        for frame in range(20):
            with runtime.frame():
                runtime.step()
                drawn = frame
            assert seen == list(range(frame + 1))
        with pytest.raises(asyncinfer.UsageError, match="spawned"):
            asyncio.run(runtime.after_draw())


def test_spawn_says_what_is_wrong(monkeypatch):
    with asyncinfer.Runtime() as runtime:
        with pytest.raises(asyncinfer.UsageError, match="takes an async function, but len gave 0"):
            runtime.spawn(len, "")
        task = runtime.spawn(trio.sleep, 0)
        with pytest.raises(asyncinfer.UnfinishedError, match=r"runtime\.step\(\)"):
            task.result()
        with pytest.warns(RuntimeWarning, match="nothing has advanced"):
            runtime.close()
    monkeypatch.setattr("asyncinfer._host.loops.guest._NEGLECT_S", 0)
    with (
        asyncinfer.Runtime() as runtime,
        pytest.warns(RuntimeWarning, match="nothing has") as warned,
    ):
        runtime.spawn(trio.sleep, 0)
        until(lambda: len(warned))


@pytest.mark.needs("trio")
def test_the_first_spawn_leaves_importing_trio_to_another_thread():
    python("""
        import sys, threading, time, asyncinfer
        class Gate:
            def find_spec(self, name, *_):
                if name == "trio._core":
                    assert threading.current_thread() is not threading.main_thread()
                    assert is_open.wait(60)
        async def double(x):
            await runtime.after_draw()
            return 2 * x
        is_open = threading.Event()
        sys.meta_path.insert(0, Gate())
        with asyncinfer.Runtime() as runtime:
            first, cancelled = runtime.spawn(double, 1), runtime.spawn(double, 2)
            cancelled.cancel()
            for _ in range(5):
                with runtime.frame():
                    second = runtime.spawn(double, 3)
            is_open.set()
            while not (second.done() and cancelled.done()):
                with runtime.frame():
                    time.sleep(0.001)
            assert (first.result(), second.result()) == (2, 6)
            try:
                sys.exit(cancelled.result())
            except asyncinfer.JobCancelled:
                pass
    """)


@pytest.mark.needs("trio", "posix")
def test_closing_or_forking_while_trio_is_imported():
    python("""
        import os, asyncinfer
        async def nothing():
            pass
        with asyncinfer.Runtime() as runtime:
            task = runtime.spawn(nothing)
            runtime.step()
            if not (child := os.fork()):
                import signal
                signal.alarm(60)
                import trio
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        assert task.done()
    """)
