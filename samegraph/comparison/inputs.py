"""Gives two models the same inputs."""

from collections.abc import Iterable

import numpy as np

from samegraph.graph.model import Arrays, Graph
from samegraph.graph.shapes import format_shape

# Exports of one text model differ in whether they have this input. Without it, it is all zeros.
_OPTIONAL = "token_type_ids"


def paired_names(old: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Map the old model's names to the new model's.

    Equal names are paired. The rest are paired in order, if both models have equally many.
    """
    old, new = list(old), list(new)
    pairs = {name: name for name in old if name in new}
    rest = [[name for name in names if name not in pairs] for names in (old, new)]
    if len(rest[0]) == len(rest[1]):
        pairs.update(zip(*rest, strict=True))
    return pairs


def _needed_inputs(graph: Graph, other: Graph) -> list[str]:
    """A model's inputs, without an optional one that the other model lacks."""
    is_extra = len(graph.model_inputs) > len(other.model_inputs) and _OPTIONAL not in other.inputs
    return [name for name in graph.model_inputs if not (is_extra and name == _OPTIONAL)]


def input_mismatch(old: Graph, new: Graph) -> str | None:
    """Say how two models' inputs differ, if they cannot be given the same values."""
    old_names, new_names = _needed_inputs(old, new), _needed_inputs(new, old)
    pairs = paired_names(old_names, new_names)
    kinds = [(old.types[before], new.types[after]) for before, after in pairs.items()]
    are_alike = all(a.shape == b.shape and a.is_float == b.is_float for a, b in kinds)
    if are_alike and len(old_names) == len(pairs) == len(new_names):
        return None
    return f"the old model takes {_described(old)}, and the new one {_described(new)}"


def _described(graph: Graph) -> str:
    kinds = {name: graph.types[name] for name in graph.model_inputs}
    return ", ".join(f"{name} ({x.dtype} {format_shape(x.shape)})" for name, x in kinds.items())


def shared_inputs(batch: Arrays, old: Graph, new: Graph) -> tuple[Arrays, Arrays]:
    """Turn the old model's batch into equal batches for both, each under its own names and types.

    The models must have no `input_mismatch`.
    """
    for_old, for_new = {}, {}
    for before, after in paired_names(old.model_inputs, new.model_inputs).items():
        values = batch[before]
        # Keep indices, such as token ids, within a table that has shrunk.
        if (count := new.ranges.get(after)) and values.max(initial=0) >= count:
            values = np.asarray(values % count)
        for_old[before] = values
        for_new[after] = values.astype(new.types[after].dtype)
    for graph, arrays in ((old, for_old), (new, for_new)):
        if _OPTIONAL in graph.model_inputs and _OPTIONAL not in arrays:
            arrays[_OPTIONAL] = np.zeros(graph.types[_OPTIONAL].shape, graph.types[_OPTIONAL].dtype)
    return for_old, for_new
