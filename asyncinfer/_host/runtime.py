"""`Runtime`, the entry point, which owns one worker process and the models loaded in it.

The class checks its options and joins the parts. `Connection` talks to the worker, `Supervisor`
keeps a worker running, `Frames` records the frame marks, and `Lifetime` closes them all.
"""

import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self, cast

from .._transport import children, counters
from .._vocabulary import limits, messages, settings
from .._vocabulary.errors import UsageError
from .._vocabulary.plan import DEFAULT_SLICE_MS, Plan, TensorSpec
from .._vocabulary.records import Mode, Statistics, Status
from . import options
from .diagnosis.evidence import Evidence
from .diagnosis.explanation import Explanation, explain
from .diagnosis.timeline import Timeline
from .held import Held, hold
from .job import Job
from .language.chat import Chat
from .language.generator import Generator
from .loops.frames import Frames
from .loops.guest import Spawned
from .model import Model
from .process.connection import Connection
from .process.lifetime import KeepAlive, Lifetime, check_no_fork_is_coming
from .process.supervisor import Supervisor
from .state.states import Keep, ModelState
from .stream import Stream
from .values.inputs import size_of, unchecked

PathOrBytes = str | os.PathLike[str] | bytes

_DEVICE = re.compile(r"cuda:\d+|[a-z]\w*", re.IGNORECASE)
# Finding the temporary folder writes a trial file, so it is done on import: the constructor must
# not wait for the disk. Child processes skip it. They do not need the folder, and one that was
# killed meanwhile would leave the trial file behind.
_TEMPORARY = "" if children.ROLE in os.environ else tempfile.gettempdir()


class Runtime:
    """Runs models in a worker process, in the time that the host's frames leave.

    The constructor returns at once, and the model loads in the background. Use the runtime with
    `with` or `async with`, or call `close`. The methods of `Model` are forwarded to the first
    model loaded.

    Args:
        model: A path or bytes, passed to `load` with `load_options`.
        device: "auto", "cpu", "cuda", "cuda:N", "webgpu", or the name of another ORT provider.
        fps: The frame rate to protect. By default it is learnt from the frame marks.
        budget_ms: A cap on the average inference time per frame.
        threads: How many threads a job may use. By default one for each performance core,
            less one if there are four or more.
        max_pending: How many unfinished jobs there may be, and `max_pending_bytes`, how many
            bytes of input they may hold.
        cache_dir: Where optimised models and plans are kept, up to `max_cache_bytes`.
        max_kv_cache_bytes: How much memory the caches of all conversations may take together.
        max_held_bytes: How much memory the tensors of all `Held` objects may take together.
        provider_options: Passed to the device's execution provider.
        max_restarts: How often in a minute a dead worker is replaced.
        hang_timeout_s: How long a worker may give no sign of life before it counts as dead.
        step_budget_ms: How long spawned coroutines may run at each frame mark.
        timeline: Record what `timeline()` returns.
    """

    def __init__(
        self,
        model: PathOrBytes | None = None,
        *,
        device: str = "auto",
        fps: float | None = None,
        budget_ms: float | None = None,
        threads: int | None = None,
        max_pending: int = limits.MAX_PENDING,
        max_pending_bytes: int = limits.MAX_PENDING_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
        max_cache_bytes: int = limits.MAX_CACHE_BYTES,
        max_kv_cache_bytes: int = limits.MAX_KV_CACHE_BYTES,
        max_held_bytes: int = limits.MAX_HELD_BYTES,
        provider_options: Mapping[str, Any] | None = None,
        max_restarts: int = limits.MAX_RESTARTS,
        hang_timeout_s: float = limits.HANG_TIMEOUT_S,
        step_budget_ms: float = 1.0,
        timeline: bool = False,
        **load_options: Any,
    ) -> None:
        children.take_over_if_child()  # In case the application was frozen without the hook.
        check_no_fork_is_coming()
        if not isinstance(device, str) or not _DEVICE.fullmatch(device):
            raise UsageError(
                f"device must be like 'auto', 'cpu', 'cuda:0' or 'webgpu', not {device!r}"
            )
        if unknown := load_options.keys() - (Runtime.load.__kwdefaults__ or ()):
            raise UsageError(f"neither Runtime() nor load() has the option {unknown.pop()!r}")
        if model is None and load_options:
            raise UsageError(f"{list(load_options)} are options of load(), but there is no model")
        if timeline not in (True, False, None):
            raise UsageError("timeline is True or False; write it with timeline().save(path)")
        self._scratch = os.path.join(_TEMPORARY, f"asyncinfer-{os.urandom(12).hex()}")
        self._first: Model | None = None
        self._keeps_alive = KeepAlive()
        fps = None if fps is None else options.positive("fps", fps)
        self._connection = connection = Connection(
            options.count("max_pending", max_pending),
            options.count("max_pending_bytes", max_pending_bytes),
            bool(timeline),
            fps,
        )
        try:
            config = messages.Configure(
                device=device,
                provider_options=settings.provider_options(provider_options or {}, device),
                threads=None if threads is None else options.count("threads", threads),
                fps=fps,
                budget_ms=None if budget_ms is None else options.positive("budget_ms", budget_ms),
                cache_dir=None if cache_dir is None else options.path("cache_dir", cache_dir),
                max_cache_bytes=options.count("max_cache_bytes", max_cache_bytes),
                max_kv_cache_bytes=options.count("max_kv_cache_bytes", max_kv_cache_bytes),
                max_held_bytes=options.count("max_held_bytes", max_held_bytes),
                hang_timeout_s=options.positive("hang_timeout_s", hang_timeout_s),
                scratch_dir=self._scratch,
                timeline=bool(timeline),
                host_pid=os.getpid(),
                counters=connection.counters_block,
            )
            self._frames = Frames(connection, options.positive("step_budget_ms", step_budget_ms))
            restarts = options.count("max_restarts", max_restarts, or_zero=True)
            self._supervisor = Supervisor(connection, config, restarts)
        except BaseException:
            connection.bell.close()
            raise
        try:
            if model is not None:
                self.load(model, **load_options)
        except BaseException:
            self._supervisor.discard()
            raise
        self._lifetime = Lifetime(connection, self._frames, self._supervisor, self._keeps_alive)
        self._supervisor.start()

    def load(
        self,
        model: PathOrBytes,
        *,
        slice_ms: float | None = None,
        example: Any = None,
        outputs: Sequence[str] | None = None,
        max_batch: int | None = None,
        session_options: Mapping[str, Any] | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
    ) -> Model:
        """Start loading a model, and return at once. All models share the frame budget.

        Args:
            slice_ms: How long a slice should be. With 0, the model is cut wherever it can be, and
                never runs whole.
            example: An input to plan with. Without one, dynamic shapes are planned from real jobs.
            outputs: The tensors to give, by name, inner ones too. Results are then dicts.
            max_batch: Run waiting jobs together, up to this many rows. Only for models whose rows,
                along the first axis, do not affect each other.
            session_options: ONNX Runtime's session settings, by key.
            custom_ops: The paths of operator libraries.
        """
        connection, content = self._connection, None
        connection.ledger.check()
        number = connection.ledger.next_number()
        if isinstance(model, bytes | bytearray | memoryview):
            content, label = bytes(model), "the model given as bytes"
            path = os.path.join(self._scratch, f"model-{number}.onnx")
        elif isinstance(model, str | os.PathLike):
            path = options.path("model", model)
            label = f"'{path}'"
        else:
            hint = "; try model.SerializeToString()" if hasattr(model, "graph") else ""
            raise UsageError(f"a model is a path or bytes, not {type(model).__name__}{hint}")
        slice_ms = DEFAULT_SLICE_MS if slice_ms is None else slice_ms
        load = messages.Load(
            model=number,
            path=path,
            label=label,
            slice_ms=options.positive("slice_ms", slice_ms, or_zero=True),
            outputs=None if outputs is None else options.outputs(outputs),
            max_batch=None if max_batch is None else options.count("max_batch", max_batch),
            settings=settings.Settings(
                settings.session_options({} if session_options is None else session_options),
                options.paths("custom_ops", custom_ops),
            ),
            awaits_example=example is not None,
        )
        if example is not None:
            values = example.values() if isinstance(example, Mapping) else [example]
            if any(isinstance(value, Held) for value in values):
                raise UsageError("an example cannot be a Held; leave it out, or pass an array")
            example = unchecked(example, size_of(example), connection.arena)
        connection.apply(connection.ledger.add, state := ModelState(load, content, example))
        loaded = Model(connection, state, self._keeps_alive)
        self._first = self._first or loaded
        return loaded

    def hold(self, array: Any) -> Held:
        """Copy a constant to the worker once, for any number of jobs to take as an input."""
        return hold(self._connection, array, self._keeps_alive)

    # Frames. Call these from one thread.

    def frame(self) -> AbstractContextManager[None]:
        """Mark a frame's own work, up to but not including the swap."""
        return self._frames

    def begin_frame(self) -> None:
        """Mark the start of a frame. Raises what a spawned coroutine has raised."""
        self._frames.begin()

    def end_frame(self) -> None:
        """Mark the end of a frame's own work. Raises what a spawned coroutine has raised."""
        self._frames.end()

    def step(self) -> None:
        """Advance spawned coroutines without marking a frame, as from a GUI's timer."""
        self._frames.step()

    async def after_draw(self) -> None:
        """In a spawned coroutine, resume within the next end mark, when the frame is drawn."""
        await self._frames.after_draw()

    def spawn(self, async_fn: Callable[..., Awaitable[Any]], *args: Any) -> Spawned:
        """Run `await async_fn(*args)` under trio, inside this thread's frame marks and `step`.

        The coroutine runs on this thread, so it may touch the game's state and its GL context.
        An exception from the coroutine is raised by the next frame mark. Closing the runtime
        cancels the coroutine.
        """
        return self._frames.spawn(async_fn, args)

    # State.

    @property
    def device(self) -> str | None:
        """What really runs the models: "cpu", "cuda:0", "webgpu". None until the worker is up."""
        return self._connection.ledger.device

    def statistics(self) -> Statistics:
        connection = self._connection
        ledger, cells = connection.ledger, connection.counters.cells
        late_frames, worst_frame_ms = connection.lateness.count()
        with connection.lock:
            return Statistics(
                submitted=ledger.limits.jobs + sum(ledger.counts.values()),
                pending=ledger.limits.jobs,
                done=ledger.counts["done"],
                dropped=ledger.counts["dropped"],
                cancelled=ledger.counts["cancelled"],
                failed=ledger.counts["failed"],
                pending_bytes=ledger.limits.bytes,
                held_bytes=int(cells[counters.HELD_BYTES]),
                frames=(connection.counters.written + 1) // 2,
                late_frames=late_frames,
                worst_frame_ms=worst_frame_ms,
                period_ms=connection.period_ms or None,
                mode=cast(Mode, counters.MODES[int(cells[counters.MODE])]),
                slices=int(cells[counters.SLICES]),
                compute_ms=cells[counters.COMPUTE_MS],
                host_copies=int(cells[counters.HOST_COPIES]),
                gl_path=connection.gl_path,
                restarts=self._supervisor.restarts,
                worker_pid=self._supervisor.pid,
            )

    def explain(self) -> Explanation:
        """Say why frames were late or results slow in the last ten seconds. It never waits."""
        return explain(Evidence.gather(self._connection))

    def timeline(self) -> Timeline:
        """What has been recorded so far, given `timeline=True`."""
        if not self._connection.recorder.is_on:
            raise UsageError("nothing was recorded; pass timeline=True to Runtime")
        return self._connection.recorder.timeline()

    # Closing.

    def close(self) -> None:
        """Cancel what is pending and end the worker. Any thread may call this, at any time.

        A second call does no harm. The call waits for the worker to be gone, which takes
        milliseconds as a rule, and never over a few seconds.
        """
        self._lifetime.close()

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop. If cancelled, closing still goes on."""
        await self._lifetime.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    # The first model.

    @property
    def model(self) -> Model:
        if self._first is None:
            raise UsageError("this runtime has no model; pass one to Runtime() or call load()")
        return self._first

    @property
    def status(self) -> Status:
        return self.model.status

    @property
    def inputs(self) -> tuple[TensorSpec, ...] | None:
        return self.model.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...] | None:
        return self.model.outputs

    @property
    def metadata(self) -> Mapping[str, str] | None:
        return self.model.metadata

    @property
    def plan(self) -> Plan | None:
        return self.model.plan

    async def ready(self) -> None:
        await self.model.ready()

    def wait_ready(self, timeout: float | None = None) -> bool:
        return self.model.wait_ready(timeout)

    async def infer(
        self, inputs: Any, *, priority: int = 0, deadline_ms: float | None = None
    ) -> Any:
        return await self.model.infer(inputs, priority=priority, deadline_ms=deadline_ms)

    def submit(
        self,
        inputs: Any,
        *,
        priority: int = 0,
        tag: Any = None,
        deadline_ms: float | None = None,
        hold: bool = False,
    ) -> Job:
        return self.model.submit(
            inputs, priority=priority, tag=tag, deadline_ms=deadline_ms, hold=hold
        )

    def stream(
        self,
        *,
        priority: int = 0,
        state: Mapping[str, str] | None = None,
        deadline_ms: float | None = None,
        keep: Keep | None = None,
    ) -> Stream:
        return self.model.stream(priority=priority, state=state, deadline_ms=deadline_ms, keep=keep)

    def generator(
        self, *, inputs: Mapping[str, Any] | None = None, max_bytes: int | None = None
    ) -> Generator:
        return self.model.generator(inputs=inputs, max_bytes=max_bytes)

    def chat(
        self,
        *,
        system: str | None = None,
        messages: Iterable[Mapping[str, str]] = (),
        tokenizer: str | os.PathLike[str] | None = None,
        max_context: int | None = None,
    ) -> Chat:
        return self.model.chat(
            system=system, messages=messages, tokenizer=tokenizer, max_context=max_context
        )


def behind_runtime(runtime: Runtime) -> Connection:
    return runtime._connection
