"""ONNX's own node cases through every converter, as the table of docs/reference/operators.md."""

import argparse
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from samegraph.backends.catalogue import BACKENDS
from tests.support.lab import RETIRED, Lab
from tests.support.models.node_cases import outcomes, prepared, single_node_cases

_PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference" / "operators.md"
_MARKER = "<!-- `make measure-operators` writes the rest of this page. -->"
_REASONS = "Refused for"
# These use PyTorch's or ONNX Runtime's converter, and three of them take seconds for each case.
_LEFT_OUT = ("opencv", "litert", "executorch", "iree")
_CONVERTERS = [x for x in BACKENDS if x not in _LEFT_OUT and ("+" not in x or "keras+" in x)]
_Table = dict[str, dict[str, str]]
"""By operator, then by column."""


def _reason(outcome: str) -> str:
    """Without the names and types that set apart cases refused for one cause."""
    reason = re.sub(r"^refused: (node \S+( \(\w+\))?: )?", "", outcome)
    if re.search(r"\b(u?int|b?float|bool)\w*|element type|plain numbers|type of the", reason):
        return "element type"
    if re.search(r"^OpenVINO .* Requested output shape \S*\b0\b", reason):
        return "OpenVINO cannot reshape to an empty tensor"
    reason = re.sub(r" node with name '.*'$", "", reason)
    return re.sub(r"( is| are) not supported$", "", reason)


def _lines(table: _Table) -> list[str]:
    columns = ["Cases", *(name for name in BACKENDS if name in table["All"]), _REASONS]
    rows = [["Operator", *columns]]
    rows += ([op, *(row.get(column, "") for column in columns)] for op, row in table.items())
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [heading, "|---" * len(rows[0]) + "|", *body]


def _with_other_columns(table: _Table, written: str) -> _Table:
    """Adds what the page says of the backends that were not run."""
    heading, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in written.strip().splitlines()
    )
    old = {op: dict(zip(heading[1:], cells, strict=True)) for op, *cells in rows}
    merged = {}
    for op, row in table.items():
        before = old.get(op, {})
        reasons = (x for each in (before, row) for x in each.get(_REASONS, "").split("; ") if x)
        merged[op] = before | row | {_REASONS: "; ".join(dict.fromkeys(reasons))}
    return merged


def _write_page(table: _Table) -> None:
    introduction, _, written = _PAGE.read_text(encoding="utf-8").partition(_MARKER)
    if not set(_CONVERTERS) <= set(table["All"]):
        table = _with_other_columns(table, written)
    _PAGE.write_text("\n".join([introduction + _MARKER, "", *_lines(table), ""]), encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default=",".join(_CONVERTERS), help="the page keeps the rest")
    parser.add_argument("operators", nargs="*", help="only these, and the page is left alone")
    options = parser.parse_args()
    backends = options.backends.split(",")
    chosen = {op: c for op, c in single_node_cases().items() if op in (options.operators or [op])}
    with tempfile.TemporaryDirectory() as folder, closing(Lab(None)) as lab:
        cases = [prepared(case, Path(folder)) for group in chosen.values() for case in group]
        found = {backend: outcomes(lab, backend, cases) for backend in backends}
    table: _Table = {}
    explained = [backend for backend in backends if backend not in RETIRED]
    for op in [*chosen, "All"]:
        names = [case.name for case in cases if op in (case.op, "All")]
        passes = {b: str(sum(found[b][name] == "pass" for name in names)) for b in backends}
        told = (found[backend][name] for backend in explained for name in names if op != "All")
        reasons = dict.fromkeys(_reason(outcome) for outcome in told if outcome != "pass")
        table[op] = {"Cases": str(len(names)), **passes, _REASONS: "; ".join(reasons)}
    faults = [
        f"{backend}, {name}: {outcome}"
        for backend, told in found.items()
        for name, outcome in told.items()
        if outcome.startswith(("wrong", "crashed"))
    ]
    print("\n".join([*_lines(table), *faults, f"{len(faults)} wrong or crashed"]))
    if not faults and not options.operators and set(backends) <= set(_CONVERTERS):
        _write_page(table)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
