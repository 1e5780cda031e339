"""`Capture`, which turns a rendered frame into a model's input.

Shaders resize the frame and lay it out as the model's tensor. The result is read into a slot (a
pixel buffer with a fence; see `_ring`), and pushed to the stream once the GPU has finished. On CUDA
the tensor may instead go to a lease, which is GPU memory shared with the worker (see `_cuda`).

A software renderer would run those shaders while the render thread waits. With such a renderer the
pixels are usually read unchanged, and the worker resizes them as it does a `Picture`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._host.graphics import Job, Origin, Placed, Stream, StreamPort
from .._pictures.fitting import Align, Fit, ImageInput, Layout, Placement, Rectangle, planes_of
from .._pictures.picture import Copied, PictureCopy
from .._pictures.recipe import Order, cast, normalise, recipe_of
from .._vocabulary import now_ms
from .._vocabulary.errors import GLError, UsageError
from .._vocabulary.messages import Stored
from . import _enums as E
from ._cuda import Bridge
from ._readback import ReadRing, Transfer
from ._ring import Slot
from ._shaders import PACK, RESIZE, RESIZE_WORDS, Pass, pack_colours
from ._source import WORDS, Target, rectangle
from ._state import Borrowed

_TEXEL_BYTES = 16
_MAX_TEXELS_AVERAGED = 1024
"""The most texels that one fragment may average. Larger reductions take one pass for each axis.

Drivers cut long shader loops short, and GPUs run them very slowly.
"""


class Capture(ReadRing):
    """Feeds a stream from a framebuffer or texture. Size, layout and type come from the model.

    The model gets `(pixel * scale - mean) / std`, where a pixel runs from 0 to 255. Making a
    `Capture` compiles shaders, so do that outside the render loop.

    Args:
        fit: "stretch", "letterbox" (with bars of `pad`, a pixel value) or "crop".
        align: "center", or "corner" to put the bars, or what is cropped, to the right and below.
        mean: One number or one per channel, in the model's order; `std` and `pad` likewise.
        channels: The model's order of colours. A model of one channel gets luma.
        input: The image input's name, if the model has several that could be it.
        size: The input's width and height, if the model does not fix them.
        layout: "nchw" or "nhwc", if the input's shape does not show which axis holds the colours.
        buffers: How many frames may be on their way back from the GPU at once.
        keep_source: Read the whole frame back too, as `Job.source`.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        fit: Fit,
        scale: ArrayLike,
        align: Align = "center",
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        pad: ArrayLike = 0.0,
        channels: Order = "rgb",
        input: str | None = None,
        size: Sequence[int] | None = None,
        layout: Layout | None = None,
        buffers: int = 4,
        keep_source: bool = False,
    ) -> None:
        self._recipe = recipe_of(fit, scale, mean, std, pad, channels, size, layout, align)
        self._stream, self._input, self._keeps_source = StreamPort(stream), input, keep_source
        self._runtime = self._stream.runtime
        super().__init__(buffers)
        api = self._api
        self._image: ImageInput | None = None
        self._resize, self._resize_height = Pass(api, RESIZE), Pass(api, RESIZE_WORDS)
        self._pack = Pass(api, PACK)
        self._narrowed, self._resized, self._packed = Target(api), Target(api), Target(api)
        self._vertex_array = api.make(api.GenVertexArrays)
        self._bridge = Bridge(api, self._runtime, self._copier)
        self._latency_ms = 0.0
        self._stream.on_poll.append(self._advance_if_current)
        try:
            self._read_model()
        except Exception:
            self.close()
            raise

    def request(
        self,
        framebuffer: int | None = None,
        texture: int | None = None,
        *,
        size: Sequence[int],
        tag: Any = None,
        region: Sequence[int] | None = None,
        top_down: bool = False,
        inputs: Mapping[str, Any] | None = None,
    ) -> bool:
        """Capture the source as it is now, if the stream wants an input. Returns whether it did.

        Call this every frame. The arguments are those of `Readback.request`, and `inputs` holds the
        model's other inputs, if it has any. A later call of `request` or `Stream.poll` passes the
        captured frame on to the stream.
        """
        self._check()
        self._stream.check()
        self._collect(len(self._slots))
        on_the_way = sum(not (t.copy and t.copy.done()) for t in self._transfers)
        if not self._read_model() or not self._stream.wants_input(self._latency_ms, on_the_way):
            return False
        return (
            self._capture(framebuffer, texture, size, tag, region, top_down, inputs, False)
            is not None
        )

    async def infer(
        self,
        framebuffer: int | None = None,
        texture: int | None = None,
        *,
        size: Sequence[int],
        tag: Any = None,
        region: Sequence[int] | None = None,
        top_down: bool = False,
        inputs: Mapping[str, Any] | None = None,
    ) -> Job:
        """Capture the source, and wait under trio or asyncio for its finished job.

        The stream never drops this frame for a newer one. Cancelling the wait cancels the job. The
        context must be current whenever this task runs. In a spawned coroutine, the source is read
        when the frame ends.
        """
        if not self._read_model():
            await self._stream.ready()
            self._read_model()
        job: Job = await self._await(
            lambda: self._capture(framebuffer, texture, size, tag, region, top_down, inputs, True)
        )
        try:
            await job
        finally:
            # A caller who gave up the wait never gets the job, and so could not cancel it.
            job.cancel()
        return job

    def _abandon(self, result: Any) -> None:
        result.cancel()

    def _advance_if_current(self) -> None:
        if self._transfers and self._api.is_current():
            self._collect(len(self._slots))

    def _read_model(self) -> bool:
        """Work out the image input once the model's inputs are known. Returns whether they are."""
        if self._image is None and (specs := self._stream.inputs) is not None:
            image = ImageInput.read(specs, self._input, self._recipe.size, self._recipe.layout)
            if (
                image.height * image.channels > self._api.max_size
                or image.width > self._api.max_size
            ):
                raise UsageError(
                    f"{image.shape} is past the driver's limit of {self._api.max_size}"
                )
            self._levels = levels = self._recipe.levels(image.channels)
            self._uniforms = {b: pack_colours(levels, as_bytes=b) for b in (False, True)}
            self._image = image
        return self._image is not None

    def _capture(
        self,
        framebuffer: int | None,
        texture: int | None,
        size: Sequence[int],
        tag: Any,
        region: Sequence[int] | None,
        top_down: bool,
        inputs: Mapping[str, Any] | None,
        is_awaited: bool,
    ) -> Transfer | None:
        """Start one capture. Returns None if the area is empty or every slot is in use."""
        api, image, began_ms = self._api, self._image, now_ms()
        assert image is not None
        area = rectangle(api, size, region, top_down)
        if not area.width or not area.height:
            return None
        if (slot := self._free_slot()) is None:
            self.dropped += 1
            return None
        region = area if top_down else area.flipped(size[1])
        placement = Placement.fit(region, image, self._recipe.fit, self._recipe.align)
        origin = Origin(placement, self._runtime.frame, began_ms, is_awaited)
        epoch, others = self._stream.epoch, self._runtime.snapshot(inputs) if inputs else {}

        def push(make_input: Callable[[], Placed | Copied]) -> Job:
            arrived_ms = now_ms()
            origin.gpu_wait_ms = self._latency_ms = arrived_ms - began_ms
            job = self._stream.push({image.name: make_input(), **others}, tag, origin, epoch)
            self._runtime.note("fences", "capture", began_ms, arrived_ms)
            self._runtime.note("capture copies", "to tensor", arrived_ms, now_ms())
            return job

        source, whole = self._source, Rectangle(0, 0, *map(int, size))
        is_direct = self._bridge.is_open() and self._stream.is_on_cuda
        with Borrowed(api) as state:
            source.bind(state, framebuffer, texture, depth=False)
            # A software renderer still needs the shaders for some sources: the worker resizes only
            # 8-bit pixels, and a grey source that is read as RGBA comes out red.
            if not api.is_software or is_direct or not source.fits_bytes or source.is_grey:
                return self._read_through_shaders(
                    state, slot, origin, area, whole, top_down, is_direct, push
                )
            copied = self._read_as_it_is(state, origin, region, whole, top_down)
        self._runtime.report_path("pbo")
        return self._begin_without_gpu(slot, lambda: push(lambda: copied))

    def _read_as_it_is(
        self, state: Borrowed, origin: Origin, region: Rectangle, whole: Rectangle, top_down: bool
    ) -> Copied:
        """Read `region`, counted from the top left, straight into memory shared with the worker."""
        api, source = self._api, self._source

        def read(area: Rectangle, target: NDArray[np.uint8]) -> None:
            api.ReadPixels(*area, E.RGBA, E.UNSIGNED_BYTE, target.ctypes.data)

        area = region if top_down else region.flipped(whole.height)
        if source.is_multisampled:
            source.resolve(state, whole if self._keeps_source else area, whole[2:])
        state.buffer(E.PIXEL_PACK_BUFFER, 0)
        state.tight_rows(packing=True)
        state.plain_values()
        block, pixels = self._runtime.allocate(4 * area.width * area.height)
        read(area, pixels)
        if self._keeps_source:
            read(whole, rows := np.empty((whole.height, whole.width, 4), np.uint8))
            origin.source = rows if top_down else rows[::-1].copy()
        stored = Stored((area.height, area.width, 4), 4, is_bottom_up=not top_down)
        return Copied(block, pixels, [PictureCopy(self._recipe, region, 0, stored)])

    def _read_through_shaders(
        self,
        state: Borrowed,
        slot: Slot,
        origin: Origin,
        area: Rectangle,
        whole: Rectangle,
        top_down: bool,
        is_direct: bool,
        push: Callable[[Callable[[], Placed]], Job],
    ) -> Transfer:
        """Make the tensor on the GPU, and start reading it back.

        `area` is in GL's coordinates. `is_direct` says that the tensor may go to the worker through
        CUDA memory.
        """
        api, image, source, placement = self._api, self._image, self._source, origin.placement
        assert image is not None
        row, lease = image.width * (1 if image.is_planar else image.channels), None
        source_bytes = 4 * whole.width * whole.height if self._keeps_source else 0
        if source_bytes and source.is_float and api.is_gles:
            raise GLError("OpenGL ES cannot read a float source as bytes, as keep_source needs")
        if is_direct and image.dtype == np.float32 and not (row % 4 or source_bytes):
            lease = self._bridge.lease(image.shape, image.dtype)
        source.resolve(state, whole if source_bytes else area, whole[2:])
        state.plain_drawing(self._vertex_array)
        self._draw_resized(state, placement, None if top_down else whole.height)
        # One byte per value, without the letterbox bars, is the least data to read back. Floats are
        # needed if the source has more precision, or if the tensor goes straight to CUDA.
        as_bytes, is_grey = lease is None and source.fits_bytes, source.is_grey
        texels = self._draw_packed(state, placement.content, as_bytes)
        nbytes = texels[0] * texels[1] * _TEXEL_BYTES
        state.read_from(self._packed.framebuffer)
        slot.bind(state, nbytes + source_bytes, persistent=lease is None)
        state.tight_rows(packing=True)
        api.ReadPixels(0, 0, *texels, *WORDS[1:], None)
        if source_bytes:
            state.read_from(source.copy.framebuffer)
            state.plain_values()
            api.ReadPixels(*whole, E.RGBA, E.UNSIGNED_BYTE, nbytes)

        def to_tensor(data: NDArray[np.uint8]) -> Placed:
            if source_bytes:
                rows = data[nbytes:].reshape(whole.height, whole.width, 4)[:: 1 if top_down else -1]
                origin.source = rows[..., [0, 0, 0, 3]] if is_grey else rows.copy()
            return self._tensor(data[:nbytes].reshape(texels[1], -1), placement.content, as_bytes)

        self._runtime.report_path("pbo" if lease is None else "cuda")
        if lease is None:
            return self._begin(
                slot, nbytes + source_bytes, lambda data: push(lambda: to_tensor(data))
            )

        def push_when_copied(_: object) -> Job:
            lease.sleep()
            return push(lease.placed)

        transfer = self._begin(slot, 0, push_when_copied)
        transfer.hand_over = functools.partial(self._bridge.copy, slot, lease, to_gl=False)
        return transfer

    def _draw_resized(self, state: Borrowed, placement: Placement, top: int | None) -> None:
        """Draw the resized source into `_resized`, with its top row first.

        `top` is GL's y at the top edge of a bottom-up source, or None for a top-down source.
        """

        def numbers(extent: Sequence[int], size: Sequence[int], *, is_source: bool) -> list[float]:
            corner = [x, y, 1, 0] if top is None else [x, top - 1 - y, -1, 0]
            kind = [source.is_srgb, source.is_grey] if is_source else [False, False]
            block = (max(1, given // made) for given, made in zip(extent, size, strict=True))
            return [*(corner if is_source else [0, 0, 1, 0]), *extent, *size, *kind, *block]

        (x, y, *extent), size, source = placement.area, placement.content[2:], self._source
        is_large = max(extent[0] / size[0], 1) * max(extent[1] / size[1], 1) > _MAX_TEXELS_AVERAGED
        first = (size[0], extent[1]) if is_large else size
        (self._narrowed if is_large else self._resized).draw_to(state, WORDS, *first)
        self._resize.draw(state, source.copy.texture, first, numbers(extent, first, is_source=True))
        if is_large:
            self._resized.draw_to(state, WORDS, *size)
            self._resize_height.draw(
                state, self._narrowed.texture, size, numbers(first, size, is_source=False)
            )

    def _draw_packed(self, state: Borrowed, content: Rectangle, as_bytes: bool) -> tuple[int, int]:
        """Draw `_resized` into `_packed` in the tensor's layout. Returns the size in texels."""
        image = self._image
        assert image is not None
        planes, interleaved = (image.channels, 1) if image.is_planar else (1, image.channels)
        offset, (width, height) = content[:2], (image.width, image.height)
        if as_bytes:
            offset, (width, height) = (0, 0), content[2:]
        texels = -(-width * interleaved // (16 if as_bytes else 4)), height * planes
        numbers = [*offset, height, interleaved, *self._uniforms[as_bytes]]
        self._packed.draw_to(state, WORDS, *texels)
        self._pack.draw(state, self._resized.texture, texels, numbers)
        return texels

    def _tensor(self, rows: NDArray[np.uint8], content: Rectangle, as_bytes: bool) -> Placed:
        """Write the rows that were read back into shared memory, as the model's input.

        This runs on the copier thread, unless the transfer is small.
        """
        image = self._image
        assert image is not None
        placed, count = self._runtime.place(image.dtype, image.shape), image.channels
        width, height = content[2:] if as_bytes else (image.width, image.height)
        data: NDArray[Any] = rows if as_bytes else rows.view(np.float32)
        data = data[:, : width if image.is_planar else width * count]
        read = planes_of(data, (count, height, width), image.is_planar)
        planes = planes_of(placed.owner, image.planes, image.is_planar)
        if as_bytes:
            normalise(list(read), content, self._levels, planes)
        else:  # The shader has normalised them.
            planes[...] = cast(read, image.dtype)
        return placed

    def _release(self) -> None:
        self._stream.on_poll.remove(self._advance_if_current)
        super()._release()
        passes = self._resize, self._resize_height, self._pack
        for part in (*passes, self._narrowed, self._resized, self._packed, self._bridge):
            part.delete()
        self._api.delete(self._api.DeleteVertexArrays, self._vertex_array)
