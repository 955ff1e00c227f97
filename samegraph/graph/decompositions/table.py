"""The registry of decompositions, by operator.

A decomposition builds an operator from simpler ones. It takes the node's inputs by position, as
`Tensor` objects, and its attributes by keyword.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decomposes(op: str) -> Callable[[Rule], Rule]:
    """Register the decorated function as the decomposition of `op`."""

    def add(rule: Rule) -> Rule:
        if DECOMPOSITIONS.setdefault(op, rule) is not rule:
            raise ValueError(f"{op} has two decompositions")
        return rule

    return add
