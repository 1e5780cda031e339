"""Fresh seeds for each session of a model, which would otherwise replay the others' numbers."""

import re
import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime as ort

OPEN_SEED = 1234.5679
"""Marks a node of a saved graph that is to get a seed of its own. Real seeds are whole numbers."""

_ATTRIBUTE = b"\n\x04seed\x15"  # The name and the tag of a float: the worker has no `onnx`.
OPEN_MARK = _ATTRIBUTE + struct.pack("<f", OPEN_SEED)
_lock = threading.Lock()


def with_fresh_seeds(graph: bytes) -> bytes:
    def seeded(_: object) -> bytes:
        return _ATTRIBUTE + struct.pack("<f", 1 + secrets.randbits(30))

    return re.sub(re.escape(OPEN_MARK), seeded, graph)


@contextmanager
def fresh_default_seed() -> Iterator[None]:
    """For nodes that could not be marked. ORT has one such seed for the whole process."""
    with _lock:
        ort.set_seed(secrets.randbits(31))
        yield
