"""Which data a run takes, and the form in which its batches reach the network."""

from dataclasses import dataclass
from pathlib import Path

from samegraph.graph.shapes import Shape


@dataclass(frozen=True)
class DataSource:
    name: str | None
    path: Path | None
    augment: bool
    processes: int | None


@dataclass(frozen=True)
class Feeding:
    batch_size: int
    shape: Shape
    """Of one sample."""
    dtype: str
    classes: int
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    """The means and the deviations that pixels from 0 to 1 are standardised by."""
    seed: int
    augment: bool
