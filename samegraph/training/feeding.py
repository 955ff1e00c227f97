"""Which data a run takes, and the form in which its batches reach the network."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samegraph.graph.shapes import Shape
from samegraph.training.classifier import Crop


@dataclass(frozen=True)
class DataSource:
    name: str | None
    path: Path | None
    augment: bool
    processes: int | None


@dataclass(frozen=True)
class BatchSpec:
    batch_size: int
    shape: Shape
    """Of one sample."""
    dtype: str
    classes: int
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    """The means and the deviations that pixels from 0 to 1 are standardised by."""
    seed: int
    augment: bool
    crop: Crop | None = None
    """As trained weights expect, if they say."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "BatchSpec":
        crop = plain["crop"] and Crop(**plain["crop"])
        return replace(cls(**plain), shape=tuple(plain["shape"]), crop=crop)
