"""Formats numbers for tables."""

import math
import re
from collections.abc import Callable, Sequence

# The most that ± may show, as a share of the value: for any interval, and for one whose longer side
# is at most twice its shorter side.
_MAX_LOPSIDED_SHARE, _MAX_SHARE = 0.25, 0.5


def figure(number: float | None, unit: float = 1) -> str:
    """Format to three significant digits, or to all those before the point. None is empty."""
    if not number:
        return "" if number is None else "0"
    return f"{number / unit:,.{max(0, 2 - math.floor(math.log10(abs(number) / unit)))}f}"


def fits_plus_minus(value: float, interval: Sequence[float]) -> bool:
    """Whether ±N% describes an interval fairly: it is neither very wide, nor wide and lopsided."""
    shorter, longer = sorted((value - interval[0], interval[1] - value))
    return longer <= value * (_MAX_SHARE if longer <= 2 * shorter else _MAX_LOPSIDED_SHARE)


def plus_minus(
    value: float, interval: Sequence[float] | None, format_end: Callable[[float], str] = figure
) -> str:
    """Format an interval as ±N%, or by its ends, as in `41.0-124`, if it is wide or lopsided.

    N is the longer side, rounded up so as not to overstate precision.
    """
    if interval is None:
        return ""
    if not fits_plus_minus(value, interval):
        return "-".join(map(format_end, interval))
    return f"±{math.ceil(100 * max(value - interval[0], interval[1] - value) / value)}%"


def ratio_figure(ratio: float) -> str:
    """Format a ratio with two decimals, or with two significant digits if it is below 0.1."""
    return f"{ratio:.{max(2, 1 - math.floor(math.log10(ratio))) if ratio > 0 else 2}f}"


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


def duration(seconds: float) -> str:
    """Format a rough length of time, rounded up to whole seconds or minutes."""
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(math.ceil(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
