"""A rendered frame to a model's input."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._host.graphics import Job, Placed, Stream, StreamPort
from .._vocabulary import now_ms
from .._vocabulary.errors import UsageError
from ._cuda import Bridge
from ._fitting import Fit, ImageInput, Layout, Placement
from ._readback import ReadRing, Transfer
from ._shaders import PACK, RESIZE, RESIZE_WORDS, Pass, pack_colours
from ._source import WORDS, Rectangle, Target, rectangle
from ._state import Borrowed

_LUMA = 0.299, 0.587, 0.114, 0.0
_TEXEL_BYTES = 16
_LARGEST_BOX = 1024
"""Texels for one fragment to average. Drivers cut long loops short, and GPUs crawl on them."""


class Capture(ReadRing):
    """Feeds a stream from a framebuffer or texture. Size, layout and type come from the model.

    The model gets `(pixel * scale - mean) / std`, where a pixel runs from 0 to 255. Making one
    compiles shaders, so do it outside the loop.

    Args:
        fit: "stretch", "letterbox" (bars of `pad`, a pixel value) or "crop" (keep the centre).
        mean: One number or one per channel, in the model's order; `std` and `pad` likewise.
        channels: The model's order of colours. A model of one channel gets luma.
        input: The image input's name, if the model has several that could be it.
        size: The model's width and height, if it leaves them open. `layout` likewise.
    """

    def __init__(
        self,
        stream: Stream,
        *,
        fit: Fit,
        scale: ArrayLike,
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        pad: ArrayLike = 0.0,
        channels: Literal["rgb", "bgr"] = "rgb",
        input: str | None = None,
        size: Sequence[int] | None = None,
        layout: Layout | None = None,
        buffers: int = 4,
    ) -> None:
        for name, value, allowed in (
            ("fit", fit, get_args(Fit)),
            ("channels", channels, ("rgb", "bgr")),
            ("layout", layout, (None, *get_args(Layout))),
        ):
            if value not in allowed:
                raise UsageError(f"{name} must be one of {allowed}, not {value!r}")
        self._stream, self._fit = StreamPort(stream), fit
        self._runtime = self._stream.runtime
        for name, numbers in (("scale", scale), ("mean", mean), ("std", std), ("pad", pad)):
            _numbers(name, numbers)
        if not np.all(std):
            raise UsageError(f"std must not be 0, but is {std!r}")
        super().__init__(buffers)
        api = self._api
        self._describing = input, size, layout
        self._colours = scale, mean, std, pad, channels
        self._image: ImageInput | None = None
        self._resize, self._shorten = Pass(api, RESIZE), Pass(api, RESIZE_WORDS)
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
        """Capture the source as it is now if the stream has a use for it, and say whether it had.

        Call it every frame. The arguments are those of `Readback.request`; `inputs` holds the
        model's other inputs, if any. A later `request` or `Stream.poll` passes the frame on.
        """
        self._check()
        self._stream.check()
        self._collect(len(self._slots))
        on_the_way = sum(not (t.copy and t.copy.done()) for t in self._transfers)
        if not self._read_model() or not self._stream.wants_input(self._latency_ms, on_the_way):
            return False
        return self._capture(framebuffer, texture, size, tag, region, top_down, inputs) is not None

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

        The context must be current whenever this task runs. In a spawned coroutine, the source is
        read at the frame's end mark.
        """
        if not self._read_model():
            await self._stream.ready()
            self._read_model()
        job: Job = await self._await(
            lambda: self._capture(framebuffer, texture, size, tag, region, top_down, inputs)
        )
        await job
        return job

    def _advance_if_current(self) -> None:
        if self._transfers and self._api.is_current():
            self._collect(len(self._slots))

    def _read_model(self) -> bool:
        if self._image is None and (specs := self._stream.inputs) is not None:
            image = ImageInput.read(specs, *self._describing)
            if (
                image.height * image.channels > self._api.max_size
                or image.width > self._api.max_size
            ):
                raise UsageError(
                    f"{image.shape} is past the driver's limit of {self._api.max_size}"
                )
            scale, mean, std, pad, channels = self._colours
            order = [2, 1, 0, 3] if channels == "bgr" else [0, 1, 2, 3]
            weights = np.array([_LUMA] * 4) if image.channels == 1 else np.eye(4)[order]
            self._gain = _per_channel("scale", scale, image) / _per_channel("std", std, image)
            self._bias = -_per_channel("mean", mean, image) / _per_channel("std", std, image)
            self._pad = _per_channel("pad", pad, image)
            padding = self._pad[order] / 255
            self._uniforms = {
                True: pack_colours(padding, weights, np.ones(4), np.zeros(4), as_bytes=True),
                False: pack_colours(padding, weights, self._gain, self._bias, as_bytes=False),
            }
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
    ) -> Transfer | None:
        api, image, began_ms = self._api, self._image, now_ms()
        assert image is not None
        area = rectangle(api, size, region, top_down)
        if not area.width or not area.height:
            return None
        if (slot := self._free_slot()) is None:
            self.dropped += 1
            return None
        placement = Placement.fit(area if top_down else area.flipped(size[1]), image, self._fit)
        placement.frame = self._runtime.frame
        others = self._runtime.snapshot(inputs) if inputs else {}
        row = image.width * (1 if image.is_planar else image.channels)
        lease = None
        if self._bridge.is_open() and image.dtype == np.float32 and row % 4 == 0:
            lease = self._bridge.lease(image.shape, image.dtype)
        with Borrowed(api) as state:
            self._source.bind(state, framebuffer, texture, depth=False)
            self._source.resolve(state, area, size)
            state.plain_drawing(self._vertex_array)
            self._draw_resized(state, placement, area, None if top_down else size[1])
            # Bytes of the picture alone are the least to move, unless they would lose something.
            as_bytes = lease is None and self._source.fits_bytes
            texels = self._draw_packed(state, placement.content, as_bytes)
            nbytes = texels[0] * texels[1] * _TEXEL_BYTES
            state.read_from(self._packed.framebuffer)
            slot.bind(state, nbytes, persistent=lease is None)
            state.tight_rows(packing=True)
            api.ReadPixels(0, 0, *texels, *WORDS[1:], None)

        epoch = self._stream.epoch

        def push(make_tensor: Callable[[], Placed]) -> Job:
            arrived_ms = now_ms()
            placement.gpu_wait_ms = self._latency_ms = arrived_ms - began_ms
            job = self._stream.push(
                {image.name: make_tensor(), **others}, tag, placement, began_ms, epoch
            )
            self._runtime.note("fences", "capture", began_ms, arrived_ms)
            self._runtime.note("capture copies", "to tensor", arrived_ms, now_ms())
            return job

        self._runtime.report_path("pbo" if lease is None else "cuda")
        if lease is None:
            rows = texels[1], -1
            return self._begin(
                slot,
                nbytes,
                lambda data: push(
                    lambda: self._tensor(data.reshape(rows), placement.content, as_bytes)
                ),
            )
        self._bridge.copy(slot, lease, to_gl=False)

        def push_when_copied() -> Job:
            lease.sleep()
            return push(lease.placed)

        slot.is_taken = True
        self._transfers.append(Transfer(slot, 0, int, self._copy(push_when_copied, inline=False)))
        return self._transfers[-1]

    def _draw_resized(
        self, state: Borrowed, placement: Placement, area: Rectangle, top: int | None
    ) -> None:
        """`top` is GL's y at the top of a bottom-up source. The result is always top-down."""
        (x, y), (across, down), size = placement.corner, placement.stride, placement.content[2:]
        y, down = (y, down) if top is None else (top - y, -down)
        source, right = self._source, area.x + area.width - 1
        common = [
            area.x,
            area.y,
            right,
            area.y + area.height - 1,
            source.is_srgb,
            source.is_grey,
            0,
            0,
        ]
        if max(across, 1) * max(abs(down), 1) <= _LARGEST_BOX:
            self._resized.draw_to(state, WORDS, *size)
            self._resize.draw(state, source.copy.texture, size, [x, y, across, down, *common])
            return
        narrow = size[0], area.height
        self._narrowed.draw_to(state, WORDS, *narrow)
        self._resize.draw(state, source.copy.texture, narrow, [x, area.y, across, 1, *common])
        self._resized.draw_to(state, WORDS, *size)
        numbers = [0, y - area.y, 1, down, 0, 0, size[0] - 1, area.height - 1, 0, 0, 0, 0]
        self._shorten.draw(state, self._narrowed.texture, size, numbers)

    def _draw_packed(self, state: Borrowed, content: Rectangle, as_bytes: bool) -> tuple[int, int]:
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
        """Write what was read straight into shared memory. This runs off the render thread."""
        image = self._image
        assert image is not None
        placed, count = self._runtime.place(image.dtype, image.shape), image.channels
        x, y, width, height = content if as_bytes else (0, 0, image.width, image.height)
        data: NDArray[Any] = rows if as_bytes else rows.view(np.float32)
        if image.is_planar:
            planes = placed.owner.reshape(count, image.height, image.width)
            data = data[:, :width].reshape(count, height, width)
        else:
            data = data[:, : width * count].reshape(height, width, count).transpose(2, 0, 1)
            planes = placed.owner.reshape(image.height, image.width, count).transpose(2, 0, 1)
        levels = _cast(np.arange(256) * self._gain[:, None] + self._bias[:, None], image.dtype)
        padding = _cast(self._pad * self._gain + self._bias, image.dtype)
        for channel, (plane, read) in enumerate(zip(planes, data, strict=True)):
            inside = plane[y : y + height, x : x + width]
            for bar in (plane[:y], plane[y + height :], plane[:, :x], plane[:, x + width :]):
                bar[...] = padding[channel]
            if not as_bytes:
                inside[...] = _cast(read, image.dtype)
            elif image.dtype == np.float32:  # Several times as fast as looking levels up.
                np.multiply(read, np.float32(self._gain[channel]), inside)
                if self._bias[channel]:
                    inside += np.float32(self._bias[channel])
            else:
                inside[...] = levels[channel][read]
        return placed

    def _release(self) -> None:
        self._stream.on_poll.remove(self._advance_if_current)
        super()._release()
        passes = self._resize, self._shorten, self._pack
        for part in (*passes, self._narrowed, self._resized, self._packed, self._bridge):
            part.delete()
        self._api.delete(self._api.DeleteVertexArrays, self._vertex_array)


def _numbers(name: str, value: Any) -> NDArray[np.float64]:
    numbers = np.asarray(value, object).ravel()
    if not all(isinstance(number, Real) and math.isfinite(number) for number in numbers):
        raise UsageError(f"{name} must be a number, or one for each channel, not {value!r}")
    return numbers.astype(np.float64)


def _per_channel(name: str, value: ArrayLike, image: ImageInput) -> NDArray[np.float64]:
    numbers = _numbers(name, value)
    if numbers.size not in (1, image.channels):
        raise UsageError(f"{name} has {numbers.size} values, for {image.channels} channels")
    return np.resize(numbers, 4)


def _cast(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.nextafter(np.iinfo(dtype).max + 1.0, 0)
        values = np.rint(np.nan_to_num(values.astype(np.float64))).clip(low, high)
    with np.errstate(over="ignore"):
        return values.astype(dtype, copy=False)
