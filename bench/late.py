"""Why frames are late: python bench/late.py [MODEL] [options of `asyncinfer bench`]

One more rival runs an empty loop at idle priority. It touches no memory, so the late frames that it
adds are the price of keeping a second core awake.
"""

import sys

from common import bench_report, cell, heading, row, slowed

from asyncinfer._bench.process import IdleProcess
from asyncinfer._vocabulary import now_ms


def count(*_):
    began_ms = now_ms()
    for _ in range(400_000):
        pass
    return began_ms


def empty_loop(subject):
    rival = IdleProcess("idle process, one thread", subject, count)
    rival.name = "an empty loop"
    yield rival


if __name__ == "__main__":
    heading("scene", "strategy", "late, %", "adds", "late frames on a slowed core")
    for title, strategies in bench_report(sys.argv[1:], empty_loop)["scenes"].items():
        for figures in strategies:
            row(
                title,
                figures["strategy"],
                cell(figures["late_percent"], ".1f"),
                cell(figures["added_late"], "+.1f"),
                slowed(figures),
            )
