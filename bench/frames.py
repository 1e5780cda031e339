"""The frame-budget benchmark, as tables: python bench/frames.py MODEL [options of asyncinfer bench]"""

import json
import subprocess
import sys

from common import heading, model

command = [sys.executable, "-m", "asyncinfer", "bench", model(sys.argv[1]), "--json", *sys.argv[2:]]
report = json.loads(subprocess.check_output(command))
scenes = report.pop("scenes")
print(report, "\ncells are late frames in % / inferences per second")
heading("strategy", *scenes)
for rows in zip(*scenes.values(), strict=True):
    name = "best fixed layer count" if "a frame" in rows[0]["strategy"] else rows[0]["strategy"]
    cells = (f"{row['late_percent']:.1f} / {row['per_second']:.1f}" for row in rows)
    print("|", name, "|", " | ".join(cells), "|")
spare = [
    (rows[-1]["cpu_percent"] - rows[0]["cpu_percent"]) / (100 - rows[0]["cpu_percent"])
    for rows in scenes.values()
]
print("| spare CPU that asyncinfer used |", " | ".join(f"{share:.0%}" for share in spare), "|")
