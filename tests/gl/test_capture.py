import numpy as np
import pytest
import trio
from OpenGL import GL

import asyncinfer
from asyncinfer.gl import Capture, Readback

from ..helpers import FOREVER, build, echo, stopped, until
from .scenery import blank, fill, make_awkward, noise, show, texture_of

pytestmark = [pytest.mark.needs("gl"), pytest.mark.usefixtures("either_renderer")]


def patches():
    image = np.full((20, 44, 4), 255, np.uint8)
    for index, colour in enumerate([(255, 0, 0), (0, 255, 0), (0, 0, 255), (128, 128, 128)]):
        image[index // 2 * 10 :, index % 2 * 22 :, :3] = colour
    return image


@pytest.mark.parametrize("internal", [GL.GL_RGBA8, GL.GL_SRGB8_ALPHA8], ids=["plain", "srgb"])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
@pytest.mark.parametrize(
    "kind", ["float[1, 3, 10, 22]", "float[N, 10, 22, 3]", "float16[3, 10, 22]"]
)
def test_colours_match_numpy_whatever_the_hosts_state(grab, internal, channels, kind):
    mean, std = np.array([0.4, 0.5, 0.6]), np.array([1, 2, 4])
    for image in (patches(), noise(44, 20)):
        GL.glBindBuffer(GL.GL_PIXEL_UNPACK_BUFFER, 0)
        source = {"size": (44, 20), "texture": texture_of(image, internal)}
        if image[0, 0, 0] != 255:
            make_awkward()
        result = grab(kind, source, scale=1 / 255, mean=mean, std=std, channels=channels).result()
        expected = (
            image[..., :3]
            .reshape(10, 2, 22, 2, 3)
            .mean((1, 3))[..., :: 1 if channels == "rgb" else -1]
        )
        actual = result[0] if "N" in kind else result.reshape(3, 10, 22).transpose(1, 2, 0)
        assert np.abs(actual * std + mean - expected / 255).max() <= 1 / 255


def test_bytes_grey_and_regions(grab):
    show(image := noise(50, 40))
    source = {"size": (50, 40), "region": (7, 3, 21, 13)}
    part = image[3:16, 7:28]
    assert np.array_equal(grab("uint8[1, 13, 21, 4]", source).result()[0], part)
    job = grab("float[1, 1, H, W]", source, size=(21, 13))
    assert np.abs(job.result()[0, 0] - part[..., :3] @ [0.299, 0.587, 0.114]).max() <= 0.51
    assert job.to_source([0, 0, 21, 13]).tolist() == [7, 3, 28, 16]
    upside_down = source | {"top_down": True}
    assert np.array_equal(
        grab("uint8[1, 13, 21, 4]", upside_down).result()[0], image[::-1][3:16, 7:28]
    )


def test_a_float_source_keeps_its_range(grab):
    show(image := np.float32(noise(9, 7)) / 7 - 3, GL.GL_RGBA32F)
    result = grab(
        "float[1, 9, 9, 3]", {"size": (9, 7)}, fit="letterbox", scale=1 / 255, pad=51
    ).result()
    np.testing.assert_allclose(result[0, 1:8], image[..., :3], atol=1e-4)
    np.testing.assert_allclose(result[0, ::8], 0.2, atol=1e-6)


def test_a_large_reduction_does_not_alias_and_moves_few_bytes(grab, driver):
    image = np.zeros((1080, 1920, 4), np.uint8)
    image[::2, 1::3] = 240
    show(image)
    result = grab("float[1, 3, 64, 64]", {"size": (1920, 1080)}, fit="letterbox", pad=114).result()
    assert set(result[0, :, 14:50].ravel()) == {40} and set(result[0, :, :14].ravel()) == {114}
    assert driver.bytes_read == (4 * 1920 * 1080 if driver.is_software else 3 * 64 * 36)
    assert bool(driver.calls["DrawArrays"]) != driver.is_software


def test_enlarging_is_bilinear(grab):
    show(np.uint8([[[0] * 4, [200] * 4]]))
    assert grab("float[1, 3, 1, 8]", {"size": (2, 1)}).result()[0, 0, 0].tolist() == [
        0,
        0,
        25,
        75,
        125,
        175,
        200,
        200,
    ]


@pytest.mark.parametrize("size", [(640, 360), (360, 640)])
@pytest.mark.parametrize("fit", ["letterbox", "stretch", "crop"])
@pytest.mark.parametrize("samples", [0, 4])
def test_a_marker_maps_back_to_where_it_was_drawn(grab, size, fit, samples):
    x, y = (150, 150) if fit == "crop" else (20, 30)
    blank(*size, samples)
    fill((255, 0, 0), box=(x, size[1] - y - 12, 12, 12))
    job = grab("float[1, 3, 224, 224]", {"size": size}, fit=fit)
    red = job.result()[0, 0]
    centre = [(red.sum(axis) * (np.arange(224) + 0.5)).sum() / red.sum() for axis in (0, 1)]
    assert max(centre) < 112 and red.max() == 255 and not job.result()[0, 1:].any()
    assert job.to_source(centre) == pytest.approx([x + 6, y + 6], abs=0.3)


def test_each_result_has_its_own_frames_tag(shared_runtime, load):
    model = load(echo("float[1, 3, 160, 160]"))
    blank(200, 200)
    stream, seen, first = model.stream(), [], shared_runtime.statistics().frames
    with Capture(stream, fit="stretch", scale=1) as capture:
        model.wait_ready()
        for frame in range(300):
            with shared_runtime.frame():
                fill((frame % 256, frame // 256, 0))
                capture.request(size=(200, 200), tag=frame)
                job = until(stream.poll) if frame % 10 == 9 else stream.poll()
            if job:
                assert job.result()[0, :2, 80, 80] @ [1, 256] == job.tag == job.frame - first
                assert job.timing.gpu_wait_ms > 0
                seen.append(job.tag)
    assert seen == sorted(set(seen)) and len(seen) >= 30
    assert shared_runtime.statistics().gl_path == "pbo"


def test_nothing_is_drawn_while_the_stream_has_no_use_for_it(shared_runtime, load, driver):
    model = load(build("""g (float[1, 3, 8, 8] x, int64 n) => (float[1, 3, 8, 8] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[1, 3, 8, 8] v) => (bool d, float[1, 3, 8, 8] w) {
            d = Identity(c) w = Sin(v) }> }"""))  # fmt: skip
    model.wait_ready()
    blank(16, 16)
    with Capture(model.stream(), fit="crop", scale=1) as capture:
        submitted = shared_runtime.statistics().submitted
        assert capture.request(size=(16, 16), inputs={"n": FOREVER})
        until(
            lambda: (
                capture.request(size=(16, 16)) or shared_runtime.statistics().submitted > submitted
            )
        )
        assert not any(capture.request(size=(16, 16)) for _ in range(50))
        assert driver.calls["ReadPixels"] == 1
        assert driver.calls["BlitFramebuffer"] == (0 if driver.is_software else 1)


def test_an_awaited_capture(load, run):
    async def main():
        with Capture(load(echo("uint8[1, 6, 5, 4]")).stream(), fit="crop", scale=1) as capture:
            job = await capture.infer(size=(5, 6), tag="mine")
        assert job.tag == "mine" and np.array_equal(job.result()[0], image)

    show(image := noise(5, 6))
    run(main)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("float[1, 3, H, W]", {}, "give size="),
        ("float[1, 3, 8, 3]", {}, "layout="),
        ("float[1, 3, 8, 8]", {"size": (9, 8)}, "but the model takes"),
        ("float[1, 3, 8, 8]", {"mean": (1, 2)}, "2 values, for 3 channels"),
        ("float[1, 3, 8, 8]", {"fit": "fill"}, "fit must be"),
        ("float[1, 3, 8, 8]", {"mean": "grey"}, "mean must be a number"),
        ("float[1, 3, 8, 8]", {"buffers": "2"}, "buffers must be"),
        ("float[2, 3, 8, 8]", {}, "not one image"),
        ("float[8]", {}, "name one image"),
    ],
)
def test_what_the_model_leaves_open_is_asked_for(grab, driver, kind, options, words):
    with pytest.raises(asyncinfer.UsageError, match=words):
        grab(kind, {"size": (8, 8)}, **options)
    assert not +driver.alive


def test_a_bad_frame_fails_alone_and_a_reset_forgets_frames_on_their_way(load):
    model = load(echo("float[1, 3, 8, 8]"))
    model.wait_ready()
    blank(8, 8)
    with Capture(stream := model.stream(), fit="crop", scale=1) as capture:
        assert capture.request(size=(8, 8), inputs={"nonsense": 1})
        with pytest.raises(asyncinfer.InputError, match="nonsense"):
            until(stream.poll)
        assert capture.request(size=(8, 8), tag="before")
        stream.reset()
        until(lambda: capture.request(size=(8, 8), tag="after"))
        assert until(stream.poll).tag == "after"


@pytest.mark.parametrize("host", ["plain", "trio"])
@pytest.mark.needs("trio")
def test_a_spawned_coroutine_reads_the_drawn_frame(host):
    async def look():
        for _ in range(4):
            levels.append((await capture.infer(size=(4, 4))).result().max())
            levels.append((await readback.read(size=(4, 4))).array[..., :3].max())

    def frame():
        with runtime.frame():
            fill((200, 200, 200))
        fill((0, 0, 0))  # What a swap leaves is undefined.
        return task.done()

    async def under_trio():
        nonlocal task
        task = runtime.spawn(look)
        while not frame():
            await trio.sleep(0.002)

    blank(4, 4)
    with asyncinfer.Runtime(echo("uint8[1, 4, 4, 4]")) as runtime, Readback() as readback:
        levels, task = [], None
        with Capture(runtime.stream(), fit="crop", scale=[1, 1, 1, 0], layout="nhwc") as capture:
            if host == "trio":
                trio.run(under_trio)
            else:
                task = runtime.spawn(look)
                until(frame)
    assert levels == [200] * 8


@pytest.mark.parametrize("seed", range(24))
def test_a_capture_and_a_picture_agree_to_rounding(grab, load, seed):
    dice, fit = np.random.default_rng(seed), ("stretch", "letterbox", "crop")[seed % 3]
    (width, height), size = dice.integers(20, 400, 2).tolist(), dice.integers(5, 90, 2).tolist()
    image, channels = noise(width, height, seed), (3, 1, 4, 3)[seed % 4]
    region = 3, 5, width - 9, height - 6
    options = {"fit": fit, "scale": 2, "mean": 7, "pad": np.arange(channels) * 50 + 9, "size": size}
    options |= {"channels": ("rgb", "bgr")[seed // 12], "layout": "nchw"}
    options |= {"align": ("center", "corner")[seed // 6 % 2]}
    kind, source = f"float[1, {channels}, H, W]", {"size": (width, height), "region": region}
    captured = grab(kind, source | {"texture": texture_of(image)}, **options)
    given = load(echo(kind)).submit(asyncinfer.Picture(image, region=region, **options))
    assert np.abs(given.wait() - captured.result()).max() <= 2 * 2
    assert np.array_equal(given.to_source([1, 2, 3, 4]), captured.to_source([1, 2, 3, 4]))
    (view, covered), expected = captured.unpad(captured.result()), given.unpad(given.result())
    assert (view.shape, covered) == (expected[0].shape, expected[1])


def test_the_source_can_be_kept_whole(grab):
    show(image := noise(50, 40))
    source = {"size": (50, 40), "region": (7, 3, 21, 13)}
    with pytest.raises(asyncinfer.UsageError, match="keep_source"):
        _ = grab("uint8[1, 13, 21, 4]", source).source
    make_awkward()
    job = grab("uint8[1, 13, 21, 4]", source, keep_source=True)
    assert np.array_equal(job.source, image) and np.array_equal(job.result()[0], image[3:16, 7:28])


@pytest.mark.needs("trio")
def test_awaited_captures_are_not_dropped_in_favour_of_each_other(shared_runtime, load):
    async def grab(x):
        results[x] = (await capture.infer(size=(42, 6), region=(x, 0, 6, 6))).result()[0]

    async def main():
        async with trio.open_nursery() as nursery:
            with stopped(shared_runtime):
                for x in range(0, 42, 6):
                    nursery.start_soon(grab, x)
                while shared_runtime.statistics().pending < 7:
                    await trio.sleep(0.001)

    show(image := noise(42, 6))
    model, results = load(echo("uint8[1, 6, 6, 4]")), {}
    model.wait_ready()
    with Capture(model.stream(), fit="stretch", scale=1) as capture:
        trio.run(main)
    assert np.array_equal(np.hstack([results[x] for x in range(0, 42, 6)]), image)


@pytest.mark.needs("trio")
def test_giving_up_on_an_awaited_capture_cancels_its_job(shared_runtime, load):
    async def main():
        for _ in range(5):
            with trio.move_on_after(0.02):
                await capture.infer(size=(6, 6))

    blank(6, 6)
    model = load(echo("uint8[1, 6, 6, 4]"))
    model.wait_ready()
    with (
        Capture(stream := model.stream(), fit="stretch", scale=1) as capture,
        stopped(shared_runtime),
    ):
        trio.run(main)
        until(lambda: not stream.poll() and not capture._transfers)
        assert shared_runtime.statistics().pending == 0
