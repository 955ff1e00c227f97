"""Extra cases for a program whose own results would not show a fault in it.

Its outputs may hardly depend on its inputs, or its depth may magnify rounding errors. A *case*
holds a graph, its inputs, the expected results and their error bounds.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samegraph.graph.model import Arrays
from samegraph.parity.distance import relative_error
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.perturbation import perturbable, perturbed
from samegraph.parity.reference.evaluation import Reference, is_comparable
from samegraph.parity.reference.groups import Group, Groups
from samegraph.parity.reference.without_graph import case_from_file
from samegraph.parity.reference_data import Case

MIN_SIGNAL = 10
"""Outputs depend on the inputs if another batch moves them by this many times their bound."""
# For `is_noisy`: the widest useful bound, and the fraction of the gradients (or of the running
# statistics) whose bounds may be wider.
_WIDEST_USEFUL_BOUND, _MAX_WIDE_SHARE = 0.1, 0.1
# The factors for the inputs, in the order in which `rescaled` tries them.
_SCALES = (2.0**4, 2.0**8, 2.0**12, 2.0**16, 2.0**24, 2.0**32, 2.0**-4, 2.0**-8)
# `rescaled` considers a factor only if another batch moves an output by this relative amount.
_CLEAR_SIGNAL = 0.02
# In nodes: the length at which a segment is no longer split, and the overlap of its two halves.
_SHORTEST_SEGMENT, _OVERLAP = 5, 4


def is_noisy(case: Case) -> bool:
    """Whether the bound is too wide to be useful, for an output or more than a few gradients."""
    for kind, bounds in case.bounds.items():
        wide = sum(bound > _WIDEST_USEFUL_BOUND for bound in bounds.values())
        if wide > (0 if kind == OUTPUT else _MAX_WIDE_SHARE * len(bounds)):
            return True
    return False


def has_signal(reference: Reference, case: Case, other: Arrays) -> bool:
    """Whether the outputs depend on the inputs: `other` inputs move one far beyond its bound.

    Always true in training, where the first layers' gradients depend on the inputs even if the
    outputs do not.
    """
    if case.graph.training:
        return True
    moved = outputs_of(reference.float32_builder.build(case.graph), other)
    exponents = case.exponents[OUTPUT]
    return any(
        relative_error(moved[name], right, case.floors.get(name, 0), exponents.get(name))
        >= MIN_SIGNAL * case.bounds[OUTPUT][name]
        for name, right in case.expected[OUTPUT].items()
    )


def rescaled(reference: Reference, case: Case, other: Arrays) -> Case | None:
    """Multiply the inputs by powers of two until the outputs clearly depend on them.

    Returns the case at the first such scale, or None if no scale helps.
    """
    if not (names := perturbable(case.inputs)):
        return None
    executable = reference.float32_builder.build(case.graph)
    for scale in _SCALES:
        first, second = (
            batch | {name: np.asarray(batch[name] * np.float32(scale)) for name in names}
            for batch in (case.inputs, other)
        )
        own, moved = outputs_of(executable, first), outputs_of(executable, second)
        errors = [relative_error(moved[k], x, case.floors.get(k, 0)) for k, x in own.items()]
        if _CLEAR_SIGNAL <= max(errors) < np.inf:
            scaled = reference.program(case.graph, first, case.source)
            if is_comparable(scaled) and not is_noisy(scaled):
                return scaled if has_signal(reference, scaled, second) else None
    return None


def group_case(reference: Reference, group: Group) -> Case | None:
    """Make the case of a group of nodes. Returns None if its results are not finite."""
    graph = group.graph
    if graph.unsupported_reason and group.source:
        return case_from_file(graph, Path(str(group.source.file)), group.inputs, reference.seed)
    conditioned = reference.conditioned(graph, [group.inputs])
    case = reference.program(conditioned, group.inputs, group.source)
    return case if is_comparable(case) else None


def segments(reference: Reference, groups: Groups, names: list[str]) -> Iterator[Case]:
    """Split the nodes into overlapping halves, and yield a case for each half.

    A half is split again while its case is too insensitive to show a fault, unless it is already as
    short as `_SHORTEST_SEGMENT`.
    """
    if len(names) <= _SHORTEST_SEGMENT:
        return
    middle = len(names) // 2
    for half in (names[: middle + _OVERLAP // 2], names[middle - _OVERLAP // 2 :]):
        case = group_case(reference, groups.group(half))
        if case is None or case.graph.unsupported_reason:
            continue
        # A segment has no second batch, so make one by changing its inputs by about 50%.
        random = np.random.default_rng([reference.seed, 7])
        other = case.inputs | perturbed(perturbable(case.inputs), 0.5, random)
        is_sensitive = not is_noisy(case) and has_signal(reference, case, other)
        if is_sensitive or len(half) <= _SHORTEST_SEGMENT:
            yield case
        else:
            yield from segments(reference, groups, half)
