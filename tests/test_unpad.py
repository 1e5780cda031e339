"""Masks and other outputs that are pictures find their way back to the source."""

import numpy as np
import pytest

import asyncinfer
from asyncinfer import Picture

from .helpers import echo


@pytest.fixture
def job_of(load):
    model = load(echo("float[N, 1, H, W]"))

    def job_of(pictures):
        job = model.submit(pictures)
        job.wait()
        return job

    return job_of


def white(width, height, size=(64, 64), fit="letterbox", **options):
    return Picture(
        np.full((height, width), 255, np.uint8), fit=fit, scale=1 / 255, size=size, **options
    )


def test_the_corner_takes_the_picture_and_the_bars_go_right_and_below(job_of):
    for source, shape in (((160, 90), (36, 64)), ((90, 160), (64, 36))):
        job = job_of(white(*source, align="corner"))
        expected = np.zeros((64, 64))
        expected[: shape[0], : shape[1]] = 1
        assert np.array_equal(job.result()[0, 0], expected)
        assert job.to_source([0, 0, *shape[::-1]]).tolist() == [0, 0, *source]
    job = job_of(white(160, 90, fit="crop", align="corner"))
    assert job.unpad(job.result())[1] == (0, 0, 90, 90)


@pytest.mark.parametrize(
    ("shape", "kept"),
    [
        ((64, 64), (32, 64)),
        ((1, 16, 16), (1, 8, 16)),
        ((1, 21, 256, 256), (1, 21, 128, 256)),
        ((1, 100, 16, 16), (1, 100, 8, 16)),
        ((1, 32, 32, 21), (1, 16, 32, 21)),
        ((64, 64, 3), (32, 64, 3)),
        ((0, 16, 16), (0, 8, 16)),
    ],
)
def test_any_resolution_and_layout_gives_a_view(job_of, shape, kept):
    output = np.zeros(shape)
    view, region = job_of(white(300, 200, region=(30, 40, 200, 100))).unpad(output)
    assert view.shape == kept and view.base is output and region == (30, 40, 200, 100)


@pytest.mark.parametrize("seed", range(40))
def test_the_view_has_no_bar_and_its_cells_lie_where_the_region_says(job_of, seed):
    dice, stride = np.random.default_rng(seed), (1, 2, 4, 8)[seed % 4]
    (width, height), (across, down) = dice.integers(200, 500, 2), dice.integers(8, 14, 2)
    options = {
        "fit": ("letterbox", "crop", "stretch")[seed % 3],
        "align": ("center", "corner")[seed // 20],
    }
    job = job_of(white(width, height, (across * stride, down * stride), **options))
    view, (x, y, wide, tall) = job.unpad(
        job.result().reshape(down, stride, across, stride).mean((1, 3))
    )
    assert view.min() == pytest.approx(1)
    assert 0 <= x < x + wide <= width and 0 <= y < y + tall <= height
    corners, _ = job.unpad(np.mgrid[:down, :across][::-1] * stride)
    covered = job.to_source([corners[:, 0, 0], corners[:, -1, -1] + stride])
    assert np.abs(covered - [[x, y], [x + wide, y + tall]]).max() <= 0.5 + 1e-9
    # No more than part of a cell is lost at each end.
    whole = (job.result()[0, 0] > 0.5).nonzero()
    assert all(np.ptp(whole[axis]) + 1 < (view.shape[axis] + 2) * stride for axis in (0, 1))


def test_a_sliver_keeps_one_cell(job_of):
    view, region = job_of(white(640, 10)).unpad(np.zeros((4, 4)))
    assert view.shape == (1, 4) and region == (0, 0, 640, 10)


def test_a_batch_is_unpadded_picture_by_picture(job_of):
    job = job_of([white(200, 100), white(50, 200)])
    found = [job.unpad(mask, index) for index, mask in enumerate(job.result())]
    assert [(view.shape, region) for view, region in found] == [
        ((1, 32, 64), (0, 0, 200, 100)),
        ((1, 64, 16), (0, 0, 50, 200)),
    ]
    with pytest.raises(asyncinfer.UsageError, match="from 0 to 1"):
        job.unpad(job.result())


def test_masks_and_points_are_not_taken_for_each_other(job_of):
    job = job_of(white(200, 100))
    for shape in ((64, 64), (1, 64, 64), (1, 100, 16, 16), (720, 1280), (64, 64, 3)):
        with pytest.raises(asyncinfer.UsageError, match=r"job\.unpad"):
            job.to_source(np.zeros(shape))
    with pytest.raises(asyncinfer.UsageError, match=r"job\.unpad"):
        job.to_source(np.zeros((16, 16), bool))
    for shape in ((8400, 4), (100, 100, 4), (1, 3, 64, 64, 4), (64, 64, 2), (3, 17, 2)):
        assert job.to_source(np.zeros(shape)).shape == shape
    for count in range(1, 200):  # However many bodies, hands or faces there are.
        for numbers in (4, 8, 34, 42, 136):
            assert len(job.to_source(np.zeros((count, numbers)))) == count
    for shape in ((1, 1000), (1, 197, 768), (1, 100, 92), (8, 4), (10, 17, 2), (7,)):
        with pytest.raises(asyncinfer.UsageError, match=r"job\.to_source"):
            job.unpad(np.zeros(shape))
    wide = job_of(white(100, 100, (64, 48)))
    for classes in (96, 100):
        with pytest.raises(asyncinfer.UsageError, match="layout="):
            wide.unpad(np.zeros((1, classes, 128, 128)))
        assert wide.unpad(np.zeros((classes, 128, 128)), layout="nchw")[0].shape == (
            classes,
            128,
            96,
        )
    with pytest.raises(asyncinfer.UsageError, match="layout="):
        job.unpad(np.zeros((1, 32, 32, 32)))
    assert job.unpad(np.zeros((1, 32, 32, 32)), layout="nhwc")[0].shape == (1, 16, 32, 32)
