"""The options of `train` and `evaluate`, and the hyperparameters that follow from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from samegraph.config.flag_values import positive, whole_number
from samegraph.config.option_groups import OptionGroup, choice, option
from samegraph.errors import UsageError
from samegraph.names import choose

# Each schedule maps the fraction of the run that is done to a factor of the learning rate. That
# fraction stays below 1, so no step has a rate of 0.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: math.cos(math.pi * done / 2) ** 2,
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "step": lambda done: 0.1**2 if done >= 0.75 else 0.1 if done >= 0.5 else 1.0,
}


@dataclass(frozen=True)
class Schedule:
    """The learning rate over a run: a linear warm-up, and then one of `SCHEDULES`."""

    name: str
    rate: float
    """The peak learning rate, which the warm-up ends at."""
    warmup_steps: int
    steps: int
    """The length of the whole run, with the warm-up."""

    def at(self, step: int) -> float:
        """The learning rate at a step, counted from zero."""
        if step < self.warmup_steps:
            return self.rate * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.rate * SCHEDULES[self.name](done)


_DEFAULT_RATES = {
    "sgd": 0.05,
    "momentum": 0.005,
    "nesterov": 0.005,
    "rmsprop": 1e-4,
    "adam": 1e-3,
    "adadelta": 1.0,
}
_DEFAULT_EPOCHS, _EPOCHS_FOR_A_TARGET, _DEFAULT_WARMUP = 5, 100, 100
_valid_steps = whole_number(1, 10**12)


class EvaluationOptions(OptionGroup):
    """The weights to start from, and how they are tested."""

    title = "checkpoints and evaluation"
    checkpoint: str | None = option("load the weights from this safetensors checkpoint", "PATH")
    eval_samples: int | None = option(
        "use only this many test samples (default: all)", "N", None, whole_number(0, 10**12), True
    )


class CheckpointOptions(OptionGroup):
    """Where and how often a training run is saved."""

    title = "checkpoints and evaluation"
    checkpoint_dir: str | None = option(
        "save each backend's training state here, also after each evaluation, and resume from it"
        " (default: save only the weights, under ./samegraph-checkpoints)",
        "PATH",
    )
    checkpoint_seconds: float = option(
        "save to --checkpoint-dir this often (default: 60)", "SECONDS", 60.0, positive(1e9)
    )


class TrainOptions(OptionGroup):
    """How long a network trains, and at what learning rate."""

    title = "training run"
    epochs: float | None = option(
        "train for N epochs (default: 5, or 100 with --target-accuracy)", "N", check=positive(1e6)
    )
    steps: int | None = option("train for N steps instead of --epochs", "N", check=_valid_steps)
    target_accuracy: float | None = option("stop at this top-1 test accuracy, such as 0.88", "X")
    eval_every: int | None = option(
        "evaluate on the test set every N steps (default: every epoch)", "N", check=_valid_steps
    )
    learning_rate: float | None = option(
        "the peak learning rate (default: per optimiser, 0.05 for sgd)", "X", check=positive(1e6)
    )
    lr_schedule: str = choice("the learning rate schedule", "schedule", SCHEDULES, "cosine")
    warmup_steps: int | None = option(
        "warm the learning rate up over N steps (default: 100)", "N", check=whole_number(0, 10**12)
    )
    svg: str | None = option("plot the loss and accuracy curves in this SVG file", "PATH")


@dataclass(frozen=True)
class Hyperparameters:
    """The `TrainOptions` with their defaults filled in. Each field is named after its flag."""

    epochs: float
    steps: int | None
    target_accuracy: float | None
    eval_every: int | None
    learning_rate: float
    lr_schedule: str
    warmup_steps: int

    def schedule(self, steps_per_epoch: int) -> Schedule:
        """The learning rate schedule for a data set of this size."""
        steps = self.steps or math.ceil(self.epochs * steps_per_epoch)
        return Schedule(self.lr_schedule, self.learning_rate, self.warmup_steps, steps)


def hyperparameters_of(options: TrainOptions, optimizer: str) -> Hyperparameters:
    """Check the options against each other, and fill in their defaults."""
    target = options.target_accuracy
    if options.epochs and options.steps:
        raise UsageError("give --epochs or --steps, not both")
    if target is not None and not 0 < target <= 1:
        raise UsageError(f"--target-accuracy runs from 0 to 1, such as 0.88, not {target:g}")
    default_rate = _DEFAULT_RATES[choose("optimizer", optimizer, _DEFAULT_RATES)]
    return Hyperparameters(
        options.epochs or (_EPOCHS_FOR_A_TARGET if target else _DEFAULT_EPOCHS),
        options.steps,
        target,
        options.eval_every,
        options.learning_rate or default_rate,
        options.lr_schedule,
        _DEFAULT_WARMUP if options.warmup_steps is None else options.warmup_steps,
    )
