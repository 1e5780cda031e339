"""One pass through a language model: for one reply, or for the next token of several at once.

These are the kinds of `Work` that replies use. A pass reads tokens, which adds them to the reply's
key-value cache (its past), and samples the next token once none are left to read. That happens on a
lane, one of the threads that compute, so a pass returns the reply's new state instead of changing
the old one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._devices import Device
from ..._devices.stage import to_host
from ..._transport.memory import Arena
from ..._vocabulary.decoder import LOGITS, Decoder
from ..._vocabulary.messages import Submit
from ..._vocabulary.plan import Feeds, Shapes
from ..models import LoadedModel
from ..work import Memory, Product, Tensors, Work
from .pasts import BatchCache, Buffer, History, exact_shapes, roomy_shapes
from .sampling import Draft, Sampler

_BUFFER = ""
"""A pass carries its buffer among its values, under a name that no tensor can have."""


class ReplyProgress(NamedTuple):
    """An immutable snapshot of a reply. Each pass takes one, and returns the next."""

    job: Submit
    sampler: Sampler
    draft: Draft
    past: History
    room: int = 0
    """How many tokens the cache may grow to."""
    owns_buffer: bool = False
    """Whether the reply may append to the buffer of `past` in place, without copying it."""

    @property
    def is_complete(self) -> bool:
        return self.draft.is_complete and self.past.length >= len(self.sampler.prompt)

    @property
    def can_go_on(self) -> bool:
        return not self.is_complete and len(self.draft.tokens) <= self.room

    @property
    def is_decoding(self) -> bool:
        """The prompt has been read, and there is just one token to read next."""
        return self.past.length == len(self.draft.tokens) - 1 >= len(self.sampler.prompt)

    def having_read(self, past: History, logits: NDArray[Any]) -> ReplyProgress:
        draft = self.draft
        if past.length == len(draft.tokens) and not draft.is_complete:
            draft = self.sampler.extend(draft, logits)
        return ReplyProgress(
            self.job, self.sampler, draft, past, self.room, past.buffer is not None
        )


class DecoderPass(Work, frozen=True, kw_only=True):
    """A pass whose `Product.kept` has a new `ReplyProgress` for each of `replies`."""

    decoder: Decoder
    replies: tuple[ReplyProgress, ...]

    def outputs(self) -> list[str]:
        return []

    def _with_made_up_cache(self, given: Feeds) -> Feeds:
        """Return inputs for the planner: `given`, and a cache of random numbers.

        Any cache of the right shape will do for planning, and this one saves copying the real one.
        """
        shapes, random = dict(self.shapes()), np.random.default_rng(0).random
        return {name: to_host(value) for name, value in given.items()} | {
            past.input: np.broadcast_to(random(past.width).astype(past.dtype), shapes[past.input])
            for past in (*self.decoder.pasts, *self.decoder.crosses)
        }


class ForwardPass(DecoderPass, frozen=True, kw_only=True):
    """Reads the next chunk of one reply's unread tokens. After the last, it samples a token."""

    @staticmethod
    def of(model: LoadedModel, reply: ReplyProgress) -> ForwardPass:
        decoder, start = model.load.decoder, reply.past.length
        assert isinstance(decoder, Decoder)
        chunk = reply.draft.tokens[start : start + decoder.chunk_length(start)]
        made = () if decoder.appends else decoder.pasts + decoder.crosses * (not start)
        # Do not go straight on from the prompt's last chunk, so the first token is sent at once.
        repeats = reply.is_decoding and not model.is_always_cut
        return ForwardPass(
            model, (reply.job,), decoder.text_feeds([chunk], [start]),
            [past.output for past in made], repeats, decoder=decoder, replies=(reply,),
        )  # fmt: skip

    def shapes(self) -> Shapes:
        decoder, (reply,) = self.decoder, self.replies
        if decoder.appends:
            return super().shapes() + roomy_shapes(decoder, reply.room)
        crosses = reply.past.cross_shapes(decoder)
        return super().shapes() + exact_shapes(decoder, reply.past.length) + crosses

    def feeds(self, memory: Memory, device: Device | None) -> Feeds:
        decoder, (reply,) = self.decoder, self.replies
        if not decoder.appends:
            return super().feeds(memory, device) | reply.past.exact(decoder)
        own = reply.past.buffer if reply.owns_buffer else None
        buffer = own or Buffer(decoder, reply.past, reply.room)
        return super().feeds(memory, device) | buffer.bound | {_BUFFER: buffer}

    def planner_feeds(self, memory: Memory) -> Feeds:
        return self._with_made_up_cache(super().feeds(memory, None))

    def conclude(self, finished: Tensors, names: list[str], arena: Arena) -> Product:
        values, decoder, (reply,) = finished.values, self.decoder, self.replies
        start = reply.past.length
        end = min(len(reply.draft.tokens), start + decoder.chunk_length(start))
        if buffer := values.get(_BUFFER):
            past = History(end, buffer.tensors, buffer.nbytes, buffer)
        else:
            kept, count = tuple(self.keep(values).values()), len(decoder.pasts)
            nbytes = decoder.cache_bytes(end) + cross_bytes(decoder, reply.job)
            past = History(end, kept[:count], nbytes, None, kept[count:] or reply.past.crosses)
        reply = reply.having_read(past, _last_logits(values, end == len(reply.draft.tokens)))
        following = self.of(self.model, reply) if self.repeats and reply.can_go_on else None
        return Product([{}], (reply,), following)


class BatchPass(DecoderPass, frozen=True, kw_only=True):
    """Reads the latest token of each reply, in a row of its own, and samples the next."""

    cache: BatchCache

    @staticmethod
    def of(model: LoadedModel, replies: tuple[ReplyProgress, ...], cache: BatchCache) -> BatchPass:
        chunks = [reply.draft.tokens[-1:] for reply in replies]
        state = cache.decoder.text_feeds(chunks, [reply.past.length for reply in replies])
        jobs = tuple(reply.job for reply in replies)
        return BatchPass(
            model, jobs, state, repeats=True, decoder=cache.decoder, replies=replies, cache=cache
        )

    def shapes(self) -> Shapes:
        cache = roomy_shapes(self.decoder, self.cache.capacity, len(self.replies))
        return (*((name, value.shape) for name, value in self.state.items()), *cache)

    def feeds(self, memory: Memory, device: Device | None) -> Feeds:
        return self.state | self.cache.load([(r.job.job, r.past) for r in self.replies])

    def planner_feeds(self, memory: Memory) -> Feeds:
        return self._with_made_up_cache(self.state)

    def conclude(self, finished: Tensors, names: list[str], arena: Arena) -> Product:
        logits = to_host(finished.values[LOGITS])[:, -1]
        replies = tuple(
            reply.having_read(self.cache.write_back(row, reply.past), logits[row])
            for row, reply in enumerate(self.replies)
        )
        goes_on = all(reply.can_go_on and reply.is_decoding for reply in replies)
        following = self.of(self.model, replies, self.cache) if goes_on else None
        return Product([{} for _ in replies], replies, following)


def _last_logits(values: Feeds, are_needed: bool) -> NDArray[Any]:
    """Return the last token's logits if needed. Mid-prompt, this saves a copy from the GPU."""
    return to_host(values[LOGITS])[0, -1] if are_needed else np.empty(0)


def cross_bytes(decoder: Decoder, job: Submit) -> int:
    """Return the size of the cross-attention cache: a row for each of the encoder's output rows."""
    rows = max((p.shape[1] for p in job.feeds.values() if len(p.shape) == 3), default=0)
    return rows * sum(past.token_bytes for past in decoder.crosses)
