"""Saves the nodes that a backend got wrong, with their test data, for a bug report."""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from onnx import numpy_helper

from samegraph.config.settings import Target
from samegraph.graph.model import Arrays, Graph, Node
from samegraph.graph.passes.modes import for_inference
from samegraph.parity.isolation import cotangent_name
from samegraph.parity.observation import GRADIENT, OUTPUT
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.plugins import load_plugin
from samegraph.privacy import redacted
from samegraph.results.records import Row

T = TypeVar("T")
_README = """{own_label} (version {version}) on {device}: {detail}

model.onnx        The nodes alone, with the model's own weights.
test_data_set_0/  Their inputs and right outputs, in the layout of ONNX's own tests.
{training}
These files hold the model's real weights, and values computed from its real inputs. If either is
private, do not post them.

To see it again:

    samegraph {command} --model model.onnx --inputs test_data_set_0 --backends {label}\
 --mode {mode} --device {device} --precision {precision}
"""
_TRAINING = """training.npz      In training mode: each output, a cotangent for it, and the right
                  gradient of sum(output * cotangent) with respect to each input.
"""


def node_case(output: str, whole: Graph, reference_data: ReferenceData) -> Case:
    """The case of the isolated node with that output, with plain names for its tensors.

    A case holds a graph, its inputs and its expected results. `whole` is the model's graph.
    """
    case, node = reference_data.find_node(output)
    original = next(each for each in whole.nodes if each.output == output)
    names = {leaf: f"input_{index}" for index, leaf in enumerate(node.inputs)}
    names |= {name: f"output_{index}" for index, name in enumerate(node.outputs)}
    values = case.graph.weights | case.inputs
    pairs = zip(node.inputs, original.inputs, strict=True)
    stored = {names[leaf]: values[leaf] for leaf, name in pairs if name in whole.weights}
    fed = {names[leaf]: values[leaf] for leaf in node.inputs if names[leaf] not in stored}
    first, *extra_outputs = outputs = tuple(names[name] for name in node.outputs)
    inputs = tuple(names[leaf] for leaf in node.inputs)
    alone = replace(node, inputs=inputs, output=first, extra_outputs=tuple(extra_outputs))
    types = {new: case.graph.types[old] for old, new in names.items()}
    renamed = {cotangent_name(name): cotangent_name(names[name]) for name in node.outputs}
    cotangents = {new: values[old] for old, new in renamed.items() if old in values}

    def own(by_kind: dict[str, dict[str, T]]) -> dict[str, dict[str, T]]:
        return {
            kind: {new: group[old] for old, new in names.items() if old in group}
            for kind, group in by_kind.items()
        }

    floors = {new: case.floors[old] for old, new in names.items() if old in case.floors}
    graph = Graph((alone,), types, tuple(fed), outputs, stored)
    inputs_fed = fed | cotangents
    return Case(
        graph, inputs_fed, own(case.expected), own(case.bounds), floors, own(case.exponents)
    )


def with_inputs(group: Case, whole: Graph) -> Case:
    """Return a node group's case, with the tensors that it takes from other nodes as inputs.

    A training case stores those tensors as weights. Each becomes an input plus a weight of zeros.
    That weight has the input's gradient, so the gradient is still checked when the reproducer runs.
    """
    graph = for_inference(group.graph)
    fed = {name: x for name, x in graph.weights.items() if name not in whole.weights}
    if group.source or not fed:
        return group
    nodes = []
    types, weights = group.graph.types | graph.types, dict(graph.weights)
    for name in fed:
        given, zeros = f"{name}:input", f"{name}:zeros"
        nodes.append(Node(zeros, "Add", (given, zeros), name))
        types[given] = types[zeros] = types[name]
        weights[zeros] = np.zeros_like(weights.pop(name))
    inputs = {f"{name}:input": array for name, array in fed.items()}
    nodes += group.graph.nodes
    graph = Graph(tuple(nodes), types, (*graph.inputs, *inputs), graph.outputs, weights)
    return replace(group, graph=graph, inputs=group.inputs | inputs)


def save_reproducer(row: Row, case: Case, parent: Path, compared_with: str | None = None) -> Path:
    """Write the case at which a row failed into a new folder under `parent`, and return that.

    For a slowdown, `compared_with` is the backend that is faster.
    """
    parent.mkdir(parents=True, exist_ok=True)
    title = f"{row.label}-{row.mode}-{row.parity.first_bad_node}"
    prefix = re.sub(r"[^\w.+-]+", "_", title, flags=re.A)[:80]
    folder = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=parent))
    graph = for_inference(case.graph)
    if case.source and case.source.file:
        shutil.copyfile(case.source.file, folder / "model.onnx")
    else:
        model = load_plugin("converters.onnxruntime").convert(graph, Target(), None).native
        (folder / "model.onnx").write_bytes(model)
    expected = {name: case.expected[OUTPUT][name] for name in graph.outputs}
    # Leave out the expected outputs if a batch norm ran in training mode. They would differ from
    # the outputs of the saved file, which is for inference.
    is_as_in_file = not any(node.attributes.get("training") for node in case.graph.nodes)
    fed = {name: case.inputs[name] for name in graph.inputs}
    _write_data_set(folder / "test_data_set_0", fed, expected if is_as_in_file else {})
    trains = GRADIENT in case.expected
    if trains:
        np.savez(folder / "training.npz", **expected, **_gradients(case))  # type: ignore[arg-type]
    about = {"detail": redacted(row.parity.detail or ""), "training": _TRAINING if trains else ""}
    # A backend that is chosen twice gets a suffix such as "#2", which is no part of its name.
    about["label"] = about["own_label"] = row.label.partition("#")[0]
    about["command"] = "verify"
    if compared_with:
        about |= {"command": "run", "label": f"{compared_with},{about['label']}"}
    text = _README.format_map(vars(row) | about)
    (folder / "README.txt").write_text(text, encoding="utf-8")
    return folder


def _write_data_set(folder: Path, inputs: Arrays, outputs: Arrays) -> None:
    folder.mkdir()
    for kind, arrays in (("input", inputs), ("output", outputs)):
        for index, (name, array) in enumerate(arrays.items()):
            tensor = numpy_helper.from_array(array, name)
            (folder / f"{kind}_{index}.pb").write_bytes(tensor.SerializeToString())


def _gradients(case: Case) -> Arrays:
    """The case's cotangents (the gradients fed to its outputs), and its expected gradients."""
    cotangents = {name: case.inputs.get(cotangent_name(name)) for name in case.graph.outputs}
    arrays = {f"cotangent_of_{name}": x for name, x in cotangents.items() if x is not None}
    return arrays | {f"gradient_of_{name}": x for name, x in case.expected[GRADIENT].items()}
