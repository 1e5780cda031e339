"""A language model's key-value cache, which forks of a conversation share.

What a `History` holds never changes. Where attention adds to the cache in place, it is the start
of a longer `Buffer`. The first to go on from the buffer's last token may write behind it, since
all who share it read less. Any other makes a copy.
"""

from typing import Any, NamedTuple

import numpy as np

from .._devices.stage import InPlace, on_host, to_host
from .._vocabulary.decoder import Decoder
from .._vocabulary.plan import Shapes
from .runs import shape_of

_SPARE_TOKENS = 256


class History(NamedTuple):
    length: int = 0
    tensors: tuple[Any, ...] = ()
    """They may be longer."""
    buffer: "Buffer | None" = None

    def up_to(self, length: int) -> "History":
        return self._replace(length=min(length, self.length))

    def exact(self, decoder: Decoder) -> dict[str, Any]:
        """As inputs for a model that gives a new, longer cache each time."""
        if not self.length:
            return {p.input: np.zeros((1, p.heads, 0, p.width), p.dtype) for p in decoder.pasts}
        tensors = self.tensors
        if shape_of(tensors[0])[2] > self.length:
            tensors = tuple(to_host(tensor)[:, :, : self.length].copy() for tensor in tensors)
        return {past.input: tensor for past, tensor in zip(decoder.pasts, tensors, strict=True)}

    def with_room(self, decoder: Decoder, length: int, expected: int) -> "Buffer":
        """Claim a buffer that starts with this, up to `length`.

        Only the controller may claim what another could. From then on, nobody else can.
        """
        buffer = self.buffer
        if buffer is None or buffer.claimed != self.length or buffer.capacity < length:
            buffer = Buffer(decoder, self, expected + _SPARE_TOKENS)
        buffer.claimed = length
        return buffer


class Buffer:
    claimed = 0
    tensors: tuple[Any, ...] = ()

    def __init__(self, decoder: Decoder, start: History, capacity: int) -> None:
        self.capacity, self.shapes = capacity, shapes_of(decoder, capacity)
        self._decoder, self._start, self._bound = decoder, start, dict[str, Any]()

    def bound(self) -> dict[str, Any]:
        """As both inputs and outputs. The first call copies, so an executor makes it."""
        if not self._bound:
            pasts, (length, earlier, _) = self._decoder.pasts, self._start
            # In one piece it gets huge pages, which are many times quicker to touch first.
            memory, arrays, start = np.zeros(self.capacity * self._decoder.token_bytes, "u1"), [], 0
            for past, (_, shape) in zip(pasts, self.shapes, strict=True):
                arrays.append(np.ndarray(shape, past.dtype, memory, start))
                start += arrays[-1].nbytes
            for array, tensor in zip(arrays, earlier, strict=False):
                array[:, :, :length] = tensor[:, :, :length]
            self.tensors, self._start = tuple(arrays), History()
            for past, tensor in zip(pasts, map(on_host, arrays), strict=True):
                self._bound |= {past.input: tensor, past.output: InPlace(tensor)}
        return self._bound


def shapes_of(decoder: Decoder, length: int) -> Shapes:
    return tuple((past.input, (1, past.heads, length, past.width)) for past in decoder.pasts)
