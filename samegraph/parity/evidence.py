"""What the reference says that a backend must produce, and its passage between workers."""

import json
from dataclasses import asdict, dataclass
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


@dataclass(frozen=True)
class Evidence:
    cases: dict[str, Case]
    """`nodes` and `program`; neither, if the reference itself is unsound."""
    objection: Parity | None = None
    """Why no backend can pass, however well it agrees."""


def save_evidence(evidence: Evidence, folder: Path) -> None:
    cases = {}
    for part, case in evidence.cases.items():
        save_graph(case.graph, folder / f"{part}.json")
        cases[part] = {
            "inputs": save_arrays(case.inputs, folder),
            "expected": {kind: save_arrays(group, folder) for kind, group in case.expected.items()},
            "bounds": case.bounds,
        }
    objection = evidence.objection and asdict(evidence.objection)
    folder.mkdir(exist_ok=True)
    write_atomically(folder / "evidence.json", json.dumps({"cases": cases, "objection": objection}))


def load_evidence(folder: Path) -> Evidence:
    plain = json.loads((folder / "evidence.json").read_text(encoding="utf-8"))
    cases = {
        part: Case(
            load_graph(folder / f"{part}.json"),
            load_arrays(case["inputs"], folder),
            {kind: load_arrays(index, folder) for kind, index in case["expected"].items()},
            case["bounds"],
        )
        for part, case in plain["cases"].items()
    }
    return Evidence(cases, plain["objection"] and Parity(**plain["objection"]))
