"""Generates with one `tf.function` for prefill and one for a step, on a cache written in place."""

from typing import Any

import tensorflow as tf

from samegraph.backends.contracts import Program
from samegraph.backends.executable import ProgramBuilder
from samegraph.generation.contracts import Generator, LoadModule
from samegraph.generation.decoder import Decoder
from samegraph.generation.graph_generator import Function, GraphGenerator
from samegraph.graph.model import Array

from .kernels import explained, without_kernel


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    return TensorFlowGenerator(builder, decoder)


class TensorFlowGenerator(GraphGenerator):
    def _device(self) -> Any:
        return tf.device("CPU:0" if self.target.device == "cpu" else "GPU:0")

    def on_device(self, array: Array) -> tf.Tensor:
        with self._device():
            return tf.identity(array)

    def function(self, program: Program, weights: list[Any], is_step: bool) -> Function:
        def network(cache: list[tf.Tensor], others: list[tf.Tensor]) -> Any:
            with self._device():
                outputs = program.native(*weights, *cache, *others)
            if self.target.device != "cpu":
                operations = tf.compat.v1.get_default_graph().get_operations()
                lacking = without_kernel(operations, "GPU")
                self.cpu_operators = sorted({*self.cpu_operators, *lacking})
            return outputs

        traced = explained(tf.function(network, autograph=False))
        return lambda cache, others: traced(cache, list(map(tf.convert_to_tensor, others)))
