"""Checkpoints: safetensors files that no framework owns. docs/guide/training.md has the format."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import UsageError
from samegraph.files.cache import write_atomically
from samegraph.files.decoding import decode
from samegraph.files.text import check_format
from samegraph.graph.loss import FROZEN
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.privacy import without_home
from samegraph.results.measures import Training
from samegraph.training.classifier import Classifier, Crop
from samegraph.training.layers import first_difference, layers_of

FORMAT = 1
# A moment is a tensor of optimiser state, with a key such as optimizer/velocity/conv1.weight.
_MOMENT = "optimizer/{}/{}"
_HASHES = "samegraph.trained_samples"
_MAX_HASHES = 8_000_000  # safetensors limits its header to 100 MB
# Tensors that a file may have though the model does not: optimiser state, auxiliary heads and batch
# norm's step counters.
_NOT_FOR_INFERENCE = re.compile(r"optimizer/|aux|.*num_batches_tracked$", re.I)


@dataclass(kw_only=True)
class CheckpointMetadata:
    """What a checkpoint records beside its tensors."""

    model: str
    classes: int | None = None
    """The number of classes, if it is not the model's default."""
    input_size: list[int] = field(default_factory=list)
    mean: list[float]
    deviation: list[float]
    """Each channel's standard deviation. Pixels from 0 to 1 become (x - mean) / deviation."""
    crop: Crop | None = None
    class_names: list[str] = field(default_factory=list)
    layers: list[str] | None = None
    """The network's layers, as `layers_of` describes them.

    None in files from older releases, which have no `class_names` either.
    """
    settings: dict[str, Any] = field(default_factory=dict)
    """What a run must share with this one to resume from it."""
    training: Training | None = None


def write_checkpoint(
    path: Path, metadata: CheckpointMetadata, tensors: Arrays, trained_samples: Array
) -> None:
    """Write a checkpoint atomically, without paths of home folders.

    `trained_samples` are the hashes of the samples that the weights were trained on. They let
    `evaluate` leave those samples out of a test.
    """
    items = metadata.settings.items()
    settings = {key: without_home(x) if isinstance(x, str) else x for key, x in items}
    shared = replace(metadata, model=without_home(metadata.model), settings=settings)
    header = {"samegraph": json.dumps({"format": FORMAT, **asdict(shared)}, allow_nan=False)}
    header |= hashes_as_metadata(trained_samples)
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    write_atomically(path, save(arrays, header))


def hashes_as_metadata(trained_samples: Array) -> dict[str, str]:
    """Encode the hashes of training samples as a metadata entry, unless there are too many."""
    if not 0 < len(trained_samples) <= _MAX_HASHES:
        return {}
    return {_HASHES: b64encode(trained_samples.astype("<u8").tobytes()).decode()}


def hashes_in_metadata(metadata: dict[str, str]) -> Array:
    """Decode the hashes of training samples. Raises `ValueError` if they are damaged."""
    return np.frombuffer(b64decode(metadata.get(_HASHES, "")), "<u8")


def moment_tensors(names: tuple[str, ...], moments: list[Arrays]) -> Arrays:
    """The optimiser's state, under the names that a checkpoint stores it by."""
    pairs = zip(names, moments, strict=True)
    return {_MOMENT.format(name, key): x for name, moment in pairs for key, x in moment.items()}


class Checkpoint:
    """A safetensors file of weights, opened for reading.

    Any such file will do, such as a PyTorch state dict. Only those of samegraph have metadata.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise UsageError(f"there is no checkpoint file {path}")
        try:
            self._file = safe_open(path, "numpy")
            header = self._file.metadata() or {}
            self.metadata = _parsed(header.get("samegraph"))
            self.trained_samples = hashes_in_metadata(header)
        except (SafetensorError, OSError, ValueError, RecursionError) as error:
            raise UsageError(f"cannot read the checkpoint {path}: {error}") from error

    def classifier(self) -> Classifier | None:
        """The class names and preprocessing that it records, if samegraph wrote it."""
        if not (metadata := self.metadata):
            return None
        return Classifier(
            class_names=metadata.class_names,
            mean=metadata.mean,
            deviation=metadata.deviation,
            crop=metadata.crop,
            trained_on=metadata.settings.get("data"),
            # Older releases, which wrote no `layers`, sorted class folders as text: 1, 10, 2.
            sorts_numbers_as_text=metadata.layers is None,
        )

    def check_network(self, graph: Graph, spec: ModelSpec, weight_names: Collection[str]) -> None:
        """Refuse a checkpoint of another network, even one that has all of this model's tensors.

        `weight_names` are the tensors that the model stores, whether or not its graph reads them.
        """
        metadata = self.metadata
        problem = None
        # Adjustable models are those of the zoo, torchvision and timm, which their names identify.
        if metadata and spec.is_adjustable and metadata.model == spec.name:
            return
        if metadata and metadata.layers is not None:
            problem = first_difference(metadata.layers, layers_of(graph))
        else:
            unused = set(self._file.keys()).difference(graph.weights, weight_names)
            if unused := {name for name in unused if not _NOT_FOR_INFERENCE.match(name)}:
                problem = f"the model lacks {len(unused):,} of its tensors, such as {min(unused)}"
        if problem:
            owner = metadata.model if metadata else "another network"
            raise UsageError(
                f"{self.path} is from {owner}, and does not suit {spec.name}: {problem}"
            )

    def weights(self, graph: Graph, optional: Collection[str] = ()) -> Arrays:
        """The graph's parameters and buffers. The file may lack the `optional` ones.

        Those are weights that only training uses, such as an auxiliary head's.
        """
        self._check_frozen(graph)
        lacking = set(optional).difference(self._file.keys())
        return {x: self._tensor(x, graph, x) for x in graph.state if x not in lacking}

    def _check_frozen(self, graph: Graph) -> None:
        """Refuse other values for a frozen layer, which is a constant and so cannot take them."""
        constants = graph.weights.keys() - set(graph.state)
        for name in sorted(constants.intersection(self._file.keys())):
            if (
                name.startswith(FROZEN)
                and (self._tensor(name, graph, name) != graph.weights[name]).any()
            ):
                raise UsageError(f"{self.path} has other values for {name}, which is frozen")

    def moments(
        self, graph: Graph, names: tuple[str, ...], optional: Collection[str] = ()
    ) -> list[Arrays]:
        """The optimiser's state, with zeros for an `optional` parameter that the file lacks.

        It has one dict of arrays, by parameter, for each of `names`, such as `velocity`.
        """
        lacking = set(optional).difference(self._file.keys())
        return [
            {
                key: np.zeros_like(graph.weights[key])
                if key in lacking
                else self._tensor(_MOMENT.format(name, key), graph, key)
                for key in graph.parameters
            }
            for name in names
        ]

    def _tensor(self, name: str, graph: Graph, like: str) -> Any:
        """Read and check the tensor `name`, which must have the shape of the graph's `like`."""
        try:
            array = self._file.get_tensor(name)
        except (SafetensorError, TypeError) as error:
            raise UsageError(f"{self.path} does not suit this model: {name}: {error}") from error
        if array.shape != (wanted := graph.types[like].shape):
            shapes = f"{format_shape(array.shape)}, and the model's is {format_shape(wanted)}"
            raise UsageError(f"{self.path} does not suit this model: {name} is {shapes}")
        if not np.isfinite(array).all():
            raise UsageError(f"{self.path} is damaged: {name} is not finite")
        return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)

    def model(self) -> str:
        """The name of its model, which must look like a name from the zoo or torchvision.

        It is never code or a file: a checkpoint must not choose what is run.
        """
        # Without metadata, use "." as a name that the next check refuses.
        name = self.metadata.model if self.metadata else "."
        if not name.removeprefix("torchvision:").replace("_", "").isalnum():
            raise UsageError(f"--model is missing, and {self.path} names no built-in model")
        return name

    def as_trained(self, spec: ModelSpec) -> ModelSpec:
        """Give the model the saved classes and input size, if this checkpoint is of that model."""
        if not self.metadata or self.metadata.model != spec.name:
            return spec
        return replace(spec, classes=self.metadata.classes, size=tuple(self.metadata.input_size))


def _parsed(text: str | None) -> CheckpointMetadata | None:
    if text is None:
        return None
    plain = json.loads(text)
    check_format("it", plain.pop("format", None) if isinstance(plain, dict) else None, FORMAT)
    metadata = decode(CheckpointMetadata, plain)
    classes = 1 if metadata.classes is None else metadata.classes
    sizes = [*metadata.deviation, *metadata.input_size, classes]
    if not metadata.mean or len(metadata.mean) != len(metadata.deviation) or min(sizes) <= 0:
        raise ValueError("its statistics or sizes make no sense")
    if metadata.crop and not metadata.crop.is_valid:
        raise ValueError("its crop makes no sense")
    return metadata
