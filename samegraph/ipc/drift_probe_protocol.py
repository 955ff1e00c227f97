"""What the parent may ask of the drift probe's worker. It imports little, to start quickly."""

from typing import Protocol


class DriftProbeService(Protocol):
    """The worker that times a fixed NumPy matrix product, to show drift in the machine's speed."""

    def measure(self, side: int) -> float:
        """The milliseconds of one product of square matrices."""
