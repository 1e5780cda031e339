"""The frame-budget benchmark, as tables: python bench/frames.py MODEL [options of asyncinfer bench]"""

import json
import subprocess
import sys

import psutil
from common import heading, model, row

from asyncinfer._bench.harness import HOLDS_WITHIN


def against_best_steady(rows):
    limit = rows[0]["late_percent"] + HOLDS_WITHIN
    best = max((r["per_second"] for r in rows[1:-1] if r["late_percent"] <= limit), default=0)
    return f"{rows[-1]['per_second'] / best:.2f}x" if best else "none holds"


def against_fixed(rows):
    return f"{rows[-1]['per_second'] / rows[-2]['per_second']:.1f}x"


def spare_used(rows):
    idle, ours = rows[0]["cpu_percent"], rows[-1]["cpu_percent"]
    return f"{(ours - idle) / (100 - idle):.0%}"


def spare_made_useful(rows):
    """One ORT thread has a core to itself and no overhead, so it shows what a core is worth."""
    per_core = next(r["per_second"] for r in rows if r["strategy"] == "thread, one ORT thread")
    spare_cores = psutil.cpu_count() * (1 - rows[0]["cpu_percent"] / 100)
    return f"{rows[-1]['per_second'] / per_core / spare_cores:.0%}"


command = [sys.executable, "-m", "asyncinfer", "bench", model(sys.argv[1]), "--json", *sys.argv[2:]]
report = json.loads(subprocess.check_output(command))
scenes = report.pop("scenes")
print(report, "\ncells are late frames in % / inferences per second")
heading("strategy", *scenes)
for rows in zip(*scenes.values(), strict=True):
    name = "best fixed layer count" if "a frame" in rows[0]["strategy"] else rows[0]["strategy"]
    row(name, *(f"{r['late_percent']:.1f} / {r['per_second']:.1f}" for r in rows))
summaries = {"*rate against the best that holds frames*": against_best_steady}
if "--pipeline" not in sys.argv:
    summaries["*rate against the fixed count*"] = against_fixed
    summaries["*spare CPU time used*"] = spare_used
    summaries["*the same, net of all overhead*"] = spare_made_useful
for name, summarise in summaries.items():
    row(name, *map(summarise, scenes.values()))
