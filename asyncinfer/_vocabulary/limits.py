"""The stated limits, in one place. docs/limits.md explains them."""

GIB = 1 << 30

MAX_PENDING = 1024
MAX_PENDING_BYTES = 8 * GIB
MAX_TENSOR_BYTES = 4 * GIB
MAX_CACHE_BYTES = 20 * GIB
MAX_KV_CACHE_BYTES = 2 * GIB
MAX_HELD_BYTES = 4 * GIB
MAX_NODES = 50_000
MAX_PLANS = 8
MAX_BUCKETS = 256
MAX_THREADS = 1024
MAX_CUDA_SESSIONS = 256
MAX_RESTARTS = 5
RESTART_WINDOW_S = 60.0
HANG_TIMEOUT_S = 10.0

PROMPT_CHUNK = 128
"""How many tokens a generator reads at once. It is fixed, since rounding may depend on it."""

FLOOR = 0.05
"""The share of the time that inference gets when frames leave none."""

STOPPED_MS = 250.0
"""Frames have stopped when no mark has come for this long."""

QUICK_MS = 0.25
"""A job this short takes less time than waking a sleeping core.

So when there are no frames, the worker polls for this long after such a job instead of sleeping.
The host's event loop likewise keeps turning for this long while it awaits one.
"""


def held_limit_message(nbytes: int, held_bytes: int, max_bytes: int) -> str:
    limit = f"as the limit is max_held_bytes={max_bytes:,}"
    if nbytes > max_bytes:
        return f"{nbytes:,} bytes cannot be held, {limit}"
    return (
        f"{nbytes:,} bytes cannot be held beside {held_bytes:,} others, {limit}; "
        "release those that you no longer need"
    )
