"""Run ONNX models beside a render loop or an event loop without costing it a frame."""

import importlib
from typing import TYPE_CHECKING, Any

from ._host.diagnosis.explanation import Explanation
from ._host.diagnosis.timeline import Timeline
from ._host.held import Held
from ._host.job import Job
from ._host.language.chat import Chat
from ._host.language.generator import Generator
from ._host.language.reply import ChatReply, Reply
from ._host.loops.guest import Spawned
from ._host.model import Model
from ._host.runtime import Runtime
from ._host.stream import Stream
from ._pictures.picture import Picture
from ._vocabulary.errors import (
    ClosedError,
    DeviceError,
    Error,
    Failure,
    GLError,
    InferenceError,
    InputError,
    JobCancelled,
    JobDropped,
    LimitError,
    ModelError,
    StateLostError,
    UnfinishedError,
    UsageError,
    WorkerError,
)
from ._vocabulary.plan import Plan, Slice, TensorSpec
from ._vocabulary.records import Statistics, Status, Timing

if TYPE_CHECKING:
    from . import gl as gl

__version__ = "0.1.0"

__all__ = [
    "Chat",
    "ChatReply",
    "ClosedError",
    "DeviceError",
    "Error",
    "Explanation",
    "Failure",
    "GLError",
    "Generator",
    "Held",
    "InferenceError",
    "InputError",
    "Job",
    "JobCancelled",
    "JobDropped",
    "LimitError",
    "Model",
    "ModelError",
    "Picture",
    "Plan",
    "Reply",
    "Runtime",
    "Slice",
    "Spawned",
    "StateLostError",
    "Statistics",
    "Status",
    "Stream",
    "TensorSpec",
    "Timeline",
    "Timing",
    "UnfinishedError",
    "UsageError",
    "WorkerError",
]


def __getattr__(name: str) -> Any:
    if name == "gl":  # Programs without graphics do not pay for it.
        return importlib.import_module(".gl", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
