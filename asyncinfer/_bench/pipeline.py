"""Strategies for the whole pipeline: render, capture, infer and upload."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .. import Model, Runtime, gl
from .._vocabulary import now_ms
from ..gl._fitting import ImageInput
from .scene import Renderer
from .strategies import Asyncinfer, Blocking, Strategy, Thread
from .subject import Subject


def lineup(runtime: Runtime, model: Model, subject: Subject, renderer: Renderer) -> list[Strategy]:
    assert model.inputs is not None
    shape = next((a.shape for a in subject.feeds.values() if a.ndim in (3, 4)), (0, 0, 0))
    size = shape[:-3:-1] if shape[-3] <= 4 else shape[-2:-4:-1]
    image = ImageInput.read(model.inputs, None, size, None)
    plain = _Plain(renderer, image)
    return [
        Strategy(),
        _Blocking(subject, plain),
        _Thread(subject, plain),
        _Asyncinfer(runtime, model, subject, renderer, image),
    ]


def to_tensor(pixels: bytes, size: tuple[int, int], image: ImageInput) -> NDArray[Any]:
    """What a program without `Capture` does on the CPU."""
    frame = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
    small = frame.resize((image.width, image.height), Image.Resampling.BILINEAR)
    array = np.asarray(small)[::-1, :, : image.channels]
    array = array.transpose(2, 0, 1) if image.is_planar else array
    tensor = np.multiply(array, np.float32(_scale(image)), order="C")
    return np.asarray(tensor.astype(image.dtype, copy=False).reshape(image.shape))


def _scale(image: ImageInput) -> float:
    return 1 / 255 if image.dtype.kind == "f" else 1


def _overlay(output: Any) -> NDArray[np.float32]:
    """Any model's output, as a square picture of up to 256 by 256."""
    values = np.ravel(output)
    side = min(256, int(values.size**0.5))
    return np.asarray(values[: side * side].reshape(side, side), np.float32)


class _Plain:
    """Synchronous reads and uploads."""

    def __init__(self, renderer: Renderer, image: ImageInput) -> None:
        self._gl, self._size, self._image = renderer.gl, renderer.size, image
        self._texture = self._gl.glGenTextures(1)
        self._shape: tuple[int, ...] = ()

    def read(self) -> Any:
        return self._gl.glReadPixels(0, 0, *self._size, self._gl.GL_RGBA, self._gl.GL_UNSIGNED_BYTE)

    def feeds(self, pixels: bytes) -> dict[str, Any]:
        return {self._image.name: to_tensor(pixels, self._size, self._image)}

    def show(self, output: Any) -> None:
        api, picture = self._gl, _overlay(output)
        api.glBindTexture(api.GL_TEXTURE_2D, self._texture)
        source = api.GL_RED, api.GL_FLOAT, picture
        if picture.shape == self._shape:
            api.glTexSubImage2D(api.GL_TEXTURE_2D, 0, 0, 0, *picture.shape, *source)
        else:
            api.glTexImage2D(api.GL_TEXTURE_2D, 0, api.GL_R32F, *picture.shape, 0, *source)
            self._shape = picture.shape


class _Blocking(Blocking):
    def __init__(self, subject: Subject, plain: _Plain) -> None:
        super().__init__(subject)
        self._plain = plain

    def _infer(self) -> None:
        feeds = self._feeds | self._plain.feeds(self._plain.read())
        self._plain.show(self._session.run(None, feeds)[0])


class _Thread(Thread):
    """The render thread reads one frame ahead of the thread, which does the resizing."""

    def __init__(self, subject: Subject, plain: _Plain) -> None:
        super().__init__(subject)
        self._plain, self._output = plain, None
        self._pixels, self._is_fresh = plain.read(), False
        self._read_ms = now_ms()

    def end_frame(self) -> None:
        if not self._is_fresh:
            self._pixels, self._read_ms, self._is_fresh = self._plain.read(), now_ms(), True
        if self._finished:
            self._plain.show(self._output)
        super().end_frame()

    def _infer(self) -> float:
        pixels, read_ms, self._is_fresh = self._pixels, self._read_ms, False
        self._output = self._session.run(None, self._feeds | self._plain.feeds(pixels))[0]
        return read_ms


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
        self._others = {name: value for name, value in subject.feeds.items() if name != image.name}
        self._capture = gl.Capture(
            self._stream, fit="stretch", scale=_scale(image), size=(image.width, image.height)
        )
        self._upload = gl.Upload()

    def begin_frame(self) -> None:
        self._runtime.begin_frame()
        if job := self._poll():
            result = job.result()
            output = next(iter(result.values())) if isinstance(result, dict) else result
            self._upload.write(_overlay(output), borrow=True)
        self._upload.poll()

    def end_frame(self) -> None:
        self._capture.request(size=self._size, tag=now_ms(), inputs=self._others)
        self._runtime.end_frame()

    def close(self) -> None:
        self._capture.close()
        self._upload.close()
