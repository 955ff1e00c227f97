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
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.privacy import without_home
from samegraph.results.measures import Training
from samegraph.training.classifier import Classifier, Crop
from samegraph.training.layers import first_difference, layers_of

FORMAT = 1
_MOMENT = "optimizer/{}/{}"
_HASHES = "samegraph.trained_samples"
_MOST_HASHES = 8_000_000  # safetensors limits its header to 100 MB
_NOT_FOR_INFERENCE = re.compile(r"optimizer/|aux|.*num_batches_tracked$", re.I)


@dataclass(kw_only=True)
class CheckpointMetadata:
    """What a checkpoint says beside its tensors."""

    model: str
    classes: int | None = None
    input_size: list[int] = field(default_factory=list)
    mean: list[float]
    deviation: list[float]
    crop: Crop | None = None
    class_names: list[str] = field(default_factory=list)
    layers: list[str] | None = None
    """None in the first checkpoints of format 1, which have no `class_names` either."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What a run must share with this one to carry it on."""
    training: Training | None = None


def write_checkpoint(
    path: Path, notes: CheckpointMetadata, tensors: Arrays, trained_samples: Array
) -> None:
    """`trained_samples` are the hashes of the samples that the weights have learnt from."""
    settings = {k: without_home(x) if isinstance(x, str) else x for k, x in notes.settings.items()}
    shared = replace(notes, model=without_home(notes.model), settings=settings)
    metadata = {"samegraph": json.dumps({"format": FORMAT, **asdict(shared)}, allow_nan=False)}
    metadata |= hashes_as_metadata(trained_samples)
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    write_atomically(path, save(arrays, metadata))


def hashes_as_metadata(trained_samples: Array) -> dict[str, str]:
    if not 0 < len(trained_samples) <= _MOST_HASHES:
        return {}
    return {_HASHES: b64encode(trained_samples.astype("<u8").tobytes()).decode()}


def hashes_in_metadata(metadata: dict[str, str]) -> Array:
    """Those of the samples that were trained on. Raises `ValueError` if they are damaged."""
    return np.frombuffer(b64decode(metadata.get(_HASHES, "")), "<u8")


def moment_tensors(names: tuple[str, ...], moments: list[Arrays]) -> Arrays:
    pairs = zip(names, moments, strict=True)
    return {_MOMENT.format(name, key): x for name, moment in pairs for key, x in moment.items()}


class Checkpoint:
    """Any safetensors file will do for weights, such as a PyTorch state dict. It has no notes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise UsageError(f"there is no checkpoint file {path}")
        try:
            self._file = safe_open(path, "numpy")
            metadata = self._file.metadata() or {}
            self.notes = _notes(metadata.get("samegraph"))
            self.trained_samples = hashes_in_metadata(metadata)
        except (SafetensorError, OSError, ValueError, RecursionError) as error:
            raise UsageError(f"cannot read the checkpoint {path}: {error}") from error

    def classifier(self) -> Classifier | None:
        """What it says of its classes and images, if samegraph wrote it."""
        if not (notes := self.notes):
            return None
        return Classifier(
            class_names=notes.class_names,
            mean=notes.mean,
            deviation=notes.deviation,
            crop=notes.crop,
            trained_on=notes.settings.get("data"),
            sorts_numbers_as_text=notes.layers is None,
        )

    def check_network(self, graph: Graph, spec: ModelSpec, weight_names: Collection[str]) -> None:
        """Refuse the weights of another network, though it may have all of this one's tensors.

        `weight_names` are those that the model stores beside its graph's.
        """
        notes, problem = self.notes, None
        if notes and spec.is_adjustable and notes.model == spec.name:
            return
        if notes and notes.layers is not None:
            problem = first_difference(notes.layers, layers_of(graph))
        else:
            unused = set(self._file.keys()).difference(graph.weights, weight_names)
            if unused := {name for name in unused if not _NOT_FOR_INFERENCE.match(name)}:
                problem = f"the model lacks {len(unused):,} of its tensors, such as {min(unused)}"
        if problem:
            owner = f"of {notes.model}" if notes else "of another network"
            raise UsageError(f"{self.path} is {owner}, and does not suit {spec.name}: {problem}")

    def weights(self, graph: Graph, optional: Collection[str] = ()) -> Arrays:
        """The graph's parameters and buffers, but for `optional` ones that the file lacks."""
        lacking = set(optional).difference(self._file.keys())
        return {x: self._tensor(x, graph, x) for x in graph.state if x not in lacking}

    def moments(
        self, graph: Graph, names: tuple[str, ...], optional: Collection[str] = ()
    ) -> list[Arrays]:
        """They are zero for an `optional` parameter that the file lacks."""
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
        """Never one of code or a file: a checkpoint must not choose what is run."""
        name = self.notes.model if self.notes else "."
        if not name.removeprefix("torchvision:").replace("_", "").isalnum():
            raise UsageError(f"--model is missing, and {self.path} is not of one of the zoo's")
        return name

    def adjustments(self, spec: ModelSpec) -> tuple[int | None, tuple[int, ...]]:
        """The classes and the input's size that it was trained with, if it is of this model."""
        if not self.notes or self.notes.model != spec.name:
            return None, ()
        return self.notes.classes, tuple(self.notes.input_size)


def _notes(text: str | None) -> CheckpointMetadata | None:
    if text is None:
        return None
    plain = json.loads(text)
    check_format("it", plain.pop("format", None) if isinstance(plain, dict) else None, FORMAT)
    notes = decode(CheckpointMetadata, plain)
    sizes = [*notes.deviation, *notes.input_size, 1 if notes.classes is None else notes.classes]
    if not notes.mean or len(notes.mean) != len(notes.deviation) or min(sizes) <= 0:
        raise ValueError("its statistics or sizes make no sense")
    if notes.crop and not notes.crop.is_sound:
        raise ValueError("its crop makes no sense")
    return notes
