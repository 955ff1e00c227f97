"""The optimisers' settings in all frameworks. docs/reference/backends.md has the formulas."""

from dataclasses import dataclass

OPTIMIZERS = ("none", "sgd", "momentum", "nesterov", "rmsprop", "adam", "adadelta")

MOMENTUM = 0.9
RMSPROP_DECAY = 0.99
ADAM_BETAS = (0.9, 0.999)
ADADELTA_DECAY = 0.95
EPSILON = 1e-8
# Timed steps use a tiny learning rate, so that the weights barely move: NaNs and denormals would
# change the speed.
TIMING_LEARNING_RATE = 1e-6
STEPS_BEFORE_DOUBLING = 2000
"""The loss scale doubles after this many steps without an overflow."""
_MOMENTS = {
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "rmsprop": ("square",),
    "adam": ("mean", "square"),
    "adadelta": ("square", "update_square"),
}


@dataclass(frozen=True)
class Optimizer:
    """An optimiser, with its weight decay and gradient clipping."""

    name: str = "sgd"
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    """The limit on the global gradient norm, applied before any weight decay. 0 means none."""

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of its state tensors for each parameter, as in the formulas."""
        return _MOMENTS.get(self.name, ())

    @property
    def slots(self) -> int:
        """The number of state tensors per parameter. RMSprop uses Adam's kernel, so has two."""
        return 2 if self.name == "rmsprop" else len(self.moments)
