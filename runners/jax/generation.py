"""Generates with one compiled function for prefill and one for a step, on a donated cache."""

from typing import Any

import jax
import jax.numpy as jnp

from samegraph.backends.contracts import Program
from samegraph.backends.executable import ProgramBuilder
from samegraph.generation.contracts import Generator, LoadModule
from samegraph.generation.decoder import Decoder
from samegraph.generation.graph_generator import Function, GraphGenerator
from samegraph.graph.model import Array


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    return JaxGenerator(builder, decoder)


class JaxGenerator(GraphGenerator):
    compiles = True

    def on_device(self, array: Array) -> jax.Array:
        return jnp.array(array)

    def function(self, program: Program, weights: list[Any], is_step: bool) -> Function:
        def network(stored: Any, cache: list[Any], others: list[Any]) -> Any:
            own, given = stored
            return program.native(own, [*given, *cache, *others], None)[0]

        compiled = jax.jit(network, donate_argnums=1)
        stored = jax.device_put(program.handles), weights
        return lambda cache, others: compiled(stored, cache, others)
