"""Exports three models to every framework, and uses each in a Python that cannot import samegraph.

The README's code must give the float64 reference's outputs, and its training step must lower the
loss.
`ARGS` may name some of the models or frameworks.
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.parity.findings import compare, margin
from samegraph.parity.observation import OUTPUT
from samegraph.parity.reference_data import Case
from tests.support.commands import bench
from tests.support.exports import used
from tests.support.lab import Lab, Specimen

_MODELS = {
    "googlenet": "googlenet",
    "lstm": "imdb_lstm",
    "minilm": "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx",
}
_BATCH_SIZE = 2


def _reference_case(model: str, folder: Path) -> Case:
    """Inputs, with the outputs and the bounds of the float64 reference in inference."""
    path = folder / "model.onnx"
    bench("export", "--model", model, "--output", path).check_returncode()
    with closing(Lab(None)) as lab:
        specimen = Specimen(lab.reference(), path, folder, batches=(_BATCH_SIZE, _BATCH_SIZE))
        case: Case = specimen.reference_data("infer").program()
    return case


def _works(model: str, to: str, case: Case, folder: Path) -> bool:
    began = time.perf_counter()
    flags = ("--model", model, "--batch-size", _BATCH_SIZE, "--to", to, "--output", folder)
    exported = bench("export", *flags)
    print(f"{model} to {to}: exit code {exported.returncode}, {time.perf_counter() - began:.0f} s")
    if exported.returncode:
        print(f"  {exported.stderr.splitlines()[-1]}", flush=True)
        return False
    for line in exported.stdout.splitlines()[1:]:
        print(f"  {line}")
    before, _, after = used(to, folder, [case.inputs[name] for name in case.graph.inputs])
    findings = compare(case, {OUTPUT: dict(zip(case.graph.outputs, before, strict=True))})
    worst = margin(findings)
    print(f"  Without samegraph: relative error {worst['error']:.1e} of {worst['allowed']:.1e}")
    # The README's example loss is the first output's mean squared distance from 1.
    losses = [float(np.mean((outputs[0].astype(float) - 1) ** 2)) for outputs in (before, after)]
    print(f"  Loss before and after a step: {losses[0]:.6f}, {losses[1]:.6f}", flush=True)
    return all(finding.passed for finding in findings) and losses[1] < losses[0]


def main(chosen: list[str]) -> int:
    if unknown := set(chosen).difference(_MODELS, EXPORT_FORMATS):
        sys.exit(f"unknown {min(unknown)}; choose from {', '.join([*_MODELS, *EXPORT_FORMATS])}")
    outcomes = []
    for name in [x for x in _MODELS if x in chosen] or list(_MODELS):
        with tempfile.TemporaryDirectory() as scratch:
            case = _reference_case(_MODELS[name], Path(scratch))
            for to in [x for x in EXPORT_FORMATS if x in chosen] or list(EXPORT_FORMATS):
                outcomes.append(_works(_MODELS[name], to, case, Path(scratch, to)))
    print(f"{sum(outcomes)} of {len(outcomes)} exports gave the reference's outputs and trained")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
