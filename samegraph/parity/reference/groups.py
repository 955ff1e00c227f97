"""Extracts a group of nodes as a model of its own, fed the values that it had in the original."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx
from onnx import helper

from samegraph.backends.contracts import Source
from samegraph.graph.flow import downstream
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.passes.modes import for_inference
from samegraph.onnx_io.extraction import declaration, model_like, with_their_constants
from samegraph.onnx_io.file import inputs_of, node_name, open_onnx, topologically_sorted
from samegraph.onnx_io.from_onnx import read_for_batch
from samegraph.onnx_io.stored import embedded
from samegraph.parity.distance import rms
from samegraph.parity.isolation import LOSS_NODE, random_cotangent, with_cotangents
from samegraph.parity.onnx_files.tracing import trace_file
from samegraph.parity.perturbation import perturbable

# The most that `_without_ties` adds to a value, as a fraction of the tensor's RMS.
_JITTER = 1e-3


@dataclass(frozen=True)
class Group:
    """Some nodes of a model, as a graph of their own with its inputs."""

    graph: Graph
    inputs: Arrays
    source: Source | None = None
    """The group's own ONNX file, if it was extracted from a file."""


class Groups(Protocol):
    """Extracts groups of nodes from one model."""

    names: list[str]
    """The nodes' names, as the user knows them, in an order in which they can run."""

    def group(self, names: Collection[str]) -> Group:
        """Extract these nodes. The outputs are the tensors that the rest of the model reads."""


class GraphGroups:
    """Groups of a canonical graph, whose tensors have these `values`."""

    def __init__(self, graph: Graph, values: Arrays, seed: int) -> None:
        self._graph, self._values, self._seed = graph, graph.weights | values, seed
        self.names = list(dict.fromkeys(x.name for x in graph.nodes if x.name != LOSS_NODE))
        self._varying = downstream(graph, graph.parameters) if graph.training else set()

    def group(self, names: Collection[str]) -> Group:
        """Extract these nodes.

        In training, the group's inputs become parameters, and its outputs get random cotangents:
        inputs that supply the loss's gradient with respect to each output.
        """
        whole = self._graph
        chosen = set(names)
        nodes = tuple(node for node in whole.nodes if node.name in chosen)
        made = [name for node in nodes for name in node.outputs]
        read = {name for node in whole.nodes if node.name not in chosen for name in node.inputs}
        outputs = tuple(name for name in made if name in read or name in whole.outputs)
        leaves = [x for x in dict.fromkeys(x for n in nodes for x in n.inputs) if x not in made]
        # The second number separates this random stream from those of the other checks.
        random = np.random.default_rng([self._seed, 6])
        weights = {name: whole.weights[name] for name in leaves if name in whole.weights}
        inputs = {name: self._values[name] for name in leaves if name not in weights}
        for name in sorted(self._varying.intersection(inputs)):
            weights[name] = _without_ties(inputs.pop(name), random)
        graph = Graph(
            nodes,
            {name: whole.types[name] for name in (*leaves, *made)},
            tuple(inputs),
            outputs,
            weights,
            parameters=tuple(x for x in leaves if x in self._varying or x in whole.parameters),
            buffers=tuple(name for name in leaves if name in whole.buffers),
        )
        if whole.training and self._varying.intersection(outputs):
            graph = with_cotangents(graph)
            for name in graph.targets:
                inputs[name] = random_cotangent(graph.types[name], random)
        elif whole.training:  # nothing in it has a gradient
            graph = for_inference(graph)
        return Group(graph, inputs)


def _without_ties(array: Array, random: np.random.Generator) -> Array:
    """Add jitter to break ties, since frameworks split a tied maximum's gradient in different ways.

    Ties are common, since a ReLU makes many values zero.
    """
    # Leave masks and arrays that are not float32 unchanged. The empty key is only a placeholder.
    if not perturbable({"": array}):
        return array
    return np.asarray(array + _JITTER * rms(array) * random.random(array.shape), array.dtype)


class FileGroups:
    """Groups of an ONNX file's own nodes, for inference only. Each is written into `folder`."""

    def __init__(self, path: Path, inputs: Arrays, folder: Path) -> None:
        self._trace = trace_file(path, inputs)
        self._folder, self._written = folder, 0
        self._ordered = topologically_sorted(self._trace.model.graph)
        self.names = list(dict.fromkeys(map(node_name, self._trace.nodes)))

    def group(self, names: Collection[str]) -> Group:
        model, inputs = self._extracted(set(names))
        self._written += 1
        path = self._folder / f"group-{self._written}.onnx"
        self._folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path, format="protobuf")
        return Group(read_for_batch(open_onnx(path), inputs), inputs, Source(file=str(path)))

    def _extracted(self, chosen: set[str]) -> tuple[onnx.ModelProto, Arrays]:
        """Build a model of the chosen nodes, and return it with its input values.

        It also includes the nodes that compute the chosen nodes' constants and shapes.
        """
        whole, values = self._trace.model, self._trace.values
        own = [node for node in self._trace.nodes if node_name(node) in chosen]
        others = [node for node in self._ordered if node_name(node) not in chosen]
        read = {name for node in others for name in inputs_of(node)}
        read.update(value.name for value in whole.graph.output)
        made = [name for node in own for name in node.output]
        varying = {name for node in self._trace.nodes for name in node.output if name in values}
        nodes, needed = with_their_constants(self._ordered, chosen, varying)
        computed = {name for node in nodes for name in node.output}
        inputs = {name: x for name, x in values.items() if name in needed - computed}
        graph = helper.make_graph(
            nodes,
            whole.graph.name or "group",
            [declaration(name, array) for name, array in inputs.items()],
            [declaration(name, values[name]) for name in made if name in read and name in values],
            [embedded(x, self._trace.path) for x in whole.graph.initializer if x.name in needed],
        )
        return model_like(whole, graph), inputs
