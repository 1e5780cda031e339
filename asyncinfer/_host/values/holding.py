"""The part of the ledger that knows which held tensors the worker must keep.

A `Hold` stands for the outputs of one job. Whoever may still use one of them has a `Claim` on it:
a `Held`, a generator, or a job that has yet to be sent. When a claim is dropped, the worker is told
which outputs are left. A job that the worker has been sent keeps its inputs alive over there.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from ..._vocabulary.errors import Error, InputError
from ..._vocabulary.messages import KeepOnly, Packed, Resident
from ..._vocabulary.plan import ONLY_OUTPUT

ANY_OUTPUT = None
"""The name on a `Job`'s claim, since any output may yet be asked of it."""


class Hold:
    outputs: list[str] | None = None
    """Their names, once the job has been sent."""
    error: Error | None = None
    """Why the job gave none."""

    def __init__(self, number: int, runtime: object) -> None:
        """`runtime` is anything that only its own runtime has."""
        self.number, self.runtime = number, runtime
        self.dependants: dict[Any, None] = {}
        """Jobs that cannot be sent before this one is."""
        self.claims: dict[str | None, Watch] = {}

    def keep_only(self) -> KeepOnly:
        """What the worker is to know now."""
        outputs, claims = self.outputs or [], dict(self.claims)

        def is_wanted(name: str) -> bool:
            aliases = (name, ONLY_OUTPUT) if len(outputs) == 1 else (name,)
            own: list[str | None] = [alias for alias in aliases if alias in claims]
            return any(alias in claims and claims[alias]() for alias in own or [ANY_OUTPUT])

        wanted = [] if self.error else list(filter(is_wanted, outputs))
        return KeepOnly(self.number, wanted, not any(claim() for claim in claims.values()))


class Claim:
    def __init__(self, hold: Hold, name: str | None) -> None:
        self.hold, self.name = hold, name

    @property
    def packed(self) -> Packed:
        """Only the worker will know its type and shape."""
        assert self.name is not None
        return Packed("", (), Resident(self.hold.number, self.name))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Held stands for a whole input; call wait() on it to get its array")


class Watch(weakref.ref[Claim]):
    hold: Hold


class Watches:
    """Notes each claim that is dropped. No Python code runs for that, so Ctrl-C cannot stop it."""

    def __init__(self) -> None:
        self.dropped: deque[Watch] = deque()
        self._all: dict[int, Watch] = {}
        """A weak reference that is collected along with its target would never call back."""

    def claim(self, hold: Hold, name: str | None, on_drop: Callable[[], None]) -> Claim:
        """Call it once for each name. `on_drop` is called last, from any thread."""
        weakref.finalize(claim := Claim(hold, name), on_drop).atexit = False
        watch = Watch(claim, self.dropped.append)
        watch.hold = hold
        self._all[id(watch)] = hold.claims[name] = watch
        return claim

    def report(self, post: Callable[[KeepOnly], None]) -> None:
        while self.dropped:
            if (hold := self.dropped[0].hold).outputs is not None:
                post(hold.keep_only())
            self._all.pop(id(self.dropped[0]), None)
            self.dropped.popleft()


class Claimant:
    """What inputs need to know of a `Held`."""

    _claim: Claim | None
    __array__ = Claim.__array__


def claim_of(held: Claimant, runtime: object) -> Claim:
    if (claim := held._claim) is None:
        raise InputError("this Held has been released, so its tensor is gone")
    if claim.hold.runtime is not runtime:
        raise InputError("this Held belongs to another runtime; pass its array, from wait()")
    return claim
