"""A thousand damaged models each give a result or a clear error, and the runtime goes on."""

import collections

import numpy as np
import psutil
import pytest

import asyncinfer

from .helpers import RECURRENT, assert_identical, chain, count, counter, floats, plain, worker
from .test_models import CASES

ORIGINALS = [
    (chain(2), floats(2, 8)),
    (counter(2), count(3)),
    (RECURRENT, {"x": floats(1, 4), "h": floats(1, 4)}),
    *(CASES[name] for name in ("loop 3 True", "nested functions", "quantise groups", "sequences")),
]


def damage(source, dice):
    data, at = bytearray(source), dice.integers(len(source))
    kind = dice.integers(5)
    if kind == 0:
        del data[at:]
    elif kind == 1:
        del data[at : at + dice.integers(1, 9)]
    elif kind == 2:
        data[at] = dice.integers(256)
    else:
        data[at] ^= 1 << dice.integers(8)
    return bytes(data)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.needs("linux")
def test_damaged_models(tmp_path, seed):
    dice, outcomes = np.random.default_rng(seed), collections.Counter()
    with asyncinfer.Runtime(device="cpu", cache_dir=tmp_path, max_restarts=250) as runtime:
        for number in range(250):
            worker(runtime).rlimit(psutil.RLIMIT_DATA, (4 << 30,) * 2)  # The planner inherits it.
            source, feeds = ORIGINALS[number % len(ORIGINALS)]
            model = runtime.load(damage(source, dice), slice_ms=0)
            try:
                model.submit(feeds).wait(100)
                outcomes["result"] += 1
            except asyncinfer.UnfinishedError:
                raise
            except asyncinfer.Error as error:
                assert len(str(error)) > 20
                outcomes[type(error).__name__] += 1
            model.unload()
        assert_identical(
            runtime.load(chain()).submit(floats(1, 8)).wait(), plain(chain(), floats(1, 8))
        )
    assert outcomes["result"] > 20 and outcomes["ModelError"] > 20
