"""The frame-budget benchmark, a row to a scene: python bench/frames.py MODEL [options of the command]

MiniLM gets texts of 32 to 128 tokens in every scene.
"""

import json
import subprocess
import sys
import tempfile

import numpy as np
from common import cell, heading, inputs, model, row, slowed

RIVALS = "idle process", "idle process, one thread"


name, *options = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    # With no model, the command has the detector at any size too, for the shapes scene.
    given = [] if name == "detector" else [model(name)]
    if name.startswith("minilm"):
        np.savez(f"{folder}/inputs.npz", **inputs(name))
        given += "--mixed", "--example", f"{folder}/inputs.npz"
    command = [sys.executable, "-m", "asyncinfer", "bench", *given, "--json", *options]
    report = json.loads(subprocess.check_output(command))

scenes, verdicts = report.pop("scenes"), report.pop("verdicts")
print(report)
heading(
    "scene",
    "late with no inference, %",
    "asyncinfer adds",
    "its late frames on a slowed core",
    "per second",
    "idle process adds",
    "rate over it",
    "one thread adds",
    "rate over it",
    "age over the verdict's rival, ms",
    "verdict",
)
for title, (control, *others, ours) in scenes.items():
    rivals = {figures["strategy"]: figures for figures in others}
    cells = [
        (rivals[r][key], spec)
        for r in RIVALS
        for key, spec in (("added_late", "+.1f"), ("ratio", ".2f"))
    ]
    older_ms = ours["age_ms"]["value"] - rivals[verdicts[title]["rival"]]["age_ms"]["value"]
    row(
        f"{name}, {title}",
        f"{control['late_percent']['value']:.1f}",
        cell(ours["added_late"], "+.1f"),
        slowed(ours),
        ours["per_second"]["value"],
        *(cell(*pair) for pair in cells),
        f"{older_ms:+.0f}",
        verdicts[title]["outcome"],
    )
