"""Urgent jobs, and 200 concurrent clients against to_thread."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import trio
from common import heading, inputs, model, plain, row, take_turns

import asyncinfer

CLIENTS, TURN_S = 200, 1.0


def urgent():
    def behind_a_whole_run():
        pool.submit(session.run, None, image)
        time.sleep(dice.uniform(0, whole_s))
        asked = time.perf_counter()
        return (pool.submit(time.perf_counter).result() - asked) * 1000

    def behind_slices():
        running = heavy.submit(image)
        time.sleep(dice.uniform(0, whole_s))
        job = policy.submit(inputs_of_policy, priority=1)
        job.wait(), running.wait()
        return job.timing.start_ms

    session, image, inputs_of_policy, dice = (
        plain("resnet50"),
        inputs("resnet50"),
        inputs("policy"),
        random.Random(0),
    )
    with asyncinfer.Runtime() as runtime, ThreadPoolExecutor(1) as pool:
        heavy, policy = (
            runtime.load(model("resnet50")),
            runtime.load(model("policy"), example=inputs_of_policy),
        )
        heavy.wait_ready(), policy.wait_ready(), heavy.submit(image).wait()
        whole_s = heavy.plan.whole_ms / 1000 * 0.95
        time.sleep(1.5)
        ms, _ = take_turns(60, whole=behind_a_whole_run, sliced=behind_slices)
    heading("an urgent job starts after", "behind a whole ResNet-50", "asyncinfer", "sooner")
    row("median, ms", ms["whole"], ms["sliced"], f"{ms['whole'] / ms['sliced']:.0f}x")


async def crowd(ask, requests):
    """Gives requests per second, and the p99 lateness of a task that sleeps 1 ms at a time."""
    answered, lags_ms = 0, []

    async def client(number):
        nonlocal answered
        while True:
            await ask(requests[(number := number + 1) % len(requests)])
            answered += 1

    async with trio.open_nursery() as nursery:
        for number in range(CLIENTS):
            nursery.start_soon(client, number)
        await trio.sleep(0.3)
        began, before = time.perf_counter(), answered
        while (slept := time.perf_counter()) < began + TURN_S:
            await trio.sleep(0.001)
            lags_ms.append((time.perf_counter() - slept) * 1000 - 1)
        rate = (answered - before) / (time.perf_counter() - began)
        nursery.cancel_scope.cancel()
    return rate, np.percentile(lags_ms, 99)


def serve(name, requests, max_batch):
    def threaded(session, threads):
        limiter = trio.CapacityLimiter(threads)
        return lambda feeds: trio.to_thread.run_sync(session.run, None, feeds, limiter=limiter)

    sessions = {"default": plain(name), "one ORT thread": plain(name, 1)}
    ways = {
        f"to_thread x{threads}, {kind}": threaded(session, threads)
        for kind, session in sessions.items()
        for threads in (1, 2, 4, 16)
    }
    with asyncinfer.Runtime(model(name), max_batch=max_batch) as runtime:
        ways["asyncinfer"] = runtime.infer
        trio.run(crowd, runtime.infer, requests)
        for _ in range(5):  # Planning for the batch sizes that turn up.
            trio.run(crowd, runtime.infer, requests)
        time.sleep(10)
        turns = [
            {way: trio.run(crowd, ask, requests) for way, ask in ways.items()} for _ in range(3)
        ]
    found = {way: np.median([turn[way] for turn in turns], axis=0) for way in ways}
    ours = found.pop("asyncinfer")
    best = max(found, key=lambda way: found[way][0])
    row(name, best, *found[best], *ours, f"{ours[0] / found[best][0]:.1f}x")


urgent()
heading(
    "200 clients",
    "best baseline",
    "its requests/s",
    "its lag p99, ms",
    "asyncinfer requests/s",
    "lag p99, ms",
    "gain",
)
serve("policy", [inputs("policy", seed=seed) for seed in range(7)], 256)
serve("minilm", [inputs("minilm", length) for length in range(4, 17)], 32)
