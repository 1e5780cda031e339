"""Checking a caller's inputs against the model, and turning them into what the worker takes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..._pictures.picture import Copied
from ..._transport import tensors
from ..._transport.leases import release_with
from ..._transport.memory import Arena
from ..._vocabulary.conforming import check_shape, typed
from ..._vocabulary.errors import InputError
from ..._vocabulary.messages import Block, Packed
from ..._vocabulary.plan import Shape, TensorSpec
from .holding import Claim, Claimant, claim_of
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
        """The type and shape last accepted for each input.

        Most jobs repeat them, and skip checks.
        """

    def finish(self, early: Inputs) -> Inputs:
        """Convert inputs that were copied before the model was read, unless that has been done."""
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
        feeds, owners, placements, claims = {}, {}, [], []
        for name in names:
            value, accepted = inputs[name], self._accepted.get(name)
            if not (
                accepted
                and type(value) is np.ndarray
                and value.dtype is accepted[0]
                and value.shape == accepted[1]
            ):
                if isinstance(value, Claim | Claimant):
                    claims.append(
                        value if isinstance(value, Claim) else claim_of(value, self._arena)
                    )
                    feeds[name] = claims[-1].packed
                    continue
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
        return Inputs(nbytes, feeds, owners, placements, claims)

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
            return [np.asarray(typed(spec, item), order="C") for item in value]
        if not kind.startswith("tensor"):
            return _plain(spec, value)
        if type(value) is Placed:
            dtype = np.dtype(value.packed.dtype)
            if dtype.name == spec.dtype and dtype.isnative:
                check_shape(spec, value.packed.shape)
                return value
            value = value.owner
        array = typed(spec, value)
        check_shape(spec, array.shape)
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
    """Convert a map, or a sequence of maps, to built-in types, which a message can always carry."""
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
