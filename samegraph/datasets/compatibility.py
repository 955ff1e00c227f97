"""Checks that a network and a data set go together.

`dataset` is a `Dataset` from `data/sets.py`. An adjustable model is one from the zoo, torchvision
or timm, which can be built with another number of classes.
"""

import math
from dataclasses import replace
from typing import Any

from samegraph.config.model_spec import ModelSpec, adjusted
from samegraph.errors import UsageError
from samegraph.graph.model import Graph
from samegraph.graph.shapes import format_shape
from samegraph.run_config import RunConfig
from samegraph.training.classifier import Classifier


def with_classes_of(dataset: Any, config: RunConfig) -> RunConfig:
    """Give the model the data set's number of classes, where that may be changed."""
    spec = config.model
    if not spec.is_adjustable or config.keeps_classes:
        return config
    usual = spec.network.classes if spec.kind == "zoo" else 1000
    # Leave alone a network that does not classify, and one whose single logit serves two classes.
    if not usual or (usual, dataset.classes) == (1, 2):
        return config
    return replace(config, model=adjusted(spec, dataset.classes, spec.size, spec.pretrained))


def check_head_is_trained(spec: ModelSpec, known: Classifier) -> None:
    """Refuse to score a library's network whose last layer, or every layer, is random."""
    if not spec.is_adjustable:
        return
    if not spec.has_trained_weights:
        advice = "give --checkpoint or --pretrained"
        raise UsageError(f"the weights of {spec.name} are random: {advice}")
    if not known.classes:
        raise UsageError(f"the trained {spec.name} has no classifier; `train` gives it one")
    if spec.classes not in (None, known.classes):
        raise UsageError(
            f"the trained {spec.name} knows {known.classes:,} classes, so a last layer for"
            f" {spec.classes:,} would be random; `train` teaches it new ones"
        )


def count_classes(graph: Graph, model: str) -> int:
    """The number of the model's classes.

    Raises `UsageError` unless it has one input, and predicts one class for each sample.
    """
    if graph.unsupported_reason:
        raise UsageError(f"{model} cannot take a data set: {graph.unsupported_reason}")
    names = graph.model_inputs + graph.model_outputs
    if len(graph.model_inputs) == len(graph.model_outputs) == len(graph.targets) == 1:
        given, made, wanted = (graph.types[name] for name in (*names, *graph.targets))
        if len(made.shape) <= 2 and (wanted.size,) == given.shape[:1] and not wanted.is_float:
            return graph.ranges[graph.targets[0]]
    # A quantised or half-precision file has no loss, and so no labels to tell its classes by.
    if graph.stored_dtypes and len(graph.inputs) == len(graph.outputs) == 1:
        given, made = (graph.types[name] for name in names)
        if len(made.shape) == 2 and made.shape[:1] == given.shape[:1]:
            return max(made.shape[1], 2)
    has = ", ".join(f"{name} {format_shape(graph.types[name].shape)}" for name in names)
    raise UsageError(
        f"a data set takes a classifier, with one input and one row of logits for each sample;"
        f" {model} has {has}"
    )


def check_fit(dataset: Any, graph: Graph, model: str, augments: bool) -> None:
    """Refuse a data set whose classes or samples do not fit the model."""
    classes = count_classes(graph, model)
    kind = graph.types[graph.inputs[0]]
    samples = dataset.samples
    # Skip this check for TFRecord files, whose labels have not been read yet.
    if dataset.classes > classes and dataset.kind != "records":
        raise UsageError(f"{dataset.name} has {dataset.classes} classes, and {model} {classes}")
    shape = kind.shape[1:]
    takes = f"{model} takes {kind.dtype} of {format_shape(shape)}"
    takes_images = len(shape) == 3 and shape[0] in (1, 3) and kind.is_float
    # `samples` is None if the images are still in files, to be decoded and resized by the loader.
    if samples is None:
        if not takes_images:
            raise UsageError(f"{dataset.name} holds images, and {takes}")
        return
    own = samples.shape[1:]
    has = f"{dataset.name} has samples of {format_shape(own)}"
    is_image = len(own) == 2 or (len(own) == 3 and own[0] in (1, 3))
    # Images can be resized. Other samples are only reshaped: flattened, unflattened, or with axes
    # of size 1 added or removed.
    if not (is_image and takes_images):
        is_flattened = min(len(own), len([side for side in shape if side > 1])) == 1
        is_same = [x for x in own if x > 1] == [x for x in shape if x > 1]
        if math.prod(own) != math.prod(shape) or not (is_flattened or is_same):
            raise UsageError(f"{has}, and {takes}; see --input-size")
    if augments and not (is_image and kind.is_float):
        raise UsageError(f"--augment is for images, and {has}")
    if not kind.is_float:
        _check_tokens(dataset, graph.ranges.get(graph.inputs[0]), takes)


def _check_tokens(dataset: Any, count: int | None, takes: str) -> None:
    for samples in (split["samples"] for split in dataset.splits.values()):
        if samples.dtype.kind == "f":
            raise UsageError(f"{dataset.name} holds {samples.dtype}, and {takes}")
        if count and not 0 <= samples.min() <= samples.max() < count:
            span = f"from {samples.min()} to {samples.max()}"
            raise UsageError(f"{dataset.name} has tokens {span}, and {takes} below {count}")
