"""Measures the parity gate and `compare` on quantised copies of ResNet-18 and MiniLM.

`files` verifies each copy, `faults` plants faults in the engine, and `seeds` counts false alarms.
`layers` and `mild-layers` ruin one scale at a time. `debugger` sets each layer's SQNR beside that
of ONNX Runtime's quantisation debugger.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.config.model_spec import parse_model
from samegraph.results.records import Row
from tests.support.commands import BENCH
from tests.support.lab import Lab
from tests.support.models.networks import normal
from tests.support.models.quantised import with_ruined_scale
from tests.support.planted_files import FAULTS, nodes_for, with_fault

_MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
_ENGINES = "onnxruntime,openvino"
_WITH_FAULTS = ("resnet-qdq", "resnet-qoperator", "minilm-int8", "minilm-int4")
_FAULTS_OF_A_KIND, _SEEDS, _RUINED_LAYERS = 5, 10, 20
_MILD_FACTORS, _SEVERE_FACTORS = (0.125, 0.25, 4, 8), (0.0625, 16)


def _make_files(lab: Lab, folder: Path) -> None:
    """Save the float models and their copies. ResNet-18 is calibrated on 16 random images."""
    tools, reference = lab.quantiser(), lab.reference().rpc()

    def path(name: str) -> str:
        return str(folder / f"{name}.onnx")

    export = ["export", "--model", "timm:resnet18.a1_in1k", "--output", path("exported")]
    subprocess.run([*BENCH, *export], check=True, capture_output=True)
    tools.fold(path("exported"), path("resnet"))
    (image,) = onnx.load(path("resnet")).graph.input
    np.savez(samples := str(folder / "samples.npz"), **{image.name: normal(16, 3, 224, 224)})
    tools.convert(path("resnet"), path("resnet-default-qdq"), "default-qdq", samples)
    tools.convert(path("resnet"), path("resnet-8-bit-qdq"), "qdq", samples, reduce_range=False)
    for kind in ("qdq", "qoperator"):
        least = {"MinimumRealRange": 2e-4}
        tools.convert(path("resnet"), path(f"resnet-{kind}"), kind, samples, extra_options=least)
    for name, file in (("minilm", "model.onnx"), ("minilm-int8", "model_quantized.onnx")):
        downloaded = reference.download(parse_model(_MINILM), f"onnx/{file}")
        Path(path(name)).write_bytes(Path(downloaded).read_bytes())
    for kind in ("fp16", "int4"):
        tools.convert(path("minilm"), path(f"minilm-{kind}"), kind)


def _verified(path: Path, backends: str | list[str], **options: object) -> list[Row]:
    if path.stem.startswith("minilm"):
        options["shape"] = "sequence_length=32"
    return samegraph.verify(path, backends=backends, mode="infer", device="cpu", **options).rows


def _verify_files(lab: Lab, folder: Path) -> None:
    for path in sorted(folder.glob("*-*.onnx")):
        for row in _verified(path, _ENGINES, reproducers=folder / "reproducers"):
            print(f"| {path.stem} | {row.label} | {row.problem or 'pass'} |", flush=True)


def _plant_faults(lab: Lab, folder: Path) -> None:
    shuffler = random.Random(0)
    models = {name: onnx.load(folder / f"{name}.onnx") for name in _WITH_FAULTS}
    plans: dict[str, list[tuple[str, str]]] = {name: [] for name in models}
    for fault in FAULTS:
        suited = [name for name, model in models.items() if nodes_for(model, fault)]
        for name in (suited * _FAULTS_OF_A_KIND)[:_FAULTS_OF_A_KIND]:
            plans[name].append((fault, shuffler.choice(nodes_for(models[name], fault))))
    placed = 0
    for name, plan in plans.items():
        planted = {f"onnxruntime+fault-{n}": with_fault(*each) for n, each in enumerate(plan)}
        BACKENDS.update(planted)
        rows = _verified(folder / f"{name}.onnx", list(planted))
        for (fault, node), row in zip(plan, rows, strict=True):
            placed += row.parity.verdict == "fail" and row.parity.bad_nodes == [node]
            print(f"| {name} | {fault} | {node} | {row.problem} |", flush=True)
    print(f"{placed} of {sum(map(len, plans.values()))} faults were caught at their node")


def _count_false_alarms(lab: Lab, folder: Path) -> None:
    print("| File | Verdicts | Not a pass | Largest share of a bound used |")
    for name in _WITH_FAULTS:
        path = folder / f"{name}.onnx"
        rows = [row for seed in range(_SEEDS) for row in _verified(path, "onnxruntime", seed=seed)]
        alarms = [row for row in rows if row.problem]
        for row in alarms:
            print(f"{name}, seed {row.seed}: {row.problem}", file=sys.stderr)
        used = max(x["error"] / x["allowed"] for row in rows for x in row.parity.margins.values())
        print(f"| {name} | {len(rows)} | {len(alarms)} | {used:.2f} |", flush=True)


def _ruin_layers(factors: tuple[float, ...], lab: Lab, folder: Path) -> None:
    shuffler = random.Random(0)
    source = folder / "resnet-qdq.onnx"
    products = [x.name for x in onnx.load(source).graph.node if x.op_type in ("Conv", "Gemm")]
    trials = [
        (layer, shuffler.choice(factors), bool(number % 2))
        for number, layer in enumerate(shuffler.sample(products, _RUINED_LAYERS))
    ]
    with tempfile.TemporaryDirectory() as name:
        paths = [
            with_ruined_scale(source, Path(name, f"{n}.onnx"), *x) for n, x in enumerate(trials)
        ]
        results = samegraph.compare(
            folder / "resnet.onnx", paths, no_verify=True, time_limit=1, eval_samples=2
        )
    assert results.comparison
    firsts = 0
    for (layer, factor, of_weights), found in zip(
        trials, results.comparison.candidates, strict=True
    ):
        first, second = found.worst_layers[:2]
        firsts += first.node == layer
        scale = f"{'weights' if of_weights else 'output'} x{factor}"
        print(f"| {layer} | {scale} | {first.node} {first.error:.2f} | {second.error:.2f} |")
    print(f"The ruined layer came first in {firsts} of {len(trials)} trials")


def _compare_with_debugger(lab: Lab, folder: Path) -> None:
    parent, samples = str(folder / "resnet.onnx"), str(folder / "samples.npz")
    print("| File | Tensors in both | Only in the debugger | Largest difference, dB |")
    for name in ("resnet-qdq", "resnet-default-qdq"):
        copy = str(folder / f"{name}.onnx")
        theirs = lab.quantiser().debugger_sqnr(parent, copy, samples)
        found = samegraph.compare(parent, copy, inputs=samples, no_verify=True, time_limit=1)
        assert found.comparison
        ours = {layer.output: layer.cumulative_sqnr_db for layer in found.comparison.worst_layers}
        gaps = [abs(own - theirs[x]) for x, own in ours.items() if x in theirs and own is not None]
        print(f"| {name} | {len(gaps)} | {len(theirs) - len(gaps)} | {max(gaps):.2f} |", flush=True)


def main() -> None:
    measures: dict[str, Callable[[Lab, Path], None]] = {
        "files": _verify_files,
        "faults": _plant_faults,
        "seeds": _count_false_alarms,
        "layers": partial(_ruin_layers, _SEVERE_FACTORS),
        "mild-layers": partial(_ruin_layers, _MILD_FACTORS),
        "debugger": _compare_with_debugger,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="+", choices=measures)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, closing(Lab(None)) as lab:
        folder = (options.folder or Path(name)).resolve()
        folder.mkdir(exist_ok=True)
        if not (folder / "minilm-int4.onnx").exists():
            _make_files(lab, folder)
        for what in options.what:
            measures[what](lab, folder)


if __name__ == "__main__":
    main()
