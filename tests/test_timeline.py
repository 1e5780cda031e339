"""Where a job's time went."""

import json
from itertools import pairwise

import pytest

import asyncinfer
from asyncinfer._worker.tracer import Tracer

from .helpers import FOREVER, beside_frames, chain, count, counter, floats, until


def test_frames_timing_and_the_timeline(tmp_path):
    with asyncinfer.Runtime(chain(batch=1), slice_ms=0, timeline=True) as runtime:
        runtime.wait_ready()
        assert runtime.submit(floats(1, 8)).frame is None
        jobs = [beside_frames(runtime, runtime, floats(1, 8)) for _ in range(3)]
        assert 0 == jobs[0].frame < jobs[1].frame < jobs[2].frame
        t = jobs[-1].timing
        parts = (
            t.gpu_wait_ms,
            t.transfer_ms,
            t.queue_ms,
            t.gap_wait_ms,
            t.core_wait_ms,
            t.compute_ms,
        )
        assert min(parts) >= 0 and sum(parts) == pytest.approx(t.total_ms)
        assert t.slices == len(runtime.plan.slices) > 5
        runtime.timeline().save(tmp_path / "trace.json")
    names = [
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ]
    assert names.count("slice 0") == 4
    assert {"frame 2", "copy inputs", "copy results"} <= set(names)


def test_a_job_shows_while_it_runs_and_after_it_is_cancelled():
    def names(track):
        return [span.name for span in runtime.timeline().spans if span.track.startswith(track)]

    with asyncinfer.Runtime(counter(), slice_ms=0, example=count(1), timeline=True) as runtime:
        runtime.wait_ready()
        assert {"starting", "planning"} & set(names("model"))
        job = runtime.submit(count(FOREVER))
        until(lambda: "slice 0" in names("model"))
        job.cancel()
        until(lambda: "slice 1, unfinished" in names("model"))
        assert (names("jobs"), job.timing) == (["cancelled job"], None)
        assert "copy results" not in names("worker")


def test_spans_that_overlap_get_rows_of_their_own(tmp_path):
    times = [(0, 5), (1, 2), (3, 8), (4, 6), (5, 9), (8, 9)]
    spans = tuple(asyncinfer._vocabulary.records.Span("fences", "capture", *t) for t in times)
    asyncinfer.Timeline(spans).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    bars = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert (list(rows.values()), len(bars)) == (["fences"] * 3, 6)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(bars))


def test_only_waits_that_follow_at_once_are_joined():
    tracer = Tracer(True)
    for times in ((0, 1), (1.1, 2), (50, 51)):
        tracer.waited(*times)
    assert [span[2:] for span in tracer.take()] == [(0, 2), (50, 51)]


@pytest.mark.parametrize(
    ("options", "message"), [({"timelines": True}, "'timelines'"), ({"timeline": "t.json"}, "save")]
)
def test_mistaken_options_are_named(options, message):
    with pytest.raises(asyncinfer.UsageError, match=message):
        asyncinfer.Runtime(chain(), **options)
