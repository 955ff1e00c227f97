"""Keras's steps on TensorFlow: each a `tf.function`, which on a GPU goes through XLA."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samegraph.backends.contracts import Program
from samegraph.config.optimizers import Optimizer
from samegraph.config.settings import Target
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays

from ..tensorflow.kernels import explained, without_kernel
from .steps import KerasRunner

_GPU = "GPU:0"


def configure(target: Target) -> None:
    if target.device == "mps":
        raise Unavailable("Keras on TensorFlow runs on the CPU and on CUDA only")


class Steps(KerasRunner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._on_gpu = target.device == "cuda"
        self.compiles = self._on_gpu and not self.model.has_cudnn_layers
        self._predict, self._record, self._train = map(
            self._traced, (self.model, self._forward_step, self._train_step)
        )
        self._differentiate = explained(self._backward_step)

    def _traced(self, step: Callable[[list[tf.Tensor]], Any]) -> Callable[..., Any]:
        def watched(batch: list[tf.Tensor]) -> Any:
            results = step(batch)
            if self._on_gpu and not self.compiles:
                operations = tf.compat.v1.get_default_graph().get_operations()
                self.cpu_operators = sorted(
                    {*self.cpu_operators, *without_kernel(operations, "GPU")}
                )
            return results

        return explained(tf.function(watched, autograph=False, jit_compile=self.compiles))

    def _forward_step(self, batch: list[tf.Tensor]) -> list[tf.Tensor]:
        """Only the loss has a gradient, and only by the weights."""
        results = self.model([tf.stop_gradient(x) for x in batch])
        loss = results[self.loss_index]
        return [x if x is loss else tf.stop_gradient(x) for x in results]

    def _backward_step(self, tape: tf.GradientTape, loss: tf.Tensor) -> list[Any]:
        weights = [parameter.value for parameter in self.parameters]
        seed = self.update.scaled(tf.ones_like(loss))
        return list(tape.gradient(loss, weights, seed, unconnected_gradients="zero"))

    def _train_step(self, batch: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[Any]]:
        with tf.GradientTape() as tape:
            results = self.model(batch)
        gradients = self._backward_step(tape, results[self.loss_index])
        if not self.update.is_needed:
            return results, gradients
        # An embedding's gradient comes in rows that may repeat, which only a plain sum can take.
        if self.target.optimizer != Optimizer("sgd"):
            gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
        self.update.apply(gradients)
        return results, []

    def feed(self, inputs: Arrays) -> None:
        super().feed(inputs)
        if self._on_gpu:
            with tf.device(_GPU):
                self.batch = [tf.identity(x) for x in self.batch]

    def inference(self) -> None:
        self.results = self._predict(self.batch)

    def forward(self) -> None:
        with tf.GradientTape() as self._tape:
            self.results = self._record(self.batch)

    def backward(self) -> None:
        self.scaled_gradients = self._differentiate(self._tape, self.results[self.loss_index])

    def iteration(self) -> None:
        self.results, self.scaled_gradients = self._train(self.batch)

    def synchronize(self) -> None:
        if self._on_gpu:
            tf.test.experimental.sync_devices()

    def outputs(self) -> Arrays:
        places = {x.backing_device for x in self.results if x.dtype.is_floating}
        if self._on_gpu and (others := [x for x in places if not x.endswith(_GPU)]):
            raise Unavailable(f"Keras ran on {others[0]} instead")
        return super().outputs()

    def allocator_peak(self) -> int | None:
        return int(tf.config.experimental.get_memory_info(_GPU)["peak"]) if self._on_gpu else None

    def reset_allocator_peak(self) -> None:
        if self._on_gpu:
            tf.config.experimental.reset_memory_stats(_GPU)
