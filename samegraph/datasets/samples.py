"""The batches to calibrate a model on, or to compare two models' outputs on."""

import math
from dataclasses import dataclass

import numpy as np

from samegraph.datasets.loader import Loader
from samegraph.graph.model import Arrays
from samegraph.graph.passes.modes import for_inference
from samegraph.models.prepared_model import PreparedModel
from samegraph.run_config import RunConfig

_RANDOM_SAMPLES = 32


@dataclass(frozen=True)
class Samples:
    """Batches of a model's inputs. The last is filled up with repeats."""

    batches: list[Arrays]
    count: int
    """The number of samples, without the repeats."""
    source: str | None
    """The data set or file that they come from. None if they are random or the model's examples."""


def samples_of(
    config: RunConfig, prepared: PreparedModel, loader: Loader | None, limit: int, split: str
) -> Samples:
    """Up to `limit` samples of the data set or of `--inputs`, or else random ones.

    A data set gives them from the preferred `split` if it has one.
    """
    graph, size = for_inference(prepared.graph), prepared.batch_size
    seed = config.settings.seed
    first = prepared.ref.batch(graph, seed)
    source = config.inputs.name if config.inputs else None
    arrays = prepared.samples
    if loader:
        splits = loader.dataset.splits
        source = loader.dataset.name
        arrays = loader.samples(split if split in splits else next(iter(splits)), limit)
        loader.close()
    if arrays:
        count = min(limit, len(next(iter(arrays.values()))))
        positions = np.arange(math.ceil(count / size) * size).reshape(-1, size) % count
        batches = [first | {name: x[rows] for name, x in arrays.items()} for rows in positions]
        return Samples(batches, count, source)
    # Random values may be invalid for an input whose values were given.
    if prepared.ref.inputs.keys() - set(prepared.ref.fixed):
        return Samples([first], size, source)
    further = range(1, math.ceil(min(limit, _RANDOM_SAMPLES) / size))
    batches = [first, *(prepared.ref.other_batch(graph, seed + number) for number in further)]
    return Samples(batches, size * len(batches), None)
