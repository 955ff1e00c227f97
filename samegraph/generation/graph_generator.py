"""Generates from a decoder's canonical graphs, for a framework that does not read ONNX."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program
from samegraph.backends.executable import ProgramBuilder
from samegraph.errors import Unsupported
from samegraph.generation.contracts import Generator
from samegraph.generation.decoder import SOURCE, Decoder
from samegraph.graph.model import Array, Graph

Function = Callable[[list[Any], list[Any]], Sequence[Any]]
"""Computes a graph's outputs from the cache and the other inputs. It may overwrite the cache."""


class GraphGenerator(Generator):
    """Runs the graphs of prefill and of a step, which share one copy of the weights and the cache.

    A subclass supplies the framework's arrays and compiles the functions.
    """

    uses_fixed_graphs = True

    def __init__(self, builder: ProgramBuilder, decoder: Decoder) -> None:
        if decoder.fixed_cache_obstacle:
            cause = decoder.fixed_cache_obstacle
            raise Unsupported(f"only engines that read ONNX can run this decoder: {cause}")
        self._builder, self._decoder, self.target = builder, decoder, builder.target
        self._weights: dict[str, Any] = {}
        self._cache = [self.on_device(x) for x in decoder.empty_cache(decoder.capacity).values()]
        self._encoded: Sequence[Any] = ()
        self._prefill = self._built(decoder.graph("fixed_prefill"), is_step=False)
        self._step = self._built(decoder.graph("fixed_step"), is_step=True)
        if decoder.encoder_file:
            self._encoder = builder.convert(decoder.graph("encoder"))
            self._encode = self.function(self._encoder, [], is_step=False)

    @abstractmethod
    def on_device(self, array: Array) -> Any:
        """Copy an array to the device."""

    @abstractmethod
    def function(self, program: Program, weights: list[Any], is_step: bool) -> Function:
        """Make a program callable. Its inputs are the `weights`, the cache, and then the others."""

    def on_host(self, tensor: Any) -> Array:
        """Copy a tensor from the device."""
        return np.array(tensor)

    def _built(self, graph: Graph, is_step: bool) -> Callable[[Array, int], Sequence[Any]]:
        """Compile a graph into a function of the tokens and their first position."""
        decoder = self._decoder
        for name in set(graph.parameters) - self._weights.keys():
            self._weights[name] = self.on_device(graph.weights[name])
        leading = (*graph.parameters, *decoder.cache, *decoder.encoded)
        small = [name for name in graph.inputs if name not in leading]
        constants = {k: x for k, x in graph.weights.items() if k not in graph.parameters}
        weights = [self._weights[name] for name in graph.parameters]
        graph = replace(graph, inputs=(*leading, *small), weights=constants, parameters=())
        function = self.function(self._builder.convert(graph), weights, is_step)

        def run(tokens: Array, start: int) -> Sequence[Any]:
            inputs = decoder.graph_inputs(graph, tokens, start)
            return function(self._cache, [*self._encoded, *(inputs[name] for name in small)])

        return run

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        if source is not None:
            self._encoded = self._encode([], [self._encoder.layout.store({SOURCE: source})[SOURCE]])
        return self._next_token(self._prefill(prompt, 0))

    def step(self, tokens: Array, position: int) -> Array:
        return self._next_token(self._step(tokens, position))

    def _next_token(self, outputs: Sequence[Any]) -> Array:
        self._logits, token, *self._cache = outputs
        return self.on_host(token)

    def logits(self) -> Array:
        return self.on_host(self._logits)
