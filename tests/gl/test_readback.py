from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
from OpenGL import GL

import asyncinfer
from asyncinfer._bench.context import Context
from asyncinfer.gl import FrameTimer, Readback, Upload

from ..helpers import assert_identical, build, floats, until
from .conftest import API
from .scenery import IS_GLES, blank, fill, make_awkward, noise, show, state, texture_of

pytestmark = pytest.mark.needs("gl")


@pytest.fixture
def readback(driver):
    with Readback() as readback:
        yield readback
    assert not +driver.alive


def read(readback, **options):
    before = state()
    assert readback.request(**options)
    pixels = until(readback.poll)
    assert state() == before
    return pixels.array


@pytest.mark.parametrize("width", [1, 3, 5, 1366])
def test_exact_bytes_whatever_the_hosts_state(readback, width):
    image = noise(width, 70)
    texture = texture_of(image)
    show(image)
    make_awkward()
    assert_identical(read(readback, size=(width, 70)), image)
    assert_identical(read(readback, size=(width, 70), texture=texture, top_down=True), image[::-1])
    assert_identical(
        read(readback, size=(width, 70), region=(width // 2, 9, 1, 4)),
        image[9:13, width // 2][:, None],
    )


def test_pixels_are_those_at_the_request_in_order_and_a_full_ring_drops(readback):
    blank(640, 480)
    taken = []
    for level in range(6):
        for _ in range(20):
            fill((255, 255, 255))
        fill((level, 0, 0))
        taken.append(readback.request(size=(640, 480), tag=level))
    assert taken == [True] * 4 + [False] * 2 and readback.dropped == 2
    results = [until(readback.poll) for _ in range(4)]
    assert [(r.tag, set(r.array[..., 0].ravel())) for r in results] == [(n, {n}) for n in range(4)]
    assert readback.poll() is None


def test_a_pending_read_keeps_its_size_while_the_host_recreates_its_framebuffer(readback):
    images = [noise(128, 96), noise(300, 200, seed=1)]
    for image in images:
        framebuffer = show(image)
        assert readback.request(size=image.shape[1::-1])
        GL.glDeleteFramebuffers(1, [framebuffer])
        assert not readback.request(size=(0, 0))
    for image in images:
        assert_identical(until(readback.poll).array, image)


@pytest.mark.parametrize("samples", [0, 4])
@pytest.mark.parametrize(
    "depth", [GL.GL_DEPTH24_STENCIL8, GL.GL_DEPTH_COMPONENT16, GL.GL_DEPTH_COMPONENT32F], ids=str
)
def test_colour_float_and_depth(readback, samples, depth):
    blank(40, 30, samples, depth=depth)
    fill((10, 200, 30), box=(0, 20, 10, 10), depth=0.25)
    colours, depths = read(readback, size=(40, 30)), read(readback, size=(40, 30), format="depth")
    assert (colours[0, 0].tolist(), colours[-1, 0].tolist()) == ([10, 200, 30, 255], [0, 0, 0, 255])
    assert depths.shape == (30, 40) and [depths[0, 0], depths[-1, 0]] == pytest.approx(
        [0.25, 1], abs=2e-5
    )
    show(bright := floats(30, 40, 4) * 100, GL.GL_RGBA32F)
    assert_identical(read(readback, size=(40, 30), format="rgba32f"), bright)


def test_the_windows_own_framebuffer_or_the_lack_of_one(readback):
    if API == "window":
        fill((1, 2, 3))
        assert read(readback, size=(64, 64))[5, 5, :3].tolist() == [1, 2, 3]
    else:
        with pytest.raises(asyncinfer.GLError, match="framebuffer 0 is incomplete"):
            readback.request(size=(64, 64))


def test_buffer_objects(readback):
    data = noise(300, 300).ravel()
    GL.glBindBuffer(GL.GL_ARRAY_BUFFER, buffer := GL.glGenBuffers(1))
    GL.glBufferData(GL.GL_ARRAY_BUFFER, data, GL.GL_STATIC_DRAW)
    assert_identical(read(readback, buffer=buffer, size=200_000, offset=7), data[7:200_007])
    with pytest.raises(asyncinfer.UsageError, match="has 360000 bytes"):
        readback.request(buffer=buffer, size=len(data), offset=1)


def test_each_fence_status(readback, driver):
    show(image := noise(4, 4))
    for status in (GL.GL_ALREADY_SIGNALED, GL.GL_CONDITION_SATISFIED):
        driver.answers = {"ClientWaitSync": status}
        assert_identical(read(readback, size=(4, 4)), image)
    for answers in (
        {"FenceSync": None},
        {"CheckFramebufferStatus": 0},
        {"ClientWaitSync": GL.GL_WAIT_FAILED},
    ):
        driver.answers = answers
        driver._unfenced.clear()
        with pytest.raises(asyncinfer.GLError, match="context has been lost"):
            read(readback, size=(4, 4))


def test_mistakes_are_named_and_change_no_state(readback):
    empty = int(GL.glGenFramebuffers(1))
    GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, empty)
    show(noise(4, 4))
    make_awkward()
    before = state()
    for options, words in [
        ({"framebuffer": empty}, "is incomplete"),
        ({"framebuffer": 999}, "not a framebuffer"),
        ({"texture": 999}, "not a texture"),
        ({"texture": object()}, "GL name"),
        ({"format": "depth"}, "no depth buffer"),
        ({"region": (2, 2, 3, 3)}, "does not lie within"),
        ({"size": (4.5, 4)}, "whole pixels"),
    ]:
        with pytest.raises(asyncinfer.Error, match=words):
            readback.request(**{"size": (4, 4)} | options)
        assert state() == before


def test_the_wrong_thread_another_context_or_none():
    with ThreadPoolExecutor(1) as thread:

        def elsewhere():
            with Context(gles=IS_GLES):
                theirs = Readback()
                with (
                    Context(gles=IS_GLES),
                    pytest.raises(asyncinfer.GLError, match="another OpenGL"),
                ):
                    theirs.poll()
            for call in (theirs.poll, Readback):
                with pytest.raises(asyncinfer.GLError, match="no OpenGL context is current"):
                    call()

        with Readback() as ours, pytest.raises(asyncinfer.GLError, match="wrong thread"):
            thread.submit(ours.poll).result()
        thread.submit(elsewhere).result()
    with pytest.raises(asyncinfer.UsageError, match="closed"):
        ours.poll()


def test_awaited_reads_wait_for_room_and_can_be_cancelled(readback, run):
    async def main():
        async def one(row):
            rows[row] = (await readback.read(size=(8, 9), region=(0, row, 8, 1))).array[0]

        for _ in range(6):
            with anyio.move_on_after(0):
                await readback.read(size=(8, 9))
        async with anyio.create_task_group() as group:
            for row in range(9):
                group.start_soon(one, row)

    show(image := noise(8, 9))
    rows = np.zeros_like(image)
    run(main)
    assert_identical(rows, image)
    assert readback.poll() is None


@pytest.mark.parametrize("borrow", [False, True])
def test_uploads_of_each_kind(readback, borrow):
    colour, depth = noise(301, 203), floats(203, 301)
    make_awkward()
    before = state()
    with Upload() as upload:
        for tag, (given, expected) in enumerate([
            (colour, colour),
            (colour[..., :3].transpose(2, 0, 1)[None], colour | np.uint8([0, 0, 0, 255])),
            (colour[:5, :7, 0] > 99, np.uint8((colour[:5, :7, :1] > 99) * [255, 0, 0, 0] + [0, 0, 0, 255])),
            (depth[None, None], np.float32(depth[..., None] * [1, 0, 0, 0] + [0, 0, 0, 1])),
            (np.int64(colour[..., 0]), np.float32(colour * [1, 0, 0, 0] + [0, 0, 0, 1])),
        ]):  # fmt: skip
            until(lambda: upload.write(given, tag=tag, borrow=borrow))  # noqa: B023
            if borrow:
                until(lambda: (upload.poll(), upload.tag == tag)[1])  # noqa: B023
            assert (upload.tag, state()) == (tag, before)
            format = "rgba8" if expected.dtype == np.uint8 else "rgba32f"
            actual = read(
                readback, texture=upload.texture, size=upload.size, format=format, top_down=True
            )
            assert np.array_equal(actual, expected)
        for shape, words in (((3, 9, 3), "layout="), ((9, 9, 9), "not one image")):
            with pytest.raises(asyncinfer.UsageError, match=words):
                upload.write(np.zeros(shape))


def test_an_upload_shows_a_jobs_output_and_drops_when_the_gpu_is_behind(readback, driver, load):
    model = load(
        build(
            "g (float[200, 200] x) => (float[200, 200] a, float[200, 200] b) { a = Abs(x) b = Neg(x) }"
        )
    )
    job = model.submit(floats(200, 200), tag="mask")
    job.wait()
    with Upload(output="b") as upload:
        assert upload.write(job)
        until(lambda: (upload.poll(), upload.tag)[1])
        shown = read(
            readback, texture=upload.texture, size=(200, 200), format="rgba32f", top_down=True
        )
        assert_identical(shown[..., 0], -floats(200, 200))
        driver.latency = 1000
        assert not all(upload.write(noise(9, 9)) for _ in range(4)) and upload.dropped


def test_the_frame_timer_tells_the_scheduler_how_long_drawing_goes_on(driver):
    blank(64, 64)
    with asyncinfer.Runtime(timeline=True) as runtime, FrameTimer(runtime) as timer:

        def frame():
            with timer.frame():
                fill((1, 2, 3))
            return timer.tail_ms is not None

        timer._offset_ms += 5000  # As if the GPU were five seconds behind.
        until(frame)
        assert 4000 < timer.tail_ms < 60_000
        assert (
            runtime._connection.counters.cells[asyncinfer._transport.counters.GPU_TAIL_MS]
            == timer.tail_ms
        )
        assert "GPU" in {span.track for span in runtime.timeline().spans}
    assert not +driver.alive


def test_the_frame_timer_only_marks_where_the_driver_has_no_clock(driver):
    driver._GetQueryiv = lambda real, target, name, answer: answer.__setitem__(0, 0)
    with asyncinfer.Runtime() as runtime, FrameTimer(runtime) as timer:
        for _ in range(9):
            with timer.frame():
                pass
        assert runtime.statistics().frames == 9
    assert (
        timer.tail_ms is None and not driver.calls["QueryCounter"] + driver.calls["GetInteger64v"]
    )


@pytest.mark.parametrize(
    "colour", [GL.GL_RGB565, GL.GL_R8, GL.GL_RGB8, GL.GL_RG8, GL.GL_RGBA4], ids=str
)
def test_samples_of_other_formats_are_resolved_or_refused(readback, colour):
    blank(8, 8, 4, colour)
    fill((255, 0, 0))
    if IS_GLES and colour == GL.GL_RGBA4:
        with pytest.raises(asyncinfer.GLError, match="resolve it first"):
            readback.request(size=(8, 8))
    else:
        assert read(readback, size=(8, 8))[0, 0].tolist() == [255, 0, 0, 255]
