"""Checks the options that say which data a run takes, and how it learns from them."""

import os
from pathlib import Path

from samegraph.config import flag_values
from samegraph.config.options import DataOptions, EvaluateOptions, TrainOptions
from samegraph.config.training import SCHEDULES, Course, Hyperparameters
from samegraph.errors import UsageError
from samegraph.files.cache import cache_root, expanded
from samegraph.names import choose
from samegraph.plugins import load_plugin
from samegraph.study.output_paths import output_folder
from samegraph.training.feeding import DataSource

_SPELLINGS = {
    "fashionmnist": "fashion-mnist",
    "fashion": "fashion-mnist",
    "cifar-10": "cifar10",
    "cifar-100": "cifar100",
}
_USUAL_RATES = {"sgd": 0.05, "momentum": 0.005, "nesterov": 0.005, "rmsprop": 1e-4, "adam": 1e-3}
_USUAL_EPOCHS, _EPOCHS_FOR_A_TARGET, _USUAL_WARMUP = 5, 100, 100
_MANY = 10**12


def data_source(options: DataOptions) -> DataSource | None:
    flag_values.check_whole("--loader-processes", options.loader_processes, 0, 1024)
    typed, folder = options.dataset, options.data_dir
    if typed is None and folder is None:
        return None
    name = typed and typed.strip().lower().replace("_", "-")
    name, known = _SPELLINGS.get(name or "", name), load_plugin("data.finding").READERS
    if (
        typed
        and name not in known
        and folder is None
        and ({*typed} & {*"./"} or os.path.lexists(typed))
    ):
        name, folder = None, typed
    elif typed is not None:
        name = choose("dataset", name or "", known)
    path = None if folder is None else expanded(folder).absolute()
    if path and not (folder and os.path.exists(path)):  # noqa: PTH110 (it does not raise for a long name)
        raise UsageError(f"there is no data at {folder!r}")
    return DataSource(name, path and path.resolve(), options.augment, options.loader_processes)


def course_of(options: EvaluateOptions) -> Course:
    if options.dataset is None and options.data_dir is None:
        raise UsageError("--dataset or --data-dir is missing; `run` times random batches")
    trains = isinstance(options, TrainOptions)
    flag_values.check_whole("--eval-samples", options.eval_samples, 0 if trains else 1, _MANY)
    start = None if options.checkpoint is None else expanded(options.checkpoint).absolute()
    if not isinstance(options, TrainOptions):
        return Course(None, options.eval_samples, start)
    flag_values.check_positive("--checkpoint-seconds", options.checkpoint_seconds, 1e9)
    return Course(
        _lessons(options),
        options.eval_samples,
        start,
        output_folder("--checkpoint-dir", options.checkpoint_dir),
        options.checkpoint_seconds,
        _weights_home(),
    )


def _weights_home() -> Path:
    """In the working folder, or in the cache if that is read-only."""
    home = Path.cwd() / "samegraph-checkpoints"
    nearest = home if home.exists() else home.parent
    is_usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return home if is_usable else cache_root() / "checkpoints"


def _lessons(options: TrainOptions) -> Hyperparameters:
    flag_values.check_positive("--epochs", options.epochs, 1e6)
    flag_values.check_whole("--steps", options.steps, 1, _MANY)
    flag_values.check_whole("--eval-every", options.eval_every, 1, _MANY)
    flag_values.check_whole("--warmup-steps", options.warmup_steps, 0, _MANY)
    flag_values.check_positive("--learning-rate", options.learning_rate, 1e6)
    if options.epochs and options.steps:
        raise UsageError("give --epochs or --steps, not both")
    if (target := options.target_accuracy) is not None and not 0 < target <= 1:
        raise UsageError(f"--target-accuracy runs from 0 to 1, such as 0.88, not {target:g}")
    if target and options.eval_samples == 0:
        raise UsageError("--target-accuracy needs the tests that --eval-samples 0 leaves out")
    rate = _USUAL_RATES[choose("optimizer", options.optimizer, _USUAL_RATES)]
    return Hyperparameters(
        epochs=options.epochs or (_EPOCHS_FOR_A_TARGET if target else _USUAL_EPOCHS),
        steps=options.steps,
        learning_rate=options.learning_rate or rate,
        schedule=choose("schedule", options.lr_schedule, SCHEDULES),
        warmup_steps=_USUAL_WARMUP if options.warmup_steps is None else options.warmup_steps,
        target_accuracy=target,
        eval_every=options.eval_every,
    )
