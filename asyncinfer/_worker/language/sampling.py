"""Choosing a reply's tokens from the model's logits, and telling when the reply is complete."""

from array import array
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._vocabulary.errors import Error, InferenceError
from ..._vocabulary.messages import Sampling


class Draft(NamedTuple):
    """A reply so far. Nothing changes its arrays, so a lane and the controller may share them."""

    tokens: array[int]
    """The prompt, and then the reply."""
    shown: array[int]
    """What the caller is sent: the reply's tokens, or for a chat the code points of its text."""
    is_complete: bool
    error: Error | None = None
    """What a complete reply fails with, if it is not what was asked for."""


class Sampler:
    """Chooses a reply's tokens.

    The same logits always give the same draft, so a pass that was aborted can safely be repeated.
    """

    def __init__(self, prompt: array[int], sampling: Sampling) -> None:
        self.prompt, self.sampling = prompt, sampling

    def first(self) -> Draft:
        return Draft(self.prompt, array("i"), not self.sampling.max_tokens)

    def extend(self, draft: Draft, logits: NDArray[Any]) -> Draft:
        tokens = draft.tokens + array("i", [self.choose(draft.tokens, logits)])
        reply, sampling = tokens[len(self.prompt) :], self.sampling
        is_complete = len(reply) == sampling.max_tokens or sampling.stop_length(reply) > 0
        return Draft(tokens, reply, is_complete)

    def choose(self, tokens: array[int], logits: NDArray[Any]) -> int:
        sampling = self.sampling
        chance = Random(f"{sampling.seed} {len(tokens)}").random() if sampling.temperature else 0.0
        return sample(adjusted(logits, tokens, sampling), sampling, chance)


def adjusted(logits: NDArray[Any], tokens: array[int], sampling: Sampling) -> NDArray[Any]:
    """Apply the logit bias and then the repetition penalty, in the order that transformers uses."""
    penalty = sampling.repetition_penalty
    if penalty == 1 and not sampling.logit_bias:
        return logits
    logits = logits.astype(np.float64)
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    seen = np.asarray(tokens)
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    return logits


def sample(logits: NDArray[Any], how: Sampling, chance: float) -> int:
    """`chance` is uniform in [0, 1). Tokens that tie with the last one kept are kept too."""
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        raise InferenceError("every token that could come next is ruled out; check logit_bias")
    if not np.isfinite(logits[best]):
        raise InferenceError(f"the model's logits hold {logits[best]}, so no token can be chosen")
    if not how.temperature:
        return best
    ids = np.arange(len(logits))
    if how.top_k and how.top_k < len(logits):
        ids = np.flatnonzero(logits >= np.partition(logits, -how.top_k)[-how.top_k])
    with np.errstate(over="ignore"):
        # The likeliest token has the weight 1.
        weights = np.exp((logits[ids].astype(np.float64) - logits[best]) / how.temperature)
    if how.top_p:
        totals = (descending := np.sort(weights)[::-1]).cumsum()
        weights[weights < descending[totals.searchsorted(how.top_p * totals[-1])]] = 0
    if how.min_p:
        weights[weights < how.min_p] = 0
    totals = weights.cumsum()
    return int(ids[totals.searchsorted(chance * totals[-1], "right")])
