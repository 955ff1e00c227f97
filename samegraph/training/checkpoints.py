"""Checkpoints: safetensors files that no framework owns. docs/training.md has the format."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from samegraph.cache import write_atomically
from samegraph.errors import UsageError
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.shapes import spelt
from samegraph.measures import Training
from samegraph.origins import Origin
from samegraph.reports.decoding import decoded
from samegraph.text_files import check_format

FORMAT = 1
_MOMENT = "optimizer/{}/{}"


@dataclass(kw_only=True)
class Notes:
    """What a checkpoint says beside its tensors."""

    model: str
    classes: int | None = None
    input_size: list[int] = field(default_factory=list)
    mean: list[float]
    deviation: list[float]
    settings: dict[str, Any] = field(default_factory=dict)
    """What a run must share with this one to carry it on."""
    training: Training | None = None


def write_checkpoint(path: Path, notes: Notes, tensors: Arrays) -> None:
    text = json.dumps({"format": FORMAT, **asdict(notes)}, allow_nan=False)
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    write_atomically(path, save(arrays, {"samegraph": text}))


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
            self.notes = _notes((self._file.metadata() or {}).get("samegraph"))
        except (SafetensorError, OSError, ValueError, RecursionError) as error:
            raise UsageError(f"cannot read the checkpoint {path}: {error}") from error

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
            shapes = f"{spelt(array.shape)}, and the model's is {spelt(wanted)}"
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

    def adjustments(self, origin: Origin) -> tuple[int | None, tuple[int, ...]]:
        """The classes and the input's size that it was trained with, if it is of this model."""
        if not self.notes or self.notes.model != origin.name:
            return None, ()
        return self.notes.classes, tuple(self.notes.input_size)


def _notes(text: str | None) -> Notes | None:
    if text is None:
        return None
    plain = json.loads(text)
    check_format("it", plain.pop("format", None) if isinstance(plain, dict) else None, FORMAT)
    notes: Notes = decoded(Notes, plain, "its metadata", [])
    sizes = [*notes.deviation, *notes.input_size, 1 if notes.classes is None else notes.classes]
    if not notes.mean or len(notes.mean) != len(notes.deviation) or min(sizes) <= 0:
        raise ValueError("its statistics or sizes make no sense")
    return notes
