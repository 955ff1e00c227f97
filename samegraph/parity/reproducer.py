"""Saves the node that a backend got wrong, with its inputs and right values, for a bug report."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from samegraph.contracts import Target
from samegraph.graph.model import Arrays, Graph, Node
from samegraph.graph.modes import for_inference
from samegraph.parity.cut import cotangent_name
from samegraph.parity.evidence import Case, Evidence
from samegraph.parity.observation import GRADIENT, OUTPUT
from samegraph.plugins import load_plugin
from samegraph.results import Row

_README = """{label} {version} on {device}: {detail}

model.onnx        The node alone. The right values below come from a float64 evaluation.
test_data_set_0/  Its inputs and right outputs, in the layout of ONNX's own tests.
{training}
To see the failure again:

    samegraph verify --model model.onnx --inputs test_data_set_0 --backends {label} --mode {mode}
"""
_TRAINING = """training.npz      In training mode: each output, a cotangent for it, and the right
                  gradient of sum(output * cotangent) with respect to each input.
"""


def save_reproducer(row: Row, whole: Graph, evidence: Evidence, parent: Path) -> Path:
    """A new folder under `parent`, for a row that failed at a node."""
    assert row.parity.node is not None
    output = row.parity.node["outputs"][0][0]
    case, node = next((c, n) for c in evidence.nodes() for n in c.graph.nodes if n.output == output)
    original = next(each for each in whole.nodes if each.output == output)
    parent.mkdir(parents=True, exist_ok=True)
    prefix = re.sub(r"[^\w.+-]+", "_", f"{row.label}-{row.mode}-{node.name}", flags=re.A)[:80]
    folder = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=parent))

    values = case.graph.weights | case.inputs
    is_stored = [name in whole.weights for name in original.inputs]
    names = {leaf: f"input_{place}" for place, leaf in enumerate(node.inputs)}
    names |= {name: f"output_{place}" for place, name in enumerate(node.outputs)}
    stored = {names[x]: values[x] for x, kept in zip(node.inputs, is_stored, strict=True) if kept}
    fed = {names[leaf]: values[leaf] for leaf in node.inputs if names[leaf] not in stored}
    first, *further = outputs = tuple(names[name] for name in node.outputs)
    inputs = tuple(names[leaf] for leaf in node.inputs)
    alone = replace(node, inputs=inputs, output=first, further=tuple(further))
    types = {new: case.graph.types[old] for old, new in names.items()}
    graph = for_inference(Graph((alone,), types, tuple(fed), outputs, stored))
    model = load_plugin("converters.onnxruntime").convert(graph, Target(), None).native
    (folder / "model.onnx").write_bytes(model)

    right = {names[name]: case.expected[OUTPUT][name] for name in node.outputs}
    # Batch norm's outputs in training are not those of the file, which infers.
    _write_data_set(
        folder / "test_data_set_0", fed, {} if node.attributes.get("training") else right
    )
    if case.graph.training:
        np.savez(folder / "training.npz", **right, **_gradients(case, node, names))  # type: ignore[arg-type]
    about = {"detail": row.parity.detail, "training": _TRAINING * case.graph.training}
    text = _README.format_map(vars(row) | about | {"label": row.label.partition("#")[0]})
    (folder / "README.txt").write_text(text, encoding="utf-8")
    return folder


def _write_data_set(folder: Path, inputs: Arrays, outputs: Arrays) -> None:
    folder.mkdir()
    for kind, arrays in (("input", inputs), ("output", outputs)):
        for index, (name, array) in enumerate(arrays.items()):
            tensor = numpy_helper.from_array(array, name)
            (folder / f"{kind}_{index}.pb").write_bytes(tensor.SerializeToString())


def _gradients(case: Case, node: Node, names: dict[str, str]) -> Arrays:
    gradients = case.expected[GRADIENT]
    cotangents = {name: case.inputs.get(cotangent_name(name)) for name in node.outputs}
    return {f"cotangent_of_{names[k]}": x for k, x in cotangents.items() if x is not None} | {
        f"gradient_of_{names[leaf]}": gradients[leaf] for leaf in node.inputs if leaf in gradients
    }
