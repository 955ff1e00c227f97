"""Formats numbers for tables."""

import math
import re
from collections.abc import Sequence


def figure(number: float | None, unit: float = 1) -> str:
    """Format to three significant digits, or to all those before the point. None is empty."""
    if not number:
        return "" if number is None else "0"
    return f"{number / unit:,.{max(0, 2 - math.floor(math.log10(abs(number) / unit)))}f}"


def plus_minus(value: float, interval: Sequence[float] | None) -> str:
    """Format an interval as ±N%: its longer side, rounded up so as not to overstate precision."""
    if interval is None:
        return ""
    return f"±{math.ceil(100 * max(value - interval[0], interval[1] - value) / value)}%"


def percent(share: float | None) -> str:
    """Format a fraction as a whole percentage. None is empty."""
    return "" if share is None else f"{share:.0%}"


def flop_count(count: float) -> str:
    """Format a number of FLOPs with an SI prefix."""
    for unit, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if count >= unit:
            return f"{figure(count, unit)} {prefix}FLOP"
    return f"{figure(count, 1e3)} kFLOP"


def short_version(version: str | None) -> str:
    """A release's version without its build number."""
    return re.split(r"\+|-\d", version or "")[0]
