"""The worker and the planner are started by name, which PyInstaller cannot see."""

from PyInstaller.utils.hooks import collect_dynamic_libs

hiddenimports = ["asyncinfer._worker.__main__", "asyncinfer._planning.__main__", "asyncinfer.gl"]
binaries = collect_dynamic_libs("onnxruntime_ep_webgpu")
