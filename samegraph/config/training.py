"""How long a network trains, at what rate, and what becomes of its weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# The share of the learning rate, by the share of the run that is done. None reaches zero.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: math.cos(math.pi * done / 2) ** 2,
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "step": lambda done: 0.1 ** ((done >= 0.5) + (done >= 0.75)),
}


@dataclass(frozen=True)
class Schedule:
    name: str
    rate: float
    warmup_steps: int
    steps: int

    def at(self, step: int) -> float:
        """Steps count from zero."""
        if step < self.warmup_steps:
            return self.rate * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.rate * SCHEDULES[self.name](done)


@dataclass(frozen=True)
class Hyperparameters:
    epochs: float | None
    steps: int | None
    learning_rate: float
    schedule: str
    warmup_steps: int
    target_accuracy: float | None
    eval_every: int | None

    def paced(self, steps_per_epoch: int) -> Schedule:
        steps = self.steps or math.ceil((self.epochs or 1) * steps_per_epoch)
        return Schedule(self.schedule, self.learning_rate, self.warmup_steps, steps)


@dataclass(frozen=True)
class Course:
    hyperparameters: Hyperparameters | None
    """None if the weights are only tested."""
    eval_samples: int | None
    checkpoint: Path | None
    """The weights to start from."""
    checkpoint_dir: Path | None = None
    checkpoint_seconds: float = math.inf
    weights_home: Path | None = None
    """Without a `checkpoint_dir`, each run keeps its weights in a new folder in this one."""
