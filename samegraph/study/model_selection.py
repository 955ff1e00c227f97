"""The models that a sweep runs, each with its shapes.

A sweep runs every combination of the values in its options' lists. The zoo is the set of built-in
networks.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from samegraph.config import model_spec
from samegraph.config.flag_values import Shapes, given_shapes, listed
from samegraph.config.model_spec import ModelSpec
from samegraph.config.option_groups import Options
from samegraph.config.options import AgainstOptions, ModelOptions, StudyOptions, SweepOptions
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.training.checkpoints import Checkpoint


@dataclass(frozen=True)
class ModelSelection:
    """The resolved values of `--model`, `--shape`, `--against` and `--checkpoint`."""

    models: list[tuple[ModelSpec, Shapes]]
    against: Path | None
    """The ONNX file that `verify --against` compares the model with."""
    saved_model: str | None
    """The name of the model that the checkpoint was trained as."""


def select_models(options: Options, checkpoint: Path | None, is_module: bool) -> ModelSelection:
    """Resolve the options that name models and shapes.

    `is_module` says that the Python API was given a module, whose class `--model` names.
    """
    saved = Checkpoint(checkpoint) if checkpoint else None
    typed = options[SweepOptions].model or ((saved.model(),) if saved else ())
    specs = [ModelSpec("object", typed[0], "")] if is_module else model_spec.parse_models(typed)
    if study := options[StudyOptions].study:
        specs = [_named_from(expanded(study).absolute().parent, spec) for spec in specs]
    specs, against = _module_first(specs, options[AgainstOptions].against)
    if saved:
        specs = [saved.as_trained(spec) for spec in specs]
    specs = [model_spec.adjusted_by_options(spec, options[ModelOptions]) for spec in specs]
    named = {word.lower() for word in listed(typed)}
    shape_sets = given_shapes(options[ModelOptions].shape)

    def is_wanted(spec: ModelSpec, shapes: Shapes) -> bool:
        # Skip a network that came only through a family or `all`, if the shapes do not fit it.
        # That way a command still works when a later release adds networks to the family.
        return spec.kind != "zoo" or spec.name in named or _accepts_shapes(spec, shapes)

    if not all(any(is_wanted(spec, shapes) for spec in specs) for shapes in shape_sets):
        raise UsageError("--shape suits none of these networks; `list models` has their inputs")
    models = [(_resized_by(s, x), s) for x in specs for s in shape_sets if is_wanted(x, s)]
    return ModelSelection(
        models, against, saved.metadata.model if saved and saved.metadata else None
    )


def _module_first(
    specs: list[ModelSpec], against: str | None
) -> tuple[list[ModelSpec], Path | None]:
    """Return the models, and the file of `--against`.

    A module and its export may be given in either order. The module becomes the model.
    """
    if against is None:
        return specs, None
    try:
        other = model_spec.parse_model(against)
    except UsageError as error:
        raise UsageError(f"--against: {error}") from error
    if other.kind == "onnx":
        return specs, Path(other.location)
    if [spec.kind for spec in specs] != ["onnx"]:
        raise UsageError(
            "with --against, one of the two models must be an ONNX file on this machine"
        )
    return [other], Path(specs[0].location)


def _accepts_shapes(spec: ModelSpec, shapes: Shapes) -> bool:
    """Whether each shape has as many axes as the network's input of that name."""
    network = spec.network
    # The zoo's shapes leave out the batch axis, which `--shape` includes.
    ranks = {name: 1 + len(own or network.input_shape) for name, own in network.inputs.items()}
    # A shape that was given without a name has the key "", and is for the first input.
    ranks[""] = next(iter(ranks.values()))
    # Any other name is that of a free dimension, whose shape is a single size.
    return all(len(shape) == ranks.get(name, 1) for name, shape in shapes.items())


def _resized_by(shapes: Shapes, spec: ModelSpec) -> ModelSpec:
    """Apply `--shape` to a network of the zoo, where it also acts as `--input-size`."""
    if spec.kind == "zoo" and not spec.size:
        network = spec.network
        shape = shapes.get("") or shapes.get(next(iter(network.inputs)), ())
        if len(shape) == 1 + len(network.input_shape):
            return model_spec.adjusted(spec, spec.classes, shape[1:], spec.pretrained)
    return spec


def _named_from(folder: Path, spec: ModelSpec) -> ModelSpec:
    """Name a model file relative to the study file, so that moving both keeps the same name."""
    if spec.kind not in ("onnx", "python"):
        return spec
    name = os.path.relpath(spec.location, folder)
    return replace(spec, name=f"{name}:{spec.member}" if spec.member else name)
