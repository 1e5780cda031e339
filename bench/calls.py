"""Times each public call, under trio, asyncio and a plain loop, on tiny, usual and tenfold inputs."""

import asyncio
import collections
import multiprocessing
import tempfile
import time

import numpy as np
import trio
from common import heading, inputs, layers, model, plain, row, take_turns, timed_ms

import asyncinfer


def under(library, call, repeats):
    async def main():
        await call()
        began = time.perf_counter()
        for _ in range(repeats):
            await call()
        return (time.perf_counter() - began) * 1000 / repeats

    return lambda: trio.run(main) if library is trio else asyncio.run(main())


def versus(theirs, ours):
    ms, ratios = take_turns(15, theirs=theirs, ours=ours)
    return f"{ms['ours']:.3g} ms, {ratios['ours']:.2f}x"


def awaiting(name, feeds, label):
    def looping(call):
        return lambda: timed_ms(lambda: [call() for _ in range(repeats)]) / repeats

    session = plain(name)
    with asyncinfer.Runtime(model(name), example=feeds) as runtime:
        runtime.wait_ready()
        time.sleep(1.5)
        repeats = int(np.clip(100 / runtime.plan.whole_ms, 2, 500))
        row(
            label,
            versus(
                under(trio, lambda: trio.to_thread.run_sync(session.run, None, feeds), repeats),
                under(trio, lambda: runtime.infer(feeds), repeats),
            ),
            versus(
                under(asyncio, lambda: asyncio.to_thread(session.run, None, feeds), repeats),
                under(asyncio, lambda: runtime.infer(feeds), repeats),
            ),
            versus(
                looping(lambda: session.run(None, feeds)),
                looping(lambda: runtime.submit(feeds).wait()),
            ),
        )


def host_calls(source, x):
    """From the constructor, through a cold load, to the last result, in a 60 Hz loop."""
    times, results = collections.defaultdict(list), 0

    def call(name, function, *arguments, **options):
        began = time.perf_counter()
        result = function(*arguments, **options)
        times[name].append((time.perf_counter() - began) * 1000)
        return result

    with tempfile.TemporaryDirectory() as cache:
        runtime = call("Runtime", asyncinfer.Runtime, source, cache_dir=cache)
        stream = call("stream", runtime.stream)
        while results < 5 or len(times["frame"]) < 1000:
            due = time.perf_counter() + 1 / 60
            call("begin_frame", runtime.begin_frame)
            sum(range(300_000))
            if call("wants_input", lambda: stream.wants_input):
                call("push", stream.push, x)
            if job := call("poll", stream.poll):
                results += call("result", job.result) is not None
            if len(times["frame"]) % 30 == 0:
                call("cancel", call("submit", runtime.submit, x).cancel)
                call("statistics", runtime.statistics)
                call("a bare copy of the input", lambda: [array.copy() for array in x.values()])
            call("end_frame", runtime.end_frame)
            times["frame"].append(
                sum(times[n][-1] for n in ("begin_frame", "wants_input", "poll", "end_frame"))
            )
            time.sleep(max(0, due - time.perf_counter()))
        runtime.close()
    times["all of a frame's calls but push"] = times.pop("frame")
    return {
        name: " / ".join(f"{v:.3f}" for v in np.percentile(ms, [50, 99, 100]))
        for name, ms in times.items()
    }


def serve(pipe):
    session = plain("policy")
    while True:
        pipe.send(session.run(None, pipe.recv()))


def bare_process():
    """The least that any design with a process pays: a pipe, and no bookkeeping at all."""
    feeds, (pipe, theirs) = inputs("policy"), multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=serve, args=[theirs], daemon=True)
    child.start()

    async def through_pipe():
        pipe.send(feeds)
        await trio.lowlevel.wait_readable(pipe)
        return pipe.recv()

    with asyncinfer.Runtime(model("policy"), example=feeds) as runtime:
        runtime.wait_ready()
        time.sleep(1.5)
        ours = under(trio, lambda: runtime.infer(feeds), 500)
        row(
            "policy, 1 row, against a bare pipe",
            versus(under(trio, through_pipe, 500), ours),
            "",
            "",
        )
    child.kill()


if __name__ == "__main__":
    heading(
        "one at a time",
        "trio, against to_thread",
        "asyncio, against to_thread",
        "wait(), against session.run",
    )
    bare_process()
    awaiting("policy", inputs("policy"), "policy, 1 row")
    awaiting("policy", {"t0": np.ones((10_000, 64), np.float32)}, "policy, 10,000 rows")
    for length in (12, 128, 512):
        awaiting("minilm", inputs("minilm", length), f"MiniLM, {length} tokens")
    for name in ("resnet50", "dinov2-small", "piper", "detector"):
        awaiting(name, inputs(name), name)

    cases = {
        f"policy, {size}": (layers(6, 256), {"t0": np.ones((rows, 256), np.float32)})
        for size, rows in {"1 KB": 1, "5 MB": 4800, "50 MB": 48_000}.items()
    }
    cases |= {name: (model(name), inputs(name)) for name in ("minilm", "resnet50")}
    heading("p50 / p99 / max, ms", *cases)
    columns = [host_calls(*case) for case in cases.values()]
    for name in columns[0]:
        row(name, *(column[name] for column in columns))
