"""Choosing where cached files go, and keeping the cache within its size limit.

There are two "roots": the user's cache, and a scratch folder that lasts only as long as the
runtime. Each holds entries, which are folders with one model each. Old entries are evicted before
anything is moved into the cache, and an entry that does not fit goes to the scratch folder.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import psutil

from .._transport import system
from .._vocabulary.limits import GIB
from .._vocabulary.messages import Configure

_VERSION = 8
FORMAT = f"plans-{_VERSION}"
_OLD_FORMATS = [f"plans-{version}" for version in range(1, _VERSION)]
_STAGING = "staging"


def location(cache_dir: str | None) -> Path:
    return Path(cache_dir or platformdirs.user_cache_dir("asyncinfer", appauthor=False)) / FORMAT


def size_of(path: Path) -> int:
    inside = (
        Path(folder, name) for folder, inner, files in os.walk(path) for name in inner + files
    )
    total = 0
    for item in (path, *inside):
        with suppress(OSError):
            total += item.stat().st_size
    return total


def newest_first(paths: Iterable[Path]) -> list[Path]:
    times = {}
    for path in paths:
        with suppress(OSError):
            times[path] = path.stat().st_mtime
    return sorted(times, key=times.__getitem__, reverse=True)


class Space:
    def __init__(self, config: Configure) -> None:
        self.cache, self.scratch = location(config.cache_dir), Path(config.scratch_dir)
        self._limit = config.max_cache_bytes

    def roots(self) -> Iterator[Path]:
        """Yield the roots that can be used, the user's cache first, creating them if needed."""
        return filter(_is_usable, (self.cache, self.scratch))

    def existing_roots(self) -> Iterator[Path]:
        """Yield the usable roots that already exist.

        No folder is created, because a worker that is shutting down may have just removed it.
        """
        return filter(_is_safe, (self.cache, self.scratch))

    def places_to_build(self, weights_bytes: int, keep: Path | None = None) -> Iterator[Path]:
        """Yield the roots in which ORT may save this many bytes of weights, the best first.

        The caller takes the next root only if it failed in the previous one. The last resort is to
        evict entries other than `keep` from the cache.
        """
        # ORT may write far more than the weights' size. It can widen half floats, add a packed
        # copy, and fold constants of any size.
        most = 4 * weights_bytes + GIB
        if _is_usable(self.cache) and size_of(self.cache) + most <= self._limit:
            yield self.cache
        if _is_usable(self.scratch):
            yield self.scratch
            if shutil.disk_usage(self.scratch).free >= most:
                return  # The failure was not for lack of room, so evicting would not help.
        if _is_usable(self.cache) and self.evict_for(most, keep):
            yield self.cache

    @contextmanager
    def staging(self, root: Path) -> Iterator[Path]:
        """Provide a temporary folder in `root`. Its name has the process id, for `sweep`."""
        folder = root / f"{_STAGING}-{os.getpid()}-{secrets.token_hex(4)}"
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def admit(self, staged: Path, target: Path) -> None:
        """Move a file or folder into place atomically, or raise OSError.

        An existing file is replaced. An existing folder is kept and the new one is discarded,
        because the existing one may be in use.
        """
        root = self.cache if target.is_relative_to(self.cache) else self.scratch
        entry = root / target.relative_to(root).parts[0]
        with self.staging(root) as near:
            arriving = 0 if staged.is_relative_to(root) else size_of(staged)
            if root == self.cache and not self.evict_for(arriving, keep=entry):
                raise OSError(errno.ENOSPC, "max_cache_bytes leaves no room for it")
            shutil.move(staged, near / target.name)
            try:
                (near / target.name).replace(target)
            except OSError:
                if not target.is_dir():
                    raise
        self.enforce_limit()  # Another program may have taken the same room.

    def enforce_limit(self) -> None:
        if _is_safe(self.cache):
            self.evict_for(0)

    def evict_for(self, nbytes: int, keep: Path | None = None) -> bool:
        """Make room for `nbytes` by evicting the least recently used entries, other than `keep`.

        If that could not free enough, evict nothing and return False.
        """
        self.sweep()
        sizes = {path: size_of(path) for path in newest_first(self.cache.glob("*"))}
        spare = [path for path in sizes if path != keep and not path.name.startswith(_STAGING)]
        excess = sum(sizes.values()) + nbytes - self._limit
        if excess > sum(sizes[path] for path in spare):
            return False
        while excess > 0:
            self.remove(oldest := spare.pop())
            excess -= sizes[oldest]
        return True

    def sweep(self) -> None:
        """Remove the staging folders of dead processes, and caches in older formats."""
        for name in _OLD_FORMATS:
            shutil.rmtree(self.cache.with_name(name), ignore_errors=True)
        for root in (self.cache, self.scratch):
            for folder in root.glob(f"{_STAGING}-*-*"):
                with suppress(ValueError):
                    if not psutil.pid_exists(int(folder.name.split("-")[1])):
                        shutil.rmtree(folder, ignore_errors=True)

    def remove(self, folder: Path) -> None:
        """Delete a folder. It is renamed first, so that no process finds it half deleted."""
        root = self.cache if folder.is_relative_to(self.cache) else self.scratch
        with suppress(OSError), self.staging(root) as doomed:
            folder.rename(doomed / folder.name)


def _is_usable(root: Path) -> bool:
    with suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
    return _is_safe(root)


def _is_safe(root: Path) -> bool:
    return os.path.isdir(root) and system.is_private(root)
