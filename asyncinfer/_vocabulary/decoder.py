"""What a generator needs to know about a decoder-only language model."""

from dataclasses import dataclass
from typing import NamedTuple

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
FIRST_ROW = "asyncinfer.first_row"
"""An input that the planner adds: the first position to compute logits for. By default, 0."""


class Past(NamedTuple):
    """One tensor of the key-value cache, shaped [1, heads, tokens, width]."""

    input: str
    output: str
    dtype: str
    heads: int
    width: int


@dataclass(frozen=True)
class Decoder:
    pasts: tuple[Past, ...]
    integers: dict[str, str]
    """The type of each of `IDS`, `MASK`, `POSITIONS` and `FIRST_ROW` that it takes."""
    vocabulary: int
    token_bytes: int
    """What each token adds to the cache."""
    max_length: int | None
    appends: bool
    """Its attention can add to a cache in place, so that a token does not copy all before it."""
