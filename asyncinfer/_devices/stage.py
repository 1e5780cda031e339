"""Runs one ONNX Runtime (ORT) session on a job's tensors.

A job keeps its tensors in a dictionary by name. A stage takes its inputs from that dictionary and
adds its outputs to it. In this file, "host" means CPU memory as opposed to a GPU's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

# ORT's Python wrappers would cost a tenth of a slice's time, because each slice pushes them out of
# the CPU's cache. So this file uses the compiled classes behind them directly.
from onnxruntime.capi._pybind_state import OrtValue as OrtValue

from .._vocabulary.conforming import NO_TENSOR
from .._vocabulary.plan import TensorSpec
from .device import Device
from .helpers import Helpers

_HOST = ort.OrtDevice.make("cpu", 0)._get_c_device()


class DevicePointer(NamedTuple):
    """An input that is already in the device's memory."""

    address: int
    dtype: str
    shape: tuple[int, ...]


class Uploaded:
    """An input with a copy in both CPU and GPU memory, since nodes may read it on either."""

    def __init__(self, array: Any, pointer: DevicePointer) -> None:
        self.array, self.pointer, self.shape = array, pointer, pointer.shape


class InPlace(NamedTuple):
    """Stands for an output that is to be written into this tensor."""

    tensor: OrtValue


class Stage:
    """Runs a slice, or a whole model, on any device.

    Tensors go from stage to stage as `OrtValue`s, which stay where they were computed and can
    hold types that numpy cannot. Strings, sequences and optionals cannot be bound, so a stage
    that touches one passes Python objects instead.
    """

    def __init__(self, device: Device, session: Any, helpers: Helpers | None = None) -> None:
        self.session, self.helpers = session, helpers
        self._device = device
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self.inputs = [arg.name for arg in (*inputs, *session.get_overridable_initializers())]
        self.outputs: list[str] = [arg.name for arg in outputs]
        self._is_bindable = bindable = all(
            _is_plain_tensor(arg.type) for arg in (*inputs, *outputs)
        )
        self._spare_bindings: list[Any] = []  # Several runs may be under way at once.
        self._run_bound = session._sess.run_with_iobinding
        self._memory = ort.OrtDevice.make(*device.memory)._get_c_device()
        self._runs = 0
        self._output_devices = dict.fromkeys(self.outputs, _HOST)
        self._read_on_host: dict[str, bool] = {}
        if device.memory[0] != "cpu":
            for name, info in zip(self.outputs, session.get_output_memory_infos(), strict=True):
                self._output_devices[name] = _HOST if _is_host(info.name) else self._memory
            for arg, info in zip(inputs, session.get_input_memory_infos(), strict=False):
                self._read_on_host[arg.name] = _is_host(info.name) or not bindable

    def run(self, values: dict[str, Any], options: Any) -> None:
        """Start the work. On a GPU it may still be under way on return: see `Device.finish`."""
        device = self._device
        for name, wants_host in self._read_on_host.items():
            value: Any = values.get(name)
            if type(value) is OrtValue and _is_host(value.device_name()) != wants_host:
                device.host_copies += 1
        if not self._is_bindable:
            self._run_unbound(values, options)
            return
        try:
            binding = self._spare_bindings.pop()
        except IndexError:
            binding = self.session.io_binding()._iobinding
        try:
            for name in self.inputs:
                value = values.get(name)
                if type(value) is Uploaded:
                    value = value.array if self._read_on_host.get(name, True) else value.pointer
                if type(value) is OrtValue:
                    binding.bind_ortvalue_input(name, value)
                elif type(value) is DevicePointer:
                    dtype = np.dtype(value.dtype).type
                    binding.bind_input(name, self._memory, dtype, value.shape, value.address)
                elif value is not None:
                    binding.bind_ortvalue_input(name, on_host(value))
            fresh = []
            for index, (name, home) in enumerate(self._output_devices.items()):
                if type(value := values.get(name)) is InPlace:
                    binding.bind_ortvalue_output(name, value.tensor)
                    continue
                binding.bind_output(name, home)
                # An input that is also an output comes back as a mere pointer into the input.
                if value is None or name not in self.inputs or type(value) is DevicePointer:
                    fresh.append((index, name))
            self._runs += 1
            if device.waits_every and not self._runs % device.waits_every:
                with self._waiting(options):
                    self._run_bound(binding, options)
            else:
                self._run_bound(binding, options)
            results = binding.get_outputs()
            for index, name in fresh:
                values[name] = results[index]
        finally:
            # Otherwise the binding would keep every activation alive until its next run.
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()
            self._spare_bindings.append(binding)

    def _run_unbound(self, values: dict[str, Any], options: Any) -> None:
        feeds = {
            name: ort.OrtValue(value) if type(value) is OrtValue else to_host(value)
            for name in self.inputs
            if (value := values.get(name)) is not None
        }
        # These results come through host memory, so the run must wait for the device.
        with self._waiting(options):
            results = self.session.run(self.outputs, feeds, options)
        values.update(zip(self.outputs, results, strict=True))

    @contextmanager
    def _waiting(self, options: Any) -> Iterator[None]:
        self._device.wait_in_runs(options, True)
        try:
            yield
        finally:
            self._device.wait_in_runs(options, False)


def on_host(array: Any) -> OrtValue:
    """Wrap an array without copying it. The caller must keep the array alive."""
    return OrtValue.ortvalue_from_numpy(array, _HOST)


def to_host(value: Any) -> Any:
    """A value as `InferenceSession.run` would give it. The device must have finished."""
    if type(value) is Uploaded:
        return value.array
    return value.numpy() if type(value) is OrtValue else value


def shape_of(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", ())
    return tuple(shape() if callable(shape) else shape)


def type_of(value: Any) -> str:
    """The value's element type, as `TensorSpec.dtype` names it. The data is not read."""
    if type(value) is OrtValue:
        return TensorSpec("", value.data_type(), None).dtype
    array = value.array if type(value) is Uploaded else value
    if type(array) is not np.ndarray:
        return NO_TENSOR
    return "str" if array.dtype.hasobject else array.dtype.name


def _is_plain_tensor(onnx_type: str) -> bool:
    return onnx_type.startswith("tensor") and onnx_type != "tensor(string)"


def _is_host(memory_name: str) -> bool:
    return memory_name.lower().startswith("cpu") or "pinned" in memory_name.lower()
