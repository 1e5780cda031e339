"""The benchmark for a language model.

A turn (one measured run of one strategy) lasts for one reply, and each result is one token. The
rivals are the usual ones, with a `PlainLoop` in place of their ONNX Runtime session.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import Model, Runtime
from .._vocabulary import now_ms
from .._vocabulary.decoder import FIRST_ROW, LOGITS, Decoder
from .._vocabulary.plan import Feeds
from .strategies import Asyncinfer, WholeRuns
from .subject import Result, Subject

REPLY_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Prompted(Subject):
    """A language model under test, with the prompt that it replies to."""

    decoder: Decoder
    prompt: list[int]
    is_reply = True

    def plain_session(self, threads: int = 0, *, spins: bool = True) -> Any:
        loop = PlainLoop(super().plain_session(threads, spins=spins), self.decoder)
        for number in range(3):
            loop.run(None, self.feeds(number))
        return loop

    def feeds(self, number: int) -> Feeds:
        """Return the prompt, which starts a reply, or None for it, which continues the reply.

        A new reply starts every `2 * REPLY_TOKENS` steps, so that none outgrows the model's
        context.
        """
        return {"prompt": None if number % (2 * REPLY_TOKENS) else self.prompt}

    def rate(self, results: Sequence[Result], began_ms: float, until_ms: float) -> float | None:
        """Tokens per second after the first token, or None until the reply is complete."""
        if len(results) < REPLY_TOKENS:
            return None
        first, last = results[0], results[REPLY_TOKENS - 1]
        return (REPLY_TOKENS - 1) / max(1e-3, last.ended_ms - first.ended_ms) * 1000


class PlainLoop:
    """Greedy decoding as users write it: the prompt in one run, and the cache fed back."""

    def __init__(self, session: Any, decoder: Decoder) -> None:
        self._session, self._decoder = session, decoder
        self._outputs = [LOGITS, *(past.output for past in decoder.pasts)]

    def run(self, _: None, feeds: Feeds) -> None:
        pasts = self._decoder.pasts
        if feeds["prompt"]:
            self._ids, self._length = feeds["prompt"], 0
            self._cache = {p.input: np.zeros((1, p.heads, 0, p.width), p.dtype) for p in pasts}
        given = self._decoder.text_feeds([self._ids], [self._length])
        given.pop(FIRST_ROW, None)  # Only asyncinfer's copy of the model has it.
        logits, *cache = self._session.run(self._outputs, given | self._cache)
        self._cache = dict(zip(self._cache, cache, strict=True))
        self._ids, self._length = [logits[0, -1].argmax()], self._length + len(self._ids)


class Generating(WholeRuns):
    """A generator that is polled in each frame, as the manual shows it."""

    name, rests_s = Asyncinfer.name, Asyncinfer.rests_s

    def __init__(self, runtime: Runtime, model: Model, subject: Prompted) -> None:
        super().__init__(subject)
        self._runtime, self._chat, self._prompt = runtime, model.generator(), subject.prompt
        settle(model, subject.prompt)

    def start(self) -> None:
        super().start()
        self._is_asked = False

    def begin_frame(self) -> None:
        self._runtime.begin_frame()
        if not self._is_asked:
            self._reply = self._chat.generate(self._prompt, max_tokens=REPLY_TOKENS)
            self._is_asked = True
        for _ in self._reply.poll():
            self.deliver(Result(0, self.began_ms, now_ms()))

    def end_frame(self) -> None:
        self._runtime.end_frame()

    def stop(self) -> None:
        self._chat.reset()


def made_up_prompt(decoder: Decoder, length: int) -> list[int]:
    return list(map(int, np.random.default_rng(length).integers(0, decoder.vocabulary, length)))


def settle(model: Model, prompt: list[int]) -> None:
    """Generate a few replies and wait for the planning that they set off.

    The model then has the plans that an earlier launch would have left in the cache.
    """
    for _ in range(4):
        model.generator().generate(prompt, max_tokens=REPLY_TOKENS).wait()
        time.sleep(0.1)
        if model.plan and not model.status.is_planning:
            return
        while model.status.is_planning:
            time.sleep(0.05)
        time.sleep(0.5)
