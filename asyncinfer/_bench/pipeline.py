"""The strategies for `bench --pipeline`, which measures rendering, capture, inference and upload.

Each strategy reads the rendered frame, runs the subject (the model under test) on it, and writes an
output to a texture. The rivals use ordinary blocking GL calls, and asyncinfer uses `gl.Capture` and
`gl.Upload`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .. import Model, Runtime, gl
from .._pictures.fitting import ImageInput
from .._vocabulary import now_ms
from .process import SPAWN, IdleProcess
from .scene import Renderer
from .strategies import Asyncinfer, Blocking, Strategy, Thread, WholeRuns
from .subject import Result, Subject

_OVERLAY_SIDE = 256


def lineup(
    runtime: Runtime, model: Model, subject: Subject, renderer: Renderer, processes: list[str]
) -> Iterator[Strategy]:
    """Yield the strategies to compare, with asyncinfer last."""
    assert model.inputs is not None
    shape = next((a.shape for a in subject.feeds(0).values() if a.ndim in (3, 4)), (0, 0, 0))
    size = shape[:-3:-1] if shape[-3] <= 4 else shape[-2:-4:-1]
    image = ImageInput.read(model.inputs, None, size, None)
    plain = _BlockingGL(renderer)
    yield _Blocking(subject, plain, _Mailbox.of(renderer.size, image))
    yield _Thread(subject, plain, _Mailbox.of(renderer.size, image))
    for name in processes:
        yield _IdleProcess(name, subject, plain, _Mailbox.of(renderer.size, image))
    yield _Asyncinfer(runtime, model, subject, renderer, image)


def to_tensor(pixels: Any, size: tuple[int, int], image: ImageInput) -> NDArray[Any]:
    """Resize and convert a frame on the CPU, as a program without `Capture` would."""
    frame = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
    small = frame.resize((image.width, image.height), Image.Resampling.BILINEAR)
    array = np.asarray(small)[::-1, :, : image.channels]
    array = array.transpose(2, 0, 1) if image.is_planar else array
    tensor = np.multiply(array, np.float32(_scale(image)), order="C")
    return np.asarray(tensor.astype(image.dtype, copy=False).reshape(image.shape))


def _scale(image: ImageInput) -> float:
    return 1 / 255 if image.dtype.kind == "f" else 1


def _overlay(output: Any) -> NDArray[np.float32]:
    """Any model's output, as a small square picture."""
    values = np.ravel(output)
    side = min(_OVERLAY_SIDE, int(values.size**0.5))
    return np.asarray(values[: side * side].reshape(side, side), np.float32)


@dataclass(frozen=True)
class _Mailbox:
    """Memory that the loop shares with the thread or process that resizes frames and runs them."""

    size: tuple[int, int]
    image: ImageInput
    pixels: Any
    overlay: Any
    read_ms: Any
    """When the pixels were read. It is 0 once they are taken, which asks the loop for more."""
    side: Any

    @classmethod
    def of(cls, size: tuple[int, int], image: ImageInput) -> _Mailbox:
        pixels, overlay = (
            SPAWN.RawArray("B", 4 * n) for n in (size[0] * size[1], _OVERLAY_SIDE**2)
        )
        return cls(size, image, pixels, overlay, SPAWN.RawValue("d"), SPAWN.RawValue("i"))

    @property
    def picture(self) -> NDArray[np.float32]:
        return np.ndarray((self.side.value,) * 2, np.float32, self.overlay)

    def infer(self, session: Any, subject: Subject, number: int) -> float:
        # If no new frame has been read, run the old one again instead of waiting.
        read_ms = self.read_ms.value or now_ms()
        tensor = to_tensor(self.pixels, self.size, self.image)
        self.read_ms.value = 0
        picture = _overlay(session.run(None, subject.feeds(number) | {self.image.name: tensor})[0])
        self.side.value = len(picture)
        self.picture[:] = picture
        return float(read_ms)


class _BlockingGL:
    """Synchronous reads and uploads."""

    def __init__(self, renderer: Renderer) -> None:
        self._gl = renderer.gl
        self._texture = self._gl.glGenTextures(1)
        self._shape: tuple[int, ...] = ()

    def read(self, box: _Mailbox) -> None:
        if not box.read_ms.value:
            api, began_ms = self._gl, now_ms()
            api.glReadPixels(0, 0, *box.size, api.GL_RGBA, api.GL_UNSIGNED_BYTE, box.pixels)
            box.read_ms.value = began_ms

    def show(self, box: _Mailbox) -> None:
        api, picture = self._gl, box.picture
        api.glBindTexture(api.GL_TEXTURE_2D, self._texture)
        source = api.GL_RED, api.GL_FLOAT, picture
        if picture.shape == self._shape:
            api.glTexSubImage2D(api.GL_TEXTURE_2D, 0, 0, 0, *picture.shape, *source)
        else:
            api.glTexImage2D(api.GL_TEXTURE_2D, 0, api.GL_R32F, *picture.shape, 0, *source)
            self._shape = picture.shape


class _Blocking(Blocking):
    def __init__(self, subject: Subject, plain: _BlockingGL, box: _Mailbox) -> None:
        super().__init__(subject)
        self._plain, self._box = plain, box

    def _infer(self, number: int) -> None:
        self._plain.read(self._box)
        self._box.infer(self._session, self.subject, number)
        self._plain.show(self._box)


class _ReadsAhead(WholeRuns):
    """A strategy whose loop reads a new frame whenever the model has taken the previous one."""

    _plain: _BlockingGL
    _box: _Mailbox

    def start(self) -> None:
        self._box.read_ms.value = 0
        super().start()

    def end_frame(self) -> None:
        self._plain.read(self._box)

    def deliver(self, result: Result) -> None:
        self._plain.show(self._box)
        super().deliver(result)


class _Thread(_ReadsAhead, Thread):
    def __init__(self, subject: Subject, plain: _BlockingGL, box: _Mailbox) -> None:
        Thread.__init__(self, subject)
        self._plain, self._box = plain, box

    def _infer(self, number: int) -> float:
        return self._box.infer(self._session, self.subject, number)


class _IdleProcess(_ReadsAhead, IdleProcess):
    def __init__(self, name: str, subject: Subject, plain: _BlockingGL, box: _Mailbox) -> None:
        IdleProcess.__init__(self, name, subject, box.infer)
        self._plain, self._box = plain, box


class _Asyncinfer(Asyncinfer):
    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        subject: Subject,
        renderer: Renderer,
        image: ImageInput,
    ) -> None:
        super().__init__(runtime, model, subject)
        self._size = renderer.size
        self._others = {
            name: value for name, value in subject.feeds(0).items() if name != image.name
        }
        self._capture = gl.Capture(
            self._stream, fit="stretch", scale=_scale(image), size=(image.width, image.height)
        )
        self._upload = gl.Upload()

    def _exchange(self) -> None:
        if job := self._stream.poll():
            result = self._take(job)
            output = next(iter(result.values())) if isinstance(result, dict) else result
            self._upload.write(_overlay(output), borrow=True)
        self._upload.poll()

    def end_frame(self) -> None:
        self._capture.request(size=self._size, tag=(0, now_ms()), inputs=self._others)
        self._runtime.end_frame()

    def close(self) -> None:
        self._capture.close()
        self._upload.close()
