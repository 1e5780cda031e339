"""200 concurrent clients, against a server that batches too."""

import functools
import time
from types import SimpleNamespace

import numpy as np
import trio
from common import heading, inputs, model, plain, row

import asyncinfer

CLIENTS, TURN_S = 200, 1.0


class Batcher:
    """What a careful server does: whatever waits runs together, by shape, on a thread."""

    def __init__(self, session, max_batch):
        self._session, self._max_batch, self._waiting = session, max_batch, {}

    async def infer(self, feeds):
        request = SimpleNamespace(feeds=feeds, done=trio.Event())
        self._waiting.setdefault(next(iter(feeds.values())).shape, []).append(request)
        self._arrived.set()
        await request.done.wait()
        return request.result

    async def serve(self, threads):
        self._waiting.clear()
        self._arrived = trio.Event()
        async with trio.open_nursery() as nursery:
            for _ in range(threads):
                nursery.start_soon(self._work)

    async def _work(self):
        while True:
            while not self._waiting:
                if self._arrived.is_set():
                    self._arrived = trio.Event()
                await self._arrived.wait()
            batch = self._waiting.pop(shape := next(iter(self._waiting)))
            if batch[self._max_batch :]:
                batch, self._waiting[shape] = batch[: self._max_batch], batch[self._max_batch :]
            feeds = {n: np.concatenate([r.feeds[n] for r in batch]) for n in batch[0].feeds}
            rows = (await trio.to_thread.run_sync(self._session.run, None, feeds))[0]
            for index, request in enumerate(batch):
                request.result = rows[index : index + 1]
                request.done.set()


async def crowd(requests, ask, server=trio.sleep_forever):
    """Gives requests per second, and the p99 lateness of a task that sleeps 1 ms at a time."""
    answered, lags_ms = 0, []

    async def client(number):
        nonlocal answered
        while True:
            await ask(requests[(number := number + 1) % len(requests)])
            answered += 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(server)
        await trio.sleep(0.01)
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
    ways = {}
    for label, threads, pool in (
        ("one thread", 1, 0),
        ("two threads", 2, 0),
        ("two threads, no pools", 2, 1),
        ("one thread, no pool", 1, 1),
    ):
        batcher = Batcher(plain(name, pool), max_batch)
        ways[label] = batcher.infer, functools.partial(batcher.serve, threads)
    with asyncinfer.Runtime(model(name), max_batch=max_batch) as runtime:
        ways["asyncinfer"] = (runtime.infer,)
        trio.run(crowd, requests, runtime.infer)
        turns = [{w: trio.run(crowd, requests, *way) for w, way in ways.items()} for _ in range(5)]
    found = {way: np.median([turn[way] for turn in turns], axis=0) for way in ways}
    ours = found.pop("asyncinfer")
    best = max(found, key=lambda way: found[way][0])
    row(name, best, *found[best], *ours, f"{ours[0] / found[best][0]:.2f}x")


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
