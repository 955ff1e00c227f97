"""What the reference says that a backend must produce, kept in a folder between workers."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from samegraph.backends.contracts import Source
from samegraph.config.precisions import is_narrow
from samegraph.enums import Precision
from samegraph.files.cache import write_atomically
from samegraph.graph.model import Arrays, Graph, Node
from samegraph.graph.store import load_arrays, load_graph, save_arrays, save_graph
from samegraph.parity.observation import OUTPUT, Observation
from samegraph.parity.scales import for_narrow_precision
from samegraph.results.records import Parity

Bounds = dict[str, dict[str, float]]
"""The relative error allowed, by kind and then by name."""


@dataclass(frozen=True)
class Case:
    """A graph, its inputs, its right results, and how far from those a backend may be."""

    graph: Graph
    inputs: Arrays
    expected: Observation
    bounds: Bounds
    floors: dict[str, float] = field(default_factory=dict)
    """By tensor, the least norm that its error is divided by."""
    exponents: Observation = field(default_factory=dict)
    """The size of each element, for the tensors that are compared element by element."""
    source: Source | None = None
    """Only its file is stored."""
    sum_bounds: dict[str, float] = field(default_factory=dict)
    """The part of each gradient's bound that grows with the length of batch norm's sums."""


class ReferenceData:
    """Written and read one case at a time, so that memory does not grow with the network.

    A case belongs to one part of the gate: nodes, program, rescaled or segments.
    """

    def __init__(self, folder: Path, precision: Precision = Precision.FP32) -> None:
        """Cases are read with the bounds of that precision."""
        self.folder, self.precision = folder, precision

    def of_replica(self, rank: int) -> "ReferenceData":
        """Each further replica has the whole program on another batch."""
        return ReferenceData(self.folder / f"replica-{rank}", self.precision) if rank else self

    def add(self, part: str, case: Case, bounds: Bounds | None = None) -> Path:
        """The case has the bounds of fp32, and `bounds` are those of another precision."""
        folder = self.folder
        path = folder / f"{part}-{len(self.paths(part)):06}.case"
        save_graph(case.graph, path.with_suffix(".json"))
        plain = {
            "inputs": save_arrays(case.inputs, folder),
            "expected": self._saved(case.expected),
            "exponents": self._saved(case.exponents),
            "bounds": {self.precision: bounds, "fp32": case.bounds},
            "sum_bounds": case.sum_bounds,
            "floors": case.floors,
            "file": case.source and case.source.file,
        }
        write_atomically(path, json.dumps(plain))
        return path

    def conclude(self, reference_error: Parity | None) -> None:
        self.folder.mkdir(exist_ok=True)
        write_atomically(
            self.folder / "reference_error", json.dumps(reference_error and asdict(reference_error))
        )

    def paths(self, part: str) -> list[Path]:
        return sorted(self.folder.glob(f"{part}-*.case"))

    def cases(self, part: str) -> Iterator[Case]:
        return (load_case(path, self.precision) for path in self.paths(part))

    def program(self) -> Case | None:
        return next(self.cases("program"), None)

    def node_making(self, output: str) -> tuple[Case, Node]:
        """The node with that output, as it is checked alone, and the case that holds it."""
        pairs = ((case, node) for case in self.cases("nodes") for node in case.graph.nodes)
        return next((case, node) for case, node in pairs if node.output == output)

    @property
    def reference_error(self) -> Parity | None:
        """Why no backend can pass, however well it agrees."""
        plain = json.loads((self.folder / "reference_error").read_text(encoding="utf-8"))
        return Parity(**plain) if plain else None

    def _saved(self, tensors: Observation) -> dict[str, dict[str, str]]:
        return {kind: save_arrays(group, self.folder) for kind, group in tensors.items()}


def load_case(path: Path, precision: Precision) -> Case:
    """One of the cases that `ReferenceData` has stored, with the bounds of that precision."""
    plain, folder = json.loads(path.read_text(encoding="utf-8")), path.parent

    def loaded(indexes: dict[str, Any]) -> Observation:
        return {kind: load_arrays(index, folder) for kind, index in indexes.items()}

    case = Case(
        load_graph(path.with_suffix(".json")),
        load_arrays(plain["inputs"], folder),
        loaded(plain["expected"]),
        plain["bounds"][precision],
        plain["floors"],
        loaded(plain["exponents"]),
        Source(file=plain["file"]) if plain["file"] else None,
        plain["sum_bounds"],
    )
    return in_narrow_precision(case) if is_narrow(precision) else case


def in_narrow_precision(case: Case) -> Case:
    """Only outputs are still compared element by element: small gradients may underflow."""
    outputs = case.exponents.get(OUTPUT, {})
    return replace(
        case, exponents={OUTPUT: {k: for_narrow_precision(x) for k, x in outputs.items()}}
    )
