"""ONNX's own node cases through every converter, as the table of docs/operators.md."""

import argparse
import re
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from samegraph.workers.frameworks import ALL
from tests.support.lab import Lab
from tests.support.node_cases import onnx_cases, outcomes, prepared

_PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
_MARKER = "<!-- `make measure-operators` writes the rest of this page. -->"


def _reason(outcome: str) -> str:
    """Without the names and types that set apart cases refused for one cause."""
    reason = re.sub(r"^refused: (node \S+( \(\w+\))?: )?", "", outcome)
    if re.search(r"\b(u?int|b?float|bool)\w*|element type|plain numbers|type of the", reason):
        return "element type"
    return re.sub(r"( is| are) not supported$", "", reason)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default=",".join(ALL))
    parser.add_argument("operators", nargs="*", help="only these, and the page is left alone")
    options = parser.parse_args()
    backends = options.backends.split(",")
    chosen = {op: c for op, c in onnx_cases().items() if op in (options.operators or [op])}
    with tempfile.TemporaryDirectory() as folder, closing(Lab(None)) as lab:
        cases = [prepared(case, Path(folder)) for group in chosen.values() for case in group]
        found = {backend: outcomes(lab, backend, cases) for backend in backends}
    lines = [f"| Operator | Cases | {' | '.join(backends)} | Refused for |"]
    lines.append("|---" * (len(backends) + 3) + "|")
    for op in [*chosen, "All"]:
        names = [case.name for case in cases if op in (case.op, "All")]
        passes = [sum(found[backend][name] == "pass" for name in names) for backend in backends]
        told = (found[backend][name] for backend in backends for name in names if op != "All")
        reasons = Counter(_reason(outcome) for outcome in told if outcome != "pass")
        lines.append(
            f"| {op} | {len(names)} | {' | '.join(map(str, passes))} | {'; '.join(reasons)} |"
        )
    faults = [
        f"{backend}, {name}: {outcome}"
        for backend, told in found.items()
        for name, outcome in told.items()
        if outcome.startswith(("wrong", "crashed"))
    ]
    print("\n".join([*lines, *faults, f"{len(faults)} wrong or crashed"]))
    if not faults and not options.operators and backends == list(ALL):
        introduction = _PAGE.read_text(encoding="utf-8").partition(_MARKER)[0]
        _PAGE.write_text("\n".join([introduction + _MARKER, "", *lines, ""]), encoding="utf-8")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
