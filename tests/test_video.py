"""YUV arrays, PyAV's frames and Qt's images, compared with what FFmpeg and OpenCV make of them."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from PIL import Image

import asyncinfer
from asyncinfer import Picture

from .helpers import ROOT, assert_identical, echo, python

PLAIN = {"fit": "stretch", "scale": 1}
FORMATS = "yuv420p", "yuv422p", "yuv444p", "nv12", "nv21", "yuyv422", "uyvy422", "yuv420p10le", "p010le"  # fmt: skip
MATRICES = {"bt601": "ITU601", "bt709": "ITU709", "bt2020": "BT2020"}
PHOTOGRAPH = np.asarray(Image.open(ROOT / "examples/photographs.jpg"))[:360, :640].copy()
EXACTLY = Interpolation.POINT | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@pytest.fixture
def seen(load):
    """What a model of this size is given, as rows of RGB."""
    model = load(echo("float[N, H, W, 3]"))

    def seen(pixels, size, **options):
        return model.submit(Picture(pixels, size=size, **PLAIN | options)).wait()[0]

    return seen


def encoded(rgb, format, matrix="bt601", full_range=False):
    return av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(
        format=format,
        dst_colorspace=MATRICES[matrix],
        dst_color_range="JPEG" if full_range else "MPEG",
    )


def by_ffmpeg(frame):
    """Left to itself, FFmpeg repeats chroma for some formats and blends it for others."""
    return frame.to_ndarray(format="rgb24", interpolation=EXACTLY)


def gradients(width, height):
    y, x = np.mgrid[:height, :width]
    return np.uint8(np.dstack([20 + 210 * x / width, 230 - 210 * y / height, 60 + (x + y) / 9]))


@pytest.mark.parametrize("full_range", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", MATRICES)
@pytest.mark.parametrize("format", FORMATS)
def test_colours_are_ffmpegs(seen, format, matrix, full_range):
    noise = (
        np.random.default_rng(0).integers(0, 256, (25, 35, 3), np.uint8).repeat(2, 0).repeat(2, 1)
    )
    for rgb in (noise, PHOTOGRAPH):
        frame = encoded(rgb, format, matrix, full_range)
        expected = by_ffmpeg(frame)
        assert np.abs(seen(frame, rgb.shape[1::-1]) - expected).max() <= 3
        assert (
            np.abs(seen(frame, (31, 17), region=(7, 3, 31, 17)) - expected[3:20, 7:38]).max() <= 3
        )
    # At an odd size FFmpeg stretches chroma by half a sample, so it converts a larger frame.
    frame = encoded(gradients(642, 364), format, matrix, full_range)
    rgb, frame.crop_right, frame.crop_bottom = by_ffmpeg(frame)[:363, :641], 1, 1
    frame.apply_cropping()
    assert (frame.width, frame.height) == (641, 363) and frame.planes[0].line_size > 642
    for size, region in [((641, 363), None), ((97, 45), None), ((70, 90), (33, 21, 608, 342))]:
        expected = seen(rgb, size, region=region)
        assert np.abs(seen(frame, size, region=region) - expected).max() <= 3


@pytest.mark.parametrize("order", ["nv12", "nv21", "i420", "yuyv", "uyvy"])
def test_arrays_are_read_as_opencv_reads_them(seen, order):
    shape = (36, 50, 2) if "y" in order else (54, 50)
    array = np.random.default_rng(1).integers(16, 236, shape, np.uint8)
    expected = cv2.cvtColor(array, getattr(cv2, f"COLOR_YUV2RGB_{order.upper()}"))
    padded = np.concatenate([array, array], 1)[:, :50]
    for given in (array, padded, memoryview(array)):
        assert np.abs(seen(given, (50, 36), order=order) - expected).max() <= 1
        part = seen(given, (44, 31), order=order, region=(5, 5, 44, 31))
        assert np.abs(part - expected[5:, 5:49]).max() <= 1


def test_planes_may_come_apart_and_options_override_a_frames_own(seen):
    frame = encoded(PHOTOGRAPH[:45, :71].copy(), "yuv420p", "bt709", True)
    y, u, v = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width] for p in frame.planes)
    colours, expected = {"matrix": "bt709", "full_range": True}, seen(frame, (71, 45))
    assert_identical(seen((y, u, v), (71, 45), order="i420", **colours), expected)
    assert_identical(seen([y, np.dstack([u, v])], (71, 45), order="nv12", **colours), expected)
    unmarked = seen((y, u, v), (71, 45), order="i420")
    assert np.abs(unmarked - expected).max() > 6
    assert_identical(seen(frame, (71, 45), matrix="bt601", full_range=False), unmarked)


@pytest.mark.parametrize("format", ["yuvj420p", "gray", "rgb24", "bgr0", "gbrp", "yuva444p"])
def test_other_formats_of_pyav(seen, format):
    frame = av.VideoFrame.from_ndarray(gradients(70, 50), "rgb24").reformat(format=format)
    expected = by_ffmpeg(frame) if "j" in format else frame.to_ndarray(format="rgb24")
    assert np.abs(seen(frame, (70, 50)) - expected).max() <= 3


@pytest.mark.parametrize("format", ["yuv422p10le", "yuv420p12le", "yuv411p", "yuvj440p"])
@pytest.mark.parametrize("full_range", [False, True])
def test_rarer_yuv_formats_keep_their_colours_and_can_be_overridden(seen, format, full_range):
    rgb = np.full((16, 16, 3), (200, 60, 90), np.uint8)
    frame = encoded(rgb, format, "bt709", full_range or "j" in format)
    assert np.abs(seen(frame, (16, 16)) - rgb).max() <= 3
    assert np.abs(seen(frame, (16, 16), matrix="bt601") - rgb).max() > 6


def test_a_matrix_that_is_not_known_is_named_and_can_be_overridden(seen):
    expected = seen(frame := encoded(PHOTOGRAPH, "yuv420p", "bt709"), (64, 36))
    frame.colorspace = 8  # YCgCo.
    with pytest.raises(asyncinfer.InputError, match="give matrix="):
        seen(frame, (64, 36))
    assert_identical(seen(frame, (64, 36), matrix="bt709"), expected)


@pytest.mark.parametrize("format", ["yuv420p", "bgr0"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phones_video_is_turned_upright(seen, tmp_path, degrees, mirrored, format):
    with av.open(tmp_path / "film.mkv", "w") as film:
        stream = film.add_stream("ffv1", 30, width=640, height=360, pix_fmt=format)
        stream.set_display_rotation(degrees, hflip=mirrored)
        film.mux([*stream.encode(encoded(gradients(640, 360), format)), *stream.encode()])
    with av.open(tmp_path / "film.mkv") as film:
        frame = next(film.decode(video=0))
    assert mirrored or (frame.rotation - degrees) % 360 == 0
    upright = np.rot90(by_ffmpeg(frame), degrees // 90)[:, :: -1 if mirrored else 1]
    for fit in ("letterbox", "crop"):  # A wrong turn would be out by a hundred levels.
        options = {"fit": fit, "region": (11, 30, 301, 200), "align": "corner"}
        assert (
            np.abs(seen(frame, (64, 64), **options) - seen(upright, (64, 64), **options)).max() <= 4
        )


def test_rows_that_run_backwards_in_memory(seen):
    graph, frame = av.filter.Graph(), encoded(PHOTOGRAPH, "yuv420p")
    source = graph.add_buffer(template=None, width=640, height=360, format="yuv420p", time_base=Fraction(1, 30))  # fmt: skip
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.push(frame)
    flipped = graph.pull()
    assert flipped.planes[0].line_size < 0
    assert_identical(seen(flipped, (640, 360)), seen(frame, (640, 360))[::-1])


def test_a_batch_may_mix_formats_and_the_model_may_take_grey_or_alpha(load):
    frames = [encoded(gradients(71, 45), format) for format in ("nv12", "rgb24", "yuyv422")]
    for channels in (1, 3, 4):
        model = load(echo(f"float[N, {channels}, 20, 30]"))
        job = model.submit([Picture(frame, channels="bgr", **PLAIN) for frame in frames])
        assert np.ptp(job.wait(), axis=0).max() <= 6
        assert_identical(job.inputs["x"], job.result())


@pytest.mark.parametrize(
    ("shapes", "order", "words"),
    [
        ([(1080 * 1920 * 3 // 2,)], "nv12", r"NV12 .*\(3110400,\).*\(height \* 3 / 2, width\)"),
        ([(1, 4608)], "i420", r"height \* 3 / 2"),
        ([(100, 64)], "nv12", r"height \* 3 / 2"),
        ([(72, 63)], "i420", "even height and width"),
        ([(48, 64, 3)], "nv12", r"height \* 3 / 2"),
        ([(48, 64), (24, 32)], "nv12", "interleaved chroma"),
        ([(48, 64), (24, 32)], "i420", "U and V, each"),
        ([(48, 128)], "yuyv", r"\(height, width, 2\)"),
        ([(48, 63, 2)], "yuyv", "even width"),
        ([(48, 64), (24, 32), (24, 32)], "rgb", "give order="),
        ([(48, 64, 2)], "rgb", "order='yuyv'"),
    ],
)
def test_a_wrong_shape_is_told_the_layout(shapes, order, words):
    planes = tuple(np.zeros(shape, np.uint8) for shape in shapes)
    with pytest.raises(asyncinfer.InputError, match=words):
        Picture(planes if len(planes) > 1 else planes[0], order=order, **PLAIN)


def test_what_is_not_yuv_is_named():
    with pytest.raises(asyncinfer.InputError, match=r"\(4608,\).*height \* 3 / 2"):
        Picture(bytes(4608), order="nv12", **PLAIN)
    with pytest.raises(asyncinfer.UsageError, match="give order="):
        Picture(np.zeros((72, 64), np.uint8), matrix="bt709", **PLAIN)
    with pytest.raises(asyncinfer.UsageError, match="matrix must be one of"):
        Picture(np.zeros((72, 64), np.uint8), order="nv12", matrix="709", **PLAIN)
    with pytest.raises(asyncinfer.InputError, match="not AudioFrame"):
        Picture(av.AudioFrame(samples=8), **PLAIN)


@pytest.mark.needs("qt")
def test_qts_images_in_every_format():
    python("""
        import gc, numpy as np, asyncinfer
        from PySide6.QtGui import QGuiApplication, QImage, QPixmap
        from tests.helpers import echo
        application = QGuiApplication(["", "-platform", "offscreen"])
        rgba = np.random.default_rng(0).integers(0, 256, (9, 13, 4), np.uint8)
        whole = QImage(rgba.data, 13, 9, QImage.Format_RGBA8888)
        with asyncinfer.Runtime(echo("float[7, 11, 3]")) as runtime:
            for format in [*list(QImage.Format)[1:-1], QPixmap]:
                image = whole.copy() if format is QPixmap else whole.convertToFormat(format)
                colours = [[image.pixelColor(x, y).getRgb() for x in range(2, 13)] for y in range(1, 8)]
                colours, alpha = np.split(np.array(colours), [3], 2)
                given = QPixmap(image) if format is QPixmap else image
                picture = asyncinfer.Picture(given, fit="stretch", scale=1, pad=200, region=(2, 1, 11, 7))
                image.swap(QImage())  # The caller lets go of the pixels.
                del given, image
                gc.collect()
                expected = colours * alpha / 255 + 200 * (1 - alpha / 255)
                assert np.abs(runtime.submit(picture).wait() - expected).max() <= 3, format
    """)
