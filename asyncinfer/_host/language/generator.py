"""`Generator`, a conversation with a language model in token ids, for callers who tokenize."""

from array import array
from collections.abc import Iterable, Mapping

from numpy.typing import ArrayLike

from ..._vocabulary.decoder import Decoder
from ..._vocabulary.errors import InputError, UsageError
from .. import options
from .conversation import Conversation
from .reply import Reply
from .sampling import ONLY_READ, checked_sampling, stop_sequences, token_ids
from .states import ReplyState


class Generator(Conversation):
    """A conversation in tokens, made by `Model.generator`.

    Any thread may use it. No method waits.
    """

    def generate(
        self,
        ids: ArrayLike,
        *,
        max_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: Iterable[int | ArrayLike] | int = (),
        priority: int = 0,
    ) -> Reply:
        """Add `ids` to the conversation, and have the model go on. A reply in progress ends first.

        A request that cannot be met raises here. If that shows only later, as when the model has
        yet to be read, the reply fails instead.

        Args:
            max_tokens: With 0 the model only reads, as for a system prompt to `fork`.
            temperature: With 0 the likeliest token is taken, and the next three do not matter.
            top_k: Choose only among this many of the likeliest tokens.
            top_p: Of those, keep the fewest whose probabilities add up to this.
            min_p: Of those, keep the ones with at least this share of the top probability.
            repetition_penalty: Above 1, each token that the conversation has is less likely.
            logit_bias: What to add to some tokens' logits, by id. `-math.inf` rules a token out.
            seed: The same calls with the same seed give the same replies. A reply that has one
                never shares a run with others.
            stop: Tokens, or sequences of them, that end the reply. The conversation keeps the one
                that did, and the reply does not.
        """
        prompt = token_ids("the prompt", ids)
        sampling = checked_sampling(
            max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, logit_bias, seed,
            stop_sequences(stop),
        )  # fmt: skip
        if sampling.max_tokens and not prompt:
            raise InputError("the prompt is empty; to go on from a reply, add at least one token")
        priority = options.integer("priority", priority)
        reply = ReplyState(self._model, prompt, sampling, self._limit, priority, self._given)
        self._submit(reply, handle := Reply(self._connection, reply))
        return handle

    @property
    def tokens(self) -> list[int]:
        """The conversation so far, without the replies that are in progress or their prompts."""
        return list(self._transcript() or ())

    @property
    def max_length(self) -> int | None:
        """The most tokens that the model takes. None if that is unknown, as before it is read."""
        decoder = self._model.load.decoder
        return decoder.max_length if isinstance(decoder, Decoder) else None

    def rewind(self, length: int) -> None:
        """Keep only the first `length` of `tokens`, and cancel the replies that are in progress."""
        length = options.count("length", length, or_zero=True)
        with self._connection.lock:
            tokens = self._transcript() or array("i")
            if length > len(tokens):
                raise UsageError(
                    f"cannot rewind to {length:,} tokens, as there are {len(tokens):,}"
                )
            kept = tokens[:length]
            self._edit(ReplyState(self._model, kept, ONLY_READ, self._limit, 0, self._given))
