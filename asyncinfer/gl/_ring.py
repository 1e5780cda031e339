"""The ring of pixel buffers that `Readback`, `Capture` and `Upload` are built on.

A slot is one pixel buffer object with a fence, which tells when the GPU has finished with the
buffer. A ring has several slots, so that a new transfer can start while earlier ones are under way.
It also has a copier thread, which keeps large copies off the render thread.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._transport import threads
from .._vocabulary.errors import GLError, UsageError
from . import _enums as E
from ._api import Api, lost
from ._state import Borrowed

INLINE_BYTES = 64 << 10
"""A copy this small costs less than handing it to another thread."""


class Slot:
    """One pixel buffer and its fence.

    The buffer's memory is used only once the fence has passed, so using it never waits for the GPU.
    """

    def __init__(self, api: Api, *, reading: bool) -> None:
        self.name = self.capacity = 0
        self.is_taken = False
        self.on_delete: Callable[[], None] | None = None
        self._api, self._reading = api, reading
        self._target = E.PIXEL_PACK_BUFFER if reading else E.PIXEL_UNPACK_BUFFER
        self._fence: int | None = None
        self._address = 0
        self._is_persistent = False

    def bind(self, state: Borrowed, size: int, *, persistent: bool = True) -> None:
        """Bind the buffer, first replacing it if it has no room for `size` bytes.

        A `persistent` buffer stays mapped for its whole life, where the driver allows that.
        Changing this setting also replaces the buffer.
        """
        api, persistent = self._api, persistent and self._api.maps_persistently
        if size <= self.capacity and persistent == self._is_persistent:
            state.buffer(self._target, self.name)
            return
        self.delete()
        state.forget()
        self.name, self.capacity, self._is_persistent = api.make(api.GenBuffers), size, persistent
        state.buffer(self._target, self.name)
        if persistent:
            access = E.MAP_READ_BIT if self._reading else E.MAP_WRITE_BIT
            access |= E.MAP_PERSISTENT_BIT | E.MAP_COHERENT_BIT
            api.BufferStorage(self._target, size, None, access | E.CLIENT_STORAGE_BIT)
            self._map(access)
        else:
            api.BufferData(
                self._target, size, None, E.STREAM_READ if self._reading else E.STREAM_DRAW
            )

    def fence(self) -> None:
        self._fence = self._api.FenceSync(E.SYNC_GPU_COMMANDS_COMPLETE, 0)
        if not self._fence:
            raise lost("glFenceSync gave no fence")
        # A program that never swaps buffers might otherwise never send the fence to the GPU.
        self._api.Flush()

    def has_passed(self) -> bool:
        """Whether the GPU has passed the last fence, or there is none. This never waits."""
        if self._fence:
            status = self._api.ClientWaitSync(self._fence, 0, 0)
            if status == E.TIMEOUT_EXPIRED:
                return False
            if status not in (E.ALREADY_SIGNALED, E.CONDITION_SATISFIED):
                raise lost("glClientWaitSync failed")
            self._api.DeleteSync(self._fence)
            self._fence = None
        return True

    def memory(self, size: int) -> NDArray[np.uint8]:
        """The buffer's bytes, for any thread to use until `unmap`."""
        if not self._address:
            with Borrowed(self._api) as state:
                state.buffer(self._target, self.name)
                self._map(
                    E.MAP_READ_BIT if self._reading else E.MAP_WRITE_BIT | E.MAP_UNSYNCHRONIZED_BIT
                )
        return np.frombuffer(
            memoryview((ctypes.c_char * size).from_address(self._address)), np.uint8
        )

    def unmap(self) -> None:
        if self._address and not self._is_persistent:
            with Borrowed(self._api) as state:
                state.buffer(self._target, self.name)
                self._api.UnmapBuffer(self._target)
            self._address = 0

    def delete(self) -> None:
        api = self._api
        if self.on_delete:
            self.on_delete()
        if self._fence:
            api.DeleteSync(self._fence)
        if self.name:
            api.delete(api.DeleteBuffers, self.name)
        self._fence = self.on_delete = None
        self.name = self.capacity = self._address = 0

    def _map(self, access: int) -> None:
        self._address = self._api.MapBufferRange(self._target, 0, self.capacity, access) or 0
        if not self._address:
            size = self.capacity
            self.delete()
            raise GLError(f"{size:,} bytes cannot be mapped: memory is short, or the context lost")


class Owner:
    """Owns GL objects in the context that was current when it was made."""

    def __init__(self) -> None:
        self._api = Api()
        self._is_closed = False

    def close(self) -> None:
        """Delete the GL objects, once any copy under way ends. The context must be current."""
        if not self._is_closed:
            self._api.check()
            self._is_closed = True
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        if self._is_closed:
            raise UsageError(f"this {type(self).__name__} is closed")
        self._api.check()

    def _release(self) -> None:
        raise NotImplementedError


class Ring(Owner):
    """Owns `buffers` slots and the copier thread."""

    def __init__(self, buffers: int, *, reading: bool) -> None:
        if not hasattr(buffers, "__index__") or buffers < 1:
            raise UsageError(f"buffers must be a whole number from 1, not {buffers!r}")
        super().__init__()
        self.dropped = 0
        """The number of requests that were dropped because every buffer was in use."""
        self._slots = [Slot(self._api, reading=reading) for _ in range(buffers)]
        self._copier = ThreadPoolExecutor(1, "asyncinfer copier", threads.never_preempt)
        self._copier.submit(int)  # Start its thread now, and not in the middle of a frame.

    def _free_slot(self) -> Slot | None:
        return next((slot for slot in self._slots if not slot.is_taken and slot.has_passed()), None)

    def _copy(self, work: Callable[[], Any], *, inline: bool) -> Future[Any]:
        """Run `work` on the copier thread or, if `inline`, at once on the calling thread."""
        if not inline:
            return self._copier.submit(work)
        done: Future[Any] = Future()
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)
        return done

    def _release(self) -> None:
        self._copier.shutdown(cancel_futures=True)
        for slot in self._slots:
            slot.delete()
