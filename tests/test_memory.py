import numpy as np
import pytest

import asyncinfer
from asyncinfer._worker.trimming import Trimming

from .helpers import build, until, worker

MB = 1 << 20
SWELLS = build("g (float[1] x, int64[1] n) => (float[N] y) { e = Expand(x, n) y = Exp(e) }")


def run(model, megabytes):
    job = model.submit({"x": np.zeros(1, np.float32), "n": [megabytes * MB // 4 + 1]})
    assert job.wait()[-1] == 1


@pytest.mark.needs("linux")
def test_memory_goes_back_after_an_unload_and_after_a_rare_large_job():
    with asyncinfer.Runtime(device="cpu") as runtime:
        kept, unloaded, process = runtime.load(SWELLS), runtime.load(SWELLS), worker(runtime)
        run(kept, 0), run(unloaded, 0)
        bare = process.memory_info().rss
        run(unloaded, 100)
        assert process.memory_info().rss > bare + 100 * MB
        unloaded.unload()
        until(lambda: process.memory_info().rss < bare + 30 * MB)
        run(kept, 300)
        until(lambda: run(kept, 0) or process.memory_info().rss < bare + 30 * MB)


def trims(held_mb, seconds, jobs=lambda second: second + 1):
    trimming = Trimming()
    return [s for s in range(seconds) if trimming.step(s * 1000, held_mb(s) * MB, jobs(s))]


def test_memory_that_keeps_coming_back_is_trimmed_ever_less_often():
    assert trims(lambda _: 1000, 1000) == [3, 9, 21, 45, 93, 189, 381, 681, 981]


def test_a_larger_job_than_usual_does_not_wait_for_that():
    assert trims(lambda second: 3000 if 100 <= second <= 103 else 1000, 105)[-2:] == [93, 103]


def test_little_memory_and_an_idle_worker_are_left_alone():
    assert trims(lambda _: 200, 100) == []
    assert trims(lambda _: 1000, 100, jobs=lambda _: 1) == [3]
