"""Optimised models and their plans, on disk. All of it can be rebuilt.

An entry is a folder, published by rename and never changed, because its weights are
memory-mapped. Plans are added to it as zip files. Nothing here is pickled.
"""

import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import psutil
import xxhash

from .._transport import system
from .._vocabulary.errors import ModelError
from .._vocabulary.limits import MAX_PLANS
from .._vocabulary.messages import Configure, Load
from .._vocabulary.plan import Plan, Signature, bucket_of

FORMAT = "plans-2"
_OLD_FORMATS = ("plans-1",)
_MANIFEST = "entry.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    graph: str
    signature: Signature
    reason: str | None
    """Why the model cannot be cut. `graph` is then the original."""
    seeded: bool
    """It has random operators with a seed, whose sequence lives in one session."""
    token: str
    """Tells this entry from one that was built later under the same name."""

    def exists(self) -> bool:
        return (self.folder / self.token).exists()


class StoredPlan(NamedTuple):
    plan: Plan
    graphs: list[bytes]
    """One per slice; none if the model runs whole."""


def location(cache_dir: str | None) -> Path:
    return Path(cache_dir or platformdirs.user_cache_dir("asyncinfer", appauthor=False)) / FORMAT


def size_of(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def digest(path: Path) -> str:
    state, buffer = xxhash.xxh3_128(), bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            state.update(memoryview(buffer)[:size])
    return state.hexdigest()


def _name(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def may_hold(config: Configure, load: Load) -> bool:
    """A quick guess, which needs no device, at whether the cache has the model."""
    with suppress(OSError, ValueError):
        return bool(load.folder or any(location(config.cache_dir).glob(f"{_size(load)}-*")))
    return True


def _size(load: Load) -> int:
    return Path(load.path).stat().st_size


class Cache:
    def __init__(self, config: Configure, hardware: str) -> None:
        self._hardware = hardware
        self._cutting = config.threads, config.most_slices
        self._limit = config.max_cache_bytes
        self._roots = [location(config.cache_dir), Path(config.scratch_dir)]

    def roots(self) -> Iterator[Path]:
        """The user's cache, then a folder that lasts as long as the runtime."""
        for root in self._roots:
            with suppress(OSError):
                root.mkdir(0o700, parents=True, exist_ok=True)
            if os.path.isdir(root) and system.is_private(root):
                yield root

    def key(self, load: Load) -> str:
        path = Path(load.path)
        try:
            if path.exists() and not path.is_file():
                raise ModelError(f"{load.label} is not a file; give the path of an .onnx file")
            return f"{_size(load)}-{_name(digest(path), load.outputs, self._hardware)}"
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ModelError(f"cannot read {load.label}: {cause}") from None

    def find(self, load: Load) -> Entry | None:
        """The entry for this model's present content, if there is a sound one."""
        if load.folder and (entry := self._sound(Path(load.folder), None)):
            return entry
        key = self.key(load)
        for root in self.roots():
            for folder in root.glob(f"{key}-*"):
                if entry := self._sound(folder, Path(load.path).parent):
                    return entry
        return None

    def open(self, folder: Path) -> Entry:
        data = _manifest(folder)
        signature = Signature.from_data(data["signature"])
        return Entry(
            folder, data["graph"], signature, data["reason"], data["seeded"], data["token"]
        )

    @contextmanager
    def staging(self, root: Path) -> Iterator[Path]:
        folder = root / f"staging-{os.getpid()}-{secrets.token_hex(4)}"
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Entry, key: str, sources: dict[str, str]) -> Path:
        """Move a staged entry into place. If another program was first, its entry stands."""
        staged = draft.folder
        if size_of(staged) > self._limit and staged.parent == self._roots[0]:
            raise OSError("the model is larger than the cache may be")
        (staged / draft.token).touch()
        paths = [path for path in staged.rglob("*") if path.is_file()]
        files = {path.relative_to(staged).as_posix(): digest(path) for path in paths}
        body = json.dumps(asdict(draft) | {"folder": None, "files": files, "sources": sources})
        (staged / _MANIFEST).write_text(json.dumps([_name(body), body]))
        folder = staged.parent / f"{key}-{_name(sorted(sources.items()))}"
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
        self._evict(folder)
        return folder

    def store_plans(self, entry: Entry, plans: list[StoredPlan], weights: list[Path]) -> None:
        """Keep the plans for one bucket of shapes, in place of any earlier ones.

        A cache that cannot take them is no reason to fail.
        """
        first = plans[0].plan
        name = f"{self._prefix(entry, first.slice_ms)}-{_name(bucket_of(first.shapes))}"
        with suppress(OSError), self.staging(entry.folder.parent) as staged:
            with zipfile.ZipFile(staged / name, "w") as archive:
                archive.writestr("plans.json", json.dumps([plan.to_json() for plan, _ in plans]))
                archive.writestr("weights.json", json.dumps({p.name: digest(p) for p in weights}))
                for number, (_, graphs) in enumerate(plans):
                    for index, graph in enumerate(graphs):
                        archive.writestr(f"{number}/{index}.onnx", graph)
            (staged / name).replace(entry.folder / f"{name}.plan")
            for old in _newest_first(entry.folder.glob("*.plan"))[4 * MAX_PLANS :]:
                old.unlink()
        if weights:
            self._evict(entry.folder)

    def plans(self, entry: Entry, slice_ms: float) -> list[list[StoredPlan]]:
        """What `store_plans` was given, oldest first."""
        found = []
        paths = entry.folder.glob(f"{self._prefix(entry, slice_ms)}-*.plan")
        for path in reversed(_newest_first(paths)[:MAX_PLANS]):
            # Whatever is wrong with a file, the cure is to plan again.
            with suppress(Exception), zipfile.ZipFile(path) as archive:
                if _matches(entry.folder, json.loads(archive.read("weights.json"))):
                    found.append(list(_read_plans(archive)))
        return found

    def sweep(self) -> None:
        """Remove what killed planners left half done, and what earlier releases kept."""
        for name in _OLD_FORMATS:
            shutil.rmtree(self._roots[0].with_name(name), ignore_errors=True)
        for folder in self._roots[0].glob("staging-*-*"):
            with suppress(ValueError):
                if not psutil.pid_exists(int(folder.name.split("-")[1])):
                    shutil.rmtree(folder, ignore_errors=True)

    def _sound(self, folder: Path, home: Path | None) -> Entry | None:
        """Open an entry made from the weights now in `home`. A damaged one is removed."""
        with suppress(OSError, ValueError):
            manifest = _manifest(folder)
            if home and not _matches(home, manifest["sources"]):
                return None
            if _matches(folder, manifest["files"]):
                with suppress(OSError):
                    os.utime(folder)
                return self.open(folder)
        self._remove(folder)
        return None

    def _prefix(self, entry: Entry, slice_ms: float) -> str:
        return _name(entry.token, float(slice_ms), self._cutting)

    def _evict(self, newest: Path) -> None:
        self.sweep()
        if newest.parent != self._roots[0]:
            return
        total = size_of(newest)
        for folder in _newest_first(newest.parent.iterdir()):
            if folder != newest and not folder.name.startswith("staging"):
                total += size_of(folder)
                if total > self._limit:
                    self._remove(folder)

    def _remove(self, folder: Path) -> None:
        with suppress(OSError), self.staging(folder.parent) as doomed:
            folder.rename(doomed / "entry")


def _read_plans(archive: zipfile.ZipFile) -> Iterator[StoredPlan]:
    for number, plan in enumerate(map(Plan.from_json, json.loads(archive.read("plans.json")))):
        count = 0 if plan.reason else len(plan.slices)
        yield StoredPlan(plan, [archive.read(f"{number}/{index}.onnx") for index in range(count)])


def _manifest(folder: Path) -> dict[str, Any]:
    match json.loads((folder / _MANIFEST).read_text()):
        case [check, str(body)] if check == _name(body):
            return dict(json.loads(body))
    raise ValueError("damaged manifest")


def _matches(folder: Path, digests: dict[str, str]) -> bool:
    return all(
        (folder / name).is_file() and digest(folder / name) == expected
        for name, expected in digests.items()
    )


def _newest_first(paths: Iterator[Path]) -> list[Path]:
    times = {}
    for path in paths:
        with suppress(OSError):
            times[path] = path.stat().st_mtime
    return sorted(times, key=times.__getitem__, reverse=True)
