"""`Chat`, a conversation with a language model in text.

The host keeps only the messages, and sends them all with each reply. The worker applies the chat
template and the tokenizer.
"""

import json
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._vocabulary import messages as wire
from ..._vocabulary.decoder import Decoder
from ..._vocabulary.errors import InputError, UsageError
from .. import options
from ..process.connection import Connection
from ..state.states import ModelState
from .conversation import Conversation
from .reply import ChatReply
from .sampling import ONLY_READ, checked_sampling
from .states import CacheLimit, ReplyState

_ROLES = "system", "user", "assistant", "tool"
_CACHES_PER_CHAT = 3
"""Without `max_context`, a chat's context is sized so that this many caches fit in memory.

A chat may need its own cache, and two copies of a shorter one while that one grows.
"""


class ChatSettings(NamedTuple):
    tokenizer: str | None
    max_context: int | None
    stop: tuple[str, ...] = ()
    constraint: wire.Constraint | None = None


class Chat(Conversation):
    """A conversation in text, made by `Model.chat`. Any thread may use it, and no method waits."""

    _when_closed: wire.ChatMessages = ()

    def __init__(
        self,
        connection: Connection,
        model: ModelState,
        limit: CacheLimit,
        keeps_alive: object,
        settings: ChatSettings,
        system: str | None,
        messages: Iterable[Mapping[str, str]],
    ) -> None:
        super().__init__(connection, model, limit, {}, keeps_alive)
        self._settings, given = settings, _checked_messages(messages)
        if system is not None:
            has_system = bool(given) and given[0][0] == "system"
            given = ("system", _checked_text("system", system)), *given[has_system:]
        self._restart_with(given)

    def say(
        self,
        text: str,
        *,
        max_tokens: int = 256,
        choices: Iterable[str] | None = None,
        schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        stop: Iterable[str] | str = (),
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float = 1,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        priority: int = 0,
    ) -> ChatReply:
        """Add the user's message, and have the model answer. A reply in progress ends first.

        The options that are not explained here are as for `Generator.generate`.

        Args:
            choices: The reply is exactly one of these.
            schema: The reply is JSON that is valid by this JSON Schema.
            regex: The whole reply matches this. With any of these three, a reply that `max_tokens`
                cuts short fails with `LimitError`.
            stop: Phrases that end the reply. Neither the reply nor the chat keeps them.
        """
        message = "user", _checked_text("the message", text)
        max_tokens = options.count("max_tokens", max_tokens)
        sampling = checked_sampling(
            max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, logit_bias, seed
        )
        phrases, constraint = _checked_texts("stop", stop), _constraint(choices, schema, regex)
        if phrases and constraint:
            raise UsageError(f"stop= could cut a reply short of its {constraint.kind}=; use one")
        priority = options.integer("priority", priority)
        reply = ChatReplyState(self._model, (message,), sampling, self._limit, priority, {})
        reply.settings = self._settings._replace(stop=phrases, constraint=constraint)
        self._submit(reply, handle := ChatReply(self._connection, reply))
        return handle

    @property
    def messages(self) -> list[dict[str, str]]:
        """A copy of the conversation, without the replies in progress or what they answer.

        Assigning to it cancels those replies. The model then reads only what has changed.
        """
        messages = self._transcript() or self._when_closed
        return [{"role": role, "content": content} for role, content in messages]

    @messages.setter
    def messages(self, messages: Iterable[Mapping[str, str]]) -> None:
        self._restart_with(_checked_messages(messages))

    def reset(self) -> None:
        """Keep only the system prompt. Replies are cancelled, unless a fork goes on from them."""
        with self._connection.lock:
            self._restart_with(wire.system_prompt(self._transcript() or ()))

    def close(self) -> None:
        """Cancel its replies as `reset` does, and free its cache. `messages` can still be read."""
        with self._connection.lock:
            self._when_closed = self._transcript() or self._when_closed
            super().close()

    def _restart_with(self, messages: wire.ChatMessages) -> None:
        edit = ChatReplyState(self._model, messages, ONLY_READ, self._limit, 0, {})
        edit.settings = self._settings
        self._edit(edit)


class ChatReplyState(ReplyState):
    settings: ChatSettings

    def transcript(self) -> Any:
        """Leave out a cancelled reply that had a constraint, along with its prompt.

        Half a choice or half a JSON text in the conversation would teach the model to break off.
        """
        is_broken = self.is_cancelled and self.settings.constraint
        return self.before if is_broken else super().transcript()

    def _size_of(self, prompt: wire.ChatMessages) -> int:
        return sum(len(content) for _, content in prompt)

    def _as_turn(self, tokens: array[int]) -> wire.ChatMessages:
        return (("assistant", "".join(map(chr, tokens))),)

    def _request(self, decoder: Decoder) -> wire.ChatPrompt:
        tokenizer, asked, stop, constraint = self.settings
        affordable = self.limit.nbytes // decoder.token_bytes // (1 if asked else _CACHES_PER_CHAT)
        context = min(
            length for length in (asked, decoder.max_length, affordable) if length is not None
        )
        return wire.ChatPrompt(self.before + self.prompt, tokenizer, context, stop, constraint)

    def _check_length(self, decoder: Decoder, before: int) -> None:
        """Check nothing here, because only the worker can count a chat's tokens."""


def _checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a str, not {type(text).__name__}")
    try:
        return text.encode().decode()  # A plain str, even for an enum's member.
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode: {error}") from None


def _checked_texts(name: str, texts: Any) -> tuple[str, ...]:
    texts = [texts] if isinstance(texts, str | bytes) or not isinstance(texts, Iterable) else texts
    checked = tuple(_checked_text(f"each of {name}", text) for text in texts if text is not None)
    if "" in checked:
        raise InputError(f"{name} has an empty string")
    return checked


def _checked_messages(messages: Any) -> wire.ChatMessages:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise InputError(f"messages must be a list of dicts, not {type(messages).__name__}")
    return tuple(map(_checked_message, messages))


def _checked_message(message: Any) -> tuple[str, str]:
    if not isinstance(message, Mapping) or message.keys() != {"role", "content"}:
        raise InputError(f"a message has just a 'role' and a 'content', unlike {message!r:.200}")
    if message["role"] not in _ROLES:
        raise InputError(f"a message's role is one of {_ROLES}, not {message['role']!r}")
    role = _ROLES[_ROLES.index(message["role"])]
    return role, _checked_text("a message's content", message["content"])


def _constraint(choices: Any, schema: Any, regex: Any) -> wire.Constraint | None:
    if sum(given is not None for given in (choices, schema, regex)) > 1:
        raise UsageError("give only one of choices=, schema= and regex=")
    if regex is not None:
        return wire.Constraint("regex", _checked_text("regex", regex))
    if choices is not None:
        if isinstance(choices, str) or not (texts := _checked_texts("choices", choices)):
            raise InputError(f"choices must be a list of at least one str, not {choices!r}")
        return wire.Constraint("choices", json.dumps(texts))
    if schema is None:
        return None
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise TypeError(f"it is {parsed!r:.100}")
        return wire.Constraint("schema", json.dumps(dict(parsed), allow_nan=False))
    except (TypeError, ValueError) as error:
        hint = "; pass its model_json_schema()" * hasattr(schema, "model_json_schema")
        raise InputError(
            f"schema must be a JSON Schema, as a dict or text: {error}{hint}"
        ) from None
