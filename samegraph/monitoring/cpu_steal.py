"""Detects CPU steal: processor time that a virtual machine's host gave to others."""

from operator import sub

import psutil

# Warn if more than this share of the CPU time that was asked for is stolen.
_MAX_STEAL = 0.1
# Do not warn on less CPU time than this, since the kernel's counters are too coarse.
_MIN_SECONDS = 2
_WARNING = (
    f"This virtual machine's host withheld over {_MAX_STEAL:.0%} of the processor time asked of"
    " it. That slows frameworks whose threads sleep between operators, such as TensorFlow, more"
    " than the others, so even the ratios may not hold elsewhere."
)


class CpuStealMonitor:
    """Measures CPU steal from its creation onwards."""

    def __init__(self) -> None:
        self._began = _stolen_and_used()

    def warning(self) -> str | None:
        """A warning, if there was enough steal to distort the times."""
        stolen, used = map(sub, _stolen_and_used(), self._began)
        wanted = stolen + used
        return _WARNING if wanted > _MIN_SECONDS and stolen > _MAX_STEAL * wanted else None


def _stolen_and_used() -> tuple[float, float]:
    times = psutil.cpu_times()
    return getattr(times, "steal", 0.0), times.user + times.nice + times.system
