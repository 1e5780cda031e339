"""Cutting a graph into slices, which are runs of nodes that execute without interruption.

Each slice should take a little less than `slice_ms`, going by the survey (the measured cost of each
node). Among the cuts that achieve this, the best has the fewest live bytes: the size of the tensors
that are already computed and still needed.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from .._vocabulary.plan import Piece, Slice
from .dataflow import trace
from .graph import ALIASES, Graph, last_reads
from .survey import Survey, produced_by

_FULL_ENOUGH = 0.7
"""Once a slice has this share of `slice_ms`, the fewest live bytes decide where it ends."""
_NEGLIGIBLE = 0.1
"""Work of up to this share of `slice_ms` is not worth a slice of its own."""


def choose_cuts(
    costs_ms: Sequence[float], live_bytes: Sequence[int], legal: Sequence[bool], slice_ms: float
) -> list[int]:
    """Return the node indices at which slices begin, followed by the number of nodes.

    `live_bytes[i]` and `legal[i]` describe the cut just before node i. A `slice_ms` of 0 cuts at
    every legal place. The running time is linear in the number of nodes.
    """
    count, spent = len(costs_ms), [0.0, *accumulate(costs_ms)]
    if slice_ms == 0:
        return [0, *(index for index in range(1, count) if legal[index]), count]
    cuts = [0]
    while spent[count] - spent[start := cuts[-1]] > slice_ms * (1 + _NEGLIGIBLE):
        fitting: list[int] = []
        end = start + 1
        while end < count and not (fitting and spent[end] - spent[start] > slice_ms):
            if legal[end] and spent[end] - spent[start] > slice_ms * _NEGLIGIBLE:
                fitting.append(end)
            end += 1
        if not fitting:
            break
        full = [i for i in fitting if spent[i] - spent[start] >= slice_ms * _FULL_ENOUGH]
        best = min(reversed(full or fitting[-1:]), key=live_bytes.__getitem__)
        if spent[count] - spent[best] <= slice_ms * _NEGLIGIBLE:
            break
        cuts.append(best)
    return [*cuts, count]


def cut(
    graph: Graph,
    survey: Survey,
    slice_ms: float,
    most: int,
    pieces: Sequence[Piece],
    *,
    on_gpu: bool,
) -> tuple[list[Slice], list[bytes]]:
    """Return the slices, with their costs from the survey, and the serialised model of each.

    If there would be more than `most` slices, they are made longer than `slice_ms`.
    """
    legal = _legal_cuts(graph, anywhere=slice_ms == 0, on_gpu=on_gpu)
    live_bytes = _live_bytes(graph, survey, pieces)
    while len(cuts := choose_cuts(survey.costs_ms, live_bytes, legal, slice_ms)) > most + 1:
        slice_ms = max(slice_ms * (1 + _NEGLIGIBLE), sum(survey.costs_ms) / most)
    return slices_between(graph, survey, cuts, pieces)


def _legal_cuts(graph: Graph, *, anywhere: bool, on_gpu: bool) -> list[bool]:
    """Say where the graph may be cut. Item i is the cut before node i, and i + 1 the one after.

    Unless `anywhere` is set, no cut follows an alias such as Reshape, which would have to copy.
    """
    nodes, outputs = graph.nodes, set(graph.outputs)
    copies = [node.op_type in ALIASES and node.output[0] not in outputs for node in nodes]
    legal = [True, *(anywhere or not would_copy for would_copy in copies)]
    if on_gpu:
        # ORT keeps arithmetic on shapes on the CPU only if the session includes both ends of that
        # arithmetic, so do not cut through it.
        from_data = trace(graph).from_data
        for index, node in enumerate(nodes):
            if from_data.isdisjoint(node.output):
                legal[index] &= node.op_type in ("Shape", "Size")
                legal[index + 1] = False
            if graph.copied.intersection(node.output):
                legal[index + 1] = False
    return legal


def slices_between(
    graph: Graph, survey: Survey, cuts: Sequence[int], pieces: Sequence[Piece]
) -> tuple[list[Slice], list[bytes]]:
    """Return the slice between each two neighbouring cuts, and the serialised model of each."""
    nodes, live_bytes = graph.nodes, _live_bytes(graph, survey, pieces)
    placed = {piece.name: piece for piece in pieces}
    kept = set(graph.outputs).difference(placed)
    groups = [nodes[start:end] for start, end in pairwise(cuts)]
    last = last_reads(groups)
    dying: list[list[str]] = [[] for _ in groups]
    for name, index in last.items():
        if name not in kept and name not in graph.constants and name not in graph.inputs:
            dying[index].append(name)
    computed = set(produced_by(nodes))
    slices, models = [], []
    for index, (group, (start, end)) in enumerate(zip(groups, pairwise(cuts), strict=True)):
        made = produced_by(group)
        outputs = [n for n in made if last.get(n, 0) > index or n in kept or n in placed]
        if end == len(nodes):  # Inputs and constants may be outputs too.
            outputs += [name for name in graph.outputs if name not in computed]
        frees = set(dying[index]).difference(made)
        frees.update(name for name in made if name in placed and last.get(name, 0) <= index)
        shares: Counter[str] = Counter()
        for node, cost_ms in zip(group, survey.costs_ms[start:end], strict=True):
            shares[node.op_type] += round(cost_ms * 1e6)
        slices.append(
            Slice(
                cost_ms=sum(survey.costs_ms[start:end]),
                nodes=len(group),
                operators=tuple(name for name, _ in shares.most_common(3)),
                cut_bytes=live_bytes[end],
                frees=tuple(sorted(frees)),
                pieces=tuple(placed[name] for name in made if name in placed),
            )
        )
        models.append(graph.extract(group, outputs, survey.types))
    return slices, models


def _live_bytes(graph: Graph, survey: Survey, pieces: Sequence[Piece]) -> list[int]:
    """Return the live bytes at each cut. Item i is for the cut just before node i."""
    count, kept = len(graph.nodes), set(graph.outputs).difference(piece.name for piece in pieces)
    last = last_reads([node] for node in graph.nodes)
    changes = [0] * (count + 2)
    for index, node in enumerate(graph.nodes):
        for name in node.output:
            end = count if name in kept else last.get(name, index)
            changes[index + 1] += survey.nbytes.get(name, 0)
            changes[end + 1] -= survey.nbytes.get(name, 0)
    return list(accumulate(changes))
