"""What happened when: frames, slices, fences, copies and waits."""

import json
import os
from dataclasses import dataclass

from .._vocabulary.records import Span


@dataclass(frozen=True)
class Timeline:
    spans: tuple[Span, ...]
    """Each has `track`, `name`, `start_ms` and `end_ms`, on the clock of `time.perf_counter`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that ui.perfetto.dev opens. This waits for the disk."""
        tracks = {name: i for i, name in enumerate(dict.fromkeys(s.track for s in self.spans), 1)}
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}}
            for name, number in tracks.items()
        ]
        events += [
            {
                "ph": "X",
                "name": span.name,
                "pid": 1,
                "tid": tracks[span.track],
                "ts": span.start_ms * 1000,
                "dur": (span.end_ms - span.start_ms) * 1000,
            }
            for span in self.spans
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
