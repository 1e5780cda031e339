"""Importing trio without costing the render thread a frame.

The import takes over 100 ms. A plain thread would not be enough: each time the render thread asked
for the GIL back, it would wait up to 5 ms for it. So this thread lets go of the GIL very often.
"""

import functools
import importlib
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

_TURN_S, _REST_S = 0.0003, 0.0003


def trio_if_imported(*, wait: bool) -> Any:
    """Gives trio, or None while it is being imported. The first call starts the import."""
    if (importer := _importer()) and not wait and importer.is_alive():
        return None
    return importlib.import_module("trio")


@functools.cache
def _importer() -> threading.Thread | None:
    if "trio" in sys.modules:
        return None
    thread = threading.Thread(target=_import_politely, name="asyncinfer import")
    thread.start()
    if sys.platform != "win32":  # A child would inherit trio's import lock, held for ever.
        os.register_at_fork(before=thread.join)
    return thread


def _import_politely() -> None:
    due_s = 0.0

    def rest_if_due(*_: object) -> None:
        nonlocal due_s
        if time.perf_counter() > due_s:
            time.sleep(_REST_S)
            due_s = time.perf_counter() + _TURN_S

    sys.setprofile(rest_if_due)  # Python calls it at each function call, on this thread alone.
    with suppress(Exception):  # The caller imports it again, and gets any error that is real.
        importlib.import_module("trio")
    sys.setprofile(None)
