"""A reply that keeps to some choices, a JSON schema or a regular expression.

llguidance says which tokens may come next, and the others are ruled out before one is sampled.
Where only one text can follow, its tokens are added at once, and the model reads them in one run.
"""

import codecs
import json
import re
from array import array
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from numpy.typing import NDArray

from ...._vocabulary.errors import Error, InferenceError, InputError, LimitError
from ...._vocabulary.messages import Constraint, Sampling
from ..sampling import Draft
from .text import TextSampler, code_points
from .tokenizer import ChatTokenizer


class ConstrainedSampler(TextSampler):
    def __init__(
        self, prompt: array[int], sampling: Sampling, tokenizer: ChatTokenizer, rule: Constraint
    ) -> None:
        super().__init__(prompt, sampling, tokenizer, ())
        self._rule, self._vocabulary = rule, tokenizer.for_grammars
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(self._vocabulary, _grammar(rule), log_level=0, limits=limits)
        self._matched = 0
        """How many of the reply's tokens the matcher has taken."""
        trial = self._matcher.deep_copy()
        trial.compute_bitmask()  # Only this shows that no text at all would do.
        if refusal := trial.get_error() or "; ".join(trial.get_grammar_warnings()):
            raise InputError(f"{rule.kind}= cannot be honoured: {_reworded(refusal)}")
        self._first = self._with_forced_tokens(prompt)

    def first(self) -> Draft:
        return self._first

    def extend(self, draft: Draft, logits: NDArray[Any]) -> Draft:
        self._catch_up(draft.tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), "u1")
        self._check()
        is_allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        allowed = np.where(is_allowed, logits, -np.inf)
        if may_end := self._matcher.is_accepting():
            # The reply may end here, so count the best forbidden token as a vote to end. After "5",
            # a model that wants to say " gold" has finished its number, and does not mean "50".
            ruled_out = np.where(is_allowed, -np.inf, logits).max()
            end = self.tokenizer.ends[0]
            allowed[end] = max(logits[end], ruled_out)
        token = self.choose(draft.tokens, allowed)
        if may_end and token in self.tokenizer.ends:
            return draft._replace(is_complete=True)
        return self._with_forced_tokens(draft.tokens + array("i", [token]))

    def _with_forced_tokens(self, tokens: array[int]) -> Draft:
        start, most = len(self.prompt), self.sampling.max_tokens
        self._catch_up(tokens)
        tokens = (tokens + array("i", self._matcher.compute_ff_tokens()))[: start + most]
        self._catch_up(tokens)
        text = codecs.utf_8_decode(self._vocabulary.decode_bytes(tokens[start:].tolist()))[0]
        is_stopped, kind = self._matcher.is_stopped(), self._rule.kind
        error: Error | None = None
        if not is_stopped and len(tokens) == start + most:
            error = LimitError(
                f"max_tokens={most} ended the reply before it was complete by its {kind}=; allow "
                "more, or ask for less, as with maxLength, maxItems and maximum in a schema"
            )
        elif is_stopped and kind == "schema" and '"minProperties"' in self._rule.source:
            error = _repeated_key(text)
        return Draft(tokens, code_points(text), is_stopped or error is not None, error)

    def _catch_up(self, tokens: array[int]) -> None:
        reply = tokens[len(self.prompt) :]
        if self._matched > len(reply):  # A run is being done again.
            self._matcher.rollback(self._matched - len(reply))
        elif self._matched < len(reply):
            self._matcher.consume_tokens(reply[self._matched :].tolist())
        self._matched = len(reply)
        self._check()

    def _check(self) -> None:
        if error := self._matcher.get_error():
            raise InferenceError(
                f"the reply cannot keep to its {self._rule.kind}=: {_reworded(error)}"
            )


def _grammar(rule: Constraint) -> str:
    match rule.kind:
        case "choices":
            texts = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(rule.source))
            choice = " | ".join(texts).replace("\x7f", r"\u007f")
            return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choice}")
        case "regex":
            # A game that asks for \d wants 0 to 9, and not the digits of every script.
            return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(rule.source, 'd')}/")
        case "schema":
            json.loads(rule.source, parse_int=_check_exact)
            # With one way to space it, more of the JSON is forced and need not be generated.
            return LLMatcher.grammar_from_json_schema(
                rule.source,
                overrides={
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                    "lenient": False,
                    "coerce_one_of": False,
                },
            )


def _check_exact(digits: str) -> None:
    """Refuse an integer that a float cannot hold, because llguidance would round it."""
    if float(digits) != int(digits):
        raise InputError(f"schema= cannot be honoured: {digits} is too large; make it a string")


def _repeated_key(text: str) -> Error | None:
    """Return an error if a key is repeated, since llguidance counts it towards `minProperties`."""
    objects: list[list[tuple[str, Any]]] = []
    json.loads(text, object_pairs_hook=objects.append)
    if all(len(dict(pairs)) == len(pairs) for pairs in objects):
        return None
    return InferenceError("the model repeated a key, so its reply may lack minProperties")


def _reworded(error: str) -> str:
    """Reword an error from llguidance, whose advice names options that our callers do not have."""
    error = error.replace("NoExtensionBias", "no text can satisfy it")
    error = re.sub(
        r"Enable 'coerce_one_of'.*", "Use anyOf, or require the field that tells them apart", error
    )
    return error.replace("<non-verbose/>", "").strip()
