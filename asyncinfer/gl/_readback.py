"""Reading pixels and buffers back from the GPU without waiting for it.

Each read is a transfer. The GPU writes into a slot (a pixel buffer with a fence; see `_ring`). A
later call finds that the fence has passed and starts copying the bytes out, and the slot is free
again once the result has been collected. `ReadRing` has this logic, which `Readback` and `Capture`
share.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from .._host.graphics import current_loop, once_drawn
from .._vocabulary.errors import Error, GLError, JobCancelled, UsageError
from . import _enums as E
from ._ring import INLINE_BYTES, Ring, Slot
from ._source import Surface, gl_name, rectangle
from ._state import Borrowed

POLL_S = 0.0005

_FORMATS: dict[str, tuple[int, int, np.dtype[Any], tuple[int, ...]]] = {
    "rgba8": (E.RGBA, E.UNSIGNED_BYTE, np.dtype(np.uint8), (4,)),
    "rgba32f": (E.RGBA, E.FLOAT, np.dtype(np.float32), (4,)),
    "depth": (E.DEPTH_COMPONENT, E.FLOAT, np.dtype(np.float32), ()),
}
# OpenGL ES gives fixed-point depth only as integers.
_GLES_DEPTHS: dict[int, tuple[int, np.dtype[Any]]] = {
    E.DEPTH_COMPONENT16: (E.UNSIGNED_SHORT, np.dtype(np.uint16)),
    E.DEPTH_COMPONENT24: (E.UNSIGNED_INT, np.dtype(np.uint32)),
    E.DEPTH24_STENCIL8: (E.UNSIGNED_INT, np.dtype(np.uint32)),
}


@dataclass(frozen=True)
class Pixels:
    """The result of one read, with the tag that its request gave."""

    array: NDArray[Any]
    """The caller owns this array and may keep it. An image's first row is its top one."""
    tag: Any


@dataclass(eq=False)
class Transfer:
    """One read, from the GL call that starts it until its result is collected."""

    slot: Slot
    size: int
    convert: Callable[[NDArray[np.uint8]], Any]
    """Makes the result from the mapped bytes, perhaps on another thread. It must keep no view."""
    hand_over: Callable[[], None] | None = None
    """If set, this is called once the fence has passed, to copy the slot to CUDA memory."""
    copy: Future[Any] | None = None
    owner: Literal["poll", "awaiter", "nobody"] = "poll"
    """Who collects the result. It is "nobody" once the awaiting task has stopped waiting."""


class ReadRing(Ring):
    """A ring of slots for reading. Its transfers finish in the order in which they began."""

    def __init__(self, buffers: int) -> None:
        super().__init__(buffers, reading=True)
        self._source = Surface(self._api)
        self._transfers: deque[Transfer] = deque()

    def _begin(
        self, slot: Slot, size: int, convert: Callable[[NDArray[np.uint8]], Any]
    ) -> Transfer:
        slot.fence()
        slot.is_taken = True
        self._transfers.append(Transfer(slot, size, convert))
        return self._transfers[-1]

    def _begin_without_gpu(self, slot: Slot, finish: Callable[[], Any]) -> Transfer:
        """Queue a transfer whose pixels have already been read.

        No data passes through the slot. It is taken so that this transfer counts against the ring's
        size as others do.
        """
        slot.is_taken = True
        self._transfers.append(transfer := Transfer(slot, 0, lambda _: finish()))
        self._advance()
        return transfer

    def _advance(self) -> None:
        """Start the copy of each transfer whose fence has passed."""
        in_order = True
        for transfer in self._transfers:
            if transfer.copy is None:
                if not transfer.slot.has_passed():
                    return
                if transfer.hand_over:
                    transfer.hand_over()
                size = transfer.size
                data = transfer.slot.memory(size) if size else np.empty(0, np.uint8)
                inline = in_order and size <= INLINE_BYTES and not transfer.hand_over
                transfer.copy = self._copy(partial(transfer.convert, data), inline=inline)
            in_order = in_order and transfer.copy.done()

    def _take(self, transfer: Transfer) -> Any:
        """Free a finished transfer's buffer and give its result; None if it has not finished."""
        if transfer.copy is None or not transfer.copy.done():
            return None
        self._transfers.remove(transfer)
        transfer.slot.unmap()
        transfer.slot.is_taken = False
        return transfer.copy.result()

    def _collect(self, count: int) -> list[Any]:
        """Give up to `count` results that nobody awaits, and drop those whose awaiter has gone."""
        self._advance()
        results: list[Any] = []
        for transfer in list(self._transfers):
            if transfer.owner == "nobody":
                with suppress(Error):
                    if (result := self._take(transfer)) is not None:
                        self._abandon(result)
            elif transfer.owner == "poll" and len(results) < count:
                with suppress(JobCancelled):  # A capture from before its stream was reset.
                    if (result := self._take(transfer)) is None:
                        break
                    results.append(result)
        return results

    def _abandon(self, result: Any) -> None:
        """Dispose of a result that no task is waiting for any more. By default, do nothing."""

    async def _await(self, begin: Callable[[], Transfer | None]) -> Any:
        """Call `begin` once the frame is drawn and a slot is free, then wait for the result."""
        loop = current_loop()
        transfer: Transfer | None = None

        def try_to_begin() -> None:
            nonlocal transfer
            self._check()
            if self._has_free_slot():
                if (transfer := begin()) is None:
                    raise UsageError("there is nothing to read: the size is 0")
                transfer.owner = "awaiter"

        try:
            await once_drawn(try_to_begin)
            while transfer is None:
                await loop.sleep(POLL_S)
                await once_drawn(try_to_begin)
            while True:
                await loop.sleep(POLL_S)
                self._check()
                self._advance()
                if (result := self._take(transfer)) is not None:
                    return result
        finally:
            if transfer:
                transfer.owner = "nobody"

    def _has_free_slot(self) -> bool:
        self._collect(0)
        return self._free_slot() is not None

    def _release(self) -> None:
        super()._release()
        self._source.delete()
        self._transfers.clear()


class Readback(ReadRing):
    """Reads framebuffers, textures and buffer objects without waiting for the GPU.

    Call `request` to start a read, and `poll` in later frames to collect it. Each read occupies one
    of `buffers` pixel buffer objects (PBOs) until it has been collected.
    """

    def __init__(self, buffers: int = 4) -> None:
        super().__init__(buffers)

    def request(
        self,
        framebuffer: int | None = None,
        texture: int | None = None,
        *,
        size: Sequence[int] | int,
        tag: Any = None,
        buffer: int | None = None,
        region: Sequence[int] | None = None,
        format: Literal["rgba8", "rgba32f", "depth"] = "rgba8",
        top_down: bool = False,
        offset: int = 0,
    ) -> bool:
        """Start reading the source as it is now. Gives False if the ring is full or `size` is 0.

        Args:
            framebuffer: With no source named, the framebuffer being drawn to is read.
            size: The source's width and height; for a `buffer`, the bytes to read from `offset`.
            region: x, y, width and height, from the top left. By default, all of the source.
            top_down: The source's first row is its top one, as in a texture made from an image.
        """
        self._check()
        if not self._has_free_slot():
            self.dropped += 1
            return False
        if buffer is not None:
            if framebuffer is not None or texture is not None or not isinstance(size, Integral):
                raise UsageError("a buffer is read on its own, and its size is a number of bytes")
            return self._read_buffer(gl_name(buffer), offset, int(size), tag)
        if format not in _FORMATS:
            raise UsageError(f"format must be one of {list(_FORMATS)}, not {format!r}")
        api, source, dimensions = self._api, self._source, cast(Sequence[int], size)
        area = rectangle(api, dimensions, region, top_down)
        if not area.width or not area.height:
            return False
        layout, kind, dtype, channels = _FORMATS[format]
        shape = area.height, area.width, *channels
        nbytes, slot = math.prod(shape) * dtype.itemsize, self._free_slot()
        assert slot is not None
        with Borrowed(api) as state:
            source.bind(state, framebuffer, texture, depth=format == "depth")
            if api.is_gles:
                self._check_gles(format)
                if format == "depth" and source.format.internal in _GLES_DEPTHS:
                    kind, dtype = _GLES_DEPTHS[source.format.internal]
            if source.is_multisampled:
                source.resolve(state, area, dimensions)
            slot.bind(state, nbytes)
            state.tight_rows(packing=True)
            state.plain_values()
            api.ReadPixels(*area, layout, kind, None)

        def convert(data: NDArray[np.uint8]) -> Pixels:
            rows = data.view(dtype)[: math.prod(shape)].reshape(shape)[:: 1 if top_down else -1]
            if format == "depth" and dtype.kind == "u":
                return Pixels((rows / np.iinfo(dtype).max).astype(np.float32), tag)
            return Pixels(rows.copy(), tag)

        self._begin(slot, nbytes, convert)
        return True

    def poll(self) -> Pixels | None:
        """Give the oldest read if it has arrived. Each read holds its buffer until it is polled."""
        self._check()
        return next(iter(self._collect(1)), None)

    async def read(self, *sources: int | None, **options: Any) -> Pixels:
        """Like `request`, then wait for that read under trio or asyncio.

        The context must be current whenever this task runs.
        """
        pixels: Pixels = await self._await(
            lambda: self._transfers[-1] if self.request(*sources, **options) else None
        )
        return pixels

    def _read_buffer(self, buffer: int, offset: int, size: int, tag: Any) -> bool:
        api, slot = self._api, self._free_slot()
        assert slot is not None
        if not api.IsBuffer(buffer):
            raise GLError(f"{buffer} is not a buffer in this context")
        with Borrowed(api) as state:
            state.buffer(E.COPY_READ_BUFFER, buffer)
            whole = api.wide_query(api.GetBufferParameteri64v, E.COPY_READ_BUFFER, E.BUFFER_SIZE)
            if not 0 <= offset <= offset + size <= whole:
                raise UsageError(f"buffer {buffer} has {whole} bytes, so not {size} from {offset}")
            if not size:
                return False
            slot.bind(state, size)
            api.CopyBufferSubData(E.COPY_READ_BUFFER, E.PIXEL_PACK_BUFFER, offset, 0, size)
        self._begin(slot, size, lambda data: Pixels(data.copy(), tag))
        return True

    def _check_gles(self, format: str) -> None:
        if format == "depth":
            if "GL_NV_read_depth" not in self._api.extensions:
                raise GLError("this OpenGL ES driver cannot read depth; draw it to a colour target")
        elif self._source.is_float != (format == "rgba32f"):
            right = "rgba32f" if self._source.is_float else "rgba8"
            raise GLError(f"OpenGL ES does not convert as it reads; use format={right!r}")
