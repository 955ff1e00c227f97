"""Measures the error that each layer of a quantised or half-precision copy adds.

The *parent* is the model that the copy was made from. A *layer* is the parent's nodes between
tensors that the copy has too, under the same names. Each layer is run on the copy's own inputs to
it, so that it is not blamed for the errors of earlier layers.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from samegraph.graph.edges import consumers_of, producers_of
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.graph.passes.folding import with_norms_folded
from samegraph.graph.passes.modes import pruned
from samegraph.graph.shapes import PRODUCTS
from samegraph.graph.work_rank import work_rank
from samegraph.onnx_io.file import open_onnx
from samegraph.onnx_io.inputs import declared_inputs
from samegraph.onnx_io.stored_types import INTEGER_RANGES
from samegraph.parity.distance import norm
from samegraph.parity.low_precision.tensors import DEQUANTIZE, QUANTIZE, FileTensors, widened_inputs
from samegraph.parity.observation import outputs_of
from samegraph.parity.reference.evaluation import Reference
from samegraph.results.comparison import LayerError

# Added to the name of a layer's input, which is fed from the copy.
_GIVEN = "#given"
# Added to the name of a model's input, for the layer that only quantises it.
_INPUT = ":input"
# A value below this is taken as an attention mask, which converters to float16 raise to -1e4.
_MASK = -9e3
# A layer that adds less than this relative error only moves data, or runs in float32.
_NEGLIGIBLE = 1e-5


def copy_inputs(path: Path, names: dict[str, str], batches: Sequence[Arrays]) -> list[Arrays]:
    """The parent's batches under the copy's names and dtypes."""
    declared = declared_inputs(open_onnx(path).model.graph)
    return [
        {names[k]: x.astype(declared[names[k]].dtype) for k, x in batch.items() if k in names}
        for batch in batches
    ]


class Layers:
    """The layers of a parent, paired with the tensors of its copy."""

    def __init__(
        self, reference: Reference, parent: Graph, copy: FileTensors, names: dict[str, str]
    ) -> None:
        """`names` maps the parent's inputs and outputs to the copy's."""
        self._reference, self._copy = reference, copy
        self._names = names | {x + _INPUT: names[x] for x in parent.inputs if x in names}
        self._before_activations: set[str] = set()
        if not copy.graph.nodes_of("BatchNormalization"):
            parent = with_norms_folded(parent)
        parent = self._parent = _with_input_layers(parent)
        self._pair_merged_activations()
        producers = producers_of(self._parent)
        self._shared = [name for name in producers if self._is_shared(name)]
        shared = set(self._shared)
        self.nodes = {name: self._main_node(name, producers, shared) for name in self._shared}
        """By a layer's output, its costliest node."""
        nodes = [
            replace(node, inputs=tuple(x + _GIVEN if x in shared else x for x in node.inputs))
            for node in self._parent.nodes
        ]
        given = {name + _GIVEN: parent.types[name] for name in self._shared}
        self.graph = replace(
            self._parent,
            nodes=tuple(nodes),
            types=self._parent.types | given,
            inputs=(*parent.inputs, *given),
            outputs=tuple(self._shared),
        )
        """The parent with its layers unconnected."""

    @property
    def are_matched(self) -> bool:
        """Whether most of the parent's products have a layer of their own."""
        products = sum(node.op in PRODUCTS for node in self._parent.nodes)
        return 2 * sum(node.op in PRODUCTS for node in self.nodes.values()) >= products

    def in_copy(self) -> Arrays:
        """Each layer's output in the copy, after any quantisation, on the copy's current batch."""
        return {name: self._dequantised(self._counterpart(name)) for name in self._shared}

    def inputs(self, batch: Arrays, in_copy: Arrays) -> Arrays:
        """The inputs of `graph`."""
        return widened_inputs(batch) | {name + _GIVEN: x for name, x in in_copy.items()}

    def in_parent(self, batch: Arrays) -> Arrays:
        """Each layer's output when the parent runs by itself."""
        graph = pruned(replace(self._parent, outputs=tuple(self._shared)))
        return outputs_of(self._reference.float32_builder.build(graph), widened_inputs(batch))

    def requantised(self, name: str, values: Array) -> Array:
        """Round and clip these values as the copy does that layer's output, if it does."""
        integers = self._counterpart(name)
        if not (found := self._quantisation(integers)):
            return values
        scale, zero_point = found
        low, high = INTEGER_RANGES[self._copy.dtype(integers)]
        return np.asarray(
            ((np.rint(values / scale) + zero_point).clip(low, high) - zero_point) * scale
        )

    def _pair_merged_activations(self) -> None:
        """End a layer after its Relu or Clip, if the copy quantises the tensor before that.

        Quantisers give that tensor the activation's range, and may then drop the activation.
        """
        readers = consumers_of(self._parent)
        for node in self._parent.nodes:
            if node.op not in ("Relu", "Clip"):
                continue
            before = node.inputs[0]
            if len(readers[before]) == 1 and self._quantisation(self._counterpart(before)):
                if not self._is_shared(node.output):
                    self._names[node.output] = self._names.get(before, before)
                self._before_activations.add(before)

    def _counterpart(self, name: str) -> str:
        """The copy's tensor that later layers read in place of this one of the parent."""
        copy = self._copy
        name = self._names.get(name, name)
        if name not in copy.values:
            return f"{name}_quantized"  # as ONNX Runtime's quantiser names it between QLinear nodes
        producer = copy.producers.get(name)
        if producer and producer.op_type == DEQUANTIZE and self._quantisation(producer.input[0]):
            return str(producer.input[0])
        readers = copy.consumers.get(name, [])
        is_only_quantised = readers and all(reader.op_type == QUANTIZE for reader in readers)
        if (
            is_only_quantised
            and name not in copy.outputs
            and self._quantisation(readers[0].output[0])
        ):
            return str(readers[0].output[0])
        return name

    def _quantisation(self, name: str) -> tuple[Array, Array] | None:
        """The one scale and zero point of a quantised tensor, from a node that reads it."""
        copy = self._copy
        if name not in copy.values or copy.dtype(name) not in INTEGER_RANGES:
            return None
        for reader in filter(_takes_scales, copy.consumers.get(name, [])):
            after = list(reader.input).index(name) + 1
            scale, *zero_point = (copy.parameter(x) for x in reader.input[after : after + 2] if x)
            if scale.size == 1:
                zero = zero_point[0] if zero_point else np.zeros((), np.float32)
                return scale.reshape(()), zero.reshape(())
        return None

    def _dequantised(self, name: str) -> Array:
        values = self._copy.values[name]
        found = self._quantisation(name)
        return np.asarray((values - found[1]) * found[0], np.float32) if found else values

    def _is_shared(self, name: str) -> bool:
        copy, kind = self._copy, self._parent.types[name]
        other = self._counterpart(name)
        if other not in copy.values or copy.values[other].shape != kind.shape:
            return False
        if name in self._before_activations:
            return False
        if not kind.is_float:
            return name in self._parent.outputs
        return "float" in copy.dtype(other) or self._quantisation(other) is not None

    def _main_node(self, output: str, producers: dict[str, Node], shared: set[str]) -> Node:
        found = {output: producers[output]}
        waiting = list(producers[output].inputs)
        while waiting:
            name = waiting.pop()
            if name in producers and name not in shared and name not in found:
                found[name] = producers[name]
                waiting += producers[name].inputs
        return max(found.values(), key=lambda node: work_rank(node, self._parent))


def _with_input_layers(graph: Graph) -> Graph:
    """Put a node that does nothing after each input, to take the error of quantising that input."""
    types = {name + _INPUT: graph.types[name] for name in graph.inputs}
    nodes = [
        Node(name, "Reshape", (name,), name + _INPUT, {"shape": graph.types[name].shape})
        for name in graph.inputs
    ]
    for node in graph.nodes:
        inputs = tuple(name + _INPUT if name in graph.inputs else name for name in node.inputs)
        nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes), types=graph.types | types)


def _takes_scales(node: onnx.NodeProto) -> bool:
    return bool(node.op_type in (DEQUANTIZE, "QGemm") or node.op_type.startswith("QLinear"))


def unmasked_norm(values: Array, like: Array) -> float:
    """The L2 norm of the values, where `like` holds no attention mask."""
    values = values.astype(np.float32) if values.dtype.kind != "f" else values
    return norm(values if like.min(initial=0) > _MASK else values[like > _MASK])


def _without_padding(values: Array, mask: Array | None) -> Array:
    """Keep the real tokens of a (batch, sequence, ...) or (batch, heads, sequence, ...) tensor."""
    for axis in (1, 2):
        if mask is not None and axis < values.ndim - 1:
            by_token = np.moveaxis(values, axis, 1)
            if by_token.shape[:2] == mask.shape:
                return np.asarray(by_token[mask != 0])
    return values


@dataclass
class _SumsOfSquares:
    """The squared norms of one layer's outputs and errors, summed over the batches."""

    added_noise: float = 0
    expected: float = 0
    cumulative_noise: float = 0
    parent: float = 0

    def add(self, in_copy: Array, expected: Array, in_parent: Array) -> None:
        """`expected` is the output of the parent's layer on the copy's inputs."""
        in_copy = in_copy.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            self.added_noise += unmasked_norm(in_copy - expected, in_parent) ** 2
            self.cumulative_noise += unmasked_norm(in_copy - in_parent, in_parent) ** 2
        self.expected += unmasked_norm(expected, in_parent) ** 2
        self.parent += unmasked_norm(in_parent, in_parent) ** 2

    @property
    def added_error(self) -> float:
        # After a ruined layer the expected output may be far smaller or larger than the parent's.
        return math.sqrt(self.added_noise / max(self.expected, self.parent)) if self.parent else 0

    @property
    def cumulative_sqnr_db(self) -> float | None:
        if not 0 < self.cumulative_noise < math.inf:
            return None
        return 10 * math.log10(self.parent / self.cumulative_noise)


def layer_errors(
    reference: Reference, parent: Graph, path: Path, names: dict[str, str], batches: list[Arrays]
) -> list[LayerError] | None:
    """The layers that add an error on these batches, the worst first. None if they do not match."""
    for_copy = copy_inputs(path, names, batches)
    copy = FileTensors(reference, path, for_copy[0])
    layers = Layers(reference, parent, copy, names)
    if not layers.are_matched:
        return None
    program = reference.float32_builder.build(layers.graph)
    sums: dict[str, _SumsOfSquares] = defaultdict(_SumsOfSquares)
    for number, batch in enumerate(batches):
        if number:
            copy.evaluate(for_copy[number])
        in_copy, in_parent = layers.in_copy(), layers.in_parent(batch)
        for name, expected in outputs_of(program, layers.inputs(batch, in_copy)).items():
            tensors = (in_copy[name], expected, in_parent[name])
            sums[name].add(*(_without_padding(x, batch.get("attention_mask")) for x in tensors))
    errors = [
        LayerError(
            node=layers.nodes[name].name,
            output=name.removesuffix(_INPUT),
            error=each.added_error,
            sqnr_db=-20 * math.log10(each.added_error),
            cumulative_sqnr_db=each.cumulative_sqnr_db,
        )
        for name, each in sums.items()
        if _NEGLIGIBLE < each.added_error < math.inf
    ]
    return sorted(errors, key=lambda each: -each.error)
