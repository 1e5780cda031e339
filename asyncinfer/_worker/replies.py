"""A language model's reply: a run for each chunk of the prompt, and then for each few tokens."""

import mmap
from array import array
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import numpy as np

from .._devices import Device
from .._devices.stage import to_host
from .._transport.memory import Arena
from .._vocabulary.decoder import FIRST_ROW, IDS, LOGITS, MASK, POSITIONS, Decoder
from .._vocabulary.limits import PROMPT_CHUNK
from .._vocabulary.messages import Submit, Tokens
from .._vocabulary.plan import Shapes
from .models import LoadedModel
from .pasts import History, shapes_of
from .runs import Results, Run
from .sampling import sample
from .sources import Outcome, Source


class ForwardPass(Run):
    """A chunk of the prompt on its way through the model, or one token and then the next."""

    def __init__(
        self, model: LoadedModel, job: Submit, past: History, tokens: "array[int]"
    ) -> None:
        """It reads the first of `tokens` that `past` lacks, and adds to them once that is all."""
        super().__init__(model, job)
        decoder = model.load.decoder
        assert job.generate and isinstance(decoder, Decoder)
        self.past, self.flow = past, job.job  # Characters share the time as models do.
        self._decoder, self._tokens, self._wish = decoder, tokens, job.generate.wish
        self._prompt_end = len(job.generate.tokens) // tokens.itemsize
        # The first token is sent at once.
        self.repeats = past.length >= self._prompt_end and not model.is_always_cut
        self._aim()

    @property
    def is_last(self) -> bool:
        count, wish = len(self._tokens) - self._prompt_end, self._wish
        has_stopped = count > 0 and self._tokens[-1] in wish.stop
        return self.past.length >= self._prompt_end and (has_stopped or count == wish.max_tokens)

    def input_shapes(self) -> Shapes:
        buffer = self._buffer
        cache = buffer.shapes if buffer else shapes_of(self._decoder, self.past.length)
        return super().input_shapes() + cache

    def feeds(self, memory: Mapping[int, mmap.mmap], device: Device | None) -> dict[str, Any]:
        buffer = self._buffer
        return self.state | (buffer.bound() if buffer else self.past.exact(self._decoder))

    def private_feeds(self, memory: Mapping[int, mmap.mmap]) -> dict[str, Any]:
        """Any cache of the right size will do, and this one takes no copying."""
        shapes, random = dict(self.input_shapes()), np.random.default_rng(0).random
        return self.state | {
            past.input: np.broadcast_to(random(past.width).astype(past.dtype), shapes[past.input])
            for past in self._decoder.pasts
        }

    def repeat(self) -> bool:
        self._absorb()
        if self.is_last or (self._buffer and self._buffer.capacity == self._end):
            return False
        self._aim()
        self.values = self.feeds({}, None)
        return True

    def results(self, names: list[str], arena: Arena) -> Results:
        self._absorb()
        return [{}]

    def _aim(self) -> None:
        decoder, past, tokens = self._decoder, self.past, self._tokens
        self._end = end = min(len(tokens), past.length + PROMPT_CHUNK)
        self._buffer = past.with_room(decoder, end, len(tokens)) if decoder.appends else None
        make: dict[str, Callable[[str], Any]] = {
            IDS: lambda dtype: np.array([tokens[past.length : end]], dtype),
            MASK: lambda dtype: np.ones((1, end), dtype),
            POSITIONS: lambda dtype: np.arange(past.length, end, dtype=dtype)[None],
            FIRST_ROW: lambda dtype: np.array([-1], dtype),
        }
        self.state = {name: make[name](dtype) for name, dtype in decoder.integers.items()}

    def _absorb(self) -> None:
        """Take in the outputs of the run that has just ended, once."""
        values, buffer, tokens, wish = self.values, self._buffer, self._tokens, self._wish
        if self.past.length == self._end:
            return
        tensors = buffer.tensors if buffer else tuple(values[p.output] for p in self._decoder.pasts)
        self.past = History(self._end, tensors, buffer)
        if self._end == len(tokens) and wish.max_tokens:
            chance = Random(f"{wish.seed} {self._end}").random()
            tokens.append(sample(to_host(values[LOGITS])[0, -1], wish, chance))


class ReplySource(Source):
    lasts = True

    def __init__(
        self, model: LoadedModel, job: Submit, past: History, tell: Callable[[Tokens], None]
    ) -> None:
        assert job.generate is not None
        self.model, self.past = model, past.up_to(job.generate.known)
        self._job, self._tell, self._tokens = job, tell, array("i", job.generate.tokens)
        self._prompt_end = self._told = len(self._tokens)

    def start(self) -> Run:
        return ForwardPass(self.model, self._job, self.past, self._tokens)

    def after(self, run: Run, outcome: Outcome) -> list[Run]:
        assert isinstance(run, ForwardPass)
        self.past = run.past
        if fresh := self._tokens[self._told :]:
            self._tell(Tokens(self._job.job, self._told - self._prompt_end, fresh.tobytes()))
            self._told = len(self._tokens)
        return (
            [] if isinstance(outcome, Exception) or run.verdict or run.is_last else [self.start()]
        )
