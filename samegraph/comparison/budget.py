"""Parses `--error-budget`, and holds a comparison's outputs to it."""

import math
from typing import Literal

from samegraph.config.flag_values import listed
from samegraph.errors import UsageError
from samegraph.names import choose
from samegraph.results.comparison import BudgetCheck, Comparison

Budget = dict[str, float]
"""The limits, by the name of a field of `OutputChange`."""

_FIGURES = {"error": "relative_error", "cosine": "cosine", "top1": "top1_agreement", "kl": "kl"}
# For these figures the limit is a minimum, which cannot be above 1.
_AGREEMENTS = ("cosine", "top1_agreement")


def parse_budget(typed: str | None) -> Budget:
    """Parse limits such as `cosine=0.99,top1=99%`. A bare number limits the relative error."""
    if typed is None:
        return {}
    budget = {}
    for word in listed([typed]) or [""]:
        name, _, number = (part.strip() for part in word.rpartition("="))
        figure = _FIGURES[choose("figure of --error-budget", name or "error", _FIGURES)]
        try:
            limit = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            limit = math.nan
        # A bare 5 for the relative error is more likely 5% than 500%.
        highest = math.inf if figure == "kl" or (number.endswith("%") and not name) else 1
        if not 0 <= limit <= highest or limit == math.inf or figure in budget:
            examples = "error=5%, cosine=0.99, top1=99% or kl=0.01"
            raise UsageError(
                f"--error-budget takes each limit once, as in {examples}; not {word!r}"
            )
        budget[figure] = limit
    return budget


def check_budget(budget: Budget, comparison: Comparison) -> None:
    """Judge each output by each limit that applies to it. One that applies to none is a failure."""
    if budget and comparison.unmatched_outputs:
        names = ", ".join(comparison.unmatched_outputs)
        comparison.failures.append(f"--error-budget: the new model has no output like {names}.")
    for figure, limit in budget.items():
        checks = []
        for output, change in comparison.outputs.items():
            value = getattr(change, figure)
            # The relative error applies to every output, so without one the output is not finite.
            if value is None and change.relative_error is not None and figure != "cosine":
                continue
            ends = change.intervals.get(figure, [value])
            verdict = "exceeded" if value is None else _verdict(figure, ends, limit)
            checks.append(BudgetCheck(output=output, figure=figure, limit=limit, verdict=verdict))
        if not checks:
            comparison.failures.append(f"--error-budget: no output was compared by {figure}.")
        comparison.budget += checks


def _verdict(
    figure: str, ends: list[float], limit: float
) -> Literal["within", "exceeded", "undecided"]:
    are_within = [end >= limit if figure in _AGREEMENTS else end <= limit for end in ends]
    if all(are_within):
        return "within"
    return "undecided" if any(are_within) else "exceeded"
