"""Makes ONNX Runtime (ORT) sessions ahead of their use, within a limit on their number.

Every session owns a pool of helper threads, which ORT cannot share between sessions unless the pool
spins. On CUDA a session owns library handles as well. A plan needs a session for each of its
slices, so it may have only so many slices. When the limit is reached, the least recently used
sessions are destroyed to make room.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._devices import Device, Stage
from .._devices.helpers import Helpers
from .._devices.seeds import fresh_default_seed, with_fresh_seeds
from .._planning.cache import Entry
from .._transport import threads as system_threads
from .._vocabulary import now_ms
from .._vocabulary.decoder import Decoder
from .._vocabulary.errors import InferenceError
from .._vocabulary.limits import MAX_NODES, MAX_THREADS
from .executors import Executors
from .models import LoadedModel, Program

# The share of the worker's threads that sessions may have. The executors need some of the rest.
_SESSIONS_SHARE = 7 / 8
_PLANS_AT_ONCE = 3
_IN_USE_MS = 5000.0


class EntryGone(Exception):
    """The model's cache entry was evicted or deleted while in use."""


class Key(NamedTuple):
    model: LoadedModel
    program: Program | None
    """None for the whole model."""
    background: bool
    always_spins: bool = False
    """`background` and `always_spins` mean what they do in the policy's `Form`."""


@dataclass(eq=False)
class Sessions:
    """The sessions for one way of running a model: one for each slice, or one for the whole."""

    key: Key
    entry: Entry
    count: int
    stages: list[Stage] = field(default_factory=list)
    helper_ids: frozenset[int] = frozenset()
    users: int = 0
    used_ms: float = 0.0

    @property
    def is_ready(self) -> bool:
        return len(self.stages) == self.count


def capacity(allowance: int, threads: int, device: Device) -> int:
    """How many sessions there may be."""
    if threads == 1:
        most = MAX_NODES * _PLANS_AT_ONCE
    else:
        most = int(allowance * _SESSIONS_SHARE) // (threads - 1)
    return min(most, device.most_sessions or most)


def most_slices(allowance: int, threads: int, device: Device) -> int:
    return max(1, (capacity(allowance, threads, device) - _PLANS_AT_ONCE) // _PLANS_AT_ONCE)


class SessionStore:
    """Sessions are made and destroyed one at a time, on an executor, so that jobs come between."""

    def __init__(
        self,
        threads: int,
        allowance: int,
        device: Device,
        maker: Executors,
        on_change: Callable[[Key, Exception | None], None],
    ) -> None:
        self.threads, self._allowance = threads, allowance
        self._maker, self._on_change = maker, on_change
        self._free = capacity(allowance, threads, device)
        self._is_devices_limit = self._free == device.most_sessions
        self.can_hold_one = self._free > 0
        self._leaving = 0
        self._all: dict[Key, Sessions] = {}

    def find(self, key: Key) -> Sessions | None:
        """Return the sessions for `key`, or None if they are not ready."""
        sessions = self._all.get(key)
        if sessions is None and key.model.is_seeded:
            sessions = next((s for other, s in self._all.items() if other[:2] == key[:2]), None)
        # Sessions made from an earlier cache entry may belong to another device.
        is_usable = sessions and sessions.is_ready and sessions.entry is key.model.entry
        return sessions if is_usable else None

    def threads_in_use(self, now: float) -> list[frozenset[int]]:
        """Return the ids of the thread that makes sessions, and of recently used helper threads."""
        in_use = (s for s in self._all.values() if s.users or now < s.used_ms + _IN_USE_MS)
        return [self._maker.ids, *(sessions.helper_ids for sessions in in_use)]

    def is_preparing(self, model: LoadedModel) -> bool:
        return any(key.model is model and not s.is_ready for key, s in self._all.items())

    def prepare(self, key: Key, *, insist: bool) -> None:
        """Start making the sessions for `key`, or, if there is no room, start evicting others.

        After an eviction the caller must ask again. Without `insist`, recently used sessions are
        not evicted. Raises `InferenceError` if no eviction could make enough room.
        """
        entry = key.model.entry
        assert entry is not None
        if key in self._all or (entry.seeded and self.is_preparing(key.model)):
            return
        count = len(key.program.graphs) if key.program else 1
        if count <= self._free:
            self._free -= count
            self._all[key] = sessions = Sessions(key, entry, count, used_ms=now_ms())
            self._make_next(sessions)
            return
        # Never evict a seeded model's session, which holds its place in the random sequence.
        movable = [s for s in self._all.values() if not s.entry.seeded]
        if count > self._free + self._leaving + sum(s.count for s in movable):
            if self._is_devices_limit:
                raise InferenceError(
                    f"{key.model.load.label} needs {count} more sessions, but models with seeded "
                    "random operators hold all that the GPU may have; unload some of those"
                )
            raise InferenceError(
                f"{key.model.load.label} needs {count * (self.threads - 1)} more threads, and "
                f"the worker may have only {self._allowance} in all; lower threads="
                f"{self.threads}" + ", or raise `ulimit -u`" * (self._allowance < MAX_THREADS)
            )
        spare = [s for s in movable if s.is_ready and not s.users]
        for sessions in sorted(spare, key=lambda sessions: sessions.used_ms):
            is_in_use = now_ms() < sessions.used_ms + _IN_USE_MS
            if count > self._free + self._leaving and (insist or not is_in_use):
                self._discard(sessions)

    def sweep(self) -> None:
        """Destroy the unused sessions whose model or plan has gone."""
        for sessions in list(self._all.values()):
            if sessions.is_ready and not sessions.users and _is_obsolete(sessions):
                self._discard(sessions)

    def _make_next(self, sessions: Sessions) -> None:
        key = sessions.key
        graph = key.program.graphs[len(sessions.stages)] if key.program else None
        work = functools.partial(self._make, sessions.entry, graph, key)
        self._maker.launch(work, functools.partial(self._made, sessions))

    def _make(self, entry: Entry, graph: bytes | None, key: Key) -> Stage:
        device, settings = key.model.device, key.model.load.settings
        spins = key.always_spins or not key.background
        source, raw = graph or entry.folder / entry.graph, entry.reason is not None
        overlaps = graph is None and not isinstance(entry.decoder, Decoder)
        try:
            if entry.exists():
                # The new session's weights may be given GPU memory that queued work still uses.
                if device.in_flight > 1:
                    device.drain()
                if entry.is_random and not raw:
                    source = with_fresh_seeds(graph or (entry.folder / entry.graph).read_bytes())
                with fresh_default_seed() if entry.is_random else nullcontext(), device.guarded():
                    session = device.session(
                        source,
                        entry.folder,
                        self.threads,
                        settings,
                        raw=raw,
                        spins=spins,
                        overlaps=overlaps,
                    )
                if self.threads == 1 or device.is_gpu:
                    return Stage(device, session)
                return Stage(device, session, self._set_up_helpers(session, key.background))
        except Exception:
            if entry.exists():
                raise
        raise EntryGone

    def _set_up_helpers(self, session: Any, lowers: bool) -> Helpers:
        """Find a new session's helper threads, and give them idle priority if `lowers`.

        Threads inherit a low priority only on Linux, so each helper's is set separately.
        """
        helpers = Helpers(session, self.threads - 1)
        lower = functools.partial(system_threads.lower, idle=True)
        # A thread that lowers its own priority holds the GIL while it does, which can stall the
        # controller. So helpers lower themselves only where no other thread can do it for them.
        helpers.meet(lower if lowers and not system_threads.CAN_LOWER_OTHERS else lambda: None)
        for thread in helpers.ids if system_threads.CAN_LOWER_OTHERS else ():
            (lower if lowers else system_threads.give_way)(thread)
        return helpers

    def _made(self, sessions: Sessions, outcome: Stage | Exception) -> None:
        if isinstance(outcome, Stage):
            sessions.stages.append(outcome)
            sessions.helper_ids |= outcome.helpers.ids if outcome.helpers else set()
        if _is_obsolete(sessions):
            self._discard(sessions)
        elif isinstance(outcome, Exception):
            self._discard(sessions)
            self._on_change(sessions.key, outcome)
        elif sessions.is_ready:
            self._on_change(sessions.key, None)
        else:
            self._make_next(sessions)

    def _discard(self, sessions: Sessions) -> None:
        def destroy_one() -> None:
            if helpers := sessions.stages.pop().helpers:
                helpers.dismiss()

        def go_on(_: object = None) -> None:
            if sessions.stages:
                self._maker.launch(destroy_one, go_on)
            else:
                self._leaving -= sessions.count
                self._free += sessions.count
                self._on_change(sessions.key, None)

        del self._all[sessions.key]
        self._leaving += sessions.count
        go_on()


def _is_obsolete(sessions: Sessions) -> bool:
    model, program, *_ = sessions.key
    is_replaced = program is not None and program not in model.programs
    return model.is_unloaded or model.entry is not sessions.entry or is_replaced
