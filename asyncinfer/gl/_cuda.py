"""Moving tensors between GL buffers and the worker's CUDA memory, without leaving the GPU.

The worker process has no GL context. So the host (the user's process) does the copying, on a CUDA
stream of its own, between a slot (a GL buffer with a fence) and CUDA memory that it shares with the
worker. That memory comes from a small pool, and a lease is one block of the pool on loan for one
tensor.

None of this is used until it has passed a trial, in which a test pattern goes from GL to the worker
and back.
"""

import math
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._host.graphics import Placed, RuntimePort
from .._vocabulary import messages
from .._vocabulary.errors import DeviceError, UsageError
from .._vocabulary.plan import Shape
from ._api import Api
from ._ring import Slot
from ._state import Borrowed

if TYPE_CHECKING:
    from .._transport.cuda import Driver

_POOL_BLOCKS = 8
_PATTERN = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)


class _Memory(NamedTuple):
    address: int
    buffer: messages.DeviceBuffer
    event: Any


class Lease:
    """A tensor in shared CUDA memory, which returns to the pool when the lease is collected."""

    output = ""
    """The model output that the worker is to copy here, if any."""

    def __init__(self, bridge: Bridge, memory: _Memory, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.bridge, self.memory, self.buffer = bridge, memory, memory.buffer
        self.shape, self.dtype, self.nbytes = shape, dtype, math.prod(shape) * dtype.itemsize

    def placed(self) -> Placed:
        return Placed(messages.Packed(self.dtype.str, self.shape, self.buffer), self)

    def sleep(self) -> None:
        """Wait for the host's last copy to or from this memory."""
        self.bridge.driver.sleep_until(self.memory.event)

    def download(self) -> NDArray[Any]:
        """Copy the tensor from the GPU into an array."""
        if self.bridge.is_deleted:
            raise UsageError("this input was in GPU memory, which closing the Capture has freed")
        data = self.bridge.driver.read(self.memory.address, self.nbytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape)


class Bridge:
    """Owns the pool of shared CUDA memory, runs the trial, and copies to and from GL buffers.

    Slow work, such as opening the device and allocating, runs on the `helper` executor so that the
    render thread does not wait for it. `verdict` says in words how the trial ended.
    """

    driver: Driver

    def __init__(self, api: Api, runtime: RuntimePort, helper: Executor) -> None:
        self.is_deleted = False
        self.verdict = "the device is not CUDA"
        self._api, self._runtime, self._helper = api, runtime, helper
        self._trial: Iterator[None] | None = self._try()
        self._is_open = False
        self._trial_slots = Slot(api, reading=False), Slot(api, reading=True)
        self._memories: list[_Memory] = []
        self._free: deque[_Memory] = deque()
        self._pooled_size = 0
        self._resources: dict[Slot, Any] = {}
        if runtime.may_use_cuda and sys.platform != "win32":
            # Import the bindings now, during set-up. The import holds the GIL for many frames, so
            # it would stall the render loop even from the helper thread.
            with suppress(ImportError, RuntimeError):
                from .._transport.cuda import load_driver

                load_driver()

    @property
    def is_decided(self) -> bool:
        return self._trial is None

    def is_open(self) -> bool:
        """Advance the trial, and return whether it has been passed."""
        self.advance()
        return self._is_open

    def advance(self) -> None:
        """Run the trial as far as it can go without waiting."""
        if self._trial is not None:
            try:
                next(self._trial)
            except (StopIteration, DeviceError, ImportError, RuntimeError) as end:
                self._trial = None
                if not isinstance(end, StopIteration):
                    self.verdict = str(end)

    def lease(self, shape: Shape, dtype: np.dtype[Any]) -> Lease | None:
        """Borrow memory for one tensor. Any thread may call this.

        Returns None while the pool is being filled or is all in use, and for a tensor that is too
        large. The first request sets the size of the pool's blocks.
        """
        size = math.prod(shape) * dtype.itemsize
        if not self._pooled_size:
            self._pooled_size = size
            self._helper.submit(
                lambda: self._free.extend(self._allocate(size) for _ in range(_POOL_BLOCKS))
            )
        if not self._free or size > self._pooled_size:
            return None
        lease = Lease(self, self._free.popleft(), shape, dtype)
        weakref.finalize(lease, self._free.append, lease.memory)
        return lease

    def copy(self, slot: Slot, lease: Lease, *, to_gl: bool) -> None:
        """Queue a copy between a slot and a lease, ahead of any later GL work.

        Call this only once the slot's fence has passed, because mapping the buffer would otherwise
        wait for the GPU.
        """
        driver = self.driver
        if slot not in self._resources:
            self._resources[slot] = driver.register(slot.name)
            slot.on_delete = lambda: driver.unregister(self._resources.pop(slot))
        with driver.mapped(self._resources[slot]) as address:
            ends = (address, lease.memory.address) if to_gl else (lease.memory.address, address)
            driver.copy(*ends, lease.nbytes)
        driver.record(lease.memory.event)

    def delete(self) -> None:
        """Call once the helper has stopped and the slots are deleted."""
        self.is_deleted = True
        for slot in self._trial_slots:
            slot.delete()
        if hasattr(self, "driver"):
            # The worker may still be using the memory, so free it only once the worker has
            # answered.
            buffers = [memory.buffer for memory in self._memories]
            self._runtime.ask(messages.Forget, buffers).add_done_callback(self._free_all)

    def _free_all(self, _: object) -> None:
        with suppress(DeviceError):
            for memory in self._memories:
                self.driver.destroy_event(memory.event)
                self.driver.free(memory.address)
            self.driver.close()

    def _allocate(self, size: int) -> _Memory:
        self._memories.append(_Memory(*self.driver.allocate_shared(size), self.driver.event()))
        return self._memories[-1]

    def _load(self, index: int) -> list[Lease]:
        from .._transport.cuda import Driver

        self.driver = Driver(index)
        return [
            Lease(self, self._allocate(_PATTERN.size), _PATTERN.shape, _PATTERN.dtype) for _ in "ab"
        ]

    def _try(self) -> Iterator[None]:
        """Run the trial: send a test pattern from GL to CUDA, through the worker, and back to GL.

        The generator yields wherever it would otherwise wait, and `advance` resumes it.
        """
        while self._runtime.device is None:
            yield
        kind, _, index = self._runtime.device.partition(":")
        if kind != "cuda":
            return
        if sys.platform == "win32":
            raise DeviceError(
                "NVIDIA advises against sharing CUDA memory between processes on Windows"
            )
        yield from _until(loading := self._helper.submit(self._load, int(index)))
        (there, back), (outward, homeward) = loading.result(), self._trial_slots
        if not self.driver.draws_current_context():
            raise DeviceError("OpenGL draws on another GPU than CUDA's")
        with Borrowed(self._api) as state:
            for slot in self._trial_slots:
                slot.bind(state, _PATTERN.size, persistent=False)
        outward.memory(_PATTERN.size)[:] = _PATTERN
        outward.unmap()
        yield from _until_gpu_done(outward)
        self.copy(outward, there, to_gl=False)
        yield from _until(copying := self._helper.submit(there.sleep))
        copying.result()
        yield from _until(echo := self._runtime.ask(messages.Echo, there.buffer, back.buffer))
        if not echo.result():
            raise DeviceError("the worker cannot open this process's CUDA memory")
        self.copy(homeward, back, to_gl=True)
        yield from _until_gpu_done(homeward)
        self._is_open = np.array_equal(homeward.memory(_PATTERN.size), _PATTERN)
        self.verdict = f"a test pattern came back {'whole' if self._is_open else 'damaged'}"
        homeward.unmap()


def _until_gpu_done(slot: Slot) -> Iterator[None]:
    slot.fence()
    while not slot.has_passed():
        yield


def _until(future: Future[Any]) -> Iterator[None]:
    while not future.done():
        yield
