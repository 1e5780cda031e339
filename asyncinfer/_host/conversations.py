"""The part of the ledger that holds conversations with a language model.

The host has the tokens, and the worker merely a cache of them. So a conversation is a chain of
replies, a fork is a second reference to its last link, and a new worker loses nothing but time.
"""

from array import array
from collections.abc import Sequence
from weakref import WeakSet

from .._vocabulary import messages, now_ms
from .._vocabulary.decoder import Decoder
from .._vocabulary.errors import InputError, LimitError, ModelError, StateLostError
from .inputs import Inputs
from .loops import Signal
from .states import WITHDRAWN, JobState, ModelState


class Link:
    """A place in a conversation. The worker keeps the reply's cache for as long as this lives."""

    def __init__(self, reply: "ReplyState", previous: "Link | None") -> None:
        self.reply, self.previous = reply, previous
        """It goes once the reply has been sent, and so has the tokens before it."""


class ReplyState(JobState):
    link: Link | None = None
    """Until it is sent."""
    follows: Sequence["ReplyState"] = ()
    """The replies of its conversation that were in progress when this was asked for."""
    inherits: Sequence["ReplyState"] = ()
    """Likewise another's, when that was forked. Nobody here would know that one was cancelled."""
    is_disowned = False
    """Its own conversation has been reset, so it goes on only for its `heirs`."""
    given = 0
    """How many tokens the caller has had."""

    def __init__(
        self,
        model: ModelState,
        prompt: "array[int]",
        wish: messages.Wish,
        max_bytes: int,
        priority: int,
    ) -> None:
        inputs = Inputs(len(prompt) * prompt.itemsize, {}, {})
        super().__init__(model, inputs, priority, None, now_ms())
        self.prompt, self.wish, self.max_bytes = prompt, wish, max_bytes
        self.before, self.tokens = array("i"), array("i")
        self.heirs: WeakSet[object] = WeakSet()
        """The forks that go on from it, and their replies that wait for it."""
        self.changed = Signal()
        """A token has come, or the end."""
        self.waiters.append(self.changed.set)

    @property
    def is_cancelled(self) -> bool:
        return self.phase >= WITHDRAWN and self.outcome == "cancelled"

    @property
    def length(self) -> int:
        """Of what the caller is to have so far. A stop token is the conversation's alone."""
        if self.is_cancelled:
            return self.given
        return len(self.tokens) - bool(self.tokens and self.tokens[-1] in self.wish.stop)

    def transcript(self) -> "array[int]":
        """The conversation, as this reply leaves it."""
        if self.phase >= WITHDRAWN and self.outcome == "done":
            return self.before + self.prompt + self.tokens
        if self.is_cancelled and self.given:
            return self.before + self.prompt + self.tokens[: self.given]
        return self.before

    def prepare(self) -> messages.Generate | None:
        """What to ask of the worker; None if it is too early to say. Raises if it cannot be."""
        assert self.link is not None
        if (decoder := decoder_of(self.model)) is None:
            return None
        for name, ids in (("the prompt", self.prompt), ("stop", self.wish.stop)):
            if (highest := max(ids, default=0)) >= decoder.vocabulary:
                raise InputError(
                    f"{name} has the token {highest:,}, but {self.model.load.label} knows only "
                    f"0 to {decoder.vocabulary - 1:,}; is the tokenizer this model's own?"
                )
        last = last_of(self.link.previous)
        is_due = last is None or last.reply.phase >= WITHDRAWN
        before = last.reply.transcript() if last else array("i")
        self._check_length(decoder, len(before))
        if not is_due:
            return None
        for other in (*self.inherits, *self.follows):
            is_foreign = other in self.inherits
            if other.outcome == "failed" or (is_foreign and other.outcome != "done"):
                remedy = "; call reset(), or fork again" * is_foreign
                raise StateLostError(
                    f"a reply before this one did not finish: {other.value}{remedy}"
                )
        self.before, follows = before, last.reply.number if last else 0
        return messages.Generate((before + self.prompt).tobytes(), follows, len(before), self.wish)

    def unlink(self) -> None:
        """Once it has been sent or has ended, let go of what came before."""
        if self.link and self.number:
            self.link.previous = None
        for other in self.inherits:
            other.heirs.discard(self)
        self.link, self.follows, self.inherits = None, (), ()

    def _check_length(self, decoder: Decoder, before: int) -> None:
        length, affordable = before + len(self.prompt), self.max_bytes // decoder.token_bytes
        limits = {
            f"{self.model.load.label} takes": decoder.max_length,
            f"max_bytes={self.max_bytes:,} of cache holds": affordable,
        }
        for what, most in limits.items():
            if most is not None and length + self.wish.max_tokens > most:
                raise LimitError(
                    f"the conversation has {before:,} tokens, the prompt {len(self.prompt):,} and "
                    f"the reply up to {self.wish.max_tokens:,}, but {what} at most {most:,}; "
                    "ask for fewer, or reset() and send a shorter history"
                )


def last_of(link: Link | None) -> Link | None:
    """Pass over the replies that ended before they were sent."""
    while link and link.reply.phase >= WITHDRAWN and not link.reply.number:
        link = link.previous
    return link


def decoder_of(model: ModelState) -> Decoder | None:
    """None until the model has been read."""
    if isinstance(decoder := model.load.decoder, str):
        hint = "; load it without outputs=" * bool(model.load.outputs)
        raise ModelError(
            f"{model.load.label} is not a decoder-only language model as optimum and "
            f"onnxruntime-genai export them: {decoder}{hint}"
        )
    return decoder
