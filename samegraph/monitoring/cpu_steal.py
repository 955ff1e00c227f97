"""The processor time that a virtual machine wanted and its host gave to others."""

import psutil

_MOST_STOLEN = 0.1
_FEWEST_SECONDS = 2  # the counters tick coarsely
_WARNING = (
    f"This virtual machine's host withheld over {_MOST_STOLEN:.0%} of the processor time asked of"
    " it. That slows frameworks whose threads sleep between operators, such as TensorFlow, more"
    " than the others, so even the ratios may not hold elsewhere."
)


class CpuStealMonitor:
    def __init__(self) -> None:
        self._began = _stolen_and_used()

    def warning(self) -> str | None:
        stolen, used = (
            now - then for now, then in zip(_stolen_and_used(), self._began, strict=True)
        )
        wanted = stolen + used
        return _WARNING if wanted > _FEWEST_SECONDS and stolen > _MOST_STOLEN * wanted else None


def _stolen_and_used() -> tuple[float, float]:
    times = psutil.cpu_times()
    return getattr(times, "steal", 0.0), times.user + times.nice + times.system
