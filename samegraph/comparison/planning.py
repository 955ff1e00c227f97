"""Turns the options of `compare` into one `RunConfig` for each of its two models."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from samegraph.comparison.options import MODEL_GROUPS, CompareOptions
from samegraph.comparison.revisions import model_at_revision, names_a_revision
from samegraph.config.model_spec import ModelSpec, parse_model
from samegraph.config.option_groups import Options, declared_options
from samegraph.errors import ModelFailure, UsageError
from samegraph.progress import Progress
from samegraph.run_config import RunConfig
from samegraph.study.planning import make_configs
from samegraph.workloads.registry import WORKLOADS


@contextmanager
def blaming(side: str) -> Iterator[None]:
    """Make an error in the `with` block say whether it is about the old or the new model."""
    try:
        yield
    except (UsageError, ModelFailure) as error:
        raise type(error)(f"the {side} model: {error}") from error


def model_configs(
    options: Options, scratch: Path, progress: Progress
) -> tuple[RunConfig, RunConfig]:
    """The configs of the old and the new model. Git revisions are checked out into `scratch`."""
    with blaming("old"):
        old = _model(options[CompareOptions].old, scratch / "old", progress)
    with blaming("new"):
        new = _model(options[CompareOptions].new, scratch / "new", progress)
    values = {name: options.values[name] for name in declared_options(MODEL_GROUPS)}
    if not values["backends"]:
        values["backends"] = ("pytorch" if old.is_module and new.is_module else "onnxruntime",)
    values["memory"] = True
    return _config(old, values), _config(new, values)


def _model(typed: str, folder: Path, progress: Progress) -> ModelSpec:
    if names_a_revision(typed):
        return model_at_revision(typed, folder, progress)
    return parse_model(typed)


def _config(model: ModelSpec, values: dict[str, object]) -> RunConfig:
    """The config that `run` would make for this model and these options."""
    typed = model.name
    if model.checkout:
        typed = f"{model.location}:{model.member}" if model.member else model.location
    options = Options(WORKLOADS["run"].all_groups, values | {"model": (typed,)})
    config, *others = make_configs("run", options)
    if others:
        raise UsageError("compare takes one --batch-size, --shape, --threads and --precision")
    if config.replication:
        raise UsageError("compare runs on one --device")
    return replace(config, model=model) if model.checkout else config
