"""Searches a stored case for the smallest group of nodes that shows a fault."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from samegraph.errors import ModelFailure
from samegraph.models.reference_client import ReferenceClient
from samegraph.parity.reduction import smallest_failing


def smallest_group(
    reference: ReferenceClient, names: list[str], shows_fault: Callable[[Path], bool]
) -> tuple[list[str], Path] | None:
    """Return the group and the path of its case, or None if no group is found.

    `names` are the nodes that the reference's `open_groups` has listed. `shows_fault` takes the
    path of a group's case.
    """
    failing: dict[tuple[str, ...], Path] = {}

    def fails(group: list[str]) -> bool:
        with suppress(ModelFailure):  # these nodes make no model on their own
            path = reference.rpc().evaluate_group(group)
            if path and shows_fault(Path(path)):
                failing[tuple(group)] = Path(path)
        return tuple(group) in failing

    group = smallest_failing(names, fails)
    if group is None or not (tuple(group) in failing or fails(group)):
        return None
    return group, failing[tuple(group)]
