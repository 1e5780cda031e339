"""Takes a model from a file to being ready for jobs, and reports the progress to the host.

The loader finds the optimised model in the cache, or has the planner process put it there. It then
asks for a plan, which cuts the model into short slices for inputs of certain shapes, and warms that
plan up if the model is on a GPU. Later it asks for new plans when jobs show that the present ones
fit badly. A `Program` is a plan together with the graphs of its slices.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from .._devices.device import explain
from .._planning.cache import Cache, Entry, StoredPlan
from .._vocabulary import messages, now_ms
from .._vocabulary.decoder import Decoder
from .._vocabulary.errors import Error, InputError, ModelError, UnusableInputs
from .._vocabulary.plan import Feeds, Plan, Shapes, Signature
from .._vocabulary.records import Phase
from .executors import Executors
from .language.configs import as_configured
from .models import LoadedModel, Program
from .planner_process import PlannerClient, Request
from .work import WarmUp

_PROGRESS_WHEN_OPENED = 0.4
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 500.0, 600_000.0
_TRIES_BEFORE_PAUSING = 4
"""After this many jobs in a row whose inputs were useless for planning, pauses are enforced."""

_Opened = tuple[Entry, list[list[Program]]]


class Services(Protocol):
    """What a loader needs of the controller."""

    config: messages.Configure
    cache: Cache
    planner: PlannerClient
    files: Executors

    def tell(self, message: messages.Message) -> None: ...
    def changed(self) -> None: ...
    def refuse(self, model: LoadedModel, error: Error) -> None: ...
    def is_prepared(self, model: LoadedModel) -> bool: ...
    def warm(self, work: WarmUp, then: Callable[[], None]) -> None: ...


class Loader:
    """Loads one model. Only the controller's thread calls it, and no method waits."""

    def __init__(self, model: LoadedModel, services: Services) -> None:
        self.model = model
        self.is_ready = self.is_planning = False
        self._services = services
        self._request: Request | None = None
        self._planning_for: Shapes = ()
        self._example: Feeds | None = None
        self._awaits_example = model.load.awaits_example
        self._is_awaited = self._has_asked = self._is_warming = False
        self._has_failed = False
        self._unusable_tries = 0
        self._setback: str | None = None
        """Why the last planning gave no plan."""
        self._pause_ms = self._paused_until_ms = 0.0
        self._spent_ms: dict[str, float] = {}
        self._step, self._step_began_ms, self._progress = "", 0.0, 0.0
        self._phase: Phase = "starting"

    def open(self) -> None:
        """Find the model in the cache, or have it put there. Call again if its entry has gone."""
        self.close()
        self.model.open(None)
        self._setback = None
        self._has_failed, self._unusable_tries, self._paused_until_ms = False, 0, 0.0
        self._note("reading the cache", "starting", 0.05)
        self._services.files.launch(self._find, self._on_found)

    def close(self) -> None:
        if self._request:
            self._services.planner.cancel(self._request)
        self._request, self.is_planning = None, False

    def give_example(self, feeds: Feeds) -> None:
        self._example, self._awaits_example = feeds, False
        self.advance()
        self._services.changed()

    def hurry(self, priority: int) -> None:
        """Note that a job of this priority is waiting for the plan that is being made."""
        if self._request:
            self._request.claim = max(self._request.claim, priority)

    def hurry_until_ready(self) -> None:
        self._is_awaited = True
        if not self.is_ready:
            self.hurry(0)

    def give_way_to(self, shapes: Shapes) -> None:
        """Cancel the planning under way if it is for inputs over twice as large as `shapes`.

        Planning takes as long as several runs, so a small job should not wait for a large job's
        plan.
        """
        if self.is_ready and self._request and 2 * _size(shapes) < _size(self._planning_for):
            self.close()

    def has_failed(self, now: float) -> bool:
        """Return whether planning has failed, so that a job without a plan should run uncut."""
        is_discouraged = (
            self._unusable_tries >= _TRIES_BEFORE_PAUSING and now < self._paused_until_ms
        )
        return self._has_failed or is_discouraged

    @property
    def is_busy(self) -> bool:
        """A plan is on its way."""
        return self.is_planning or self._awaits_example

    def may_replan(self, now: float) -> bool:
        return not self.is_busy and now >= self._paused_until_ms

    def plan(
        self, shapes: Shapes, feeds: Callable[[], Feeds | None], seen_ms: float | None
    ) -> None:
        """Ask the planner for a plan for inputs of these shapes.

        `feeds` is called on another thread to copy the inputs. `seen_ms` is what real jobs have
        cost, and is given when an earlier plan's timings proved wrong.
        """

        def ask(copied: Feeds | Exception | None) -> None:
            if isinstance(copied, InputError):  # A held tensor cannot be cast: its job will say so.
                self.is_planning = False
                self._services.changed()
            elif isinstance(copied, Exception):
                self.fail(shapes, copied)
            elif entry and self.model.entry is entry and not self.model.is_unloaded:
                cut = messages.Cut(self.model.load, str(entry.folder), copied, seen_ms)
                self._ask(cut, _programs, functools.partial(self._on_cut, shapes))
                self._services.changed()

        entry, self.is_planning, self._planning_for = self.model.entry, True, shapes
        self._services.files.launch(feeds, ask)

    def fail(self, shapes: Shapes, error: Exception, *, is_unchecked: bool = False) -> None:
        """Handle a failure to plan. The model goes on uncut, or with the plans that it has.

        Planning may be tried again later. `is_unchecked` says that the GPU's results have never
        been compared with the CPU's, in which case the model moves to the CPU if that is allowed.
        """
        model, self.is_planning = self.model, False
        if model.entry and not model.entry.exists():
            self.open()
            return
        if not (is_unchecked and self.leaves_gpu("it could not be cut", error)):
            self._has_failed = True
            self._conclude_without_plan(shapes, explain(error))

    def leaves_gpu(self, failure: str, error: Exception) -> bool:
        """Move the model to the CPU after a failure on a GPU, if allowed. Returns True if moved."""
        device = self.model.device
        return device.is_gpu and self._falls_back(f"on {device.name} {failure} ({explain(error)})")

    def warm(self, program: Program) -> None:
        """Run a plan once on the GPU, unless another is being warmed up."""

        def on_warm() -> None:
            self._is_warming = False
            # Count the plan as warm even if the run failed: the same inputs would fail again.
            model.note_warm(program)
            if model.is_unloaded:
                return
            if model.entry is not entry:
                self.advance()
            elif not self.is_ready:
                self._announce()

        model, entry = self.model, self.model.entry
        if not self._is_warming:
            self._is_warming = True
            job = messages.Submit(0, model.load.model, {}, 0, None, None)
            self._services.warm(
                WarmUp(model, (job,), self._example or {}, program=program), on_warm
            )

    def advance(self) -> None:
        """Take the next step towards being ready, unless one is under way."""
        model, services = self.model, self._services
        if (
            self.is_ready
            or self.is_busy
            or self._is_warming
            or model.is_unloaded
            or not model.entry
        ):
            return
        shapes = self._known_shapes(model.entry.signature)
        program, wants_better = (None, False) if shapes is None else model.choose(shapes)
        is_own = program and shapes is not None and program.is_for(shapes)
        if shapes is not None and (wants_better or not is_own) and not self._has_asked:
            self._has_asked = True
            self.plan(shapes, lambda: self._example, None)
            return
        if program := program or next(iter(model.programs), None):
            self._show(program)
        if program and model.device.is_gpu:
            self._note("warming up", "warming", 0.95)
            self.warm(program)
        elif services.is_prepared(model):
            self._announce()

    def _announce(self) -> None:
        self._note("", "ready", 1.0)
        self.is_ready, self._example = True, None

    def _known_shapes(self, signature: Signature) -> Shapes | None:
        if self._example is not None:
            return tuple((name, getattr(v, "shape", ())) for name, v in self._example.items())
        required: Any = [spec for spec in signature.inputs if not spec.optional]
        if all(spec.is_static and spec.type.startswith("tensor") for spec in required):
            return tuple((spec.name, spec.shape) for spec in required)
        return None

    def _find(self) -> _Opened | None:
        entry = self._services.cache.find(self.model.load)
        return self._with_plans(entry) if entry else None

    def _read(self, folder: Path) -> _Opened:
        return self._with_plans(self._services.cache.open(folder))

    def _with_plans(self, entry: Entry) -> _Opened:
        _check_batching(self.model.load, entry.signature)
        if isinstance(entry.decoder, Decoder):
            entry = replace(entry, decoder=as_configured(entry.decoder, self.model.load))
        return entry, list(
            map(_programs, self._services.cache.plans(entry, self.model.load.slice_ms))
        )

    def _on_found(self, found: _Opened | Exception | None) -> None:
        model, services, self._request = self.model, self._services, None
        if model.is_unloaded:
            return
        if found is None:
            self._ask(messages.Optimise(model.load), self._read, self._on_optimised)
        elif isinstance(found, Exception):
            problem = ModelError(f"cannot load {model.load.label}: {explain(found)}")
            services.refuse(model, found if isinstance(found, Error) else problem)
        else:
            entry, planned = found
            model.open(entry)
            for programs in planned:
                model.adopt(programs)
            self._has_asked = False
            if self._falls_back():
                return
            # Send the loading times so far, so that the host has them when it learns the inputs.
            self._note(self._step, self._phase, 0.0)
            services.tell(messages.Opened(model.load.model, entry.signature, model.load))
            services.is_prepared(model)
            self.advance()
            services.changed()

    def _on_optimised(self, found: _Opened | Exception) -> None:
        self._request = None
        # A model that has been opened before must not start again from a file that has changed.
        is_new = not self.model.load.folder
        if (
            isinstance(found, Exception)
            and is_new
            and self.leaves_gpu("it could not be loaded", found)
        ):
            return
        self._on_found(found)

    def _on_cut(self, shapes: Shapes, programs: list[Program] | Exception) -> None:
        self._request, self.is_planning = None, False
        # The fault lay in these inputs, so planning with another job's may still work.
        if isinstance(programs, UnusableInputs):
            self._unusable_tries += 1
            self._conclude_without_plan(
                shapes, f"the inputs to plan with were of no use: {programs}"
            )
        elif isinstance(programs, Exception):
            # Planning compares a GPU's results with the CPU's. With no plan, that check is missing.
            is_unchecked = self.model.device.is_gpu and not self.model.programs
            self.fail(shapes, programs, is_unchecked=is_unchecked)
        else:
            self._has_failed, self._unusable_tries = False, 0
            self.model.adopt(programs)
            if not self._falls_back():
                self._conclude(programs[0])

    def _falls_back(self, failure: str | None = None) -> bool:
        """Reload the model on the CPU if the GPU gets it wrong. Returns whether that happened.

        The model stays if the user chose the device, or if it may have left state on the GPU.
        """
        model = self.model
        mismatch = next(filter(None, (p.plan.mismatch for p in model.programs)), failure)
        if not mismatch or model.has_state or not self._services.config.is_auto:
            return False
        model.load = model.load._replace(
            mismatch=f"{mismatch}, so the model runs on the CPU", folder=None
        )
        model.device = model.device.for_model(model.load)
        self.open()
        return True

    def _show(self, program: Program) -> None:
        load = self.model.load
        plan = program.to_json(load, self._setback)
        self._services.tell(messages.Planned(load.model, plan, program.plan.device))

    def _conclude_without_plan(self, shapes: Shapes, cause: str) -> None:
        """Tell the host why planning failed, along with an earlier plan or a provisional one."""
        model, threads = self.model, self._services.config.threads or 1
        if model.programs:
            self._conclude(model.programs[0], f"a better plan could not be made ({cause})")
        else:
            cost_ms = model.cost(shapes).least_ms
            plan = Plan.uncut(model.device.name, model.load.slice_ms, cost_ms, threads, shapes)
            stand_in = Program(StoredPlan(replace(plan, provisional=True), []))
            self._conclude(stand_in, f"it could not be cut ({cause})")

    def _conclude(self, program: Program, setback: str | None = None) -> None:
        """Finish a round of planning: send the host the plan, and set a pause before the next.

        The pause doubles if rounds follow each other closely, so that planning cannot run all the
        time.
        """
        now = now_ms()
        is_soon = now < self._paused_until_ms + max(4 * self._pause_ms, 60_000)
        self._pause_ms = min(2 * self._pause_ms * is_soon, _LONGEST_PAUSE_MS) or _FIRST_PAUSE_MS
        self._paused_until_ms = now + self._pause_ms
        self._setback = setback
        self._show(program)
        if self.is_ready:
            self._note("", "ready", 1.0)
        self.advance()
        self._services.changed()

    def _ask(
        self,
        message: messages.Optimise | messages.Cut,
        digest: Callable[[Any], Any],
        then: Callable[[Any], None],
    ) -> None:
        def on_step(step: messages.Milestone) -> None:
            self._note(step.name, phase, start + (stop - start) * step.progress)

        is_cut = type(message) is messages.Cut
        phase: Phase = "planning" if is_cut else "optimising"
        start, stop = (_PROGRESS_WHEN_OPENED, 0.95) if is_cut else (0.1, _PROGRESS_WHEN_OPENED)
        self._request = Request(message, digest, then, on_step)
        if self._is_awaited:
            self.hurry_until_ready()
        self._services.planner.ask(self._request)
        self._note("starting the planner", phase, start)

    def _note(self, step: str, phase: Phase, progress: float) -> None:
        """Send the host the loading progress, and the time spent in each step so far."""
        if self.is_ready:
            phase = "ready"
        else:
            now = now_ms()
            if self._step:
                spent_ms = self._spent_ms.get(self._step, 0.0)
                self._spent_ms[self._step] = spent_ms + now - self._step_began_ms
            self._step, self._step_began_ms, self._phase = step, now, phase
            self._progress = max(self._progress, progress)
        spent = tuple(self._spent_ms.items())
        number = self.model.load.model
        self._services.tell(
            messages.Progress(number, phase, self._progress, spent, self.is_planning)
        )


def _size(shapes: Shapes) -> int:
    return sum(math.prod(shape) for _, shape in shapes)


def _programs(plans: list[StoredPlan]) -> list[Program]:
    return list(map(Program, plans))


def _check_batching(load: messages.Load, signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs) if load.max_batch else ():
        fixed = spec.shape is not None and (not spec.shape or isinstance(spec.shape[0], int))
        if fixed and not spec.optional:
            raise ModelError(
                f"max_batch needs a dynamic first axis on every input and output, but {load.label} "
                f"has {spec}; export it with a dynamic batch size"
            )
