"""ONNX's own operator tests, cut at every node. ASYNCINFER_ALL_CASES=1 runs all, not a sample."""

import functools
import os
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from .helpers import assert_identical, plain, session

PARTS = 16
SAMPLE = None if os.environ.get("ASYNCINFER_ALL_CASES") else 160


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = sorted(collect_testcases(), key=lambda case: case.name)
    random.Random(0).shuffle(found)
    return found[:SAMPLE]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
def test_what_plain_ort_runs_gives_the_same_answer(load, part):
    compared, wrong = 0, {}
    for case in cases()[part::PARTS]:
        source, given = case.model.SerializeToString(), case.data_sets[0][0]
        given = [
            onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in given
        ]
        given = [np.asarray(value) if isinstance(value, np.generic) else value for value in given]
        feeds = dict(zip((value.name for value in case.model.graph.input), given, strict=False))
        try:
            reference = session(source)
            expected = plain(reference, feeds)
            if not any(a.name == "seed" for node in case.model.graph.node for a in node.attribute):
                assert_identical(plain(reference, feeds), expected)
        except Exception:
            continue  # Plain ORT cannot run it, or gives random answers.
        model = load(source, slice_ms=0, example=feeds)
        try:
            assert_identical(model.submit(feeds).wait(), expected)
        except Exception as error:
            wrong[case.name] = repr(error)[:300]
        model.unload()
        compared += 1
    print(f"{compared} cases compared")
    assert compared and not wrong
