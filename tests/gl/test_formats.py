"""Every source format, channel count and reduction, against numpy."""

import numpy as np
import pytest
from OpenGL import GL

import asyncinfer

from .scenery import IS_GLES, make_awkward, noise, show, state, texture_of

pytestmark = [pytest.mark.needs("gl"), pytest.mark.usefixtures("either_renderer")]

# Channels, and into how many steps the range from 0 to 1 can be parted exactly.
_STEPS = {"8": 255, "16": 65535, "8_SNORM": 127, "16F": 256, "32F": 1 << 20}
FORMATS = {
    f"{colours}{depth}": (len(colours), steps)
    for colours in ("R", "RG", "RGB", "RGBA")
    for depth, steps in _STEPS.items()
    if (colours != "RGB" or depth == "8") and not (IS_GLES and depth in ("16", "8_SNORM"))
} | {"SRGB8_ALPHA8": (4, 255), "RGB10_A2": (4, 3), "RGBA4": (4, 15), "R11F_G11F_B10F": (3, 16)}
_LAYOUTS = {1: GL.GL_RED, 2: GL.GL_RG, 3: GL.GL_RGB, 4: GL.GL_RGBA}


def make_source(name, width, height, dice):
    """Gives a top-down texture, and the RGBA that it stands for, from 0 to 255."""
    channels, steps = FORMATS[name]
    is_signed = "SNORM" in name or name.endswith(("16F", "32F"))
    stored = dice.integers(-steps * is_signed, steps + 1, (height, width, channels)) / steps
    kind, data = GL.GL_FLOAT, np.float32(stored)
    if name == "RGB10_A2":  # OpenGL ES takes fixed point only as integers.
        stored[..., :3] = (fine := dice.integers(0, 1024, (height, width, 3))) / 1023
        packed = fine @ [1, 1 << 10, 1 << 20] + (np.rint(stored[..., 3] * 3).astype(int) << 30)
        kind, data = GL.GL_UNSIGNED_INT_2_10_10_10_REV, np.uint32(packed)
    elif steps in (15, 255):
        kind, data = GL.GL_UNSIGNED_BYTE, np.uint8(np.rint(stored * 255))
    GL.glBindTexture(GL.GL_TEXTURE_2D, texture := int(GL.glGenTextures(1)))
    GL.glPixelStorei(GL.GL_UNPACK_ALIGNMENT, 1)
    internal = getattr(GL, f"GL_{name}")
    GL.glTexImage2D(GL.GL_TEXTURE_2D, 0, internal, width, height, 0, _LAYOUTS[channels], kind, data)
    rgba = np.zeros((height, width, 4)) + np.array([0, 0, 0, 1])
    rgba[..., : 3 if channels == 1 else channels] = stored
    return texture, rgba * 255


def coverage(start, stop, source, target):
    """How much each source pixel counts in each target pixel: bilinear, over means of blocks."""
    block = max(1, (stop - start) // target)
    blocks, stride = np.arange(stop - start) // block, (stop - start) / block / target
    distances = np.abs(blocks + 0.5 - (np.arange(target)[:, None] + 0.5) * stride) / max(stride, 1)
    weights = np.zeros((target, source))
    weights[:, start:stop] = (1 - distances).clip(0) / np.bincount(blocks)[blocks]
    return weights / weights.sum(1, keepdims=True)


def resized(rgba, region, size):
    (x, y, wide, tall), (height, width, _) = region, rgba.shape
    down, across = coverage(y, y + tall, height, size[1]), coverage(x, x + wide, width, size[0])
    return np.einsum("yh,hwc,xw->yxc", down, rgba, across, optimize=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FORMATS)
def test_random_captures_match_numpy(grab, driver, name, seed):
    dice = np.random.default_rng([seed, *name.encode()])
    width, height = map(int, dice.integers(1, (40, 200, 700)[seed], 2))
    texture, rgba = make_source(name, width, height, dice)
    x, y = int(dice.integers(width // 2 + 1)), int(dice.integers(height // 2 + 1))
    region = x, y, max(1, (width - x) * 4 // 5), max(1, (height - y) * 4 // 5)
    size, channels = dice.integers(1, (60, 30, 6)[seed], 2), (1, 3, 4)[(seed + len(name)) % 3]
    top_down, is_planar = dice.integers(2, size=2).astype(bool)
    expected = resized(rgba if top_down else rgba[::-1], region, size)
    expected = expected[..., :3] @ [[0.299], [0.587], [0.114]] if channels == 1 else expected
    make_awkward()
    kind = f"float[1, {channels}, H, W]" if is_planar else f"float[1, H, W, {channels}]"
    source = {"texture": texture, "size": (width, height), "region": region, "top_down": top_down}
    actual = grab(kind, source, size=size, layout="nchw" if is_planar else "nhwc").result()[0]
    actual = actual.transpose(1, 2, 0) if is_planar else actual
    # Bytes are rounded, and drivers decode sRGB only roughly.
    tolerance = 1 if "SRGB" in name else 0.6 if FORMATS[name][1] in (15, 255) else 0.1
    if driver.is_software and not driver.calls["DrawArrays"]:
        tolerance = 1.5  # Pillow rounds after each of its three passes.
    assert np.abs(actual - expected[..., :channels]).max() < tolerance


@pytest.mark.parametrize("side", [1, 8])
def test_the_largest_reductions_keep_the_level(grab, side):
    show(np.full((2160, 3840, 4), 200, np.uint8))
    result = grab(f"float[1, 3, {side}, {side}]", {"size": (3840, 2160)}, layout="nchw").result()
    assert set(result.ravel()) == {200}


@pytest.mark.parametrize("side", [21, 7, 3])
def test_a_value_that_is_not_finite_spoils_only_its_own_pixel_and_channel(grab, side):
    image = np.ones((21, 21, 4), np.float32)
    image[6, 7, 0], image[14, 13, 1], image[..., 3] = np.inf, np.nan, -np.inf
    show(image, GL.GL_RGBA32F)
    step, source = 21 // side, {"size": (21, 21)}
    expected = image[..., :3].reshape(side, step, side, step, 3).mean((1, 3))
    actual = grab(f"float[{side}, {side}, 3]", source, scale=1 / 255, layout="nhwc").result()
    np.testing.assert_allclose(actual, expected, 1e-5)
    grey = grab(f"float[{side}, {side}]", source).result()
    assert np.array_equal(np.isfinite(grey), np.isfinite(expected).all(-1))
    whole = grab(f"uint8[{side}, {side}, 3]", source, layout="nhwc").result()
    assert np.array_equal(whole, 255 * ~np.isnan(expected))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [("1, 1, 6, 5, 3", None), ("N, T, 6, 5, 3", None), ("N, 1, 1, 3, 6, 5", None), ("1, 3, 1, 6, 5", "nchw"), ("N, 3, T, 6, 5", "nchw"), ("1, 6, 5, 3, 1", "nhwc")],
)  # fmt: skip
def test_further_axes_of_length_one(grab, shape, layout):
    source = {"texture": texture_of(image := noise(5, 6)), "size": (5, 6)}
    result = grab(f"uint8[{shape}]", source, layout=layout).result()
    assert result.shape == tuple(int(n) if n.isdigit() else 1 for n in shape.split(", "))
    expected = image[..., :3] if "5, 3" in shape else image[..., :3].transpose(2, 0, 1)
    assert np.array_equal(result.squeeze(), expected)


def test_axes_that_may_be_frames_or_colours_are_asked_about(grab):
    before = state()
    with pytest.raises(asyncinfer.UsageError, match="layout="):
        grab("float[1, 3, 1, 6, 5]", {"size": (5, 6)})
    assert state() == before
