"""The cache of optimised models and their plans, on disk. Everything in it can be rebuilt.

An entry is the folder for one model, named after a hash of the content that it was made from. It is
built in a staging folder and published by renaming, so nobody sees it half written. The model's
files never change afterwards, because sessions memory-map the weights. Plans are added to the entry
as zip files. Nothing here is pickled.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from .._vocabulary.decoder import Decoder
from .._vocabulary.errors import ModelError
from .._vocabulary.limits import MAX_PLANS
from .._vocabulary.messages import Configure, Load
from .._vocabulary.plan import Plan, Signature, bucket_of
from .space import Space, location, newest_first

_MANIFEST = "entry.json"


@dataclass(frozen=True)
class Entry:
    """One model's folder in the cache, and what was learnt while optimising the model."""

    folder: Path
    graph: str
    """The name of the model's file within `folder`."""
    signature: Signature
    reason: str | None
    """Why the model cannot be cut, or None. With a reason, `graph` is the unoptimised model."""
    is_random: bool
    seeded: bool
    """Whether a random operator has a seed. Its sequence of numbers belongs to one session."""
    has_steady_outputs: bool
    """Whether the output shapes are known to depend only on input shapes, and not on values."""
    decoder: Decoder | str
    """How the model generates tokens, or a message that says why it cannot."""
    token: str
    """A random id, which tells this entry from one built later under the same folder name."""

    def exists(self) -> bool:
        return (self.folder / self.token).exists()


class StoredPlan(NamedTuple):
    plan: Plan
    graphs: list[bytes]
    """The serialised ONNX model of each slice. The list is empty if the model runs whole."""


def digest(path: Path) -> str:
    state, buffer = xxhash.xxh3_128(), bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            state.update(memoryview(buffer)[:size])
    return state.hexdigest()


def read_file(path: str, label: str, read: Callable[[Path], Any]) -> Any:
    """Read one of the user's files, or say why that cannot be done."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ModelError(f"{label} is not a file; give the path of the file itself")
        return read(Path(path))
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from None


def may_hold(config: Configure, load: Load) -> bool:
    """Guess quickly, without opening a device, whether the cache has the model.

    The guess uses only the file's size, with which an entry's name begins. If it is False, the
    worker starts the planner process early.
    """
    with suppress(OSError, ValueError):
        size = os.path.getsize(load.path)
        return bool(load.folder or any(location(config.cache_dir).glob(f"{size}-*")))
    return True


class Cache:
    def __init__(self, config: Configure, hardware: str) -> None:
        self.space, self._hardware = Space(config), hardware
        self._cutting = config.threads, config.most_slices

    def name(self, load: Load, content: bytes, sources: dict[str, str]) -> str:
        """Return the name of the entry for a model.

        `content` is the model's file, and `sources` has the digest of each external weights file.
        """
        key = self._key(load, len(content), xxhash.xxh3_128_hexdigest(content))
        return f"{key}-{_name(sorted(sources.items()))}"

    def find(self, load: Load) -> Entry | None:
        """Return an undamaged entry for the model, or None.

        If the model has been loaded before, `load.folder` names the only entry that will do.
        Otherwise the entry must match what the model's files hold now.
        """
        if load.folder:
            pattern, home = Path(load.folder).name, None
            # Operator libraries are not copied into the cache, so they must be unchanged.
            if _libraries(load) not in pattern:
                return None
        else:
            facts = read_file(load.path, load.label, lambda p: (p.stat().st_size, digest(p)))
            pattern, home = f"{self._key(load, *facts)}-*", Path(load.path).parent
        for root in self.space.existing_roots():
            for folder in root.glob(pattern):
                if entry := self._open_if_intact(folder, home):
                    return entry
        return None

    def open(self, folder: Path) -> Entry:
        fields = _manifest(folder)["entry"]
        signature = Signature.from_data(fields["signature"])
        decoder = msgspec.convert(fields["decoder"], Decoder | str)
        return Entry(**fields | {"folder": folder, "signature": signature, "decoder": decoder})

    def publish(self, draft: Entry, name: str, sources: dict[str, str], *, lasting: bool) -> Path:
        """Move a staged entry into place, and return its folder.

        If another program published the same entry first, that entry is kept. Unless `lasting` is
        set, the entry goes to the runtime's scratch folder instead of the user's cache.
        """
        staged = draft.folder
        (staged / draft.token).touch()
        files = _digests(staged, [path for path in staged.rglob("*") if path.is_file()])
        fields = asdict(draft) | {"folder": None}
        body = json.dumps({"entry": fields, "files": files, "sources": sources})
        (staged / _MANIFEST).write_text(json.dumps([_name(body), body]))
        *others, last = (r for r in self.space.roots() if lasting or r == self.space.scratch)
        for root in others:
            with suppress(OSError):
                self.space.admit(staged, root / name)
                return root / name
        self.space.admit(staged, last / name)
        return last / name

    def add(self, entry: Entry, name: str, nbytes: int, write: Callable[[Path], None]) -> None:
        """Call `write` to make a file or folder, and move that into the entry as `name`.

        `nbytes` is the size of the weights to be written, which decides where there is room.
        """
        failure = OSError("there is no folder to write to")
        for root in self.space.places_to_build(nbytes, entry.folder):
            try:
                with self.space.staging(root) as staged:
                    write(staged / name)
                    self.space.admit(staged / name, entry.folder / name)
                return
            except OSError as error:
                failure = error
        raise failure

    def store_plans(self, entry: Entry, plans: list[StoredPlan], weights: list[Path]) -> None:
        """Store the plans for one bucket (a range of similar input shapes), replacing earlier ones.

        `weights` lists the extra weight files that the plans need. A failure to write is ignored,
        because the plans can be used without being cached.
        """

        def write(path: Path) -> None:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("plans.json", json.dumps([plan.to_json() for plan, _ in plans]))
                archive.writestr("weights.json", json.dumps(_digests(entry.folder, weights)))
                for number, (_, graphs) in enumerate(plans):
                    for index, graph in enumerate(graphs):
                        archive.writestr(f"{number}/{index}.onnx", graph)

        first = plans[0].plan
        name = f"{self._prefix(entry, first.slice_ms)}-{_name(bucket_of(first.shapes))}.plan"
        with suppress(OSError):
            self.add(entry, name, 0, write)
            for old in newest_first(entry.folder.glob("*.plan"))[4 * MAX_PLANS :]:
                old.unlink()

    def plans(self, entry: Entry, slice_ms: float) -> list[list[StoredPlan]]:
        """Return the newest lists of plans stored for this `slice_ms`, from older to newer."""
        found = []
        paths = entry.folder.glob(f"{self._prefix(entry, slice_ms)}-*.plan")
        for path in reversed(newest_first(paths)[:MAX_PLANS]):
            # Whatever is wrong with a file, the cure is to plan again.
            with suppress(Exception), zipfile.ZipFile(path) as archive:
                if _matches(entry.folder, json.loads(archive.read("weights.json"))):
                    found.append(list(_read_plans(archive)))
        return found

    def _key(self, load: Load, size: int, content_digest: str) -> str:
        device = self._hardware, bool(load.mismatch)
        content = _name(content_digest, load.outputs, load.settings.options, device)
        return f"{size}-{content}-{_libraries(load)}"

    def _open_if_intact(self, folder: Path, home: Path | None) -> Entry | None:
        """Open the entry in `folder` if it is intact. A damaged entry is removed.

        `home` is the folder of the user's model. If it is given, the entry must also have been made
        from the external weights that are there now.
        """
        with suppress(OSError, ValueError):
            manifest = _manifest(folder)
            if home and not _matches(home, manifest["sources"]):
                return None
            if _matches(folder, manifest["files"]):
                with suppress(OSError):
                    os.utime(folder)
                return self.open(folder)
        self.space.remove(folder)
        return None

    def _prefix(self, entry: Entry, slice_ms: float) -> str:
        """Return the start of a plan file's name, a hash of the settings that affect cutting."""
        return _name(entry.token, float(slice_ms), self._cutting)


def _name(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _libraries(load: Load) -> str:
    """Return a hash of the content of the model's custom operator libraries."""
    paths = load.settings.libraries
    return _name("libraries", [read_file(p, f"the operator library '{p}'", digest) for p in paths])


def _read_plans(archive: zipfile.ZipFile) -> Iterator[StoredPlan]:
    for number, plan in enumerate(map(Plan.from_json, json.loads(archive.read("plans.json")))):
        count = len(plan.slices) if plan.is_cut else 0
        yield StoredPlan(plan, [archive.read(f"{number}/{index}.onnx") for index in range(count)])


def _manifest(folder: Path) -> dict[str, Any]:
    match json.loads((folder / _MANIFEST).read_text()):
        case [check, str(body)] if check == _name(body):
            return dict(json.loads(body))
    raise ValueError("damaged manifest")


def _digests(folder: Path, paths: list[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): digest(path) for path in paths}


def _matches(folder: Path, digests: dict[str, str]) -> bool:
    return all(
        (folder / name).is_file() and digest(folder / name) == expected
        for name, expected in digests.items()
    )
