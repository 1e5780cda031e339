"""The entry point: one worker process, its models, and the host's frame marks."""

import atexit
import os
import re
import tempfile
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, Self, cast

from .._transport import board, children
from .._vocabulary import limits, messages, now_ms, settings
from .._vocabulary.errors import ClosedError, UsageError
from .._vocabulary.plan import DEFAULT_SLICE_MS, Plan, TensorSpec
from .._vocabulary.records import Mode, Statistics, Status
from .dispatcher import Dispatcher
from .guest import Guest, Spawned
from .job import Job
from .keeper import Keeper
from .loops import current_loop, current_task
from .model import Model, positive
from .stream import Stream
from .timeline import Timeline

Source = str | os.PathLike[str] | bytes

_CLOSE_S = 5.0
_DEVICE = re.compile(r"cuda:\d+|[a-z]\w*", re.IGNORECASE)
# Finding it touches the disk, which is allowed on import and not in the constructor.
_TEMPORARY = tempfile.gettempdir()

_live: set["Runtime"] = set()


class Runtime:
    """Runs models in a worker process, in the time that the host's frames leave.

    The constructor returns at once and loads behind. Use it with `with` or `async with`, or call
    `close`. The methods of `Model` are forwarded to the first model loaded.

    Args:
        model: A path or bytes, passed to `load` with `load_options`.
        device: "auto", "cpu", "cuda", "cuda:N", "webgpu", or the name of another ORT provider.
        fps: The frame rate to protect. By default it is learnt from the frame marks.
        budget_ms: A cap on the average inference time per frame.
        threads: How many threads a job uses. By default, one per physical core.
        max_pending: How many unfinished jobs there may be, and `max_pending_bytes`, how many
            bytes of input they may hold.
        cache_dir: Where optimised models and plans are kept, up to `max_cache_bytes`.
        provider_options: Passed to the device's execution provider.
        max_restarts: How often in a minute a dead worker is replaced.
        hang_timeout_s: How long a worker may give no sign of life before it counts as dead.
        step_budget_ms: How long spawned coroutines may run at each frame mark.
        timeline: Record what `timeline()` returns.
    """

    def __init__(
        self,
        model: Source | None = None,
        *,
        device: str = "auto",
        fps: float | None = None,
        budget_ms: float | None = None,
        threads: int | None = None,
        max_pending: int = limits.MAX_PENDING,
        max_pending_bytes: int = limits.MAX_PENDING_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
        max_cache_bytes: int = limits.MAX_CACHE_BYTES,
        provider_options: Mapping[str, Any] | None = None,
        max_restarts: int = limits.MAX_RESTARTS,
        hang_timeout_s: float = limits.HANG_TIMEOUT_S,
        step_budget_ms: float = 1.0,
        timeline: bool = False,
        **load_options: Any,
    ) -> None:
        children.take_over_if_child()  # In case the application was frozen without the hook.
        if not isinstance(device, str) or not _DEVICE.fullmatch(device):
            raise UsageError(
                f"device must be like 'auto', 'cpu', 'cuda:0' or 'webgpu', not {device!r}"
            )
        if unknown := load_options.keys() - (self._describe.__kwdefaults__ or ()):
            raise UsageError(f"neither Runtime() nor load() has the option {unknown.pop()!r}")
        if model is None and load_options:
            raise UsageError(f"{list(load_options)} are options of load(), but there is no model")
        if isinstance(timeline, str | os.PathLike):
            raise UsageError("timeline is True or False; write it with timeline().save(path)")
        self._step_budget_ms = positive("step_budget_ms", step_budget_ms)
        self._first: Model | None = None
        self._guest: Guest | None = None
        self._frame = _Frame(self)
        self._began_ms = 0.0
        self._is_forked = False
        self._dispatcher = dispatcher = Dispatcher(
            _count("max_pending", max_pending),
            _count("max_pending_bytes", max_pending_bytes),
            timeline,
        )
        self._board = dispatcher.board
        self._scratch = os.path.join(_TEMPORARY, f"asyncinfer-{os.urandom(12).hex()}")
        try:
            timeout_s = positive("hang_timeout_s", hang_timeout_s)
            config = messages.Configure(
                device=device,
                provider_options=settings.provider_options(provider_options or {}, device),
                threads=None if threads is None else _count("threads", threads),
                fps=None if fps is None else positive("fps", fps),
                budget_ms=None if budget_ms is None else positive("budget_ms", budget_ms),
                cache_dir=None if cache_dir is None else _absolute(cache_dir),
                max_cache_bytes=_count("max_cache_bytes", max_cache_bytes),
                hang_timeout_s=timeout_s,
                scratch_dir=self._scratch,
                timeline=timeline,
                host_pid=os.getpid(),
                board=dispatcher.board_block,
            )
            restarts = int(positive("max_restarts", max_restarts, or_zero=True))
            if model is not None:
                self._first = self._describe(model, **load_options)
                dispatcher.models[self._first._load.model] = self._first
            self._keeper = Keeper(dispatcher, config, restarts)
        except BaseException:
            dispatcher.bell.close()
            raise
        _live.add(self)

    def load(
        self,
        model: Source,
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
            slice_ms: How long a slice should be. 0 cuts wherever it can, and never runs whole.
            example: An input to plan with. Without one, dynamic shapes are planned from real jobs.
            outputs: The tensors to give, by name, inner ones too. Results are then dicts.
            max_batch: Run waiting jobs together, up to this many rows. Only for models whose rows,
                along the first axis, do not affect each other.
            session_options: ONNX Runtime's session settings, by key.
            custom_ops: The paths of operator libraries.
        """
        loaded = self._describe(
            model,
            slice_ms=slice_ms,
            example=example,
            outputs=outputs,
            max_batch=max_batch,
            session_options=session_options,
            custom_ops=custom_ops,
        )
        self._dispatcher.add(loaded)
        self._first = self._first or loaded
        return loaded

    # Frames. Call these from one thread.

    def frame(self) -> AbstractContextManager[None]:
        """Mark a frame's own work, up to but not including the swap."""
        return self._frame

    def begin_frame(self) -> None:
        """Mark the start of a frame. Raises what a spawned coroutine has raised."""
        dispatcher, marks = self._dispatcher, self._board
        earlier_ms, self._began_ms = self._began_ms, (now := now_ms())
        if self._is_forked:
            self._check()
        if marks.written % 2:  # The last frame was left by an exception, or has no end mark.
            marks.mark(now)
        marks.mark(now)
        if now - earlier_ms >= limits.STOPPED_MS:
            dispatcher.tell(messages.Resumed())
        dispatcher.frame, dispatcher.drawer = marks.written // 2, (get_ident(), current_task())
        if self._guest:
            self._step(self._guest)

    def end_frame(self) -> None:
        """Mark the end of a frame's own work. Raises what a spawned coroutine has raised."""
        dispatcher = self._dispatcher
        try:
            if self._guest:
                self._step(self._guest)
        finally:
            if self._board.written % 2 and not self._is_forked:
                self._board.mark(now := now_ms())
                if dispatcher.spans is not None:
                    dispatcher.note("frames", f"frame {dispatcher.frame}", self._began_ms, now)

    def spawn(self, async_fn: Callable[..., Awaitable[Any]], *args: Any) -> Spawned:
        """Run `await async_fn(*args)` under trio, inside this thread's frame marks.

        The coroutine runs on this thread, so it may touch the game's state and its GL context.
        What it raises comes out of the next frame mark. Closing the runtime cancels it.
        """
        self._check()
        if not callable(async_fn):
            raise UsageError("spawn() takes a function and its arguments: spawn(f, x), not f(x)")
        self._guest = self._guest or Guest()
        if not self._guest.is_here:
            raise UsageError("spawn() must always be called from the thread that marks frames")
        return self._guest.spawn(async_fn, args)

    # State.

    @property
    def device(self) -> str | None:
        """What really runs the models: "cpu", "cuda:0", "webgpu". None until the worker is up."""
        return self._dispatcher.device

    def statistics(self) -> Statistics:
        dispatcher = self._dispatcher
        cells, counts = dispatcher.board.cells, dispatcher.counts
        with dispatcher.lock:
            return Statistics(
                submitted=dispatcher.submitted,
                pending=dispatcher.room.jobs,
                done=counts["done"],
                dropped=counts["dropped"],
                cancelled=counts["cancelled"],
                failed=counts["failed"],
                pending_bytes=dispatcher.room.bytes,
                frames=(self._board.written + 1) // 2,
                late_frames=int(cells[board.LATE_FRAMES]),
                period_ms=dispatcher.period_ms or None,
                mode=cast(Mode, board.MODES[int(cells[board.MODE])]),
                slices=int(cells[board.SLICES]),
                compute_ms=cells[board.COMPUTE_MS],
                host_copies=int(cells[board.HOST_COPIES]),
                gl_path=dispatcher.gl_path,
                restarts=self._keeper.restarts,
                worker_pid=self._keeper.pid,
            )

    def timeline(self) -> Timeline:
        """What has been recorded so far, given `timeline=True`."""
        if self._dispatcher.spans is None:
            raise UsageError("nothing was recorded; pass timeline=True to Runtime")
        return Timeline(tuple(self._dispatcher.spans.copy()))

    # Closing.

    def close(self) -> None:
        """Cancel what is pending and end the worker. Safe at any time, from any thread, and twice.

        It waits for the worker to be gone: milliseconds as a rule, and never over a few seconds.
        """
        self._begin_closing()
        if threading.current_thread() is not self._keeper.thread and not self._is_forked:
            self._keeper.thread.join(_CLOSE_S)

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop. If cancelled, closing still goes on."""
        self._begin_closing()
        await current_loop().until(self._keeper.ended)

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
        self, inputs: Any, *, priority: int = 0, tag: Any = None, deadline_ms: float | None = None
    ) -> Job:
        return self.model.submit(inputs, priority=priority, tag=tag, deadline_ms=deadline_ms)

    def stream(
        self,
        *,
        priority: int = 0,
        state: Mapping[str, str] | None = None,
        deadline_ms: float | None = None,
    ) -> Stream:
        return self.model.stream(priority=priority, state=state, deadline_ms=deadline_ms)

    def _describe(
        self,
        source: Source,
        *,
        slice_ms: float | None = None,
        example: Any = None,
        outputs: Sequence[str] | None = None,
        max_batch: int | None = None,
        session_options: Mapping[str, Any] | None = None,
        custom_ops: Sequence[str | os.PathLike[str]] = (),
    ) -> Model:
        self._check()
        number, content = self._dispatcher.next_number(), None
        if isinstance(source, bytes | bytearray | memoryview):
            content, label = bytes(source), "the model given as bytes"
            path = os.path.join(self._scratch, f"model-{number}.onnx")
        elif isinstance(source, str | os.PathLike):
            path = _absolute(source)
            label = f"'{path}'"
        else:
            hint = "; try model.SerializeToString()" if hasattr(source, "graph") else ""
            raise UsageError(f"a model is a path or bytes, not {type(source).__name__}{hint}")
        names = (outputs,) if isinstance(outputs, str) else outputs
        if names is not None and not len(names):
            raise UsageError("outputs is empty; leave it out to get the model's own")
        load = messages.Load(
            model=number,
            path=path,
            label=label,
            slice_ms=DEFAULT_SLICE_MS
            if slice_ms is None
            else positive("slice_ms", slice_ms, or_zero=True),
            outputs=None if names is None else tuple(dict.fromkeys(map(str, names))),
            max_batch=None if max_batch is None else _count("max_batch", max_batch),
            settings=settings.Settings(
                settings.session_options({} if session_options is None else session_options),
                _libraries(custom_ops),
            ),
            awaits_example=example is not None,
        )
        model = Model(self._dispatcher, load, example)
        model._content = content
        return model

    def _check(self) -> None:
        if error := self._dispatcher.error:
            raise type(error)(*error.args)

    def _step(self, guest: Guest) -> None:
        if self._dispatcher.error and guest.is_here:
            self._close_guest()  # Another thread has closed the runtime.
        else:
            guest.step(self._step_budget_ms)

    def _close_guest(self) -> None:
        if self._guest and self._guest.is_here and self._guest.close():
            self._guest = None

    def _begin_closing(self) -> None:
        _live.discard(self)
        if not self._is_forked:
            try:
                self._close_guest()
            finally:
                self._dispatcher.shut(ClosedError("the runtime is closed"))


class _Frame:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __enter__(self) -> None:
        self._runtime.begin_frame()

    def __exit__(self, *_: object) -> None:
        self._runtime.end_frame()


def _count(name: str, value: Any) -> int:
    if positive(name, value) != int(value):
        raise UsageError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def _libraries(paths: Any) -> tuple[str, ...]:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    try:
        return tuple(dict.fromkeys(map(_absolute, paths)))
    except TypeError:
        raise UsageError(f"custom_ops is a list of libraries' paths, not {paths!r}") from None


def _absolute(path: str | os.PathLike[str]) -> str:
    # Not abspath, which would fold `link/..` without following the link.
    return os.path.join(os.getcwd(), os.path.expanduser(path))


@atexit.register
def _close_all() -> None:
    for runtime in list(_live):
        runtime.close()


def _disown_all() -> None:
    while _live:
        runtime = _live.pop()
        runtime._is_forked, runtime._guest = True, None
        runtime._dispatcher.lock = threading.RLock()  # Its holder may not exist here.
        runtime._dispatcher.error = UsageError(
            "this runtime belongs to the process that forked this one; make a new Runtime here"
        )
        runtime._keeper.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
