"""The chart for `asyncinfer bench --plot`.

It has three rows: each strategy's rate against its late frames, the frame times in one scene, and a
timeline of a few of asyncinfer's frames.
"""

import textwrap
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib.figure import Figure

from .. import Timeline
from .figures import VARIANT, Figures, summarise
from .harness import Rounds

_STYLES = {
    "no inference": ("#777777", "x"),
    "blocking call": ("#CC3311", "v"),
    "thread": ("#EE7733", "^"),
    "thread, one ORT thread": ("#DDAA33", "<"),
    "idle process": ("#AA3377", "D"),
    "idle process, one thread": ("#228833", "P"),
    "idle process, spinning": ("#EE99AA", "d"),
    "fixed layers a frame": ("#009988", "s"),
    "asyncinfer": ("#0055CC", "o"),
}
_FRAMES_SHOWN = 180
_TIMELINE_FRAMES = 7


def draw(
    path: Path,
    setting: dict[str, Any],
    scenes: dict[str, Rounds],
    timeline: Timeline,
    last_frames: dict[str, int],
) -> None:
    results = {scene: summarise(rounds) for scene, rounds in scenes.items()}
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    cost, unit = (
        ("", "tokens") if "reply_tokens" in setting else ("{whole_ms:.0f} ms ", "inferences")
    )
    title = "{model} (" + cost + "on {device}) beside a {fps:g} Hz loop; {machine}"
    figure.suptitle(title.format(**setting), parse_math=False)
    top, middle, bottom = cast(Any, figure.subfigures(3, 1, height_ratios=[1.15, 1, 0.7]))
    period_ms = 1000 / setting["fps"]
    _trade_offs(top, results, unit)
    scene = "heavy" if "heavy" in results else next(iter(results))
    _frame_times(middle, scene, results[scene], period_ms)
    _timeline(bottom.subplots(), timeline, last_frames[scene])
    figure.savefig(path, dpi=100)


def _kind(row: Figures) -> str:
    name = row.strategy.removesuffix(VARIANT)
    return name if name in _STYLES else "fixed layers a frame"


def _trade_offs(figure: Any, results: dict[str, list[Figures]], unit: str) -> None:
    axes = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for axis, (scene, rows) in zip(axes, results.items(), strict=True):
        for row in rows:
            colour, marker = _STYLES[_kind(row)]
            size, label = 90 if _kind(row) == "asyncinfer" else 40, _kind(row)
            is_variant = row.strategy.endswith(VARIANT)
            point, margins = zip(row.per_second, row.late_percent, strict=True)
            axis.errorbar(*point, *margins[::-1], color=colour, linewidth=0.8)
            axis.scatter(
                *point,
                size,
                "white" if is_variant else colour,
                marker=marker,
                edgecolors=colour if is_variant else None,
                label=label + VARIANT * is_variant,
                clip_on=False,
                zorder=3,
            )
        axis.set_yscale("symlog", linthresh=2)
        axis.set_yticks([0, 1, 2, 5, 20, 100], ["0", "1", "2", "5", "20", "100"])
        axis.set(title=scene, xlabel=f"{unit} / s", ylim=(0, 130))
        axis.grid(alpha=0.25)
    axes[0].set_ylabel("late frames, %")
    handles, labels = axes[0].get_legend_handles_labels()
    kinds = dict(zip(labels, handles, strict=True))
    figure.legend(
        kinds.values(), kinds, loc="outside upper center", ncols=5, frameon=False, fontsize=9
    )


def _frame_times(figure: Any, scene: str, rows: list[Figures], period_ms: float) -> None:
    axes = figure.subplots(1, len(rows), sharey=True)
    figure.suptitle(f"frame times in the {scene} scene; above the dashed line is late", fontsize=11)
    for axis, row in zip(axes, rows, strict=True):
        axis.plot(
            row.frame_ms[:_FRAMES_SHOWN],
            ".-",
            color=_STYLES[_kind(row)][0],
            linewidth=0.8,
            markersize=1.5,
        )
        axis.axhline(period_ms, color="black", linestyle="--", linewidth=0.7)
        axis.set_yscale("log")
        axis.set_title(textwrap.fill(row.strategy, 14), fontsize=8.5)
        axis.set_xlabel("frame")
    axes[0].set_ylabel("ms")
    axes[0].yaxis.set_major_formatter("{x:g}")
    axes[0].yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if str(x).strip("0.") in "25" else "")


def _timeline(axis: Any, timeline: Timeline, last_frame: int) -> None:
    names = {f"frame {last_frame - back}" for back in range(_TIMELINE_FRAMES)}
    shown = [span for span in timeline.spans if span.name in names]
    low, high = shown[0].start_ms, shown[-1].end_ms
    bars: dict[str, list[tuple[float, float]]] = {"frame's own work": []}
    for span in timeline.spans:
        if low <= span.end_ms and span.start_ms <= high and not span.track.startswith("jobs"):
            label = "frame's own work" if span.track == "frames" else span.name
            if span.track.startswith("model"):
                label = "inference"
            bars.setdefault(label, []).append((span.start_ms - low, span.end_ms - span.start_ms))
    for index, (label, spans) in enumerate(bars.items()):
        colour = _STYLES["asyncinfer"][0] if label == "inference" else "#999999"
        edge = "white" if label == "inference" else colour  # A copy is thinner than its edge.
        axis.broken_barh(spans, (index - 0.4, 0.8), facecolor=colour, edgecolor=edge, linewidth=0.6)
    axis.set_yticks(np.arange(len(bars)), list(bars))
    axis.set(xlim=(0, high - low), xlabel="ms")
    axis.set_title("a few of asyncinfer's frames in that scene", fontsize=11)
    axis.invert_yaxis()
