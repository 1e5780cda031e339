"""Gives each session of a model its own seeds for random operators.

Otherwise all sessions made from one saved graph would produce the same random numbers. The planner
gives such nodes a placeholder seed, which is replaced in the graph's bytes for each session.
"""

import re
import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime as ort

OPEN_SEED = 1234.5679
"""The placeholder seed. It has a fraction, so that it is not mistaken for a real seed."""

# The protobuf bytes that precede a `seed` attribute's float value. The worker edits the bytes
# directly, because it does not import `onnx`.
_ATTRIBUTE = b"\n\x04seed\x15"
OPEN_MARK = _ATTRIBUTE + struct.pack("<f", OPEN_SEED)
_lock = threading.Lock()


def with_fresh_seeds(graph: bytes) -> bytes:
    def seeded(_: object) -> bytes:
        return _ATTRIBUTE + struct.pack("<f", 1 + secrets.randbits(30))

    return re.sub(re.escape(OPEN_MARK), seeded, graph)


@contextmanager
def fresh_default_seed() -> Iterator[None]:
    """Reseed ORT's default while a session is made, for nodes that have no placeholder seed.

    That default is shared by the whole process, hence the lock.
    """
    with _lock:
        ort.set_seed(secrets.randbits(31))
        yield
