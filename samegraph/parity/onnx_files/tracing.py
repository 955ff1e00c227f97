"""Records every tensor of an ONNX file on one batch, and matches tensors by their values."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from samegraph.errors import Unsupported, summary
from samegraph.graph.model import Array, Arrays
from samegraph.onnx_io.file import inputs_of, topologically_sorted
from samegraph.parity.distance import relative_error, rms
from samegraph.parity.onnx_files.evaluators import EVALUATORS

# Operators that only select, move or convert values.
REARRANGING = (
    *("Cast", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    "Unsqueeze",
)
# A value this large that two tensors share exactly is treated as a mask, and is not compared.
_MASK = 1e3


@dataclass(frozen=True)
class Trace:
    """An ONNX file, and the values of its tensors on one batch."""

    path: Path
    model: onnx.ModelProto
    """Loaded without its external data."""
    inputs: list[str]
    nodes: list[onnx.NodeProto]
    """The nodes that depend on the inputs' values, in an order in which they can run."""
    values: Arrays
    """The inputs, and the outputs of those nodes."""


def evaluated(path: Path, inputs: Arrays, names: list[str]) -> Arrays:
    """The named tensors, from the first engine that runs the file."""
    errors = []
    for engine in EVALUATORS.values():
        try:
            return engine(path, inputs, names)
        except Exception as error:
            errors.append(summary(error))
    raise Unsupported(f"no engine runs {path.name}: {errors[0]}")


def trace_file(path: Path, inputs: Arrays) -> Trace:
    """Run the file, and keep every tensor that depends on the values of its inputs."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    reached, nodes = set(inputs), []
    for node in topologically_sorted(model.graph):
        # Shape and Size read only their input's shape, not its values.
        if reached.intersection(inputs_of(node)) and node.op_type not in ("Shape", "Size"):
            reached.update(node.output)
            nodes.append(node)
    names = [value.name for value in model.graph.output]
    names += [name for node in nodes for name in node.output if name]
    values = inputs | evaluated(path, inputs, [*dict.fromkeys(names)])
    return Trace(path, model, list(inputs), nodes, values)


class TensorIndex:
    """Finds, among many tensors, those whose values are near a given one's."""

    def __init__(self, values: Arrays) -> None:
        self._values = values
        self._by_size: dict[int, list[tuple[float, str]]] = defaultdict(list)
        for name, array in values.items():
            self._by_size[array.size].append((_magnitude(array), name))

    def nearest(self, array: Array) -> tuple[float, str]:
        """Return the error and name of the nearest tensor, or infinity and "" if there is none."""
        return min(self.near(array), default=(math.inf, ""))

    def near(self, array: Array, count: int = 4) -> list[tuple[float, str]]:
        """Return the errors and names of the `count` nearest tensors of the same size.

        For speed, the candidates are first ranked on a subset of their elements.
        """
        flat = array.reshape(-1)
        # Sample about 2,000 elements, and skip any tensor whose RMS differs by more than four
        # times.
        step = array.size // 2000 | 1
        own = _magnitude(array)
        sampled = [
            (_error(flat[::step], self._values[name].reshape(-1)[::step]), name)
            for magnitude, name in self._by_size[array.size]
            if array.size and magnitude / 4 <= own <= 4 * magnitude
        ]
        best = [name for _, name in sorted(sampled)[:count]]
        return [(_error(flat, self._values[name].reshape(-1)), name) for name in best]


def _error(actual: Array, expected: Array) -> float:
    """The relative error without masked values, so that no tensors match by their masks alone."""
    if actual.dtype.kind != "f" or expected.dtype.kind != "f":
        return 0 if np.array_equal(actual, expected) else math.inf
    is_shared = (actual == expected) & (np.abs(expected) >= _MASK)
    if is_shared.any():
        actual, expected = actual[~is_shared], expected[~is_shared]
    return relative_error(actual, expected)


def _magnitude(array: Array) -> float:
    return rms(array.astype(np.float32, copy=False)) if array.dtype.kind in "fiub" else 0
