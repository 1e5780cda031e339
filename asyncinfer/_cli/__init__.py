"""The command line: `asyncinfer bench`, `asyncinfer plan` and `asyncinfer doctor`."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import Error, __version__
from .._vocabulary.plan import DEFAULT_SLICE_MS

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The commands run ORT in this process too.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        return int(importlib.import_module(f".{arguments.command}", __name__).run(arguments))
    except (Error, OSError) as error:
        print(f"asyncinfer: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("asyncinfer")
    parser.add_argument("--version", action="version", version=f"asyncinfer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.add_argument("--json", action="store_true", help="print JSON in place of a table")
        sub.add_argument("--cache-dir", type=Path, help="where plans are kept")
        return sub

    bench = command("bench", "compare ways to run a model beside a render loop")
    bench.add_argument("model", nargs="?", type=Path, help="default: a YOLOv5s-shaped network")
    bench.add_argument("--fps", type=_positive, default=60.0, help="refresh rate (default: 60)")
    bench.add_argument(
        "--seconds", type=_positive, default=2.5, help="for each strategy in each scene"
    )
    bench.add_argument(
        "--scenes",
        type=lambda text: text.split(","),
        help="any of light,medium,heavy,tight,logic,bursty,varied,spell,shapes,gpu-bound",
    )
    bench.add_argument(
        "--all", action="store_true", help="add the weaker rivals, such as a blocking call"
    )
    bench.add_argument("--mixed", action="store_true", help="mix input shapes in every scene")
    bench.add_argument(
        "--prompts",
        type=_counts,
        metavar="50,500",
        help="for a language model: how many tokens its prompts have",
    )
    bench.add_argument("--pipeline", action="store_true", help="render, capture, infer and upload")
    bench.add_argument("--window", action="store_true", help="draw in a window")
    bench.add_argument("--vsync", action="store_true", help="let a window's swap set the pace")
    bench.add_argument("--plot", type=_picture, metavar="FILE.png", help="draw the results")
    bench.add_argument("--trace", type=_writable, metavar="FILE.json", help="timeline for Perfetto")
    plan = command("plan", "show how a model is cut, and fill the cache ahead of time")
    plan.add_argument("model", type=Path)
    for sub in (bench, plan):
        sub.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N, webgpu, ...")
        sub.add_argument(
            "--slice-ms",
            type=float,
            help=f"how long a slice should be (default: {DEFAULT_SLICE_MS:g})",
        )
        sub.add_argument("--threads", type=int, help="default: one per physical core")
        sub.add_argument(
            "--shape",
            action="append",
            default=[],
            metavar="[NAME=]1x3x224x224",
            help="for inputs of dynamic shape; may be repeated",
        )
        sub.add_argument("--example", type=Path, metavar="FILE.npz", help="real inputs, by name")
        sub.add_argument(
            "--session-option",
            type=_setting,
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="one of ONNX Runtime's session settings; may be repeated",
        )
        sub.add_argument(
            "--custom-ops",
            type=os.path.abspath,
            action="append",
            default=[],
            metavar="LIBRARY",
            help="an operator library; may be repeated",
        )
    command("doctor", "show which devices and GL drivers load, and how to mend those that do not")
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def _counts(text: str) -> list[int]:
    return [math.ceil(_positive(part)) for part in text.split(",")]


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like KEY=VALUE")
    return key.strip(), value.strip()


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".eps"):
        raise argparse.ArgumentTypeError(f"{text!r} is no picture's name; end it in .png or .svg")
    return _writable(text)


def _writable(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(Path(text).parent)!r}")
    return Path(text)
