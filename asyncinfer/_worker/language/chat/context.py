"""Chooses which turns of a long chat fit in the model's context.

Dropping even one turn moves all the later ones, so the model must read them again to rebuild its
key-value cache. Turns are therefore dropped half a context at a time. The places to cut depend only
on the messages, so a restored chat sees the same turns, and the next cut is known early enough to
prepare its cache.
"""

from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...._vocabulary.errors import LimitError, ModelError
from ...._vocabulary.messages import ChatMessages, system_prompt

if TYPE_CHECKING:
    from .tokenizer import ChatTokenizer

_USUAL_REPLY_TOKENS = 256
"""The room left for a reply even if it asks for less, so that `max_tokens` rarely moves the cut."""
_MARKUP_TOKENS = 5
"""About how many tokens a template adds to each message."""


def fitted(
    tokenizer: ChatTokenizer, messages: ChatMessages, max_context: int, max_tokens: int
) -> tuple[array[int], int]:
    """Return the prompt for a reply, and how many messages it leaves out.

    If `max_tokens` is 0, the prompt ends where the words of the next user message will begin.
    """
    encode = tokenizer.prompt if max_tokens else tokenizer.opening
    for kept in _shortened(tokenizer, messages, max_context, max_tokens):
        if len(tokens := encode(kept)) <= _room(max_context, max_tokens):
            break
    if max_tokens and not tokens:
        raise ModelError("the model's chat template makes no text of these messages")
    if len(tokens) + max_tokens > max_context:
        raise LimitError(
            f"the system prompt and the last turn have {len(tokens):,} tokens and the reply up to "
            f"{max_tokens:,}, but the chat's context holds {max_context:,}; shorten them, or "
            "lower max_tokens"
        )
    return tokens, len(messages) - len(kept)


def upcoming(
    tokenizer: ChatTokenizer,
    messages: ChatMessages,
    left_out: int,
    max_context: int,
    max_tokens: int,
) -> array[int] | None:
    """Return the tokens that the prompt will start with after the chat next drops old turns.

    `left_out` is how many messages are dropped at present. Returns None if the next cut is far off.
    """
    room = _room(max_context, max_tokens)
    last_turn = sum(tokenizer.count(content) + _MARKUP_TOKENS for _, content in messages[-2:])
    for *kept, _ in _shortened(tokenizer, (*messages, ("user", "")), max_context, max_tokens):
        tokens, is_next_cut = tokenizer.opening(kept), len(messages) - len(kept) > left_out
        if is_next_cut and len(tokens) <= room:
            return tokens
        if not is_next_cut and len(tokens) + max(room // 4, 2 * last_turn) <= room:
            return None
    return None


def without_oldest(messages: ChatMessages, left_out: int) -> ChatMessages:
    system = system_prompt(messages)
    return system + messages[len(system) + left_out :]


def _room(max_context: int, max_tokens: int) -> int:
    """Return how many tokens the prompt may have, after leaving room for the reply."""
    return max_context - max(max_tokens, min(_USUAL_REPLY_TOKENS, max_context // 4))


def _shortened(
    tokenizer: ChatTokenizer, messages: ChatMessages, max_context: int, max_tokens: int
) -> Iterator[ChatMessages]:
    """Yield ever fewer of the messages, down to the system prompt and the last turn.

    Candidates whose contents alone are too long are skipped, which saves rendering the template.
    """
    system = system_prompt(messages)
    turns = messages[len(system) :]
    counts = [tokenizer.count(content) for _, content in turns]
    system_length = sum(tokenizer.count(content) + _MARKUP_TOKENS for _, content in system)
    step = max(1, (_room(max_context, 0) - system_length) // 2)
    last = max((index for index, (role, _) in enumerate(turns) if role == "user"), default=0)
    dropped, cut_at, left = 0, 0, sum(counts)
    for index, (role, _) in enumerate(turns[:last]):
        if dropped >= cut_at and (role == "user" or not index):
            cut_at = (dropped // step + 1) * step
            if left <= _room(max_context, max_tokens):
                yield system + turns[index:]
        dropped, left = dropped + counts[index] + _MARKUP_TOKENS, left - counts[index]
    yield system + turns[last:]
