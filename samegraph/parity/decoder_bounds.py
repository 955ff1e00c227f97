"""Computes a decoder's expected logits and the error to allow in them, node by node."""

from pathlib import Path

import numpy as np

from samegraph.generation.decoder import LOGITS, SOURCE, Decoder
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.parity.logits import errors_by_token
from samegraph.parity.low_precision.cases import (
    LEAST_IF_QUANTISED,
    float_precision,
    with_quantised_inputs,
)
from samegraph.parity.low_precision.generation import allowing_flipped_roundings
from samegraph.parity.low_precision.tensors import FileNodes
from samegraph.parity.perturbation import USUAL_SIZE, Perturbed, perturbable, random_changes
from samegraph.parity.reference.node_by_node import evaluate_node_by_node
from samegraph.parity.reference.noise import bound_for, size_and_least_bound

# The number of runs with perturbed weights that measure the noise, beside one without.
_PERTURBED_RUNS = 2


class ExpectedLogits:
    """The float64 logits of prefill and of every step, from one prefill of all tokens."""

    def __init__(self, decoder: Decoder, whole: Graph, inputs: Arrays, seed: int) -> None:
        """`inputs` are those of `whole`, with the encoder's input in place of its outputs."""
        self._decoder, self._whole, self._inputs, self._seed = decoder, whole, inputs, seed
        self.values = self._logits(whole, in_float64=True)

    def bound(self) -> float:
        """The error to allow for the roundings that the file itself calls for."""
        whole = self._whole
        size, least = size_and_least_bound(float_precision(whole))
        seeds = [None, *(self._seed + run for run in range(_PERTURBED_RUNS))]
        bound = bound_for(max(self._error(whole, seed, size) for seed in seeds), least)
        if not whole.nodes_of("Round"):
            return bound
        bounds = allowing_flipped_roundings(
            {LOGITS: bound}, whole, lambda shifted: {LOGITS: self._error(shifted)}
        )
        return bounds[LOGITS]

    def bound_for_int8_activations(self) -> float:
        """The error to allow an engine that rounds the inputs of products, or 0 if none may."""
        if not self._whole.stored_dtypes:
            return 0
        file = FileNodes(Path(self._decoder.file), self._whole.inputs)
        rounding = with_quantised_inputs(self._whole, file)
        return bound_for(self._error(rounding), LEAST_IF_QUANTISED) if rounding else 0

    def _error(self, graph: Graph, seed: int | None = None, size: float = USUAL_SIZE) -> float:
        """The largest error in a token's logits, in float32. It is 0 if the run overflows."""
        error = max(errors_by_token(self._logits(graph, False, seed, size), self.values))
        return error if np.isfinite(error) else 0

    def _logits(
        self, graph: Graph, in_float64: bool, seed: int | None = None, size: float = USUAL_SIZE
    ) -> Array:
        inputs = dict(self._inputs)
        if self._decoder.encoder_file:
            encoder, source = self._decoder.graph("encoder"), {SOURCE: inputs.pop(SOURCE)}
            inputs |= evaluate_node_by_node(
                encoder, source, in_float64, _perturbed(encoder, seed, size)
            )
        outputs = evaluate_node_by_node(graph, inputs, in_float64, _perturbed(graph, seed, size))
        return outputs[LOGITS][:, -self._decoder.new_tokens - 1 :]


def _perturbed(graph: Graph, seed: int | None, size: float) -> Perturbed | None:
    """The graph's parameters with changes of this relative size, or None without a seed."""
    if seed is None:
        return None
    random = np.random.default_rng([seed, 9])
    parameters = perturbable({name: graph.weights[name] for name in graph.parameters})
    changes = {name: random_changes(x, size, random) for name, x in parameters.items()}
    return Perturbed(parameters, changes)
