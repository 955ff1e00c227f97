"""The form in which the batches of a data set reach the network."""

from dataclasses import dataclass

from samegraph.graph.shapes import Shape
from samegraph.training.classifier import Crop


@dataclass(frozen=True)
class BatchSpec:
    """The shape, type and preprocessing of a batch."""

    batch_size: int
    shape: Shape
    """The shape of one sample."""
    dtype: str
    classes: int
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    """The means and the deviations that pixels from 0 to 1 are standardised by."""
    seed: int
    augment: bool
    crop: Crop | None = None
    """The resizing and cropping that trained weights expect, if known."""
