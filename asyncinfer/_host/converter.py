"""Checking a caller's inputs against the model, and turning them into what the worker takes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._pictures.picture import Copied
from .._transport import tensors
from .._transport.leases import release_with
from .._transport.memory import Arena
from .._vocabulary.errors import InputError
from .._vocabulary.messages import Block, Packed
from .._vocabulary.plan import Shape, TensorSpec
from .inputs import Inputs, Placed, copy_pictures, place


class Converter:
    """Converts the inputs of one model, less any that its stream's state supplies."""

    def __init__(self, specs: Collection[TensorSpec], arena: Arena) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._required = [spec.name for spec in specs if not spec.optional]
        self._arena = arena
        maps = [spec.name for spec in specs if spec.type.startswith("map") and len(specs) == 1]
        self._only_map = maps[0] if maps else None
        """If the model takes just one map, a dict without its name is that map."""
        self._accepted: dict[str, tuple[np.dtype[Any], Shape, str]] = {}
        """The last type and shape that each input passed with. Most jobs repeat them."""

    def finish(self, early: Inputs) -> Inputs:
        return early if early.feeds is not None else self.convert(early.kept, early.nbytes)

    def convert(self, inputs: Any, nbytes: int) -> Inputs:
        by_name = type(inputs) is dict or (
            type(inputs) is not np.ndarray and isinstance(inputs, Mapping)
        )
        if by_name and (self._only_map is None or self._only_map in inputs):
            names = [name for name in self._specs if name in inputs]
            is_all = len(names) == len(self._specs)
            if len(names) < len(inputs) or not (is_all or inputs.keys() >= set(self._required)):
                raise self._wrong_names(inputs)
        elif len(names := self._required or list(self._specs)) == 1:
            inputs = {names[0]: inputs}
        else:
            raise InputError(f"the model takes {self._listing()}; give a dict by input name")
        feeds, owners, placements = {}, {}, []
        for name in names:
            value, accepted = inputs[name], self._accepted.get(name)
            if not (
                accepted
                and type(value) is np.ndarray
                and value.dtype is accepted[0]
                and value.shape == accepted[1]
            ):
                copied = value if type(value) is Copied else copy_pictures(value, self._arena)
                if copied:
                    feeds[name], placed = copied.fitted_to(self._specs[name])
                    owners[name] = copied.owner
                    placements.append(placed)
                    continue
                value = self._convert(self._specs[name], value)
                if type(value) is Placed:
                    feeds[name], owners[name] = value
                    continue
                if type(value) is not np.ndarray or value.dtype.kind == "O":
                    feeds[name] = packed = tensors.pack(value, self._arena)
                    if type(packed.data) is Block:
                        owners[name] = self._arena.bytes_of(packed.data)
                        release_with(owners[name], self._arena.free, packed.data)
                    continue
                accepted = self._accepted[name] = value.dtype, value.shape, value.dtype.str
            if value.nbytes <= tensors.INLINE_BYTES:
                feeds[name] = Packed(accepted[2], accepted[1], value.tobytes())
            else:
                feeds[name], owners[name] = place(value.dtype, value.shape, self._arena)
                owners[name][...] = value
        return Inputs(nbytes, feeds, owners, placements)

    def _convert(self, spec: TensorSpec, value: Any) -> Any:
        kind = spec.type.removeprefix("optional(")
        if value is None and spec.optional:
            return None
        if kind.startswith("seq(tensor"):
            if type(value) is Placed or not isinstance(value, list | tuple):
                given = (
                    "one array"
                    if hasattr(value, "shape") or type(value) is Placed
                    else type(value).__name__
                )
                raise InputError(f"input {spec} takes a list of arrays, not {given}")
            return [np.asarray(_typed(spec, item), order="C") for item in value]
        if not kind.startswith("tensor"):
            return _plain(spec, value)
        if type(value) is Placed:
            dtype = np.dtype(value.packed.dtype)
            if dtype.name == spec.dtype and dtype.isnative:
                _check_shape(spec, value.packed.shape)
                return value
            value = value.owner
        array = _typed(spec, value)
        _check_shape(spec, array.shape)
        return array

    def _wrong_names(self, inputs: Mapping[Any, Any]) -> InputError:
        unknown = [name for name in inputs if name not in self._specs]
        missing = [name for name in self._required if name not in inputs]
        problems = [f"unknown input {name!r}" for name in unknown]
        problems += [f"missing input {name!r}" for name in missing]
        given = f"given {list(inputs)}, but the model takes {self._listing()}"
        return InputError(f"{', '.join(problems)}: {given}")

    def _listing(self) -> str:
        shown = self._required or self._specs
        return ", ".join(str(self._specs[name]) for name in shown) or "no inputs"


def _plain(spec: TensorSpec, value: Any) -> Any:
    """A map, or a sequence of them, as built-in values, which are sure to reach the worker."""
    value = value.owner if type(value) is Placed else value
    if isinstance(value, Mapping):
        return {_plain(spec, key): _plain(spec, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(spec, item) for item in value]
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if type(value) not in (int, float, str):
        raise InputError(f"input {spec} cannot hold a {type(value).__name__}")
    return value


def _typed(spec: TensorSpec, value: Any) -> NDArray[Any]:
    """Cast to the model's type, unless that would change what the numbers mean."""
    try:
        array, wanted = np.asarray(value), np.dtype(spec.dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"input {spec} cannot be made from {type(value).__name__}: {error}"
        ) from None
    if array.dtype == wanted and wanted.kind != "U":
        return array

    def refusal(why: str) -> InputError:
        given = array.dtype.name if array.dtype.kind != "O" else type(value).__name__
        return InputError(
            f"input {spec.name!r} is {given}, but the model takes {spec.dtype}; {why}"
        )

    if wanted.kind == "U":
        try:
            texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        except UnicodeDecodeError:
            raise refusal("its bytes are not UTF-8") from None
        if not all(isinstance(text, str) for text in texts):
            raise refusal("give it strings")
        return np.array([str(text) for text in texts], object).reshape(array.shape)
    if not array.size:
        return array.astype(wanted)
    if array.dtype.kind not in "biuf":
        raise refusal("give it real numbers")
    if array.dtype.kind == "f" and wanted.kind in "biu":
        raise refusal("round the numbers as you mean to, then cast them")
    if isinstance(value, memoryview | bytearray) and array.itemsize == 1 and wanted.kind == "f":
        raise refusal("say what its bytes are, with np.frombuffer(buffer, dtype)")
    if array.dtype.kind in "iu" and array.itemsize <= 2 and wanted.kind == "f":
        raise refusal(
            "pixels and samples usually need scaling, so convert them as the model was trained, "
            f"for example with array.astype(np.{spec.dtype}) / {np.iinfo(array.dtype).max}, "
            "or pass asyncinfer.Picture(array, fit=..., scale=...)"
        )
    try:
        with np.errstate(over="raise", invalid="ignore", under="ignore"):
            result = array.astype(wanted)
    except FloatingPointError:
        raise refusal("some values overflow it") from None
    if array.dtype.kind in "iu" and not np.array_equal(result, array):
        raise refusal(f"values from {array.min()} to {array.max()} do not all fit it")
    return result


def _check_shape(spec: TensorSpec, shape: Shape) -> None:
    def fits(sizes: Shape) -> bool:
        return len(sizes) == len(wanted) and all(
            size == fixed for size, fixed in zip(sizes, wanted, strict=True) if type(fixed) is int
        )

    wanted = spec.shape or ()
    if not wanted or fits(shape):  # ORT takes any shape for one declared as [].
        return
    hint = ""
    if shape == (0,):
        hint = "; an empty list is no batch"
    elif fits((1, *shape)):
        hint = "; it lacks the batch axis, so try array[None]"
    elif len(shape) == 4 and fits((shape[0], shape[3], *shape[1:3])):
        hint = "; it looks channels-last, so try array.transpose(0, 3, 1, 2)"
    elif len(shape) == 3 and fits((1, shape[2], *shape[:2])):
        hint = "; it looks like one channels-last image, so try array.transpose(2, 0, 1)[None]"
    raise InputError(f"input {spec.name!r} has shape {shape}, but the model takes {wanted}{hint}")
