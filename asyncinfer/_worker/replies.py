"""A language model's reply: a run for each chunk of the prompt, and then one for each token."""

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
from .._vocabulary.messages import Submit, Token
from .._vocabulary.plan import Shapes
from .models import LoadedModel
from .pasts import History, shapes_of
from .runs import Results, Run
from .sampling import sample
from .sources import Outcome, Source


class Pass(Run):
    """Some tokens on their way through the model. Running it again gives the same."""

    token: int | None = None
    extended: History

    def __init__(
        self, model: LoadedModel, job: Submit, past: History, tokens: "array[int]", chance: float
    ) -> None:
        """It reads the first of `tokens` that `past` lacks. If that is all, it samples."""
        super().__init__(model, job)
        decoder = model.load.decoder
        assert job.generate and isinstance(decoder, Decoder)
        self.flow = job.job  # So that characters share the time as models do.
        self._decoder, self._past, self._chance = decoder, past, chance
        self._end = end = min(len(tokens), past.length + PROMPT_CHUNK)
        self._wish = job.generate.wish
        self._samples = end == len(tokens) and self._wish.max_tokens > 0
        self._buffer = past.with_room(decoder, end, len(tokens)) if decoder.appends else None
        make: dict[str, Callable[[str], Any]] = {
            IDS: lambda dtype: np.array([tokens[past.length : end]], dtype),
            MASK: lambda dtype: np.ones((1, end), dtype),
            POSITIONS: lambda dtype: np.arange(past.length, end, dtype=dtype)[None],
            FIRST_ROW: lambda dtype: np.array([-1], dtype),
        }
        self.state = {name: make[name](dtype) for name, dtype in decoder.integers.items()}

    def input_shapes(self) -> Shapes:
        buffer = self._buffer
        cache = buffer.shapes if buffer else shapes_of(self._decoder, self._past.length)
        return super().input_shapes() + cache

    def feeds(self, memory: Mapping[int, mmap.mmap], device: Device | None) -> dict[str, Any]:
        buffer = self._buffer
        return self.state | (buffer.bound() if buffer else self._past.exact(self._decoder))

    def private_feeds(self, memory: Mapping[int, mmap.mmap]) -> dict[str, Any]:
        """Any cache of the right size will do, and this one takes no copying."""
        shapes, random = dict(self.input_shapes()), np.random.default_rng(0).random
        return self.state | {
            past.input: np.broadcast_to(random(past.width).astype(past.dtype), shapes[past.input])
            for past in self._decoder.pasts
        }

    def results(self, names: list[str], arena: Arena) -> Results:
        values, buffer = self.values, self._buffer
        tensors = buffer.tensors if buffer else [values[p.output] for p in self._decoder.pasts]
        self.extended = History(self._end, tuple(tensors), buffer)
        if self._samples:
            self.token = sample(to_host(values[LOGITS])[0, -1], self._wish, self._chance)
        return [{}]


class ReplySource(Source):
    lasts = True

    def __init__(
        self, model: LoadedModel, job: Submit, past: History, tell: Callable[[Token], None]
    ) -> None:
        assert job.generate is not None
        self.model, self.past = model, past.up_to(job.generate.known)
        self._job, self._wish, self._tell = job, job.generate.wish, tell
        self._tokens, self._count = array("i", job.generate.tokens), 0
        self._dice = Random(self._wish.seed)
        self._chance = self._dice.random()

    def start(self) -> Run:
        return Pass(self.model, self._job, self.past, self._tokens, self._chance)

    def after(self, run: Run, outcome: Outcome) -> list[Run]:
        if not isinstance(outcome, list):
            return []
        assert isinstance(run, Pass)
        self.past = run.extended
        if run.token is not None:
            self._tell(Token(self._job.job, self._count, run.token))
            self._tokens.append(run.token)
            self._count, self._chance = self._count + 1, self._dice.random()
            if self._count == self._wish.max_tokens or run.token in self._wish.stop:
                return []
        return [] if run.verdict or self.past.length == len(self._tokens) else [self.start()]
