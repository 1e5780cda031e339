"""The command line: `asyncinfer bench`, `plan`, `quantize` and `doctor`.

This file parses the arguments. Each command is the `run` function of the module with its name,
which is imported only when that command is chosen.
"""

import argparse
import importlib
import io
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from .. import Error, __version__
from .._pictures.fitting import Align, Fit, Layout
from .._pictures.recipe import Order
from .._vocabulary.plan import DEFAULT_SLICE_MS

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The commands run ORT in this process too.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    # On Windows a pipe's encoding lacks most of Unicode, so escape what it cannot print.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
        if name != "quantize":
            sub.add_argument("--cache-dir", type=Path, help="where plans are kept")
        return sub

    bench = command("bench", "compare ways to run a model beside a render loop")
    bench.add_argument("model", nargs="?", type=Path, help="default: a YOLOv5s-shaped network")
    bench.add_argument("--fps", type=_positive, default=60.0, help="refresh rate (default: 60)")
    bench.add_argument(
        "--seconds",
        type=_positive,
        help="for each strategy in each scene (default: what fits in two minutes)",
    )
    bench.add_argument(
        "--scenes",
        type=lambda text: text.lower().replace(",", " ").split(),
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
    bench.add_argument(
        "--variant", type=Path, metavar="OTHER.onnx", help="such as a quantised one, side by side"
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
        sub.add_argument(
            "--threads",
            type=int,
            help="default: one per fast core, less one if there are 4 or more",
        )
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
    _quantize_options(command("quantize", "write a faster, int8 model whose error is bounded"))
    command("doctor", "show which devices and GL drivers load, and how to mend those that do not")
    return parser


def _quantize_options(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("model", type=Path)
    sub.add_argument(
        "--inputs",
        type=Path,
        required=True,
        metavar="FILE.npz|FOLDER",
        help="an array for each input, with real samples along an added first axis; or images",
    )
    sub.add_argument("-o", "--output", type=_writable, required=True, metavar="OUT.onnx")
    sub.add_argument(
        "--max-error", type=_share, default=0.05, help="relative, for every output (default: 0.05)"
    )
    sub.add_argument(
        "--threads", type=_count, help="default: one per fast core, less one if there are 4 or more"
    )
    images = sub.add_argument_group("for images, as in Picture; --fit and --scale are needed")
    images.add_argument("--fit", type=str.lower, choices=get_args(Fit))
    images.add_argument("--align", type=str.lower, choices=get_args(Align))
    for name, example in {"scale": "1/255", "mean": "R,G,B", "std": "R,G,B", "pad": "114"}.items():
        images.add_argument(f"--{name}", type=_numbers, metavar=example)
    images.add_argument(
        "--channels", type=str.lower, choices=get_args(Order), help="the model's order of colours"
    )
    images.add_argument(
        "--size",
        type=_size,
        metavar="WIDTHxHEIGHT",
        help="if the model leaves it open; one number is a square",
    )
    images.add_argument("--layout", type=str.lower, choices=get_args(Layout))


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def _share(text: str) -> float:
    share = _positive(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if share >= 1:
        raise argparse.ArgumentTypeError(f"{text} would allow any answer; 5% is 0.05")
    return share


def _count(text: str) -> int:
    return math.ceil(_positive(text))


def _counts(text: str) -> list[int]:
    try:
        return [
            _count(part) for part in re.split("[xX*,\N{MULTIPLICATION SIGN}]", text.strip("()[] "))
        ]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 50,500 or 640x480") from None


def _size(text: str) -> list[int]:
    sides = _counts(text)
    return sides * 2 if len(sides) == 1 else sides


def _numbers(text: str) -> list[float]:
    """Parse numbers or fractions such as 1/255, with or without the brackets of a Python list."""
    parts = re.findall(r"[^\s,()\[\]]+", re.sub(r"\s*/\s*", "/", text))
    fractions = [part.partition("/") for part in parts]
    try:
        return [float(above) / float(below if slash else 1) for above, slash, below in fractions]
    except ValueError, ZeroDivisionError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1/255 or 0.5,0.4,0.3") from None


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
    if Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; name a file")
    return Path(text)
