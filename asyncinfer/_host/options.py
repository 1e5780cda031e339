"""Checks for the options that callers pass.

Each function gives the value in a plain form, or raises a `UsageError` that names the option.
"""

import math
import operator
import os
import threading
from collections.abc import Collection, Mapping
from typing import Any

from .._vocabulary.errors import UsageError


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    try:
        if math.isfinite(value) and (value > 0 or (or_zero and value == 0)):
            return float(value)
    except TypeError, ValueError, OverflowError:
        pass
    raise UsageError(f"{name} must be a finite number above 0{', or 0' * or_zero}, not {value!r}")


def count(name: str, value: Any, *, or_zero: bool = False) -> int:
    if positive(name, value, or_zero=or_zero) != int(value):
        raise UsageError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def integer(name: str, value: Any, bits: int = 63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, not {value!r}") from None
    if (length := number.bit_length()) > bits:
        raise UsageError(f"{name} must be an integer of at most {bits} bits, but has {length}")
    return number


def timeout(seconds: Any) -> float | None:
    """Give a timeout in seconds, or None for no limit. A negative time becomes 0."""
    try:
        if seconds is None or seconds > threading.TIMEOUT_MAX / 2:
            return None
        if not math.isnan(seconds):
            return max(0.0, float(seconds))
    except TypeError, ValueError:
        pass
    raise UsageError(f"timeout must be a number of seconds or None, not {seconds!r}")


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in (text := os.fsdecode(value)):
        raise UsageError(f"{name} must be a path, not {value!r}")
    # Not abspath, which would fold `link/..` without following the link.
    return os.path.join(os.getcwd(), os.path.expanduser(text))


def paths(name: str, values: Any) -> tuple[str, ...]:
    values = [values] if isinstance(values, str | os.PathLike) else values or ()
    if not isinstance(values, Collection):
        raise UsageError(f"{name} must be a list of paths, not {values!r}")
    return tuple(dict.fromkeys(path(f"each of {name}", value) for value in values))


def outputs(names: Any) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"outputs must be a list of tensors' names, not {names!r}")
    if not len(names):
        raise UsageError("outputs is empty; leave it out to get the model's own")
    return tuple(dict.fromkeys(map(str, names)))


def routes(state: Any) -> dict[str, str]:
    """Check a stream's `state=`, which maps each output to the input that it is fed back to."""
    is_named = isinstance(state, Mapping) and all(
        isinstance(name, str) for pair in state.items() for name in pair
    )
    if not is_named:
        raise UsageError(f"state must be like {{'output': 'input'}}, not {state!r}")
    if len(set(state.values())) < len(state):
        raise UsageError(f"state feeds one input from several outputs: {state!r}")
    return {"".join(output): "".join(target) for output, target in state.items()}  # Plain str.
