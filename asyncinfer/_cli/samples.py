"""The samples for `asyncinfer quantize`: an .npz file, or a folder of images."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .. import InputError, Picture, TensorSpec, UsageError
from .._host.values.converter import Converter
from .._host.values.inputs import size_of
from .._quantizing.search import LEAST_SAMPLES
from .._transport.memory import Arena
from .loading import console, read_arrays

Sample = dict[str, Any]

PICTURE_OPTIONS = "fit", "align", "scale", "mean", "std", "pad", "channels", "size", "layout"
_NO_PICTURES = "BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"
"""Pillow recognises these, but cannot decode them alone."""
_SYSTEM_FOLDERS = frozenset({
    "__macosx", "@eadir", "@recycle", "@recently-snapshot", "#recycle", "#snapshot",
    "$recycle.bin", "system volume information", "lost+found",
})  # fmt: skip
"""Where systems and file servers keep thumbnails and old copies, under names without a dot."""


def read_samples(arguments: Namespace, specs: tuple[TensorSpec, ...]) -> list[Sample]:
    """Read the samples, checked and converted as a job's inputs are. Duplicates are dropped."""
    path: Path = arguments.inputs
    options = {name: v for name in PICTURE_OPTIONS if (v := getattr(arguments, name)) is not None}
    if options and path.is_file():
        raise UsageError(
            f"--{next(iter(options))} is for a folder of images, and '{path}' is a file"
        )
    given: Iterable[tuple[str, Any]]
    if path.is_dir():
        if len(required := [str(spec) for spec in specs if not spec.optional]) > 1:
            raise UsageError(f"images cannot fill all of {', '.join(required)}; give an .npz file")
        given = _pictures(path, options)
        singles = {spec.name for spec in specs if not spec.optional and len(spec.shape or ()) > 3}
    else:
        arrays = _arrays(path, specs)
        given = (
            (f"sample {number} of '{path}'", dict(zip(arrays, row, strict=True)))
            for number, row in enumerate(zip(*arrays.values(), strict=True), 1)
        )
        singles = {name for name, array in arrays.items() if array.shape[1:2] == (1,)}

    # These inputs are given one sample at a time, but the model may take only whole batches.
    batches = {spec.name: spec.shape[0] for spec in specs if spec.name in singles and spec.shape}
    batch = max((size for size in batches.values() if isinstance(size, int)), default=1)
    joined = {name for name, size in batches.items() if size == batch or not isinstance(size, int)}
    if batch > 1:
        specs = tuple(_for_one(spec) if spec.name in joined else spec for spec in specs)
    samples = _converted(given, specs)
    if len(samples) < LEAST_SAMPLES:
        raise InputError(
            f"'{path}' has {len(samples)} different samples, but calibrating on half and measuring "
            f"on the rest takes at least {LEAST_SAMPLES}; 32 or more is better"
        )
    return _in_batches(samples, joined, batch) if batch > 1 else samples


def sample_files(path: Path) -> Iterator[Path]:
    """Yield `path` and, if it is a folder, every image under it."""
    yield path
    if path.is_dir():
        yield from filter(_is_picture, _files(path, set(), []))


def _converted(given: Iterable[tuple[str, Any]], specs: tuple[TensorSpec, ...]) -> list[Sample]:
    converter, samples = Converter(specs, Arena()), {}
    for label, inputs in given:
        try:
            values = converter.convert(inputs, size_of(inputs)).values()
        except InputError as error:
            cause = str(error).replace("size=(width, height)", "--size WIDTHxHEIGHT")
            raise InputError(f"{label} does not fit: {cause}") from None
        feeds = {name: np.array(value) for name, value in values.items()}
        if not all(np.isfinite(v).all() for v in feeds.values() if v.dtype.kind == "f"):
            raise InputError(f"{label} has numbers that are not finite")
        samples[hash(tuple(value.tobytes() for value in feeds.values()))] = feeds
    return list(samples.values())


def _for_one(spec: TensorSpec) -> TensorSpec:
    """Return `spec` with a batch size of 1."""
    assert spec.shape
    return replace(spec, shape=(1, *spec.shape[1:]))


def _in_batches(samples: list[Sample], joined: set[str], size: int) -> list[Sample]:
    """Join neighbours along the first axis of the inputs in `joined`.

    No sample is in two batches, since one of them might calibrate and the other measure. So a
    batch that is short repeats its own samples.
    """
    count, batches = max(LEAST_SAMPLES, math.ceil(len(samples) / size)), []
    console.print(
        f"The model takes batches of {size}, so the {len(samples)} samples make {count} batches. "
        "From here on, each batch counts as one sample."
    )
    for indices in np.array_split(range(len(samples)), count):
        members = [samples[index] for index in np.resize(indices, size)]
        arrays = {name: np.concatenate([member[name] for member in members]) for name in joined}
        batches.append(members[0] | arrays)
    return batches


def _arrays(path: Path, specs: tuple[TensorSpec, ...]) -> dict[str, Any]:
    """An array for each input, whose first axis runs over the samples."""
    arrays, ranks = read_arrays(path), {spec.name: len(spec.shape or ()) for spec in specs}
    required = [spec.name for spec in specs if not spec.optional]
    if list(arrays) == ["arr_0"] and len(required) == 1:
        arrays = {required[0]: arrays["arr_0"]}
    if not set(required) <= set(arrays):
        raise InputError(f"'{path}' has the arrays {list(arrays)}, but the model takes {required}")
    if unused := [name for name in arrays if name not in ranks]:
        console.print(f"Leaving out {unused}, which the model does not take.")
        arrays = {name: array for name, array in arrays.items() if name in ranks}
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"the first axis runs over samples, but its lengths differ: {counts}")
    # An array of the input's own rank uses the batch axis for its samples, so give each sample a
    # batch axis of length 1.
    return {n: a[:, None] if a.ndim == ranks[n] else a for n, a in arrays.items() if a.ndim}


def _pictures(folder: Path, options: dict[str, Any]) -> Iterator[tuple[str, Picture]]:
    """Each picture's file stays open until the next one is asked for."""
    if not {"fit", "scale"} <= options.keys():
        raise UsageError("images need --fit and --scale, as in --fit letterbox --scale 1/255")
    notes: list[str] = []
    paths = list(_files(folder, set(), notes))
    if others := Counter(path.suffix or path.name for path in paths if not _is_picture(path)):
        counts = ", ".join(f"{count} {end}" for end, count in others.most_common(8))
        notes.append(f"Leaving out files that Pillow does not read as images: {counts}.")
    for note in notes:
        console.print(note)
    for path in filter(_is_picture, paths):
        try:
            with Image.open(path) as image:
                image.load()  # Damage must show here, where the file can still be left out.
                yield f"'{path}'", Picture(image, **options)
        # Pillow raises all of these for damaged files. Picture's InputError is a ValueError.
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            console.print(f"Leaving out '{path}', which cannot be read: {error}")


def _is_picture(path: Path) -> bool:
    kind = Image.registered_extensions().get(path.suffix.lower())
    return kind in Image.OPEN and kind not in _NO_PICTURES


def _files(folder: Path, seen: set[Path], notes: list[str]) -> Iterator[Path]:
    """Yield the visible files under `folder`, and add a note for each folder that is left out.

    Symbolic links are followed, and `seen` keeps them from leading in a circle.
    """
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        is_hidden = path.name.startswith(".") or path.name.lower() in _SYSTEM_FOLDERS
        try:
            if not path.is_dir():
                if not is_hidden and path.is_file():
                    yield path
            elif is_hidden:
                notes.append(f"Leaving out the hidden folder '{path}'.")
            elif path.resolve() not in seen:
                yield from _files(path, seen, notes)
        except OSError as error:
            notes.append(f"Leaving out '{path}', which cannot be read: {error}")
