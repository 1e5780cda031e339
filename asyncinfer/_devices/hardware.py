"""Which GPUs the machine has, whether or not anything is installed to use them."""

from onnxruntime import OrtHardwareDeviceType
from onnxruntime.capi._pybind_state import get_hardware_devices

_MAKERS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x8086: "Intel", 0x106B: "Apple", 0x5143: "Qualcomm"}
"""GPU makers by PCI vendor id. Other makers' adapters are emulated, or only show a console."""


def gpu_makers() -> list[str]:
    found = {
        part.vendor_id for part in get_hardware_devices() if part.type == OrtHardwareDeviceType.GPU
    }
    return [name for number, name in _MAKERS.items() if number in found]
