"""Dynamic loss scaling for runners that decide on the host whether to update."""

from samegraph.config.optimizers import STEPS_BEFORE_DOUBLING
from samegraph.graph.model import Arrays


class LossScale:
    """Halved by a step that overflows, and doubled by a long run of steps that do not."""

    def __init__(self, value: float) -> None:
        self.value, self._good_steps = value, 0

    def record(self, is_finite: bool) -> bool:
        """Adjust the scale after a step. Returns whether it has changed."""
        self._good_steps = (self._good_steps + 1) % STEPS_BEFORE_DOUBLING if is_finite else 0
        if not self._good_steps:
            self.value *= 2 if is_finite else 0.5
        return not self._good_steps

    def removed_from(self, gradients: Arrays) -> Arrays:
        if self.value == 1:
            return gradients
        return {name: array / self.value for name, array in gradients.items()}
