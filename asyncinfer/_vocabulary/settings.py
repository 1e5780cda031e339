"""Checks the ONNX Runtime (ORT) session options and provider options that a caller gives.

ORT silently accepts any session key and value, even those that it ignores. So only the session
options that are known to take effect are let through.
"""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .errors import UsageError

LEVEL = "graph_optimization_level"
DETERMINISTIC = "use_deterministic_compute"
LEVELS = {
    "disable_all": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}

_OPTIMISERS = "optimization.disable_specified_optimizers"
_SWITCH, _NUMBER = ("[01]", "0 or 1"), (r"\d+", "a whole number")
_VALUES = {
    LEVEL: ("|".join(LEVELS), f"one of {list(LEVELS)}"),
    DETERMINISTIC: _SWITCH,
    "mlas.disable_kleidiai": _SWITCH,
    "mlas.use_lut_gemm": _SWITCH,
    "optimization.constant_folding_max_output_size_in_bytes": _NUMBER,
    _OPTIMISERS: (r"\w+(;\w+)*", "a list of optimisers' names"),
    "optimization.enable_cast_chain_elimination": _SWITCH,
    "optimization.enable_gelu_approximation": _SWITCH,
    "session.allow_released_opsets_only": _SWITCH,
    "session.disable_aot_function_inlining": _SWITCH,
    "session.disable_double_qdq_remover": _SWITCH,
    "session.disable_prepacking": _SWITCH,
    "session.disable_qdq_constant_folding": _SWITCH,
    "session.disable_quant_qdq": _SWITCH,
    "session.dynamic_block_base": _NUMBER,
    "session.enable_dq_matmulnbits_fusion": _SWITCH,
    "session.enable_quant_qdq_cleanup": _SWITCH,
    "session.graph_optimizations_loop_level": ("[012]", "0, 1 or 2"),
    "session.qdq_matmulnbits_accuracy_level": ("[0-4]", "from 0 to 4"),
    "session.qdqisint8allowed": _SWITCH,
    "session.strict_shape_type_inference": _SWITCH,
    "session.x64quantprecision": _SWITCH,
}
"""For each allowed key, a pattern that its value must match, and that pattern in words."""
_MANAGED = {
    "intra_op_num_threads": "pass threads= to Runtime",
    "inter_op|intra_op|spinning|execution_mode|per_session_threads": "the worker runs the threads",
    "mem_arena|mem_pattern|mem_reuse|allocator|arena_shrinkage": "the worker manages the memory",
    "optimized_model|model_format|external_|ort_model": "the cache keeps the optimised model",
    "denormal": "ONNX Runtime applies it to some threads and not to others",
    "profil": "use Runtime(timeline=True)",
    "^ep\\.|device_id|cudnn|tf32|gpu_mem": "a provider's options go in Runtime(provider_options=)",
}
"""Patterns for the keys that a caller may not set, each with the reason or the alternative."""
_GRAPH_CAPTURE = re.compile("(cuda|hip)_graph|graph_?capture", re.IGNORECASE)


class Settings(NamedTuple):
    """What every session of a model is made with."""

    options: tuple[tuple[str, str], ...] = ()
    libraries: tuple[str, ...] = ()


DEFAULTS = Settings()


def session_options(given: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    if not isinstance(given, Mapping):
        raise UsageError(f"session_options is a dict by key, not {type(given).__name__}")
    return tuple(sorted(_checked(str(key), value) for key, value in given.items()))


def provider_options(given: Mapping[str, Any], device: str) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise UsageError(f"provider_options is a dict by key, not {type(given).__name__}")
    given = {str(key): value for key, value in given.items()}
    for key in given:
        if key in _VALUES or re.match(r"(session|optimization|mlas)\.|int.._op_num_threads", key):
            _refuse_if_managed(key)
            raise UsageError(f"{key!r} is no provider's option; it goes in session_options")
        if _GRAPH_CAPTURE.search(key) and str(given[key]).lower() not in ("0", "false"):
            raise UsageError(
                f"the provider option {key!r} cannot be honoured: a captured graph replays on "
                "fixed addresses, and each job's tensors have their own; leave it out"
            )
    if given and device == "auto":
        raise UsageError("provider_options belong to one provider, so name the device too")
    if given and device.lower().removesuffix("executionprovider") == "cpu":
        raise UsageError(f"the CPU has no provider_options, so {list(given)} would be ignored")
    return {key: str(value) for key, value in given.items()}


def _checked(key: str, value: Any) -> tuple[str, str]:
    if key not in _VALUES:
        _refuse_if_managed(key)
        near = difflib.get_close_matches(key, _VALUES, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it takes {list(_VALUES)}"
        raise UsageError(f"session_options has no setting {key!r}; {hint}")
    text = str(int(value)) if isinstance(value, bool) else str(value)
    if key == LEVEL:  # ORT's own constants will do too.
        text = re.sub(r".*ort_(enable_)?", "", text.lower())
    elif key == _OPTIMISERS:  # ORT ignores a list with commas.
        text = ";".join(map(str, value)) if isinstance(value, list | tuple) else text
        text = re.sub(r"\s*[,;]\s*", ";", text)
    pattern, wanted = _VALUES[key]
    if not re.fullmatch(pattern, text):
        raise UsageError(f"the session option {key!r} must be {wanted}, not {value!r}")
    return key, text


def _refuse_if_managed(key: str) -> None:
    for pattern, reason in _MANAGED.items():
        if re.search(pattern, key):
            raise UsageError(f"the setting {key!r} cannot be honoured: {reason}")
