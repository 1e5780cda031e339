"""Checking how a caller wants a reply's tokens to be chosen."""

import math
import operator
import os
from array import array
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from ..._vocabulary.errors import InputError, UsageError
from ..._vocabulary.messages import Sampling
from .. import options

_MOST_TOKENS = 1 << 62
ONLY_READ = Sampling(0, frozenset(), 0.0, 0, None, "")
"""Options with which the model reads the prompt into its cache, and generates no token."""


def checked_sampling(
    max_tokens: Any,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    repetition_penalty: Any,
    logit_bias: Any,
    seed: Any,
    stop: frozenset[tuple[int, ...]] = frozenset(),
) -> Sampling:
    return Sampling(
        max_tokens=min(options.count("max_tokens", max_tokens, or_zero=True), _MOST_TOKENS),
        stop=stop,
        temperature=options.positive("temperature", temperature, or_zero=True),
        top_k=min(options.count("top_k", top_k or 0, or_zero=True), _MOST_TOKENS),
        top_p=None if top_p is None else _share("top_p", top_p, or_zero=False),
        seed=os.urandom(8).hex() if seed is None else str(options.integer("seed", seed, 4096)),
        runs_alone=seed is not None,
        repetition_penalty=options.positive("repetition_penalty", repetition_penalty),
        min_p=0.0 if min_p is None else _share("min_p", min_p, or_zero=True),
        logit_bias=() if logit_bias is None else _biases(logit_bias),
    )


def _share(name: str, value: Any, *, or_zero: bool) -> float:
    if options.positive(name, value, or_zero=or_zero) > 1:
        raise UsageError(f"{name} is a share of at most 1, not {value!r}")
    return float(value)


def _biases(given: Any) -> tuple[tuple[int, float], ...]:
    try:
        ids, biases = list(map(operator.index, given)), list(map(float, given.values()))
    except AttributeError, TypeError, ValueError, OverflowError:
        raise UsageError(f"logit_bias must be like {{token_id: -5.0}}, not {given!r}") from None
    if not all(bias < math.inf for bias in biases):
        raise UsageError("each bias in logit_bias must be a finite number, or -math.inf")
    return tuple(zip(token_ids("logit_bias", ids), biases, strict=True))


def token_ids(name: str, ids: Any) -> array[int]:
    """Check and copy token ids from a list, a set, one id, or an array or tensor of one row."""
    if isinstance(ids, str | bytes) or hasattr(ids, "ids") or isinstance(ids, Mapping):
        hint = (
            "take its 'input_ids'" if isinstance(ids, Mapping) else "use tokenizer.encode(text).ids"
        )
        raise InputError(f"{name} must be token ids, not {type(ids).__name__}; {hint}")
    try:
        given = np.asarray(ids if hasattr(ids, "shape") or isinstance(ids, int) else list(ids))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as token ids: {error}") from None
    if given.size and (given.dtype.kind not in "iu" or given.shape[-1:] not in ((), (given.size,))):
        raise InputError(f"{name} must be one row of integers, not {given.dtype}{[*given.shape]}")
    if (wrong := given[(given < 0) | (given >= 1 << 31)] if given.size else given).size:
        raise InputError(f"{name} has {wrong[0]}, which is no token's id")
    return array("i", given.astype(np.intc).tobytes())


def stop_sequences(stop: Any) -> frozenset[tuple[int, ...]]:
    """Check `stop=`, which is one id or a collection whose items are ids or sequences of ids."""
    is_text = isinstance(stop, str | bytes | Mapping) or hasattr(stop, "ids")
    if is_text or not isinstance(stop, Iterable) or getattr(stop, "ndim", 1) == 0:
        stop = () if stop is None else [stop]
    return frozenset(map(_stop_sequence, stop))


def _stop_sequence(item: Any) -> tuple[int, ...]:
    if isinstance(item, Set):
        raise InputError(f"stop has the set {item}, but the tokens of a sequence have an order")
    if not (ids := token_ids("stop", item)):
        raise InputError("stop has an empty sequence, which would end every reply at once")
    return tuple(ids)
