"""Turns a chat's messages into a prompt of tokens, and a sampler for the reply.

Rendering the template and tokenizing would hold up the controller, so another thread does them.
"""

from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...._vocabulary.decoder import Decoder
from ...._vocabulary.errors import Error, InferenceError, ModelError, UsageError
from ...._vocabulary.messages import ChatPrompt, Generate
from ...executors import Executors
from ...models import LoadedModel
from ..configs import folders_of
from ..replies import ReplySource, common_length
from ..sampling import Sampler
from .context import fitted, upcoming, without_oldest
from .text import TextSampler, text_of

if TYPE_CHECKING:
    from .tokenizer import ChatTokenizer

_FEW_TOKENS = 8
"""If no more cached tokens than this must be read again, that is left to the next turn."""


class Prompter:
    def __init__(self, thread: Executors) -> None:
        self._thread = thread
        self._tokenizers: dict[LoadedModel, dict[str | None, ChatTokenizer]] = {}
        """Each model's tokenizers, by folder. Only `_thread` uses the inner dictionaries."""

    def make_sampler(
        self, model: LoadedModel, request: Generate, then: Callable[[Sampler | Error], None]
    ) -> None:
        chat, sampling = request.prompt, request.sampling
        assert isinstance(chat, ChatPrompt)
        loaded = self._tokenizers.setdefault(model, {})

        def make() -> Sampler:
            if chat.tokenizer not in loaded:
                loaded[chat.tokenizer] = _load(model, chat.tokenizer)
            tokenizer = loaded[chat.tokenizer]
            prompt, _ = fitted(tokenizer, chat.messages, chat.max_context, sampling.max_tokens)
            if not chat.constraint or not sampling.max_tokens:
                return TextSampler(prompt, sampling, tokenizer, chat.stop)
            from .grammar import ConstrainedSampler

            return ConstrainedSampler(prompt, sampling, tokenizer, chat.constraint)

        def on_made(made: Sampler | Exception) -> None:
            if not isinstance(made, Sampler | Error):
                made = InferenceError(f"the chat's prompt could not be made: {made!r}")
            then(made)

        self._thread.launch(make, on_made)

    def foresee(
        self,
        reply: ReplySource,
        on_respelt: Callable[[array[int]], None],
        on_shorter: Callable[[array[int]], None],
    ) -> None:
        """After a chat's reply, find the tokens that are worth reading before the next turn.

        `on_respelt` is called with them if the next prompt will spell this reply in other tokens
        than the model chose. `on_shorter` is called with the turns that will stay, if the chat will
        soon drop its oldest ones.
        """
        chat, progress = reply.request.prompt, reply.progress
        sampler, draft, past = progress.sampler, progress.draft, progress.past
        if not isinstance(chat, ChatPrompt) or not isinstance(sampler, TextSampler):
            return
        tokenizer, limits = sampler.tokenizer, (chat.max_context, sampler.sampling.max_tokens)
        messages = chat.messages + (("assistant", text_of(draft)),) * bool(limits[1])

        def make() -> tuple[array[int] | None, array[int] | None]:
            _, left_out = fitted(tokenizer, chat.messages, *limits)
            opening = tokenizer.opening(without_oldest(messages, left_out))
            is_respelt = past.length - common_length(opening, draft.tokens) > _FEW_TOKENS
            respelt = opening if is_respelt and len(opening) < chat.max_context else None
            return respelt, upcoming(tokenizer, messages, left_out, *limits)

        def on_made(made: tuple[array[int] | None, array[int] | None] | Exception) -> None:
            # Ignore an error here. The next reply will meet it too, and report it.
            if not isinstance(made, Exception):
                for then, tokens in zip((on_respelt, on_shorter), made, strict=True):
                    if tokens:
                        then(tokens)

        self._thread.launch(make, on_made)

    def unload(self, model: LoadedModel) -> None:
        self._tokenizers.pop(model, None)


def _load(model: LoadedModel, folder: str | None) -> ChatTokenizer:
    try:
        from .tokenizer import ChatTokenizer
    except ImportError as error:
        raise UsageError(f"chat() needs asyncinfer's extra `chat`: {error}") from None
    decoder, beside = model.load.decoder, folders_of(model.load)
    assert isinstance(decoder, Decoder)
    folders = [Path(folder.removesuffix("tokenizer.json"))] if folder else beside
    tokenizer = ChatTokenizer(folders, beside, decoder.vocabulary)
    # llguidance keeps the GIL while it builds this, which is better done now than in mid-game.
    with suppress(ModelError):
        tokenizer.for_grammars  # noqa: B018
    return tokenizer
