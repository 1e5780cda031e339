"""Decodes a chat's reply into text as it is generated, and ends it at a stop phrase.

Text that has been sent cannot be taken back. So an unfinished character, or the possible start of a
stop phrase, is held back until later tokens settle it.
"""

import sys
from array import array
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ...._vocabulary.messages import Sampling
from ..sampling import Draft, Sampler

if TYPE_CHECKING:
    from .tokenizer import ChatTokenizer

_CODE_POINTS = f"utf-32-{sys.byteorder[0]}e"
_UNFINISHED = "\ufffd"
"""What the first bytes of a character are decoded as, while its last ones are still to come."""


class TextSampler(Sampler):
    def __init__(
        self,
        prompt: array[int],
        sampling: Sampling,
        tokenizer: ChatTokenizer,
        stop: tuple[str, ...],
    ) -> None:
        super().__init__(prompt, sampling)
        self.tokenizer, self._stop = tokenizer, stop

    def extend(self, draft: Draft, logits: NDArray[Any]) -> Draft:
        tokens = draft.tokens + array("i", [token := self.choose(draft.tokens, logits)])
        reply, has_ended = tokens[len(self.prompt) :], token in self.tokenizer.ends
        text = self.tokenizer.decode(reply[:-1] if has_ended else reply).rstrip(_UNFINISHED)
        is_complete = has_ended or len(reply) == self.sampling.max_tokens
        if found := [at for phrase in self._stop if (at := text.find(phrase)) >= 0]:
            text, is_complete = text[: min(found)], True
        elif not is_complete:
            text = text[: len(text) - _doubtful_length(text, self._stop)]
        # Never show less than before. Some tokenizers garble a whole series of byte tokens for as
        # long as its last character is incomplete.
        return Draft(tokens, max(draft.shown, code_points(text), key=len), is_complete)


def _doubtful_length(text: str, phrases: tuple[str, ...]) -> int:
    """Return how many characters at the end of `text` may be the start of a stop phrase."""
    starts = (phrase[:length] for phrase in phrases for length in range(1, len(phrase)))
    return max((len(start) for start in starts if text.endswith(start)), default=0)


def code_points(text: str) -> array[int]:
    return array("i", text.encode(_CODE_POINTS))


def text_of(draft: Draft) -> str:
    return draft.shown.tobytes().decode(_CODE_POINTS)
