"""Numbers as tables show them."""

import math
import re
from collections.abc import Sequence


def figure(number: float | None, unit: float = 1) -> str:
    """Three significant digits, or all those before the point. Nothing for what is absent."""
    if not number:
        return "" if number is None else "0"
    return f"{number / unit:,.{max(0, 2 - math.floor(math.log10(abs(number) / unit)))}f}"


def reach(value: float, interval: Sequence[float] | None) -> str:
    """The interval's longer side, rounded up, so that the table never claims more than is known."""
    if interval is None:
        return ""
    return f"±{math.ceil(100 * max(value - interval[0], interval[1] - value) / value)}%"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def flop_count(count: float) -> str:
    unit, prefix = next(
        (pair for pair in ((1e12, "T"), (1e9, "G"), (1e6, "M")) if count >= pair[0]), (1e3, "k")
    )
    return f"{figure(count, unit)} {prefix}FLOP"


def short_version(version: str | None) -> str:
    """A release's version without its build number."""
    return re.split(r"\+|-\d", version or "")[0]
