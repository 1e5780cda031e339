"""Support for applications in which gevent has patched the standard library.

After patching, the runtime's threads are greenlets. They share one real thread with the
application's greenlets, and run whenever those wait. Unlike threads, they live on in a forked
child. This file never imports gevent, and only looks whether the application has.
"""

import sys
import threading
from typing import Any

from .._vocabulary.errors import UsageError


def hub_behind(module: str) -> Any:
    """This thread's gevent hub if gevent has patched that module, and otherwise None."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"].get_hub() if monkey and monkey.is_module_patched(module) else None


def halt() -> None:
    """Stop one of the runtime's greenlets for good, in a forked child.

    Clearing up would end the parent's worker, and returning would print a traceback, since
    `threading` has forgotten this greenlet.
    """
    threading.Event().wait()


def check_can_start_children() -> None:
    hub = hub_behind("subprocess")
    if hub is not None and not hub.loop.default:
        raise UsageError(
            "gevent can start a process only from the main thread; call monkey.patch_all() "
            "without thread=False before making the Runtime, and make it outside gevent's "
            "thread pool"
        )
