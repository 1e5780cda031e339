"""`asyncinfer bench`: compare ways of running a model beside a render loop.

This file sets up the subject (the model under test, with its inputs), the scenes (simulated games)
and the strategies (the ways to run the model). `_bench.harness` then measures them in rounds, in
which each strategy gets one short run, called a turn.
"""

import functools
import math
import os
import platform
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .. import Model, Runtime, UsageError
from .._bench import network, pipeline, process, replies, report, strategies
from .._bench.context import Context, NoContext
from .._bench.figures import VARIANT
from .._bench.harness import Harness, Rounds, gpu_meter, refresh_period_ms
from .._bench.layers import Layers
from .._bench.scene import LOADS, SIZE, Renderer, Scene
from .._bench.strategies import Strategy
from .._bench.subject import Subject, of_mixed_shapes
from .._devices import open_device
from .._devices.device import explain
from .._transport.layout import this_machine
from .._vocabulary import now_ms
from .._vocabulary.decoder import Decoder
from .._vocabulary.settings import Settings, session_options
from .loading import console, load, load_options, open_runtime, progress_bar

_USUAL_SCENES = "light", "heavy", "varied", "shapes"
_USUAL_PROMPTS = 50, 500
_TURN_S, _USUAL_SECONDS = 0.35, 5.0
_USUAL_RUN_MS = 110_000.0
"""Unless `--seconds` is given, the scenes share this time, counted from the start."""
_SIDE = 320
"""The side of the default model's input, small enough for several results a turn on a slow CPU."""


class _Lineup(NamedTuple):
    """The strategies to compare in a scene."""

    strategies: list[Strategy]
    """The rivals, and then asyncinfer."""
    layers: Layers | None


Rivals = Callable[[Subject], Iterable[Strategy]]


def run(arguments: Namespace, more_rivals: Rivals = lambda _: ()) -> int:
    if unknown := set(arguments.scenes or ()) - set(LOADS):
        raise UsageError(f"there is no scene {unknown.pop()!r}; choose from {', '.join(LOADS)}")
    # Keep Mesa's software driver to one thread, since a real GPU takes no cores to draw. By default
    # the driver has a thread for each core, and the system often puts them all on one core. Any
    # strategy that happened to spread them out would then seem to help the frames.
    os.environ.setdefault("LP_NUM_THREADS", "1")
    with ExitStack() as stack:
        _Benchmark(arguments, stack, more_rivals).run()
    return 0


class _Benchmark:
    def __init__(self, arguments: Namespace, stack: ExitStack, more_rivals: Rivals) -> None:
        self._arguments, self._stack, self._more_rivals = arguments, stack, more_rivals
        self._until_ms = math.inf if arguments.seconds else now_ms() + _USUAL_RUN_MS
        self._folder = self._new_folder()
        path, self._name = arguments.model, arguments.model and arguments.model.name
        if path is None:
            path, self._name = (
                self._folder / "detector.onnx",
                f"a YOLOv5s-shaped network at {_SIDE}x{_SIDE}",
            )
            path.write_bytes(network.detector(_SIDE, _SIDE))
            console.print(f"No model given: running {self._name}, with seeded random weights.")
        timeline = bool(arguments.plot or arguments.trace)
        self._runtime: Runtime = stack.enter_context(open_runtime(arguments, timeline=timeline))
        self._model, feeds, _, self._decoder = load(self._runtime, path, arguments)
        assert self._model.plan is not None
        self._plan = plan = self._model.plan
        options = session_options(dict(arguments.session_option))
        settings = Settings(options, tuple(arguments.custom_ops))
        self._subject = Subject(path, [feeds], plan.device, plan.threads, settings)
        if self._decoder and (arguments.pipeline or arguments.mixed):
            raise UsageError(f"{self._name} is a language model: --prompts sets its inputs")
        if arguments.prompts and not self._decoder:
            # If this is not a language model, the call raises an error that says what it lacks.
            self._model.generator()
            raise UsageError("--prompts takes the place of --shape and --example")
        if arguments.variant and (self._decoder or arguments.pipeline):
            raise UsageError("--variant is not for --pipeline or language models; run each alone")
        usual = _USUAL_SCENES[: 2 if self._decoder or arguments.variant else None]
        self._scenes = arguments.scenes or [*usual, *["gpu-bound"] * (plan.device != "cpu")]
        self._period_ms = 1000 / arguments.fps
        # Open the device before GL, whose libraries can keep the rivals' Vulkan driver from
        # loading.
        self._device = open_device(plan.device, {})
        self._context = self._open_context()
        self._renderer = Renderer(self._context) if self._context else None

    def run(self) -> None:
        arguments, plan, swap = self._arguments, self._plan, None
        if arguments.vsync and self._context:
            swap = self._context.swap
            self._period_ms = refresh_period_ms(swap)
            if self._period_ms < 2:
                raise UsageError("this display's swap does not wait, so leave out --vsync")
        seconds = arguments.seconds or _USUAL_SECONDS
        count = max(2, round(seconds / _TURN_S))
        turn_s = max(seconds / count, 2 * self._period_ms / 1000)
        harness = Harness(self._period_ms, turn_s, swap, gpu_meter(plan.device))
        results, last_frames = self._compare(harness, count)
        count = min(len(rounds.turns[Strategy.name]) for rounds in results.values())
        setting = {
            "model": self._name,
            "device": plan.device,
            "whole_ms": round(plan.whole_ms, 1),
            "slices": len(plan.slices),
            "fps": round(1000 / self._period_ms, 1),
            "seconds": round(count * turn_s, 2),
            "rounds": count,
            "renderer": self._context and self._context.renderer,
            "machine": f"{this_machine().usable} cores, {platform.machine()} {platform.system()}",
        }
        setting |= {"reply_tokens": replies.REPLY_TOKENS} if self._decoder else {}
        setting |= {"variant": arguments.variant.name} if arguments.variant else {}
        (report.print_json if arguments.json else report.print_table)(setting, results)
        if arguments.trace:
            self._runtime.timeline().save(arguments.trace)
        if arguments.plot:
            from .._bench.plot import draw

            draw(arguments.plot, setting, results, self._runtime.timeline(), last_frames)

    def _compare(self, harness: Harness, count: int) -> tuple[dict[str, Rounds], dict[str, int]]:
        """Gives each scene's rounds, and the number of asyncinfer's last frame in it."""
        cases = self._reply_cases(self._decoder) if self._decoder else self._cases()
        results, last_frames = dict[str, Rounds](), {}
        with progress_bar() as bar:
            task = bar.add_task("", total=len(cases) * count)
            on_round = functools.partial(bar.update, task, advance=1, refresh=True)
            for title, (name, lineup) in cases.items():
                bar.update(task, description=title, refresh=True)
                scene = Scene(name, self._period_ms, self._renderer)
                *rivals, ours = lineup.strategies
                if lineup.layers:
                    rivals += lineup.layers.strategies(self._period_ms - scene.longest_ms)
                until_ms = now_ms() + (self._until_ms - now_ms()) / (len(cases) - len(results))
                results[title] = harness.compare(scene, [*rivals, ours], count, on_round, until_ms)
                bar.update(task, completed=len(results) * count)
                last_frames[title] = self._runtime.statistics().frames - 1
        return results, last_frames

    def _cases(self) -> dict[str, tuple[str, _Lineup]]:
        """Map each case's title to the name of its scene and the strategies that run beside it."""
        mixes = {name: name == "shapes" or self._arguments.mixed for name in self._scenes}
        lineups = {is_mixed: self._line_up(is_mixed) for is_mixed in set(mixes.values())}
        return {name: (name, lineup) for name in mixes if (lineup := lineups[mixes[name]])}

    def _reply_cases(self, decoder: Decoder) -> dict[str, tuple[str, _Lineup]]:
        cases: dict[str, tuple[str, _Lineup]] = {}
        plain = vars(replace(self._subject, inputs=()))
        longest = (decoder.max_length or math.inf) - 2 * replies.REPLY_TOKENS
        usual = dict.fromkeys(int(min(length, max(1, longest))) for length in _USUAL_PROMPTS)
        lengths = self._arguments.prompts or list(usual)
        if max(lengths) > longest:
            raise UsageError(f"{self._name} leaves room for prompts of at most {longest} tokens")
        for length in lengths:
            prompt = replies.made_up_prompt(decoder, length)
            subject = replies.Prompted(**plain, decoder=decoder, prompt=prompt)
            lineup = _Lineup(self._open(self._strategies(self._model, subject)), None)
            cases |= {f"{name}, {length} tokens": (name, lineup) for name in self._scenes}
        return cases

    def _open(self, made: Iterable[Strategy]) -> list[Strategy]:
        return [self._stack.enter_context(closing(strategy)) for strategy in made]

    def _open_context(self) -> Context | None:
        arguments = self._arguments
        window = SIZE if arguments.window or arguments.vsync else None
        try:
            return self._stack.enter_context(Context(window, vsync=arguments.vsync))
        except NoContext as reason:
            if arguments.pipeline or arguments.vsync:
                raise UsageError(f"--pipeline and --vsync need OpenGL: {reason}") from None
            console.print(f"There is no OpenGL ({reason}), so only the logic scene is run.")
            self._scenes = ["logic"]
            return None

    def _line_up(self, is_mixed: bool) -> _Lineup | None:
        arguments = self._arguments
        try:
            model, subject = self._mixed() if is_mixed else (self._model, self._subject.timed())
        except UsageError as reason:
            if arguments.scenes or arguments.mixed:
                raise
            console.print(f"The shapes scene is left out: {reason}.")
            return None
        made = self._open(self._strategies(model, subject))
        if arguments.variant:
            made += self._open(self._variants(subject))
        has_layers = arguments.all and not arguments.pipeline and self._plan.is_cut
        return _Lineup(made, Layers(subject, self._new_folder()) if has_layers else None)

    def _variants(self, subject: Subject) -> Iterator[Strategy]:
        """Yield every strategy again, for the `--variant` model.

        The rivals run the variant too, so that its speed is not credited to asyncinfer's
        scheduling.
        """
        path, options = self._arguments.variant, load_options(self._arguments)
        model = self._runtime.load(path, example=subject.feeds(0), **options)
        model.wait_ready()
        for strategy in self._strategies(model, replace(subject, path=path).timed()):
            strategy.name += VARIANT
            yield strategy

    def _mixed(self) -> tuple[Model, Subject]:
        """Return a model and a subject whose inputs have several shapes, or raise `UsageError`."""
        model, subject = self._model, self._subject
        if self._arguments.pipeline:
            raise UsageError("a capture has one size, so --pipeline cannot mix shapes")
        if self._arguments.model is None and not self._arguments.variant:
            subject = replace(subject, path=self._folder / "detector of any size.onnx")
            subject.path.write_bytes(network.detector(0, 0))
            options = load_options(self._arguments)
            model = self._runtime.load(subject.path, example=subject.feeds(0), **options)
            model.wait_ready()
        assert model.inputs is not None
        if not (inputs := of_mixed_shapes(subject.feeds(0), model.inputs)):
            raise UsageError(f"{self._name} takes inputs of one shape")
        try:
            return model, replace(subject, inputs=inputs).timed()
        except Exception as error:
            raise UsageError(f"{self._name} fails on cropped inputs ({explain(error)})") from None

    def _strategies(self, model: Model, subject: Subject) -> Iterator[Strategy]:
        arguments, runtime = self._arguments, self._runtime
        # Spinning threads help a language model, because its operators are very short.
        may_spin = arguments.all or subject.is_reply
        processes = [name for name, (_, spins) in process.SETTINGS.items() if may_spin or not spins]
        if arguments.pipeline:
            assert self._renderer is not None
            yield from pipeline.lineup(runtime, model, subject, self._renderer, processes)
            return
        if arguments.all:
            yield strategies.Blocking(subject)
            yield strategies.Thread(subject, threads=int(not subject.is_reply))
        yield strategies.Thread(subject, threads=int(subject.is_reply))
        yield from (process.IdleProcess(name, subject) for name in processes)
        yield from self._more_rivals(subject)
        if isinstance(subject, replies.Prompted):
            yield replies.Generating(runtime, model, subject)
        else:
            yield strategies.ours(runtime, model, subject, self._period_ms)

    def _new_folder(self) -> Path:
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
