"""Bringing a model from a path to ready, on threads of its own, and telling the host how far."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .._devices.device import explain
from .._devices.program import made_up_feeds
from .._planning.cache import Cache, Entry, StoredPlan
from .._transport import system
from .._vocabulary import messages, now_ms
from .._vocabulary.errors import Error, ModelError
from .._vocabulary.plan import Shapes, Signature
from .._vocabulary.records import Phase
from .models import Model, Program
from .planner_process import Abandoned, PlannerProcess

_OPENED = 0.4


class Owner(Protocol):
    """What a loader needs of the worker. All but `locked` are called inside `locked`."""

    cache: Cache
    planner: PlannerProcess

    def locked(self) -> Any: ...
    def start_thread(self, duty: Callable[[], None]) -> None: ...
    def tell(self, message: tuple[Any, ...]) -> None: ...
    def changed(self, model: Model, *, unplannable: Shapes | None = None) -> None: ...
    def refuse(self, model: Model, error: Error) -> None: ...
    def warm(self, model: Model, feeds: dict[str, Any], then: Callable[[], None]) -> None: ...


class Loader:
    """Its public methods are called under the worker's lock, and return at once."""

    def __init__(self, model: Model, owner: Owner) -> None:
        self.model = model
        self._owner = owner
        self._example: dict[str, Any] | None = None
        self._awaits_example = model.load.awaits_example
        self._is_ready = self._has_retimed = False
        self._latest_feeds: dict[str, Any] | None = None
        self._spent_ms: dict[str, float] = {}
        self._step, self._step_began_ms, self._progress = "", 0.0, 0.0

    def open(self) -> None:
        self.model.open(None)
        self._start(self._open)

    def give_example(self, feeds: dict[str, Any]) -> None:
        self._awaits_example = False
        self._example = {name: _private(value) for name, value in feeds.items()}
        self._proceed()

    def plan_for(self, feeds: dict[str, Any]) -> None:
        if not self.model.is_planning:
            self._start(self._cut, {name: _private(value) for name, value in feeds.items()})

    def retime(self) -> None:
        """The machine is quiet: make a provisional plan final. Once is enough to try."""
        doubtful = [program for program in self.model.programs if program.plan.provisional]
        if doubtful and self._is_ready and not self._has_retimed and not self.model.is_planning:
            self._has_retimed = True
            self._start(self._cut, self._latest_feeds or self._feeds_for(doubtful[-1]))

    def _start(self, chore: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            system.lower_thread(idle=False)
            try:
                chore(*arguments)
            except Abandoned:
                pass
            except Exception as error:
                self._recover(error, entry)

        entry, self.model.is_planning = self.model.entry, True
        self._owner.start_thread(run)

    def _recover(self, error: Exception, entry: Entry | None) -> None:
        model = self.model
        with self._owner.locked():
            if entry is not None and not entry.exists():
                if model.entry is entry:  # Otherwise a job has noticed first.
                    self.open()
            elif model.programs and model.entry:
                # A finer plan was out of reach, and the model goes on with the ones that it has.
                self._has_retimed = model.is_unplannable = True
                model.is_planning = False
                self._finish(model.programs[-1])
                self._owner.changed(model)
            else:
                problem = ModelError(f"cannot load {model.load.label}: {explain(error)}")
                self._owner.refuse(model, error if isinstance(error, Error) else problem)

    def _open(self) -> None:
        model, cache = self.model, self._owner.cache
        self._enter("reading the cache", "starting", 0.05)
        entry = cache.find(model.load)
        if entry is None:
            entry = cache.open(self._ask(messages.Optimise(model.load), "optimising", 0.1, _OPENED))
        _check_batching(model.load, entry.signature)
        plans = cache.plans(entry, model.load.slice_ms)
        with self._owner.locked():
            model.open(entry)
            model.is_planning = False
            self._owner.tell(messages.Opened(model.load.model, entry.signature, str(entry.folder)))
            self._adopt(plans[::-1])
            self._proceed()
            self._owner.changed(model)

    def _proceed(self) -> None:
        """Plan for the example or the static shapes, unless that is done; then be ready."""
        model = self.model
        if model.entry is None or self._awaits_example:
            return
        required = [spec for spec in model.entry.signature.inputs if not spec.optional]
        shapes: Any = tuple((spec.name, spec.shape) for spec in required)
        if self._example is not None:
            shapes = shapes_of(self._example)
        elif not all(spec.is_static and spec.type.startswith("tensor") for spec in required):
            self._finish(model.programs[-1] if model.programs else None)
            return
        program, wants_better = model.choose(shapes)
        if not wants_better:
            self._finish(program)
        elif not model.is_planning:
            self._start(self._cut, self._example)

    def _cut(self, feeds: dict[str, Any] | None) -> None:
        model, entry = self.model, self.model.entry
        assert entry is not None
        request = messages.Cut(model.load, str(entry.folder), feeds)
        plans = self._ask(request, "planning", _OPENED, 0.95)
        with self._owner.locked():
            if model.entry is not entry or not entry.exists():
                raise FileNotFoundError(entry.folder)
            model.is_planning = False
            self._latest_feeds = feeds if plans and plans[0].plan.provisional else None
            program = self._adopt(plans[::-1])
            if self._example is not None and feeds is not self._example and not self._is_ready:
                self._proceed()
            else:
                self._finish(program)
            failed = shapes_of(feeds) if feeds is not None and not plans else None
            self._owner.changed(model, unplannable=failed)

    def _adopt(self, plans: list[StoredPlan]) -> Program | None:
        programs = [self.model.adopt(stored) for stored in plans]
        return programs[-1] if programs else None

    def _finish(self, program: Program | None) -> None:
        def announce() -> None:
            self._is_ready = True
            self._note("", "ready", 1.0)

        if program is not None:
            self._owner.tell(messages.Planned(self.model.load.model, program.plan.to_json()))
        if self._is_ready or self._awaits_example:
            return
        if program is None or program.plan.device == "cpu":
            announce()
        else:
            self._note("warming up", "warming", 0.95)
            self._owner.warm(self.model, self._example or self._feeds_for(program), announce)

    def _feeds_for(self, program: Program) -> dict[str, Any]:
        assert self.model.entry is not None
        return made_up_feeds(self.model.entry.signature, dict(program.plan.shapes), 1)

    def _ask(
        self, request: messages.Optimise | messages.Cut, phase: Phase, start: float, stop: float
    ) -> Any:
        def on_step(step: messages.Step) -> None:
            self._enter(step.name, phase, start + (stop - start) * step.progress)

        self._enter("starting the planner", phase, start)
        return self._owner.planner.ask(request, on_step, lambda: self.model.is_unloaded)

    def _enter(self, step: str, phase: Phase, progress: float) -> None:
        with self._owner.locked():
            if not self._is_ready:
                self._note(step, phase, progress)

    def _note(self, step: str, phase: Phase, progress: float) -> None:
        now = now_ms()
        if self._step:
            spent_ms = self._spent_ms.get(self._step, 0.0)
            self._spent_ms[self._step] = spent_ms + now - self._step_began_ms
        self._step, self._step_began_ms = step, now
        self._progress = max(self._progress, progress)
        spent = tuple(self._spent_ms.items())
        self._owner.tell(messages.Progress(self.model.load.model, phase, self._progress, spent))


def shapes_of(feeds: dict[str, Any]) -> Shapes:
    return tuple((name, getattr(value, "shape", ())) for name, value in feeds.items())


def _private(value: Any) -> Any:
    """The host reuses shared memory as soon as a job has ended."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _check_batching(load: messages.Load, signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs) if load.max_batch else ():
        fixed = spec.shape is not None and (not spec.shape or isinstance(spec.shape[0], int))
        if fixed and not spec.optional:
            raise ModelError(
                f"max_batch needs a dynamic first axis on every input and output, but {load.label} "
                f"has {spec}; export it with a dynamic batch size"
            )
