"""Every error that the library raises, split by whose fault it is."""


class Error(Exception):
    """The base of every error that asyncinfer raises."""


class UsageError(Error):
    """The caller asked for something that cannot be done. The runtime goes on."""


class InputError(UsageError, ValueError):
    """The inputs do not fit the model."""


class ModelError(UsageError):
    """The model cannot be loaded."""


class UnusableInputs(UsageError):
    """The planner could not use some inputs on a model. This error never reaches a caller."""


class LimitError(UsageError):
    """Too many jobs or bytes are pending, or a tensor is too large."""


class ClosedError(UsageError):
    """The runtime is closed, or the model is unloaded."""


class UnfinishedError(UsageError, TimeoutError):
    """The result was asked for before the job ended, or `Job.wait` timed out."""


class Failure(Error):
    """Something went wrong that the caller did not cause."""


class InferenceError(Failure):
    """ONNX Runtime failed while running a job."""


class DeviceError(Failure):
    """The device that was asked for does not load."""


class WorkerError(Failure):
    """The worker process died or hung."""


class StateLostError(Failure):
    """A stream's recurrent state died with the worker. `Stream.reset` starts again."""


class GLError(Error):
    """An OpenGL context, or an object in it, cannot serve the call."""


class JobCancelled(Error):
    """The job was cancelled, so it has no result."""


class JobDropped(Error):
    """The job was replaced by a newer input or missed its deadline, so it has no result."""


REPLACED = JobDropped("a newer input took this job's place before it started")
_NO_HELD = "a Held has no tensor"


def caused_by(error: Error, label: str) -> Error:
    """The error for a job whose held input was never made, as its producer ended with `error`.

    In a chain of such jobs, the error of each names the first cause.
    """
    if str(error).startswith(_NO_HELD):
        return error
    return type(error)(f"{_NO_HELD}, because the job of {label} that was to make it ended: {error}")
