"""The records of conversations with a language model, as the ledger keeps them.

The ledger is the host's state machine. The host owns a conversation's tokens, and the worker has
only a key-value cache computed from them, which a new worker can compute again. A conversation is a
chain of `Link`s, one for each reply, and a fork is a second reference to the last link.

A reply is sent to the worker once the reply ahead of it has ended, and is cancelled once nobody
wants it. An event looks only at a reply's neighbours, so it costs the same however many are
waiting.
"""

from array import array
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple
from weakref import ref

from ..._vocabulary import messages, now_ms
from ..._vocabulary.decoder import Decoder
from ..._vocabulary.errors import InputError, LimitError, ModelError, StateLostError
from ..loops.signals import Signal
from ..state.states import WITHDRAWN, JobState, ModelState
from ..values.holding import Claim
from ..values.inputs import Inputs


class CacheLimit(NamedTuple):
    """How large one conversation's cache may grow, and the option that says so."""

    option: str
    nbytes: int


class Link:
    """A place in a conversation. The worker keeps the reply's cache for as long as this lives."""

    def __init__(self, reply: ReplyState, previous: Link | None) -> None:
        self.reply, self.previous = reply, previous
        """`previous` is cleared when the reply is sent, since it then has the earlier tokens."""


class ReplyState(JobState):
    """The record of one reply, which the ledger treats as a job.

    `before` is the conversation so far, `prompt` is what the caller adds, and `tokens` is the
    model's answer. In a chat's subclass the first two hold messages, and `tokens` holds Unicode
    code points.
    """

    link: Link | None = None
    """The reply's place in its conversation, kept until the reply is sent or ends."""
    ahead: ReplyState | None = None
    """The unfinished reply that this one must wait for."""
    inherits: Sequence[ReplyState] = ()
    """The parent conversation's replies that were in progress when this conversation was forked.

    If one of those does not finish, this reply fails. The fork's owner would otherwise not know
    that part of the conversation is missing.
    """
    given = 0
    """How many tokens the caller has had."""
    is_edit = False
    """Whether the prompt replaces the whole conversation, as for `rewind`.

    The worker only reads such a prompt, to have its cache ready. The edit stands even if that
    reading fails, so the replies behind it do not fail.
    """

    def __init__(
        self,
        model: ModelState,
        prompt: Any,
        sampling: messages.Sampling,
        limit: CacheLimit,
        priority: int,
        given: Mapping[str, Claim],
    ) -> None:
        feeds = {name: claim.packed for name, claim in given.items()}
        inputs = Inputs(self._size_of(prompt), feeds, {}, claims=list(given.values()))
        super().__init__(model, inputs, priority, None, now_ms())
        self.prompt, self.sampling, self.limit = prompt, sampling, limit
        self.before, self.tokens = prompt[:0], array("i")
        self.in_progress: dict[ReplyState, None] = {}
        """The conversation's unfinished replies. This reply removes itself when it ends."""
        self.behind: dict[ReplyState, None] = {}
        """The replies that wait for it."""
        self.owners: set[ref[object]] = set()
        """Weak references to the reply's handle and its conversation, until that is reset."""
        self.forks: set[ref[object]] = set()
        """Weak references to the forked conversations that go on from this reply."""
        self.changed = Signal()
        """Set when a token arrives or the reply ends."""
        self.waiters.append(self.changed.set)
        self._doubtful_length = 0

    @property
    def is_wanted(self) -> bool:
        """Whether anyone can still read it or go on from it."""
        return bool(self.behind) or any(user() for user in chain(self.owners, self.forks))

    @property
    def is_cancelled(self) -> bool:
        return self.phase >= WITHDRAWN and self.outcome == "cancelled"

    @property
    def length(self) -> int:
        """How many of `tokens` the caller may see.

        A stop sequence stays in the conversation but is hidden from the caller. So while the reply
        runs, tokens that may be the start of one are held back.
        """
        if self.is_cancelled:
            return self.given
        if self.phase >= WITHDRAWN:
            return len(self.tokens) - self.sampling.stop_length(self.tokens)
        return len(self.tokens) - self._doubtful_length

    def hear(self, position: int, ids: bytes) -> None:
        """Store tokens from the worker, replacing any from `position` on."""
        self.tokens[position:] = array("i", ids)
        self._doubtful_length = self.sampling.doubtful_length(self.tokens)

    @property
    def has_transcript(self) -> bool:
        """Whether `transcript` is valid.

        A reply learns what came before it only when it is sent.
        """
        return self.is_edit or bool(self.number)

    def transcript(self) -> Any:
        """The conversation, as this reply leaves it."""
        if self.is_edit:
            return self.prompt
        if self.phase >= WITHDRAWN and self.outcome == "done":
            return self.before + self.prompt + self._as_turn(self.tokens)
        if self.is_cancelled and self.given:
            return self.before + self.prompt + self._as_turn(self.tokens[: self.given])
        return self.before

    def prepare(self) -> messages.Generate | None:
        """Give the request for the worker, or raise if the reply can never run.

        Gives None while the model has yet to be read, or the reply ahead has yet to end.
        """
        assert self.link is not None
        ahead = None if self.is_edit else self.ahead
        if ahead and ahead.phase >= WITHDRAWN and ahead.outcome == "failed" and not ahead.is_edit:
            self._check_inherited()
            raise _lost_behind(ahead)
        last = self.link.previous = last_of(self.link.previous)
        self.ahead = last.reply if last and last.reply.phase < WITHDRAWN else None
        if self.ahead:
            self.ahead.behind[self] = None
        if (decoder := decoder_of(self.model, self.inputs.feeds or ())) is None:
            return None
        self._check_ids(decoder)
        before = last.reply.transcript() if last and not self.is_edit else self.prompt[:0]
        self._check_length(decoder, len(before))
        if self.ahead:
            return None
        self._check_inherited()
        self.before, follows = before, last.reply.number if last else 0
        return messages.Generate(self._request(decoder), follows, self.sampling)

    def unlink(self) -> None:
        """Drop the references to earlier replies, once this one has been sent or has ended."""
        if self.link and self.number:
            self.link.previous = None
        if self.ahead:
            self.ahead.behind.pop(self, None)
        self.link, self.ahead, self.inherits = None, None, ()

    def leave(self) -> None:
        """Drop the references to other replies and to owners, once this reply has ended."""
        self.unlink()
        self.in_progress.pop(self, None)
        self.behind, self.owners, self.forks = {}, set(), set()

    def _size_of(self, prompt: Any) -> int:
        return int(len(prompt) * prompt.itemsize)

    def _as_turn(self, tokens: array[int]) -> Any:
        return tokens

    def _request(self, decoder: Decoder) -> bytes | messages.ChatPrompt:
        return bytes(self.before + self.prompt)

    def _check_inherited(self) -> None:
        for other in self.inherits:
            if other.phase >= WITHDRAWN and other.outcome != "done" and not other.is_edit:
                raise _lost_behind(other, "; call reset(), or fork again")

    def _check_ids(self, decoder: Decoder) -> None:
        named = {
            "the prompt": self.prompt if type(self.prompt) is array else (),
            "stop": chain(*self.sampling.stop),
            "logit_bias": (token for token, _ in self.sampling.logit_bias),
        }
        for name, ids in named.items():
            if (highest := max(ids, default=0)) >= decoder.vocabulary:
                raise InputError(
                    f"{name} has the token {highest:,}, but {self.model.load.label} knows only "
                    f"0 to {decoder.vocabulary - 1:,}; is the tokenizer this model's own?"
                )

    def _check_length(self, decoder: Decoder, before: int) -> None:
        length, (option, nbytes) = before + len(self.prompt), self.limit
        limits = {
            f"{self.model.load.label} takes": decoder.max_length,
            f"{option}={nbytes:,} of cache holds": nbytes // decoder.token_bytes,
        }
        for what, most in limits.items():
            if most is not None and length + self.sampling.max_tokens > most:
                raise LimitError(
                    f"the conversation has {before:,} tokens, the prompt {len(self.prompt):,} and "
                    f"the reply up to {self.sampling.max_tokens:,}, but {what} at most {most:,}; "
                    "ask for fewer, or reset() and send a shorter history"
                )


def _lost_behind(other: ReplyState, remedy: str = "") -> StateLostError:
    """Make the error for a reply that cannot run because `other` did not finish.

    If `other` failed for that reason too, its message is reused, so that messages do not grow along
    a chain of failures.
    """
    if type(other.value) is StateLostError:
        return StateLostError(str(other.value).removesuffix(remedy) + remedy)
    return StateLostError(f"a reply before this one did not finish: {other.value}{remedy}")


def last_of(link: Link | None) -> Link | None:
    """Give the last link that counts, passing over replies that ended before they were sent."""
    while link and link.reply.phase >= WITHDRAWN and not link.reply.has_transcript:
        link = link.previous
    return link


def decoder_of(model: ModelState, given: Collection[str]) -> Decoder | None:
    """Give the model's `Decoder`, or None until the model has been read.

    `given` names the further inputs that the caller supplies. Raises if the model cannot generate,
    or takes other inputs than those.
    """
    label = model.load.label
    if isinstance(decoder := model.load.decoder, str):
        hint = "; load it without outputs=" * bool(model.load.outputs)
        raise ModelError(
            f"{label} cannot generate, since {decoder}{hint}. Generators take decoders as optimum "
            "and onnxruntime-genai export them"
        )
    if decoder and decoder.given and not given:
        raise ModelError(
            f"{label} takes {list(decoder.given)}, for which a generator has no values; "
            "give them with generator(inputs=...)"
        )
    if decoder and set(given) != set(decoder.given):
        raise InputError(
            f"inputs= has {list(given)}, but besides its tokens and its cache {label} takes "
            f"{list(decoder.given) or 'nothing'}"
        )
    return decoder
