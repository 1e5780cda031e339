"""Recording when frames, slices, fences, copies and waits happened, for `Runtime.timeline`."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from ..._vocabulary.records import Span

_MOST_SPANS = 500_000


@dataclass(frozen=True)
class Timeline:
    spans: tuple[Span, ...]
    """Each has `track`, `name`, `start_ms` and `end_ms`, on the clock of `time.perf_counter`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace that ui.perfetto.dev opens. This waits for the disk."""
        rows: dict[tuple[str, int], int] = {}
        events: list[dict[str, object]] = [
            {
                "ph": "X",
                "name": span.name,
                "pid": 1,
                "tid": rows.setdefault((span.track, lane), len(rows) + 1),
                "ts": span.start_ms * 1000,
                "dur": (span.end_ms - span.start_ms) * 1000,
            }
            for span, lane in self._in_lanes()
        ]
        events += [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": row, "args": {"name": track}}
            for (track, _), row in rows.items()
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)

    def _in_lanes(self) -> Iterator[tuple[Span, int]]:
        """Give each span a row within its track, since spans in one row must not overlap."""
        lanes: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
        for span in sorted(self.spans, key=lambda span: span.start_ms):
            ends = lanes[span.track]
            lane = heappop(ends)[1] if ends and ends[0][0] <= span.start_ms else len(ends)
            heappush(ends, (span.end_ms, lane))
            yield span, lane


class Recorder:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self._spans: deque[Span] = deque(maxlen=_MOST_SPANS)

    def note(self, track: str, name: str, start_ms: float, end_ms: float) -> None:
        if self.is_on:
            self._spans.append(Span(track, name, start_ms, end_ms))

    def extend(self, spans: Iterable[Span]) -> None:
        self._spans.extend(spans)

    def timeline(self) -> Timeline:
        return Timeline(tuple(self._spans.copy()))
