"""Reads a language model's context length and end tokens from the JSON files beside it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._vocabulary.decoder import Decoder
from ..._vocabulary.messages import Load

_LENGTH_KEYS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length",
    "context_length", "max_target_positions",
)  # fmt: skip
"""The names that model families give the context length. The first that a file has is used."""
_SECTION_KEYS = "text_config", "decoder", "model"
"""Where a model of several parts, and onnxruntime-genai, keep the language model's settings."""


def as_configured(decoder: Decoder, load: Load) -> Decoder:
    """Return `decoder` with `max_length` lowered to the context length that the files state.

    Many graphs accept more tokens than they were trained for, and then give nonsense.
    """
    if isinstance(load.decoder, Decoder):  # An earlier worker has read the files.
        return load.decoder
    configs = _configs(folders_of(load), "config.json", "genai_config.json")
    stated = [length for config in configs for length in _lengths(config)]
    return replace(
        decoder, max_length=min(filter(None, [decoder.max_length, *stated]), default=None)
    )


def folders_of(load: Load) -> Sequence[Path]:
    """The model's folder, and the one above if that is an `onnx` folder."""
    model = Path(load.path)
    return model.parents[: 2 if model.parent.name == "onnx" else 1]


def end_tokens(folders: Sequence[Path]) -> Iterator[int]:
    for config in _configs(folders, "generation_config.json", "config.json", "genai_config.json"):
        stated = config.get("eos_token_id")
        yield from (t for t in (stated if type(stated) is list else [stated]) if type(t) is int)


def _configs(folders: Sequence[Path], *names: str) -> Iterator[dict[str, Any]]:
    """Yield each named file and its sections, from the first of the folders that has the file."""
    for name in names:
        for folder in folders:
            with suppress(OSError, ValueError):
                if type(config := json.loads((folder / name).read_bytes())) is dict:
                    yield config
                    yield from (
                        config[part] for part in _SECTION_KEYS if type(config.get(part)) is dict
                    )
                    break


def _lengths(config: dict[str, Any]) -> list[int]:
    stated = [config[key] for key in _LENGTH_KEYS if config.get(key)][:1]
    rotary = config.get("rope_parameters") or config.get("rope_scaling")
    if type(rotary) is dict and "long_factor" in rotary:
        # Past this length the model changes its rotary table, and the cache so far is wrong.
        stated.append((rotary | config).get("original_max_position_embeddings"))
    return [int(length) for length in stated if type(length) in (int, float) and 1 <= length < 1e18]
