"""The results that a backend must produce, stored in a folder that the workers share.

They come from the *reference*: the model's graph, evaluated in float64.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from samegraph.backends.contracts import Source
from samegraph.config.precisions import is_narrow
from samegraph.enums import Precision
from samegraph.files.cache import write_atomically
from samegraph.graph.model import LARGE_WEIGHTS, Arrays, Graph, Node
from samegraph.graph.store import load_arrays, load_graph, save_arrays, save_graph
from samegraph.parity.observation import OUTPUT, Observation
from samegraph.parity.scales import for_narrow_precision
from samegraph.results.records import Parity

Bounds = dict[str, dict[str, float]]
"""The relative error allowed, by kind (output, gradient or running statistic) and then by name."""
_LIGHT_ACTIVATIONS = 500_000_000


def is_light(graph: Graph) -> bool:
    """Whether this is an inference graph so small that its check may trade memory for speed."""
    if graph.training or graph.weight_count >= LARGE_WEIGHTS:
        return False
    return graph.activation_count < _LIGHT_ACTIVATIONS


@dataclass(frozen=True)
class Case:
    """One test of a backend: a graph, its inputs, its expected results and the errors allowed."""

    graph: Graph
    inputs: Arrays
    expected: Observation
    """The correct results, by kind (output, gradient or running statistic) and then by name."""
    bounds: Bounds
    floors: dict[str, float] = field(default_factory=dict)
    """By tensor, the minimum divisor of its error, which is used where its own norm is smaller."""
    exponents: Observation = field(default_factory=dict)
    """What each element's error is divided by, as a power of two (see `scales.py`).

    Only tensors that are compared element by element have an entry.
    """
    source: Source | None = None
    """The module or file that the graph came from. A stored case keeps the file, not the module."""
    sum_bounds: dict[str, float] = field(default_factory=dict)
    """The part of each gradient's bound that grows with the length of batch norm's sums."""
    nodes: list[str] = field(default_factory=list)
    """For a case cut from a quantised or half-precision file, the names of the nodes it checks."""
    rounding: Observation = field(default_factory=dict)
    """For each quantised output, its `step`, and the `lowest` and `highest` correct rounding."""


@dataclass(frozen=True)
class Notes:
    """What the reference found out about a model, for the backends' checks."""

    undefined_nodes: list[str] = field(default_factory=list)
    """The nodes whose results on the reference's inputs are undefined."""
    left_out: dict[str, str] | None = None
    """If only a part of the model has a reference, how each other node is checked, by its name."""
    left_out_reasons: dict[str, str] = field(default_factory=dict)
    """Why each of those nodes is not in that part."""
    caveat: str | None = None
    """What a decoder's pass does not show."""
    fixed_cache_obstacle: str | None = None
    """Why a decoder cannot run on a cache of fixed length."""


@dataclass(frozen=True)
class ReferenceData:
    """A folder of cases, each for one part of the gate: nodes, program, rescaled or segments.

    These parts check each node alone, the whole graph, the whole graph on scaled inputs, and runs
    of consecutive nodes. A quantised or half-precision file has parts of its own, and so has a file
    with unsupported nodes. Cases are written and read one at a time, so that memory does not grow
    with the network.
    """

    folder: Path
    precision: Precision = Precision.FP32
    """Cases are read with the bounds of this precision."""

    def of_replica(self, rank: int) -> "ReferenceData":
        """Return the reference data of one data-parallel replica.

        Rank 0 uses this folder. Every other rank has a subfolder with only the whole program's
        case, on a batch of its own.
        """
        return ReferenceData(self.folder / f"replica-{rank}", self.precision) if rank else self

    def of_graph(self, name: str) -> "ReferenceData":
        """Return the reference data of one of a decoder's graphs."""
        return ReferenceData(self.folder / name, self.precision)

    def add(self, part: str, case: Case, bounds: Bounds | None = None) -> Path:
        """Store a case, and return its path.

        `case.bounds` must be for fp32. If `self.precision` is not fp32, give its bounds as
        `bounds`.
        """
        path = self.folder / f"{part}-{len(self.paths(part)):06}.case"
        save_graph(case.graph, path.with_suffix(".json"))
        stored = {
            "inputs": save_arrays(case.inputs, self.folder),
            "expected": self._saved(case.expected),
            "exponents": self._saved(case.exponents),
            "bounds": {self.precision: bounds, Precision.FP32: case.bounds},
            "sum_bounds": case.sum_bounds,
            "floors": case.floors,
            "nodes": case.nodes,
            "rounding": self._saved(case.rounding),
            "file": case.source and case.source.file,
        }
        write_atomically(path, json.dumps(stored))
        return path

    def discard(self, part: str) -> None:
        """Delete that part's cases."""
        for path in self.paths(part):
            path.unlink()

    def finish(self, reference_error: Parity | None) -> None:
        """Record the `reference_error`, or that there is none. Call it after the last `add`."""
        self.folder.mkdir(exist_ok=True)
        text = json.dumps(reference_error and asdict(reference_error))
        write_atomically(self.folder / "reference_error", text)

    @property
    def notes(self) -> Notes:
        """What `update_notes` has recorded."""
        path = self.folder / "notes.json"
        return Notes(**json.loads(path.read_text(encoding="utf-8"))) if path.exists() else Notes()

    def update_notes(self, **changes: Any) -> None:
        """Record new values for these fields of `notes`."""
        self.folder.mkdir(exist_ok=True)
        text = json.dumps(asdict(replace(self.notes, **changes)))
        write_atomically(self.folder / "notes.json", text)

    def set_parts(
        self, readable: Graph | None, left_out: Mapping[str, str], reasons: Mapping[str, str]
    ) -> None:
        """Record that the cases are of the graph of `readable_file`, a part of the model."""
        if readable:
            save_graph(readable, self.folder / "readable.json")
        self.update_notes(left_out=left_out, left_out_reasons=reasons)

    @property
    def readable_file(self) -> Path:
        """The ONNX file of the nodes that have a canonical form, if not all of the model's do."""
        return self.folder / "readable.onnx"

    def readable_graph(self) -> Graph | None:
        """The graph that `set_parts` has recorded, if any."""
        path = self.folder / "readable.json"
        return load_graph(path) if path.exists() else None

    def paths(self, part: str) -> list[Path]:
        """The files of that part's cases, in the order in which they were added."""
        return sorted(self.folder.glob(f"{part}-*.case"))

    def cases(self, part: str) -> Iterator[Case]:
        """Load that part's cases, one at a time."""
        return (load_case(path, self.precision) for path in self.paths(part))

    def program(self) -> Case | None:
        """The case of the whole program, if there is one."""
        return next(self.cases("program"), None)

    def find_node(self, output: str) -> tuple[Case, Node]:
        """Find the isolated node with that output. Returns the case that holds it, and the node."""
        pairs = ((case, node) for case in self.cases("nodes") for node in case.graph.nodes)
        return next((case, node) for case, node in pairs if node.output == output)

    @property
    def reference_error(self) -> Parity | None:
        """The verdict that replaces a pass if the reference is wrong or insensitive, or None."""
        stored = json.loads((self.folder / "reference_error").read_text(encoding="utf-8"))
        return Parity(**stored) if stored else None

    def _saved(self, tensors: Observation) -> dict[str, dict[str, str]]:
        return {kind: save_arrays(group, self.folder) for kind, group in tensors.items()}


def load_case(path: Path, precision: Precision) -> Case:
    """Load a case that `ReferenceData` has stored, with the bounds of that precision."""
    stored = json.loads(path.read_text(encoding="utf-8"))

    def loaded(indexes: dict[str, Any]) -> Observation:
        return {kind: load_arrays(index, path.parent) for kind, index in indexes.items()}

    case = Case(
        load_graph(path.with_suffix(".json")),
        load_arrays(stored["inputs"], path.parent),
        loaded(stored["expected"]),
        stored["bounds"][precision],
        stored["floors"],
        loaded(stored["exponents"]),
        Source(file=stored["file"]) if stored["file"] else None,
        stored["sum_bounds"],
        stored["nodes"],
        loaded(stored["rounding"]),
    )
    if not is_narrow(precision):
        return case
    # Keep the per-element scales only for outputs, since small gradients may underflow in a narrow
    # precision.
    outputs = {k: for_narrow_precision(x) for k, x in case.exponents.get(OUTPUT, {}).items()}
    return replace(case, exponents={OUTPUT: outputs})
