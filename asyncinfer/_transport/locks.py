"""The lock for state that the application's threads share with the runtime's."""

import _thread


class RealLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock for real threads, whose holder must never let another greenlet run.

    gevent's own locks can lose a wake-up when its thread pool contends for them.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        # Python 3.14 handles Ctrl-C after a built-in `__enter__` but before `with` guards its
        # block, which would leave the lock held for ever. Here that moment lies inside a `try`.
        try:
            return self.acquire()
        except BaseException:
            try:
                self.release()
            except RuntimeError:
                pass  # The interrupt came before the lock was acquired.
            raise
