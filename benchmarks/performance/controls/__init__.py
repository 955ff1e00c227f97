"""Each framework's own way to write the networks, to hold the converted programs against."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Control:
    """What a module here makes in `build(model, batch, training, target)`.

    `batch` is the inputs in the graph's order and layout: for training, the labels come last.
    """

    step: Callable[[], None]
    """Inference, or an iteration of plain SGD. It returns once the work is done."""
    is_finite: Callable[[], bool]
    """Whether the latest step's result is."""
    parameters: int
    """The trained ones, counted in the framework's own model."""
    flops: int
    """Of the batch's forward pass, counted in the framework's own model."""
    absent_parameters: int = 0
    """Those that the framework's layer has no place for, such as an LSTM's second bias."""
