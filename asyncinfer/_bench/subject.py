"""The model under test, and plain ONNX Runtime sessions of it for the baselines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from .._devices import open_device


@dataclass(frozen=True)
class Subject:
    path: Path
    feeds: dict[str, Any]
    device: str
    threads: int

    def plain_session(self, threads: int = 0) -> Any:
        """A warm session with ORT's defaults, on the same device as asyncinfer."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        session = open_device(self.device, {}).create(self.path, options)
        for _ in range(2):
            session.run(None, self.feeds)
        return session
