"""Describes a language model, or the decoder of an encoder-decoder, for generating tokens.

The description lists the tensors of the key-value cache, and the other inputs that each run needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .limits import PROMPT_CHUNK

_ANY_LENGTH = 1 << 31
IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
FIRST_ROW = "asyncinfer.first_row"
"""An input that the planner adds: the first position to compute logits for. By default, 0."""
KEPT_LOGITS = "num_logits_to_keep", "logits_to_keep"
"""An input of some exports, under either name: how many of the last positions get logits."""
LENGTH = "rope_context_length"
"""An input by which Phi-3's exports choose their rotary table: how long the text is."""
PLACES, HAS_CACHE = "cache_position", "use_cache_branch"
"""Inputs of optimum's merged decoders, which have a branch for the first run and one for others."""


class Integers(NamedTuple):
    """The type and rank of an input, such as the mask, that the generator fills in itself."""

    dtype: str
    rank: int


class Past(NamedTuple):
    """One tensor of the key-value cache, shaped [1, heads, tokens, width]."""

    input: str
    output: str
    dtype: str
    heads: int
    width: int
    window: int
    """If not 0, the tensor must have room for at least so many tokens, even while it is empty.

    Once it is full, attention drops the oldest tokens from it and does not make it longer.
    """
    token_bytes: int


@dataclass(frozen=True)
class Decoder:
    pasts: tuple[Past, ...]
    integers: dict[str, Integers]
    """The inputs that the model takes, among those that this file's constants name."""
    vocabulary: int
    max_length: int | None
    appends: bool
    """Whether attention can add to the cache in place, so that a new token copies no old ones."""
    given: tuple[str, ...] = ()
    """The inputs that only the caller has values for, such as an encoder's output."""
    crosses: tuple[Past, ...] = ()
    """The cross-attention cache for `given`. The first run makes all of it, and it never grows."""
    takes_ragged_batches: bool = False
    """Whether the rows of a batch may have caches of different lengths, as given by the mask."""

    @property
    def shares_runs(self) -> bool:
        return self.appends and self.takes_ragged_batches and not self.given

    @cached_property
    def token_bytes(self) -> int:
        """What each token adds to the cache."""
        return sum(past.token_bytes for past in self.pasts)

    def chunk_length(self, start: int) -> int:
        """How many tokens the model may read in one run, after `start` earlier ones.

        In a merged decoder, the branch that uses the cache was traced with one token. Given
        several, it might fail to mask the later ones.
        """
        if HAS_CACHE in self.integers:
            return 1 if start else _ANY_LENGTH
        return PROMPT_CHUNK

    def text_feeds(self, chunks: Sequence[Sequence[int]], starts: Sequence[int]) -> dict[str, Any]:
        """Make the inputs, other than the cache, for reading a batch of token chunks.

        Each chunk is one row, and all must be equally long. `starts` says how many tokens each row
        has already read.
        """
        positions = np.add.outer(starts, np.arange(len(chunks[0])))
        end = max(starts) + len(chunks[0])
        values = {
            IDS: chunks,
            MASK: np.arange(end) <= positions[:, -1:],
            POSITIONS: positions,
            LENGTH: end,
            PLACES: positions[0],
            HAS_CACHE: starts[0] > 0,
            FIRST_ROW: -1,
        }
        return {
            name: np.array(1 if name in KEPT_LOGITS else values[name], dtype, ndmin=rank)
            for name, (dtype, rank) in self.integers.items()
        }

    def cache_bytes(self, length: int) -> int:
        """The most that a cache with room for so many tokens takes."""
        return self.token_bytes * length + sum(
            past.token_bytes * max(0, past.window - length) for past in self._windowed
        )

    @cached_property
    def _windowed(self) -> list[Past]:
        return [past for past in self.pasts if past.window]
