"""`asyncinfer quantize`: write an int8 model whose error has been measured, or say why not.

The search is in `_quantizing`. This file gives it the samples, and saves and reports the fastest
model that it finds within the error bound.
"""

import json
import tempfile
from argparse import Namespace
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

from .. import ModelError, UsageError
from .._quantizing.floats import FloatModel
from .._quantizing.search import LEAST_SPEED_UP, Attempt, Search
from .loading import console, progress_bar
from .samples import read_samples, sample_files


def run(arguments: Namespace) -> int:
    def report(text: str, share: float | None) -> None:
        if share is None:
            console.print(text)
        else:
            bar.update(task, description=text, completed=share, refresh=True)

    target: Path = arguments.output
    with tempfile.TemporaryDirectory() as folder, progress_bar() as bar:
        task = bar.add_task("reading the model", total=1)
        source = FloatModel(arguments.model, Path(folder), arguments.threads or 0)
        inputs = chain(source.files, sample_files(arguments.inputs))
        if target.exists() and any(map(target.samefile, inputs)):
            raise UsageError(f"'{target}' is one of the inputs; give -o another name")
        samples = read_samples(arguments, source.signature.inputs)
        search = Search(source, samples, arguments.max_error, report)
        attempts = list(search.attempts())
    best = max(attempts, key=lambda attempt: attempt.speed_up or 0, default=None)
    if not best or not best.model or (best.speed_up or 0) < LEAST_SPEED_UP:
        raise ModelError(f"nothing was written: {_why_not(attempts, arguments.max_error)}")
    # Write a draft and rename it, so that the target is never left half written.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        (draft := Path(folder, "model.onnx")).write_bytes(best.model.SerializeToString())
        draft.replace(target)
    counts = {"calibrated_on": len(search.calibration), "measured_on": len(search.held_out)}
    if arguments.json:
        found = asdict(replace(best, model=None)) | counts | {"model": str(target)}
        # JSON has no infinity or NaN, so a round trip turns those into null.
        print(json.dumps(json.loads(json.dumps(found), parse_constant=lambda _: None)))
    else:
        print(_as_text(best, len(search.held_out), target))
    return 0


def _why_not(attempts: list[Attempt], max_error: float) -> str:
    def reason(attempt: Attempt) -> str:
        worst, nodes = attempt.worst, f"{attempt.nodes} of the convolutions and products in int8"
        if attempt.speed_up:
            speed = f"only {attempt.speed_up:.2f} times as fast here"
            return f"{attempt.form} is within the bound with {nodes}, but {speed}"
        reach = f"{worst.error:.1%}, and perhaps {worst.reach:.1%},"
        place = f"{worst.name!r} ({worst.part})" if worst.part else repr(worst.name)
        return f"{attempt.form} is {reach} off in {place} with only {nodes}"

    could_gain = any(a.speed_up is None or (a.float_nodes and a.speed_up > 1) for a in attempts)
    hint = f". More samples, or a --max-error over {max_error:g}, may find one" * could_gain
    return "; ".join(map(reason, attempts)) + hint or "ONNX Runtime could not quantise the model"


def _as_text(best: Attempt, count: int, target: Path) -> str:
    width = max(len("output"), *(len(output.name) for output in best.outputs))
    lines = [f"{'output':{width}}     error  may reach  worst sample  same top class"]
    for output in best.outputs:
        errors = f"{output.error:8.1%}  {output.reach:9.1%}  {output.worst:12.1%}"
        agreement = "" if output.agreement is None else f"{output.agreement:.1%}"
        lines.append(f"{output.name:{width}}  {errors}  {agreement:>14}")
    lines += [
        f"{output.name!r} mixes large and small channels. "
        f"Its error is that of the worst group: {output.part}."
        for output in best.outputs
        if output.part
    ]
    lines += [
        f"Measured on {count} samples that calibration did not see, or on all if that is worse.",
        f"Wrote '{target}': {best.form}, with {best.nodes} nodes in int8 and "
        f"{len(best.float_nodes)} in float.",
        f"It is {best.speed_up:.2f} times as fast on this machine, where the original takes "
        f"{best.float_ms:.3g} ms.",
    ]
    return "\n".join(lines)
