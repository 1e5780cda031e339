"""One session, ready to take its inputs from a job's values and add its outputs to them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from onnxruntime import OrtValue

from .device import Device

_HOST = ("cpu", 0)


class DevicePointer(NamedTuple):
    """An input that is already in the device's memory."""

    address: int
    dtype: str
    shape: tuple[int, ...]


class Stage:
    """Runs a slice, or a whole model, on any device.

    Tensors go from stage to stage as `OrtValue`s, which stay where they were computed and can
    hold types that numpy cannot. Strings, sequences and optionals cannot be bound, so a stage
    that touches one passes Python objects instead.
    """

    def __init__(self, device: Device, session: Any, to_host: Collection[str] = ()) -> None:
        self.session = session
        self._device = device
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self.inputs = [arg.name for arg in (*inputs, *session.get_overridable_initializers())]
        self.outputs: list[str] = [arg.name for arg in outputs]
        bindable = all(is_plain_tensor(arg.type) for arg in (*inputs, *outputs))
        self._binding = session.io_binding() if bindable else None
        self._homes = dict.fromkeys(self.outputs, _HOST)
        self._read_on_host: dict[str, bool] = {}
        if device.memory != _HOST:
            for name, info in zip(self.outputs, session.get_output_memory_infos(), strict=True):
                if not _is_host(info) and name not in to_host:
                    self._homes[name] = device.memory
            for arg, info in zip(inputs, session.get_input_memory_infos(), strict=False):
                self._read_on_host[arg.name] = _is_host(info) or not bindable

    def run(self, values: dict[str, Any]) -> None:
        """Start the work. On a GPU it may still be under way on return: see `Device.finish`."""
        device, binding = self._device, self._binding
        for name, on_host in self._read_on_host.items():
            value: Any = values.get(name)
            if type(value) is OrtValue and (value.device_name() == "cpu") != on_host:
                device.host_copies += 1
        if binding is None:
            feeds = {name: values[name] for name in self.inputs if values.get(name) is not None}
            results = self.session.run(self.outputs, feeds, device.run_options)
            values.update(zip(self.outputs, results, strict=True))
            return
        try:
            for name in self.inputs:
                value = values.get(name)
                if type(value) is np.ndarray:
                    # bind_cpu_input would not find an input that has a default.
                    binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(value))
                elif type(value) is DevicePointer:
                    dtype = np.dtype(value.dtype).type
                    binding.bind_input(name, *device.memory, dtype, value.shape, value.address)
                elif value is not None:
                    binding.bind_ortvalue_input(name, value)
            for name, home in self._homes.items():
                binding.bind_output(name, *home)
            self.session.run_with_iobinding(binding, device.run_options)
            values.update(zip(self._homes, binding.get_outputs(), strict=True))
        finally:
            # Otherwise the binding would keep every activation alive until its next run.
            binding.clear_binding_inputs()
            binding.clear_binding_outputs()


def is_plain_tensor(onnx_type: str) -> bool:
    return onnx_type.startswith("tensor") and onnx_type != "tensor(string)"


def to_host(value: Any) -> Any:
    """A finished value as `InferenceSession.run` would give it."""
    return value.numpy() if type(value) is OrtValue else value


def _is_host(info: Any) -> bool:
    return info.name.lower().startswith("cpu") or "pinned" in info.name.lower()
