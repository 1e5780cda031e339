"""Checks that a value has the type and shape that a model's input needs.

The host checks the arrays that a caller passes. The worker checks held tensors, which are outputs
of earlier jobs that never left the worker.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError
from .plan import Shape, TensorSpec

NO_TENSOR = ""
"""The type of a value that is a sequence, a map or None."""


def check_held(spec: TensorSpec, dtype: str, shape: Shape) -> None:
    """Check a held value's kind and shape. Its numbers are checked later, if they need a cast."""
    if dtype and "seq(" not in spec.type and "map(" not in spec.type:
        check_shape(spec, shape, is_array=False)
    elif dtype or spec.type.startswith("tensor"):
        raise InputError(f"input {spec} is given a Held that is {'one' if dtype else 'no'} tensor")


def typed(spec: TensorSpec, value: Any) -> NDArray[Any]:
    """Cast to the model's type, unless that would change what the numbers mean."""
    try:
        array, wanted = np.asarray(value), np.dtype(spec.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"input {spec} cannot be made from {type(value).__name__}: {error}"
        ) from None
    if array.dtype == wanted and wanted.kind != "U":
        return array

    def refusal(why: str) -> InputError:
        given = array.dtype.name if array.dtype.kind != "O" else type(value).__name__
        return InputError(
            f"input {spec.name!r} is {given}, but the model takes {spec.dtype}; {why}"
        )

    if wanted.kind == "U":
        try:
            texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        except UnicodeDecodeError:
            raise refusal("its bytes are not UTF-8") from None
        if not all(isinstance(text, str) for text in texts):
            raise refusal("give it strings")
        return np.array([str(text) for text in texts], object).reshape(array.shape)
    if not array.size:
        return array.astype(wanted)
    if array.dtype.kind not in "biuf":
        raise refusal("give it real numbers")
    if array.dtype.kind == "f" and wanted.kind in "biu":
        raise refusal("round the numbers as you mean to, then cast them")
    if isinstance(value, memoryview | bytearray) and array.itemsize == 1 and wanted.kind == "f":
        raise refusal("say what its bytes are, with np.frombuffer(buffer, dtype)")
    if array.dtype.kind in "iu" and array.itemsize <= 2 and wanted.kind == "f":
        raise refusal(
            "pixels and samples usually need scaling, so convert them as the model was trained, "
            f"for example with array.astype(np.{spec.dtype}) / {np.iinfo(array.dtype).max}, "
            "or pass asyncinfer.Picture(array, fit=..., scale=...)"
        )
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            result = array.astype(wanted)
    except FloatingPointError:
        raise refusal("some values overflow it") from None
    if array.dtype.kind in "iu" and not np.array_equal(result, array):
        raise refusal(f"values from {array.min()} to {array.max()} do not all fit it")
    return result


def check_shape(spec: TensorSpec, shape: Shape, *, is_array: bool = True) -> None:
    def fits(sizes: Shape) -> bool:
        return len(sizes) == len(wanted) and all(
            size == fixed for size, fixed in zip(sizes, wanted, strict=True) if type(fixed) is int
        )

    wanted = spec.shape or ()
    if not wanted or fits(shape):  # ORT takes any shape for one declared as [].
        return
    hint = ""
    if not is_array:
        hint = "; it is a Held, so change what makes it"
    elif shape == (0,):
        hint = "; an empty list is no batch"
    elif fits((1, *shape)):
        hint = "; it lacks the batch axis, so try array[None]"
    elif len(shape) == 4 and fits((shape[0], shape[3], *shape[1:3])):
        hint = "; it looks channels-last, so try array.transpose(0, 3, 1, 2)"
    elif len(shape) == 3 and fits((1, shape[2], *shape[:2])):
        hint = "; it looks like one channels-last image, so try array.transpose(2, 0, 1)[None]"
    raise InputError(f"input {spec.name!r} has shape {shape}, but the model takes {wanted}{hint}")
