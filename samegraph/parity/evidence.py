"""What the reference says that a backend must produce, kept in a folder between workers."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from samegraph.cache import write_atomically
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.store import load_arrays, load_graph, save_arrays, save_graph
from samegraph.parity.observation import Observation
from samegraph.results import Parity

Bounds = dict[str, dict[str, float]]
"""The relative error allowed, by kind and then by name."""


@dataclass(frozen=True)
class Case:
    graph: Graph
    inputs: Arrays
    expected: Observation
    bounds: Bounds
    floors: dict[str, float] = field(default_factory=dict)
    """The least divisors of the gradients' errors."""


class Evidence:
    """Written and read one case at a time, so that memory does not grow with the network."""

    def __init__(self, folder: Path, precision: str = "fp32") -> None:
        """Cases are read with the bounds of that precision."""
        self._folder, self.precision = folder, precision

    def of_replica(self, rank: int) -> "Evidence":
        """Each further replica has the whole program on another batch."""
        return Evidence(self._folder / f"replica-{rank}", self.precision) if rank else self

    def add_program(self, case: Case, bounds: Bounds | None = None) -> None:
        """The case has the bounds of fp32, and `bounds` are those of another precision."""
        self._save("program", case, bounds)

    def add_nodes(self, index: int, case: Case, bounds: Bounds | None = None) -> None:
        self._save(f"nodes-{index:06}", case, bounds)

    def conclude(self, objection: Parity | None) -> None:
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / "objection", json.dumps(objection and asdict(objection)))

    def program(self) -> Case | None:
        path = self._folder / "program.case"
        return self._load(path) if path.exists() else None

    def nodes(self) -> Iterator[Case]:
        return map(self._load, sorted(self._folder.glob("nodes-*.case")))

    @property
    def objection(self) -> Parity | None:
        """Why no backend can pass, however well it agrees."""
        plain = json.loads((self._folder / "objection").read_text(encoding="utf-8"))
        return Parity(**plain) if plain else None

    def _save(self, name: str, case: Case, bounds: Bounds | None) -> None:
        folder = self._folder
        save_graph(case.graph, folder / f"{name}.json")
        plain = {
            "inputs": save_arrays(case.inputs, folder),
            "expected": {kind: save_arrays(group, folder) for kind, group in case.expected.items()},
            "bounds": {self.precision: bounds, "fp32": case.bounds},
            "floors": case.floors,
        }
        write_atomically(folder / f"{name}.case", json.dumps(plain))

    def _load(self, path: Path) -> Case:
        plain = json.loads(path.read_text(encoding="utf-8"))
        return Case(
            load_graph(path.with_suffix(".json")),
            load_arrays(plain["inputs"], self._folder),
            {kind: load_arrays(index, self._folder) for kind, index in plain["expected"].items()},
            plain["bounds"][self.precision],
            plain["floors"],
        )
