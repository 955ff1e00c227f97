"""Runs a traceable function from the graph's inputs to its outputs, each phase a `tf.function`.

The function's gradients must be dense.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from samegraph.contracts import Program, Runner, Target
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays
from samegraph.optimizers import ADAM_BETAS, EPSILON, MOMENTUM, RMSPROP_DECAY, Optimizer

PROFILER = "runners.profilers.tensorflow"


def configure(target: Target) -> dict[str, Any]:
    on_cuda = target.device == "cuda"
    cards = tf.config.list_physical_devices("GPU") if on_cuda else []
    if on_cuda and not cards:
        raise Unavailable(f"TensorFlow {tf.__version__} cannot use CUDA here")
    tf.config.set_visible_devices(cards, "GPU")
    for card in cards:
        tf.config.experimental.set_memory_growth(card, True)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.threading.set_intra_op_parallelism_threads(target.threads)
    # Operators that ran side by side would use more threads than the other backends get.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.random.set_seed(target.seed)
    cpu_kernels = "oneDNN" if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" else "Eigen"
    return {
        "version": tf.__version__,
        "blas": "cuBLAS" if on_cuda else cpu_kernels,
    }


def create(program: Program, target: Target) -> Runner:
    return TensorFlowRunner(program, target)


class TensorFlowRunner(Runner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._device = "GPU:0" if target.device == "cuda" else "CPU:0"
        self._inputs: list[tf.Tensor] = []
        self._outputs: list[tf.Tensor] = []
        self._gradients: list[tf.Tensor] = []
        self._tape = tf.GradientTape()
        self._network = self._compiled(program.native)
        if self.graph.loss is not None:
            self._loss_index = self.graph.outputs.index(self.graph.loss)
            self._parameters = [program.handles[name] for name in self.graph.parameters]
            with tf.device(self._device):
                self._update = _Update(target.optimizer, self._parameters)
            self._network = self._compiled(self._only_loss_differentiable)
            self._step = self._compiled(self._train_step)

    def _compiled(self, function: Callable[..., Any]) -> Any:
        def placed(*inputs: tf.Tensor) -> Any:
            with tf.device(self._device):
                return function(*inputs)

        return tf.function(placed, autograph=False)

    def _only_loss_differentiable(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        # Under a tape, a `tf.function` would differentiate every output by every input.
        outputs = self.program.native(*map(tf.stop_gradient, inputs))
        return [
            output if index == self._loss_index else tf.stop_gradient(output)
            for index, output in enumerate(outputs)
        ]

    def _train_step(self, *inputs: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            outputs = self.program.native(*inputs)
        gradients = self._differentiate(tape, outputs)
        if self.target.optimizer.name == "none":
            return outputs, gradients  # or Grappler would drop the backward pass
        with tf.name_scope("update"):
            self._update.apply(gradients)
        return outputs, []

    def _differentiate(self, tape: tf.GradientTape, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        loss = outputs[self._loss_index]
        return list(tape.gradient(loss, self._parameters, unconnected_gradients="zero"))

    def feed(self, inputs: Arrays) -> None:
        with tf.device(self._device):
            self._inputs = [tf.identity(inputs[name]) for name in self.graph.inputs]

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        for name, array in weights.items():
            self.program.handles[name].assign(array)
        self._update.restart(learning_rate)

    def inference(self) -> None:
        self._outputs = self._network(*self._inputs)

    def forward(self) -> None:
        with tf.GradientTape() as self._tape:
            self._outputs = self._network(*self._inputs)

    def backward(self) -> None:
        self._gradients = self._differentiate(self._tape, self._outputs)

    def iteration(self) -> None:
        self._outputs, self._gradients = self._step(*self._inputs)

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            with tf.device(self._device):
                tf.raw_ops.SyncDevice()

    def allocator_peak(self) -> int | None:
        if self.target.device != "cuda":
            return None
        return int(tf.config.experimental.get_memory_info(self._device)["peak"])

    def reset_allocator_peak(self) -> None:
        if self.target.device == "cuda":
            tf.config.experimental.reset_memory_stats(self._device)

    def outputs(self) -> Arrays:
        for output in self._outputs:
            # TensorFlow keeps int32 on the host, and lacks some GPU kernels for other integers.
            if output.dtype.is_floating and not output.backing_device.endswith(self._device):
                raise Unavailable(f"TensorFlow ran on {output.backing_device} instead")
        return _to_host(self.graph.outputs, self._outputs)

    def gradients(self) -> Arrays:
        return _to_host(self.graph.parameters, self._gradients)

    def state(self) -> Arrays:
        return _to_host(self.graph.state, (self.program.handles[name] for name in self.graph.state))


def _to_host(names: Iterable[str], tensors: Iterable[tf.Tensor]) -> Arrays:
    return {name: np.array(tensor.numpy()) for name, tensor in zip(names, tensors, strict=True)}


class _Update:
    """The optimisers on TensorFlow's fused kernels, one call per parameter."""

    def __init__(self, chosen: Optimizer, parameters: list[tf.Variable]) -> None:
        self._chosen = chosen
        self._parameters = parameters
        self._rate = tf.Variable(0.0, trainable=False)
        self._steps = tf.Variable(0.0, trainable=False)
        self._slots = [
            [tf.Variable(tf.zeros_like(parameter), trainable=False) for _ in range(chosen.slots)]
            for parameter in parameters
        ]

    def restart(self, learning_rate: float) -> None:
        self._rate.assign(learning_rate)
        self._steps.assign(0)
        for slots in self._slots:
            for slot in slots:
                slot.assign(tf.zeros_like(slot))

    def apply(self, gradients: list[tf.Tensor]) -> None:
        name, decay, rate = self._chosen.name, self._chosen.weight_decay, self._rate.value()
        adaptive = self._adaptive_settings(rate) if name in ("adam", "rmsprop") else {}
        for weight, gradient, slots in zip(self._parameters, gradients, self._slots, strict=True):
            if decay and name == "adam":
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=rate * decay, delta=weight.value()
                )
            elif decay:
                gradient = gradient + decay * weight
            if adaptive:
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=slots[0].handle,
                    v=slots[1].handle,
                    grad=gradient,
                    **adaptive,
                )
            elif slots:
                tf.raw_ops.ResourceApplyMomentum(
                    var=weight.handle,
                    accum=slots[0].handle,
                    lr=rate,
                    grad=gradient,
                    momentum=MOMENTUM,
                    use_nesterov=name == "nesterov",
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=weight.handle, alpha=rate, delta=gradient
                )

    def _adaptive_settings(self, rate: tf.Tensor) -> dict[str, Any]:
        """TensorFlow's RMSprop has epsilon under the root; its Adam without momentum has not."""
        if self._chosen.name == "rmsprop":
            first, second, powers, epsilon = 0.0, RMSPROP_DECAY, (0.0, 0.0), EPSILON
        else:
            steps = self._steps.assign_add(1)
            first, second = ADAM_BETAS
            powers = (first**steps, second**steps)
            epsilon = EPSILON * tf.sqrt(1 - powers[1])  # the kernel adds it before the correction
        return {
            "lr": rate,
            "beta1": first,
            "beta2": second,
            "beta1_power": powers[0],
            "beta2_power": powers[1],
            "epsilon": epsilon,
        }
