"""Which cores the worker's polite threads may use."""

import os
import threading
from pathlib import Path

import pytest

from asyncinfer._devices import Stage, open_device
from asyncinfer._devices.device import PROBE
from asyncinfer._transport import system
from asyncinfer._worker.placement import Placement

from .helpers import chain, floats, until, worker

CPU = open_device("cpu", {})


def stage(threads):
    """A session, whose pool inherits the priority of whoever makes it, and that pool's threads."""
    before = set(os.listdir("/proc/self/task"))
    made = Stage(CPU, CPU.session(PROBE, Path(), 1 + threads))
    return made, [int(thread) for thread in set(os.listdir("/proc/self/task")) - before]


@pytest.fixture
def masks(monkeypatch):
    """The cores that each thread is given on a machine with four, when the lane is on core 2."""
    masks = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(os, "sched_setaffinity", masks.__setitem__)
    monkeypatch.setattr(system, "current_core", lambda: 2)
    return masks


def test_the_lane_avoids_the_host_and_only_its_own_pools_avoid_the_lane(masks):
    placement, stages, steps = Placement(), [], []

    def lane():
        system.lower_thread(idle=True)
        placement.adopt_lane(threading.get_native_id())
        # Where the host itself runs at idle priority, so does every thread of the worker.
        threading.Thread(target=over.wait).start()
        for threads in (2, 0, 1):
            placement.settle(0, loose=False)
            stages.append(stage(threads))
            placement.spread(stages[-1][0])
        steps.append(dict(masks))
        placement.spread(stages[0][0])
        placement.settle(0, loose=True)

    _at_normal_priority, over = stage(2), threading.Event()
    thread = threading.Thread(target=lane)
    thread.start()
    thread.join()
    over.set()
    first, _, last = (pool for _, pool in stages)
    assert (len(first), len(last)) == (2, 1)
    assert steps == [{thread.native_id: {1, 2, 3}} | {t: {0, 1, 3} for t in first + last}]
    assert masks == steps[0] | {t: {0, 1, 2, 3} for t in (thread.native_id, *first)}


def test_beside_frames_the_worker_keeps_off_the_render_threads_core(shared_runtime, load):
    cores = os.sched_getaffinity(0)
    model, x = load(chain(width=512, batch=256)), floats(256, 512)
    model.wait_ready()
    stream, process = model.stream(), worker(shared_runtime)

    def lane_has_moved():
        with shared_runtime.frame():
            if stream.wants_input:
                stream.push(x)
        idle = [t.id for t in process.threads() if os.sched_getscheduler(t.id) == os.SCHED_IDLE]
        return stream.poll() and os.sched_getaffinity(idle[0]) == (cores - {min(cores)} or cores)

    os.sched_setaffinity(0, {min(cores)})
    try:
        until(lane_has_moved)
    finally:
        os.sched_setaffinity(0, cores)
    assert os.sched_getaffinity(process.pid) == cores
