"""The samples for `asyncinfer quantize`: an .npz file, or a folder of images."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .. import InputError, Picture, TensorSpec, UsageError
from .._host.converter import Converter
from .._host.inputs import size_of
from .._quantizing.search import LEAST_SAMPLES
from .._transport.memory import Arena
from .loading import console, read_arrays

PICTURE_OPTIONS = "fit", "scale", "mean", "std", "pad", "channels", "size", "layout"
_NO_PICTURES = "BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"
"""Pillow recognises these, but cannot decode them alone."""


def read_samples(arguments: Namespace, specs: tuple[TensorSpec, ...]) -> list[dict[str, Any]]:
    """Each is checked and converted as a job's inputs are. Repeats count once."""
    path: Path = arguments.inputs
    options = {name: v for name in PICTURE_OPTIONS if (v := getattr(arguments, name)) is not None}
    if options and path.is_file():
        raise UsageError(
            f"--{next(iter(options))} is for a folder of images, and '{path}' is a file"
        )
    if path.is_dir() and len(required := [str(s) for s in specs if not s.optional]) > 1:
        raise UsageError(f"images cannot fill all of {', '.join(required)}; give an .npz file")
    converter, samples = Converter(specs, Arena()), {}
    for label, given in _pictures(path, options) if path.is_dir() else _rows(path, specs):
        try:
            values = converter.convert(given, size_of(given)).values()
        except InputError as error:
            cause = str(error).replace("size=(width, height)", "--size WIDTHxHEIGHT")
            raise InputError(f"{label} does not fit: {cause}") from None
        feeds = {name: np.array(value) for name, value in values.items()}
        if not all(np.isfinite(v).all() for v in feeds.values() if v.dtype.kind == "f"):
            raise InputError(f"{label} has numbers that are not finite")
        samples[hash(tuple(value.tobytes() for value in feeds.values()))] = feeds
    if len(samples) < LEAST_SAMPLES:
        raise InputError(
            f"'{path}' has {len(samples)} different samples, but calibrating on half and measuring "
            f"on the rest takes at least {LEAST_SAMPLES}; 32 or more is better"
        )
    return list(samples.values())


def sample_files(path: Path) -> Iterator[Path]:
    yield path
    if path.is_dir():
        yield from filter(_is_picture, _files(path, set()))


def _rows(path: Path, specs: tuple[TensorSpec, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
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
    # Samples that were joined along the batch axis are batches of one.
    arrays = {n: a[:, None] if a.ndim == ranks[n] > 0 else a for n, a in arrays.items()}
    for index in range(min(counts.values(), default=0)):
        yield f"sample {index + 1} of '{path}'", {name: a[index] for name, a in arrays.items()}


def _pictures(folder: Path, options: dict[str, Any]) -> Iterator[tuple[str, Picture]]:
    if not {"fit", "scale"} <= options.keys():
        raise UsageError("images need --fit and --scale, as in --fit letterbox --scale 1/255")
    paths = list(_files(folder, set()))
    if others := Counter(path.suffix or path.name for path in paths if not _is_picture(path)):
        counts = ", ".join(f"{count} {end}" for end, count in others.most_common(8))
        console.print(f"Leaving out files that Pillow does not read as images: {counts}.")
    for path in filter(_is_picture, paths):
        try:
            with Image.open(path) as image:
                picture = Picture(ImageOps.exif_transpose(image), **options)
        except (OSError, InputError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read '{path}': {error}") from None
        yield f"'{path}'", picture


def _is_picture(path: Path) -> bool:
    kind = Image.registered_extensions().get(path.suffix.lower())
    return kind in Image.OPEN and kind not in _NO_PICTURES


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links too, which may lead in a circle."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith("."):
            yield path
        elif path.is_dir() and path.resolve() not in seen:
            yield from _files(path, seen)
