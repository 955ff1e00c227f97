"""Every network of the zoo through the gate, on every framework, in inference and training."""

import argparse
import sys
import time
from pathlib import Path

import samegraph
from samegraph.enums import Mode, Status
from samegraph.files.cache import cache_folder
from samegraph.plugins import load_plugin, whole_code_digest
from samegraph.results.files import write_json

_BACKENDS = "pytorch,tensorflow,jax,onnxruntime,mxnet,openvino"
# MXNet is retired, so the operators that it lacks will stay missing.
_MIN_SHARE = {"mxnet": 0.9}
_NETWORKS = load_plugin("zoo.catalogue").NETWORKS


def _verified(model: str, backends: str, folder: Path) -> samegraph.Results:
    path = folder / f"{model} on {backends}.json"
    if not path.exists():
        began = time.monotonic()
        results = samegraph.verify(model, backends=backends, timeout=3600)
        write_json(results, path)
        print(f"{model}: {time.monotonic() - began:.0f} s, {results!r}", file=sys.stderr)
    return samegraph.load_results(path)


def _cell(rows: list[samegraph.Row]) -> str:
    """The error that came nearest to its bound, as a share of it, for each mode."""
    shares = [
        row.problem.partition(":")[0]
        if row.problem
        else f"{max(x['error'] / x['allowed'] for x in row.parity.margins.values()):.2f}"
        for row in rows
    ]
    return ", ".join(shares)


def _miscounts(rows: list[samegraph.Row]) -> list[str]:
    """Where the catalogue, which `list models` shows, disagrees with the graph."""
    faults = []
    for row in rows:
        network, flops = _NETWORKS[row.model], row.flops.get("inference")
        if row.mode == Mode.TRAIN and row.parameters != network.parameters:
            faults.append(f"{row.model} has {row.parameters:_} parameters")
        if flops and flops // row.batch_size != network.flops:
            faults.append(f"{row.model} has {flops // row.batch_size:_} FLOPs")
    return list(dict.fromkeys(faults))


def _report(rows: list[samegraph.Row]) -> bool:
    labels = list(dict.fromkeys(row.label for row in rows))
    print(f"| Network | {' | '.join(labels)} |\n|{' --- |' * (1 + len(labels))}")
    for model in dict.fromkeys(row.model for row in rows):
        cells = (_cell([x for x in rows if (x.model, x.label) == (model, y)]) for y in labels)
        print(f"| `{model}` | {' | '.join(cells)} |")
    is_sound, totals = True, []
    for label in labels:
        own = [row for row in rows if row.label == label]
        passed = sum(not row.problem for row in own)
        totals.append(f"{passed} of {len(own)}")
        is_sound &= passed >= _MIN_SHARE.get(label, 1) * len(own)
        is_sound &= all(row.status == Status.UNSUPPORTED for row in own if row.problem)
    print(f"| Passed | {' | '.join(totals)} |\n")
    for row in (row for row in rows if row.problem):
        print(f"{row.model}, {row.label} ({row.mode}): {row.problem}")
    print(*(faults := _miscounts(rows)), sep="\n")
    return is_sound and not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_NETWORKS))
    parser.add_argument("--backends", default=_BACKENDS)
    parser.add_argument(
        "--keep",
        type=Path,
        default=cache_folder("matrix") / whole_code_digest()[:16],
        help="the folder for each network's results; those that it holds are not verified again",
    )
    given = parser.parse_args()
    given.keep.mkdir(parents=True, exist_ok=True)
    runs = [_verified(model, given.backends, given.keep) for model in given.models]
    return 0 if _report([row for results in runs for row in results.rows]) else 1


if __name__ == "__main__":
    sys.exit(main())
