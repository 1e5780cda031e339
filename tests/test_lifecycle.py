"""Whatever happens to worker or host, every job ends once and nothing is left behind."""

import asyncio
import gc
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import asyncinfer
from asyncinfer._scheduling.cpu import RESERVED_RUNS
from asyncinfer._transport import children

from .helpers import (
    FOREVER,
    RECURRENT,
    assert_balanced,
    assert_identical,
    build,
    chain,
    count,
    counter,
    floats,
    is_gone,
    plain,
    python,
    stopped,
    until,
    worker,
)

X = floats(2, 8)
KILLED = "signal 9.*memory" if os.name == "posix" else "exited with status"


def test_a_host_that_is_killed_takes_its_worker_and_planner_along(tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain(200))
    command = sys.executable, "-c", HOST, tmp_path / "m.onnx", tmp_path, "SIGKILL", "0"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as host:
        try:
            family = until(lambda: len(c := psutil.Process(host.pid).children(True)) > 1 and c)
        finally:
            host.kill()
    until(lambda: all(map(is_gone, family)))


def test_a_killed_worker_fails_its_jobs_and_restarts_from_the_cache(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(counter())
    with asyncinfer.Runtime(path, max_restarts=2) as runtime:
        runtime.wait_ready()
        path.unlink()
        for restarts in (1, 2):
            jobs = [runtime.submit(count(FOREVER)) for _ in range(3)]
            worker(runtime).kill()
            for job in jobs:
                with pytest.raises(asyncinfer.WorkerError, match=KILLED):
                    job.wait()
            assert_identical(runtime.submit(count(2)).wait(), plain(counter(), count(2)))
            assert runtime.statistics().restarts == restarts
        job = runtime.submit(count(FOREVER))
        os.kill(worker(runtime).pid, signal.SIGSEGV)
        for call in (job.wait, lambda: runtime.submit(count(1)), lambda: runtime.load(chain())):
            with pytest.raises(asyncinfer.WorkerError, match=r"(signal|status) 11.*max_restarts=2"):
                call()
        assert_balanced(runtime)


def test_a_worker_whose_socket_outlives_it_is_not_taken_for_hung(monkeypatch):
    def start_and_keep_socket(module, sock, log):
        stack.enter_context(sock.dup())
        return start(module, sock, log)

    start = children.start
    monkeypatch.setattr(children, "start", start_and_keep_socket)
    with ExitStack() as stack, asyncinfer.Runtime(counter()) as runtime:
        runtime.wait_ready()
        job = runtime.submit(count(FOREVER))
        worker(runtime).kill()
        with pytest.raises(asyncinfer.WorkerError, match=KILLED):
            job.wait()
        assert_identical(runtime.submit(count(2)).wait(), plain(counter(), count(2)))


def test_an_answer_outlives_its_worker_while_the_loop_is_too_busy_to_read_it():
    async def ask(number):
        time.sleep(0.04)
        if number == 1:
            until(lambda: runtime.statistics().slices >= 3)
        if number == 12:
            worker(runtime).kill()
        return await runtime.infer(X)

    async def main():
        await runtime.infer(X)
        return await asyncio.gather(*map(ask, range(36)), return_exceptions=True)

    with asyncinfer.Runtime(chain(batch=2)) as runtime:
        runtime.submit(X).wait()
        assert_identical(asyncio.run(main())[0], plain(chain(), X))


def impatient_runtime(source):
    """It finds the model in the cache, since a planner may need longer than that to start."""
    with asyncinfer.Runtime(source) as runtime:
        runtime.wait_ready()
    return asyncinfer.Runtime(source, hang_timeout_s=3)


def test_a_stopped_worker_is_replaced():
    with impatient_runtime(chain()) as runtime:
        runtime.submit(X).wait()
        with stopped(runtime) as process:
            with pytest.raises(asyncinfer.WorkerError, match="no sign of life for 3 s"):
                runtime.submit(X).wait()
            assert is_gone(process)
        assert_identical(runtime.submit(X).wait(), plain(chain(), X))


def test_a_long_job_is_not_a_hang():
    with impatient_runtime(counter()) as runtime:
        runtime.wait_ready()
        with pytest.raises(asyncinfer.UnfinishedError):
            runtime.submit(count(FOREVER)).wait(5)


def test_a_planner_that_gets_little_of_a_core_is_not_taken_for_stuck(patch_children, tmp_path):
    """As on a crowded machine, or with the model on a slow disk."""
    patch_children(
        "_worker",
        """
        from asyncinfer._worker.planner_process import PlannerClient as Client
        start = Client.__init__
        Client.__init__ = lambda s, config, *a: start(s, config._replace(hang_timeout_s=3), *a)
        """,
    )
    patch_children(
        "_planning",
        """
        import time
        import asyncinfer._planning.optimise as module
        def crawl(*arguments, optimise=module.optimise, **options):
            for _ in range(16):
                time.sleep(0.5)
                until_s = time.thread_time() + 0.01
                while time.thread_time() < until_s:
                    pass
            return optimise(*arguments, **options)
        module.optimise = crawl
        """,
    )
    with asyncinfer.Runtime(chain(), cache_dir=tmp_path) as runtime:
        assert_identical(runtime.submit(X).wait(), plain(chain(), X))


def test_running_out_of_memory_fails_only_that_job(load):
    model = load(build("g (int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }"))
    with pytest.raises(asyncinfer.InferenceError, match=r"(?i)alloc|memory"):
        model.submit([1 << 50]).wait()
    assert model.submit([2]).wait().tolist() == [0, 0]


def test_lost_state_is_reported_until_reset():
    with asyncinfer.Runtime(RECURRENT) as runtime:
        stream, x = runtime.stream(state={"next": "h"}), floats(1, 4)
        first = stream.push(x).wait()
        stream.poll()
        worker(runtime).kill()
        until(lambda: runtime.statistics().restarts)
        for call in (lambda: stream.push(x), stream.poll):
            with pytest.raises(asyncinfer.StateLostError, match="reset"):
                call()
        stream.reset()
        assert_identical(stream.push(x).wait(), first)


def test_closing_from_many_threads_and_from_a_callback():
    runtime = asyncinfer.Runtime(counter())
    quick = runtime.submit(count(1))
    endless, process = runtime.submit(count(FOREVER)), worker(runtime)
    quick.add_done_callback(lambda _: runtime.close())
    with pytest.raises(asyncinfer.ClosedError):
        endless.wait()
    threads = [threading.Thread(target=runtime.close) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert is_gone(process) and endless.state == "cancelled"
    with runtime.frame(), pytest.raises(asyncinfer.ClosedError):
        runtime.submit(floats(9000))


def test_closing_does_not_wait_for_a_stopped_worker():
    with asyncinfer.Runtime(chain()) as runtime, stopped(runtime) as process:
        runtime.close()
        assert is_gone(process)


HOST = """
import os, signal, sys, threading, time, numpy as np, asyncinfer
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
runtime = asyncinfer.Runtime(open(sys.argv[1], "rb").read(), cache_dir=sys.argv[2], slice_ms=0)
stream, until = runtime.stream(), time.monotonic() + float(sys.argv[4])
print(flush=True)
while time.monotonic() < until or sys.argv[3].startswith("SIG"):
    with runtime.frame():
        stream.push(np.ones((2000, 8), "f"))
        stream.poll()
    time.sleep(0.002)
{"close": runtime.close, "exit": sys.exit, "_exit": lambda: os._exit(0)}[sys.argv[3]]()
"""


@pytest.mark.parametrize("ending", ["close", "exit", "_exit", "SIGINT", "SIGKILL"])
@pytest.mark.needs("posix")
def test_a_host_that_ends_at_any_moment_leaves_nothing(tmp_path, ending):
    (tmp_path / "m.onnx").write_bytes(chain())
    (scratch := tmp_path / "tmp").mkdir()
    with asyncinfer.Runtime(chain(), cache_dir=tmp_path / "warm", slice_ms=0) as runtime:
        runtime.submit(floats(2000, 8)).wait()
    dice = random.Random(ending)
    for attempt in range(10):
        delay_s, cache = dice.random() ** 3 * 1.6, tmp_path / ("warm", "cold")[attempt % 2]
        host = subprocess.Popen(
            [sys.executable, "-c", HOST, tmp_path / "m.onnx", cache, ending, str(delay_s)],
            env=os.environ | {"TMPDIR": str(scratch)},
            stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0,
        )  # fmt: skip
        host.stdout.readline()
        if ending.startswith("SIG"):
            time.sleep(delay_s)
            os.killpg(host.pid, getattr(signal, ending))
        tracebacks = int(ending == "SIGINT")
        try:
            errors = host.communicate(timeout=60)[1]
        except subprocess.TimeoutExpired as stuck:
            # Python prints and drops a Ctrl-C that lands in a finaliser. A user presses it again.
            os.killpg(host.pid, signal.SIGINT)
            assert re.search(rb"(?s)Exception ignored.*KeyboardInterrupt", stuck.stderr or b"")
            errors, tracebacks = host.communicate(timeout=60)[1], 2
        assert errors.count("Traceback") == tracebacks, errors
        until(
            lambda: (
                not [
                    p
                    for p in psutil.process_iter(["environ"])
                    if (p.info["environ"] or {}).get("TMPDIR") == str(scratch)
                ]
            )
        )
        assert not list(scratch.iterdir()) and not list(cache.glob("*/staging-*"))


@pytest.mark.needs("posix")
def test_a_forked_child_is_refused_and_the_parent_goes_on(tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain())
    script = """
        import os, sys, numpy as np, asyncinfer
        x = np.ones((5000, 8), "f")
        runtime = asyncinfer.Runtime(sys.argv[1])
        result, pending = runtime.submit(x).wait(), runtime.submit(x)
        expected, (gate, opener) = result.copy(), os.pipe()
        if not os.fork():
            for call in (lambda: runtime.submit(x), runtime.begin_frame, runtime.wait_ready):
                try:
                    call()
                except asyncinfer.UsageError as error:
                    print("forked" in str(error))
            runtime.close()
            os.read(gate, 1)
            print(np.array_equal(result, expected))
            sys.exit()
        del result
        for _ in range(5):
            runtime.submit(-x).wait()
        os.write(opener, b"!")
        os.wait()
        print(np.array_equal(runtime.submit(x).wait(), expected))
    """
    assert python(script, tmp_path / "m.onnx").split() == ["True"] * 5


@pytest.mark.needs("posix")
def test_memory_that_was_in_use_at_a_fork_is_freed_once_the_child_has_gone(tmp_path):
    (tmp_path / "m.onnx").write_bytes(chain())
    script = """
        import os, sys, time, numpy as np, psutil, asyncinfer
        with asyncinfer.Runtime(sys.argv[1]) as runtime:
            x, me = np.ones((250_000, 8), "f"), psutil.Process()
            for round in range(40):
                (job := runtime.submit(x)).wait().sum()
                if not os.fork():
                    os._exit(0)
                os.wait()
                print(me.memory_info().rss >> 20, me.num_fds())
    """
    megabytes, descriptors = np.loadtxt(python(script, tmp_path / "m.onnx").splitlines()).T
    assert megabytes[-1] < megabytes[10] + 60 and descriptors[-1] <= descriptors[10] + 3


def test_a_runtime_that_is_dropped_ends_with_a_warning_once_nothing_can_use_it():
    runtime = asyncinfer.Runtime(chain())
    stream, process = runtime.stream(), worker(runtime)
    del runtime
    assert_identical((job := stream.push(X)).wait(), plain(chain(), X))
    with pytest.warns(ResourceWarning, match="never closed"):
        del stream
        until(lambda: is_gone(process))
    assert_identical(job.result(), plain(chain(), X))
    with pytest.warns(ResourceWarning, match="never closed") as warned:
        assert_identical(asyncinfer.Runtime(chain()).submit(X).wait(), plain(chain(), X))
        until(lambda: len(warned))


def footprint(process):
    gc.collect()
    descriptors = process.num_fds() if os.name == "posix" else process.num_handles()
    return process.num_threads(), descriptors, process.memory_info().rss / 2**20


def assert_flat(before, process, more_threads=0):
    """It waits, since a planner or a thread may still be on its way out."""
    most = np.add(before, (more_threads, 0, 8))
    with suppress(AssertionError):
        until(lambda: all(footprint(process) <= most))
    assert all((now := footprint(process)) <= most), (
        f"threads, descriptors and MB went from {before} to {now}"
    )


def test_twenty_runtimes_leave_nothing(run):
    async def use():
        async with asyncinfer.Runtime(chain(batch=5000)) as runtime:
            await runtime.infer(floats(5000, 8))
        runtime.close()

    run(use)
    before = footprint(psutil.Process())
    for _ in range(20):
        run(use)
    assert_flat(before, psutil.Process())


@pytest.mark.needs("posix")
def test_a_hundred_thousand_jobs_leave_nothing():
    def burst():
        for job in [runtime.submit(large if n % 100 == 0 else X) for n in range(1000)]:
            job.wait()

    large = floats(1000, 8)
    with asyncinfer.Runtime(chain(), example=large) as runtime:
        runtime.wait_ready()
        burst()
        host_before, worker_before = footprint(psutil.Process()), footprint(worker(runtime))
        for _ in range(100):
            burst()
        assert_flat(host_before, psutil.Process())
        # Each of the CPU's three lanes starts a thread when it first needs one more, and when
        # that is depends on what else the machine is doing.
        lane_threads = 3 * (os.cpu_count() + RESERVED_RUNS)
        assert_flat(worker_before, worker(runtime), more_threads=lane_threads)
        assert runtime.statistics().done == 101_000


@pytest.mark.needs("linux")
def test_an_idle_runtime_is_still_and_opens_no_port():
    with asyncinfer.Runtime(chain(batch=2)) as runtime:
        runtime.wait_ready()
        runtime.submit(X).wait()
        process = worker(runtime)
        assert not [c for p in (process, *process.children()) for c in p.net_connections("inet")]
        until(lambda: not process.children())

        def switches():
            return sum(sum(psutil.Process(t.id).num_ctx_switches()) for t in process.threads())

        def wakings_a_second():
            before, began_s = switches(), time.monotonic()
            time.sleep(1)
            return (switches() - before) / (time.monotonic() - began_s)

        until(lambda: wakings_a_second() < 100)  # A planner may yet start, and finish.


def test_jobs_finish_with_every_core_taken_and_frames_running():
    command = sys.executable, "-c", "while 1: pass"
    hogs = [subprocess.Popen(command) for _ in range(os.cpu_count())]
    try:
        with asyncinfer.Runtime(chain(8, 256, 256), slice_ms=0) as runtime:
            runtime.wait_ready()
            jobs = [runtime.submit(floats(256, 256)) for _ in range(5)]

            def frame():
                with runtime.frame():
                    time.sleep(0.01)
                    return jobs[-1].done()

            until(frame, 200)
            assert_identical(jobs[-1].result(), plain(chain(8, 256, 256), floats(256, 256)))
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


@pytest.mark.needs("namespaces")
def test_all_of_this_as_the_other_kind_of_user(tmp_path):
    """Only root may raise a priority again, or write to a folder that is read-only."""
    user = ("--map-user=1000", "--map-group=1000") if os.geteuid() == 0 else ("--map-root-user",)
    others = "not other_kind and not tiny_dev_shm"
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"
    python("-m", "pytest", *options, "-k", others, __file__, prefix=("unshare", *user))


@pytest.mark.needs("namespaces")
def test_a_full_or_read_only_cache_and_a_tiny_dev_shm(tmp_path):
    (tmp_path / "m.onnx").write_bytes(source := chain(width=512))
    (tmp_path / "full").mkdir()
    script = """
        import sys, numpy as np, asyncinfer
        for cache in sys.argv[2:]:
            with asyncinfer.Runtime(sys.argv[1], cache_dir=cache, example=np.ones((1, 512)), slice_ms=0) as runtime:
                print(float(runtime.submit(np.ones((40000, 512), "f")).wait()[-1, 0]))
    """
    mounts = 'mount -t tmpfs -o size=1m none "$0" && mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", mounts, str(tmp_path / "full")
    printed = python(script, tmp_path / "m.onnx", tmp_path / "full", "/proc/nowhere", prefix=prefix)
    assert [float(line) for line in printed.split()] == [
        plain(source, floats(40000, 512) * 0 + 1)[-1, 0]
    ] * 2
