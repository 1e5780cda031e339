"""Tracking which held tensors the worker must keep.

A held tensor stays in the worker so that later jobs can take it as an input. A `Hold` stands for
the held outputs of one job. Whoever may still use one of them has a `Claim` on it: a `Held`, a
generator, or a job that has yet to be sent. When a claim is garbage-collected, the ledger (the
host's state machine) tells the worker which outputs are still claimed. A job that has been sent
needs no claim, because the worker keeps its inputs alive.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from ..._vocabulary.errors import Error, InputError
from ..._vocabulary.messages import KeepOnly, Packed, Resident
from ..._vocabulary.plan import ONLY_OUTPUT

ANY_OUTPUT = None
"""The output name on a `Job`'s own claim, which covers the outputs not yet asked for by name."""


class Hold:
    """The outputs of one job, which the worker keeps under `number`."""

    outputs: list[str] | None = None
    """The names of the outputs. None until the job has been sent."""
    error: Error | None = None
    """Why the job gave no outputs, if it was dropped, was cancelled or failed."""

    def __init__(self, number: int, runtime: object) -> None:
        """`runtime` is any object unique to the runtime, to detect a `Held` from another one."""
        self.number, self.runtime = number, runtime
        self.dependants: dict[Any, None] = {}
        """The jobs that take these outputs, and so wait until the job that makes them is sent."""
        self.claims: dict[str | None, Watch] = {}

    def keep_only(self) -> KeepOnly:
        """Make the message that tells the worker which of the outputs are still claimed."""
        outputs, claims = self.outputs or [], dict(self.claims)

        def is_wanted(name: str) -> bool:
            aliases = (name, ONLY_OUTPUT) if len(outputs) == 1 else (name,)
            own: list[str | None] = [alias for alias in aliases if alias in claims]
            return any(alias in claims and claims[alias]() for alias in own or [ANY_OUTPUT])

        wanted = [] if self.error else list(filter(is_wanted, outputs))
        return KeepOnly(self.number, wanted, not any(claim() for claim in claims.values()))


class Claim:
    """A reference that keeps one held output alive in the worker for as long as it exists."""

    def __init__(self, hold: Hold, name: str | None) -> None:
        self.hold, self.name = hold, name

    @property
    def packed(self) -> Packed:
        """The tensor as a job's input. Type and shape are blank, as only the worker knows them."""
        assert self.name is not None
        return Packed("", (), Resident(self.hold.number, self.name))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Held stands for a whole input; call wait() on it to get its array")


class Watch(weakref.ref[Claim]):
    """A weak reference to a claim, which still knows the hold once the claim has gone."""

    hold: Hold


class Watches:
    """Collects the claims that have been dropped.

    The weak references call `deque.append` directly. That runs no Python code, so Ctrl-C cannot
    make a drop go unnoticed.
    """

    def __init__(self) -> None:
        self.dropped: deque[Watch] = deque()
        self._all: dict[int, Watch] = {}
        """Keeps each watch alive, since one collected with its claim would never call back."""

    def claim(self, hold: Hold, name: str | None, on_drop: Callable[[], None]) -> Claim:
        """Make the claim on one output. Call this at most once for each name of a hold.

        `on_drop` is called from any thread, after the dropped claim has been added to `dropped`.
        """
        weakref.finalize(claim := Claim(hold, name), on_drop).atexit = False
        watch = Watch(claim, self.dropped.append)
        watch.hold = hold
        self._all[id(watch)] = hold.claims[name] = watch
        return claim

    def report(self, post: Callable[[KeepOnly], None]) -> None:
        """For each dropped claim, tell the worker which outputs of its hold to keep."""
        while self.dropped:
            if (hold := self.dropped[0].hold).outputs is not None:
                post(hold.keep_only())
            self._all.pop(id(self.dropped[0]), None)
            self.dropped.popleft()


class Claimant:
    """The base class of `Held`, by which this folder recognises one without importing it."""

    _claim: Claim | None
    __array__ = Claim.__array__


def claim_of(held: Claimant, runtime: object) -> Claim:
    if (claim := held._claim) is None:
        raise InputError("this Held has been released, so its tensor is gone")
    if claim.hold.runtime is not runtime:
        raise InputError("this Held belongs to another runtime; pass its array, from wait()")
    return claim
