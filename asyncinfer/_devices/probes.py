"""Tiny models, serialised, because the worker has no `onnx` to build them with."""

from typing import Any

import numpy as np

# y = Neg(x), on one float.
PROBE = (
    b"\x08\x08:2\n\x0b\n\x01x\x12\x01y\x22\x03Neg\x12\x01g"
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x02\x10\x0d"
)
PROBE_FEEDS = {"x": np.zeros(1, np.float32)}

# y = Conv(x, x) and z = MatMul(m, m), on floats of any shape. Their libraries load at first use.
WORKOUT = (
    b'\x08\x08:s\n\x0f\n\x01x\n\x01x\x12\x01y"\x04Conv\n\x11\n\x01m'
    b'\n\x01m\x12\x01z"\x06MatMul\x12\x01gZ\x13\n\x01x\x12\x0e\n\x0c'
    b"\x08\x01\x12\x08\n\x00\n\x00\n\x00\n\x00Z\x0f\n\x01m\x12\n\n\x08\x08\x01\x12\x04\n"
    b"\x00\n\x00b\x13\n\x01y\x12\x0e\n\x0c\x08\x01\x12\x08\n\x00\n\x00\n\x00\n\x00b\x0f"
    b"\n\x01z\x12\n\n\x08\x08\x01\x12\x04\n\x00\n\x00B\x02\x10\r"
)


def workout_feeds(size: int) -> dict[str, Any]:
    return {"x": np.ones((1, 4, 3, 3), np.float32), "m": np.ones((size, size), np.float32)}
