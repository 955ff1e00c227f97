"""Turns the options of `compare` into one `RunConfig` for each of its models."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from samegraph.comparison.options import MODEL_GROUPS, CompareOptions
from samegraph.comparison.revisions import model_at_revision, names_a_revision
from samegraph.config.flag_values import listed
from samegraph.config.model_spec import ModelSpec, parse_model
from samegraph.config.option_groups import Options, declared_options
from samegraph.enums import Precision
from samegraph.errors import ModelFailure, UsageError
from samegraph.progress import Progress
from samegraph.run_config import RunConfig
from samegraph.study.planning import single_config


@contextmanager
def blaming(side: str) -> Iterator[None]:
    """Make an error in the `with` block say whether it is about the old or the new model."""
    try:
        yield
    except (UsageError, ModelFailure) as error:
        raise type(error)(f"the {side} model: {error}") from error


def side_of(index: int, count: int) -> str:
    """The name of one of `count` models, in messages and as its rows' `cell`."""
    if index == 0:
        return "old"
    return "new" if count == 2 else f"new-{index}"


def model_configs(options: Options, scratch: Path, progress: Progress) -> list[RunConfig]:
    """The configs of the old model and the new ones. Revisions are checked out into `scratch`."""
    typed = [options[CompareOptions].old, *options[CompareOptions].new]
    models = []
    for index, name in enumerate(typed):
        side = side_of(index, len(typed))
        with blaming(side):
            models.append(_model(name, scratch / side, progress))
    values = {name: options.values[name] for name in declared_options(MODEL_GROUPS)}
    precisions = listed(values["precision"])
    if len(precisions) not in (1, len(models)):
        raise UsageError("compare takes one --precision, or one for each model")
    if not values["backends"]:
        has_int8 = Precision.INT8 in map(str.lower, precisions)
        are_modules = all(model.is_module for model in models) and not has_int8
        values["backends"] = ("pytorch" if are_modules else "onnxruntime",)
    values["memory"] = True
    configs = []
    for model, precision in zip(models, cycle(precisions)):
        config = _config(model, values | {"precision": (precision,)})
        configs.append(replace(config, takes_many_batches=True, tokenizers=tuple(models)))
    return configs


def _model(typed: str, folder: Path, progress: Progress) -> ModelSpec:
    if names_a_revision(typed):
        return model_at_revision(typed, folder, progress)
    return parse_model(typed)


def _config(model: ModelSpec, values: dict[str, object]) -> RunConfig:
    """The config that `run` would make for this model and these options."""
    typed = model.name
    if model.checkout:
        typed = f"{model.location}:{model.member}" if model.member else model.location
    lists = "--batch-size, --shape and --threads"
    config = single_config("compare", values | {"model": (typed,)}, lists)
    return replace(config, model=model) if model.checkout else config
