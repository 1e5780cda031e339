"""`Upload`, which writes an array or a model's output to a texture without waiting for the GPU.

The image is first copied into a slot (a pixel buffer with a fence; see `_ring`), and GL then fills
the texture from the slot. On CUDA, the worker can leave a job's output in a lease, which is GPU
memory shared with this process (see `_cuda`). The slot is then filled from the lease.
"""

from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from .._host.graphics import Job, RuntimePort, Stream, StreamPort, output_of
from .._pictures.fitting import Layout
from .._vocabulary import now_ms
from .._vocabulary.errors import UsageError
from . import _enums as E
from ._cuda import Bridge, Lease
from ._ring import INLINE_BYTES, Ring, Slot
from ._source import Format, allocate
from ._state import Borrowed

_LAYOUTS = {1: E.RED, 2: E.RG, 4: E.RGBA}
_TYPES = {
    "uint8": (E.UNSIGNED_BYTE, {1: E.R8, 2: E.RG8, 4: E.RGBA8}),
    "float16": (E.HALF_FLOAT, {1: E.R16F, 2: E.RG16F, 4: E.RGBA16F}),
    "float32": (E.FLOAT, {1: E.R32F, 2: E.RG32F, 4: E.RGBA32F}),
}


class _Write(NamedTuple):
    slot: Slot
    format: Format
    size: tuple[int, int]
    tag: Any
    copy: Future[None]
    began_ms: float


class Upload(Ring):
    """Owns a texture, and fills it through a ring of `buffers` fenced unpack buffers.

    The image's top row is the texture's first, at v = 0. uint8 and bool become 8-bit colour, and
    other numbers floats of the same value. Three channels gain an opaque alpha.

    Args:
        stream: The stream whose jobs will be written. On CUDA, naming it lets the texture be
            filled straight from GPU memory.
        output: Which output of a job to write, if the model has several.
        layout: "nchw" or "nhwc", if the shape does not show which axis holds the channels.
    """

    def __init__(
        self,
        stream: Stream | None = None,
        *,
        output: str | None = None,
        layout: Layout | None = None,
        buffers: int = 3,
    ) -> None:
        if layout not in (None, *get_args(Layout)):
            raise UsageError(f"layout must be 'nchw' or 'nhwc', not {layout!r}")
        self._stream = port = None if stream is None else StreamPort(stream)
        super().__init__(buffers, reading=False)
        self.texture = self._api.make(self._api.GenTextures)
        """The texture's GL name, which never changes. Before any write it has one clear texel."""
        self.size = 1, 1
        self.tag: Any = None
        """The tag of the write that the texture now shows."""
        self._output, self._layout = output, layout
        self._format: Format | None = None
        self._writes: deque[_Write] = deque()
        self._leases: dict[Slot, Lease] = {}
        self._bridge = port and Bridge(self._api, port.runtime, self._copier)
        self._runtime: RuntimePort | None = None
        self._write(np.zeros((1, 1, 4), np.uint8), None, borrow=False)
        self._runtime = port.runtime if port else None

    def write(self, image: Job | NDArray[Any], *, tag: Any = None, borrow: bool = False) -> bool:
        """Start writing an image to the texture. Returns False if every buffer is in use.

        The image is height by width, with up to 4 channels before or after those axes. An array is
        copied now, and the next draw shows it. A job's output, or an array with `borrow=True`, is
        copied on another thread if it is large. In that case do not change the array meanwhile, and
        call `poll` each frame to finish the write.
        """
        self.poll()
        if not isinstance(image, Job):
            return self._write(self._as_image(np.asarray(image)), tag, borrow)
        self._runtime, values, lease = output_of(image)
        name, array = self._pick(values)
        tag, picture = image.tag if tag is None else tag, self._as_image(array)
        is_ours = lease is not None and lease.bridge is self._bridge and lease.shape == array.shape
        stream, bridge = self._stream, self._bridge
        if (
            stream
            and bridge
            and stream.is_on_cuda
            and bridge.is_open()
            and _needs_no_change(picture)
        ):
            stream.copy_outputs_to(_OutputLeases(bridge, name, array))
        self._runtime.report_path("cuda" if is_ours else "pbo", only_if_unknown=not self._stream)
        return self._write(picture, tag, True, lease if is_ours else None)

    def poll(self) -> bool:
        """Send finished copies on to the texture, and return whether the texture changed."""
        self._check()
        if self._bridge:
            self._bridge.advance()
        api, changed = self._api, False
        while self._writes and self._writes[0].copy.done():
            slot, format, size, self.tag, copy, began_ms = self._writes.popleft()
            slot.unmap()
            slot.is_taken = False
            copy.result()
            with Borrowed(api) as state:
                if (format, size) != (self._format, self.size):
                    smooth = not api.is_gles or format.type != E.FLOAT
                    allocate(state, self.texture, format, *size, E.LINEAR if smooth else E.NEAREST)
                    self._format, self.size = format, size
                state.texture(self.texture)
                state.buffer(E.PIXEL_UNPACK_BUFFER, slot.name)
                state.tight_rows(packing=False)
                state.plain_values()
                api.TexSubImage2D(E.TEXTURE_2D, 0, 0, 0, *size, *format[1:], None)
            slot.fence()
            changed = True
            if self._runtime:
                self._runtime.note("uploads", "to texture", began_ms, now_ms())
        return changed

    def _write(
        self, image: NDArray[Any], tag: Any, borrow: bool, lease: Lease | None = None
    ) -> bool:
        if (slot := self._free_slot()) is None:
            self.dropped += 1
            return False
        began_ms, (height, width, given) = now_ms(), image.shape
        channels = 4 if given == 3 else given
        dtype = np.dtype({"bool": "uint8"}.get(image.dtype.name, image.dtype.name))
        dtype = dtype if dtype.name in _TYPES else np.dtype(np.float32)
        kind, internal = _TYPES[dtype.name]
        nbytes = height * width * channels * dtype.itemsize
        self._leases.pop(slot, None)
        with Borrowed(self._api) as state:
            slot.bind(state, nbytes, persistent=lease is None)
        if lease is not None:
            lease.bridge.copy(slot, lease, to_gl=True)
            # Keep the lease until this slot is used again, by which time the copy is over.
            self._leases[slot] = lease
            copy = self._copy(lambda: None, inline=True)
        else:
            target = slot.memory(nbytes).view(dtype).reshape(height, width, channels)
            copy = self._copy(
                lambda: _fill(target, image), inline=not borrow or nbytes <= INLINE_BYTES
            )
        slot.is_taken = True
        format = Format(internal[channels], _LAYOUTS[channels], kind)
        self._writes.append(_Write(slot, format, (width, height), tag, copy, began_ms))
        self.poll()
        return True

    def _pick(self, result: dict[str, Any]) -> tuple[str, NDArray[Any]]:
        name = self._output or (next(iter(result)) if len(result) == 1 else None)
        if name is None or name not in result:
            problem = f"there is no output {name!r}" if name else "name one with output="
            raise UsageError(f"the job has the outputs {list(result)}; {problem}")
        return name, np.asarray(result[name])

    def _as_image(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view with the axes height, width and channels."""
        image = array
        while image.ndim > 3 and len(image) == 1:
            image = image[0]
        if image.ndim == 2:
            image = image[..., None]
        elif image.ndim == 3:
            first, last = image.shape[0] <= 4, image.shape[2] <= 4
            if self._layout is None and first and last:
                raise UsageError(
                    f"which axis of {array.shape} holds channels? Give layout='nchw' or 'nhwc'"
                )
            if self._layout == "nchw" or (self._layout is None and first):
                image = image.transpose(1, 2, 0)
        fits = image.ndim == 3 and image.shape[2] <= 4 and min(image.shape) > 0
        if not fits or max(image.shape) > self._api.max_size or image.dtype.kind not in "biuf":
            raise UsageError(
                f"{array.dtype}{list(array.shape)} is not one image of up to 4 channels and "
                f"{self._api.max_size} pixels a side"
            )
        return image

    def _release(self) -> None:
        if self._stream:
            self._stream.copy_outputs_to(None)
        super()._release()
        if self._bridge:
            self._bridge.delete()
        self._api.delete(self._api.DeleteTextures, self.texture)


class _OutputLeases:
    """Gives each job of a stream a lease to copy its output to, sized like the last output."""

    def __init__(self, bridge: Bridge, output: str, like: NDArray[Any]) -> None:
        self._bridge, self._output, self._like = bridge, output, (like.shape, like.dtype)

    def __call__(self) -> Lease | None:
        if lease := self._bridge.lease(*self._like):
            lease.output = self._output
        return lease


def _needs_no_change(image: NDArray[Any]) -> bool:
    """Whether the image's bytes can go into a texture as they are."""
    return image.flags.c_contiguous and image.shape[2] in _LAYOUTS and image.dtype.name in _TYPES


def _fill(target: NDArray[Any], image: NDArray[Any]) -> None:
    full = 255 if target.dtype == np.uint8 else 1
    image = image * np.uint8(full) if image.dtype == bool else image
    if image.shape[2] == target.shape[2] and image.strides[2] == image.itemsize:
        target[...] = image
        return
    # Copying channel by channel is faster than one assignment, for which numpy's innermost loop
    # would run over just three channels.
    for channel in range(target.shape[2]):
        target[..., channel] = image[..., channel] if channel < image.shape[2] else full
