"""Times each public call, under trio, asyncio and a plain loop, on tiny, usual and tenfold inputs."""

import asyncio
import collections
import tempfile
import time

import numpy as np
import trio
from common import heading, inputs, layers, model, plain, row, take_turns, timed_ms

import asyncinfer


def awaiting(name, feeds, label):
    def under(library, call):
        async def main():
            await call()
            began = time.perf_counter()
            for _ in range(repeats):
                await call()
            return (time.perf_counter() - began) * 1000 / repeats

        return lambda: trio.run(main) if library is trio else asyncio.run(main())

    def looping(call):
        return lambda: timed_ms(lambda: [call() for _ in range(repeats)]) / repeats

    session = plain(name)
    with asyncinfer.Runtime(model(name), example=feeds) as runtime:
        runtime.wait_ready()
        time.sleep(1.5)
        repeats = int(np.clip(100 / runtime.plan.whole_ms, 2, 500))
        pairs = {
            "trio": (
                under(trio, lambda: trio.to_thread.run_sync(session.run, None, feeds)),
                under(trio, lambda: runtime.infer(feeds)),
            ),
            "asyncio": (
                under(asyncio, lambda: asyncio.to_thread(session.run, None, feeds)),
                under(asyncio, lambda: runtime.infer(feeds)),
            ),
            "plain": (
                looping(lambda: session.run(None, feeds)),
                looping(lambda: runtime.submit(feeds).wait()),
            ),
        }
        cells = []
        for theirs, ours in pairs.values():
            ms, ratios = take_turns(7, theirs=theirs, ours=ours)
            cells.append(f"{ms['ours']:.3g} ms, {ratios['ours']:.2f}x")
        row(label, *cells)


def host_calls(rows):
    """From the constructor, through a cold load, to the last result, in a 60 Hz loop."""
    times, x = collections.defaultdict(list), np.ones((rows, 256), np.float32)

    def call(name, function, *arguments, **options):
        began = time.perf_counter()
        result = function(*arguments, **options)
        times[name].append((time.perf_counter() - began) * 1000)
        return result

    source, results = layers(6, 256), 0
    with tempfile.TemporaryDirectory() as cache:
        runtime = call("Runtime", asyncinfer.Runtime, source, cache_dir=cache)
        stream = call("stream", runtime.stream)
        while results < 5 or len(times["frame"]) < 400:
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
                call("a bare copy of the input", x.copy)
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


heading(
    "one at a time",
    "trio, against to_thread",
    "asyncio, against to_thread",
    "wait(), against session.run",
)
awaiting("policy", inputs("policy"), "policy, 1 row")
awaiting("policy", {"t0": np.ones((10_000, 64), np.float32)}, "policy, 10,000 rows")
for length in (12, 128, 512):
    awaiting("minilm", inputs("minilm", length), f"MiniLM, {length} tokens")
for name in ("resnet50", "detector"):
    awaiting(name, inputs(name), name)

sizes = {"1 KB": 1, "5 MB": 4800, "50 MB": 48_000}
heading("p50 / p99 / max, ms", *sizes)
columns = [host_calls(rows) for rows in sizes.values()]
for name in columns[0]:
    row(name, *(column[name] for column in columns))
