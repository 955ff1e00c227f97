"""Runs a traceable function from the graph's inputs to its outputs, each phase a `tf.function`.

The function's gradients must be dense.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays

from .kernels import explained, without_kernel
from .optimizers import Learning

GENERATOR = "runners.tensorflow.generation"
PASSES = "runners.tensorflow.passes"
PROFILER = "runners.tensorflow.profiler"
_GPU_LIBRARIES = {"cuda": "cuBLAS", "mps": "Metal"}


def configure(target: Target) -> dict[str, Any]:
    on_cuda = target.device == "cuda"
    # Apple's GPU is a plug-in's device, and is called GPU too.
    is_right_build = target.device != "cpu" and tf.test.is_built_with_cuda() == on_cuda
    gpus = tf.config.list_physical_devices("GPU") if is_right_build else []
    if target.device != "cpu" and not gpus:
        wanted = "CUDA here" if on_cuda else "Apple's GPU here, which takes tensorflow-metal"
        raise Unavailable(f"TensorFlow {tf.__version__} cannot use {wanted}")
    tf.config.set_visible_devices(gpus, "GPU")
    if on_cuda:
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.experimental.enable_tensor_float_32_execution(target.precision == Precision.TF32)
    set_graph_optimizers(target.device)
    tf.debugging.disable_traceback_filtering()  # it wraps each operator that is traced
    tf.config.threading.set_intra_op_parallelism_threads(target.threads)
    # Operators that ran side by side would use more threads than the other backends get.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.random.set_seed(target.seed)
    cpu_kernels = "oneDNN" if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" else "Eigen"
    return {
        "version": tf.__version__,
        "blas": _GPU_LIBRARIES.get(target.device, cpu_kernels),
    }


def set_graph_optimizers(device: str) -> None:
    """On CUDA the layout optimiser is off: the converter writes each layout, and a trial chooses.

    It would run both in the one that it prefers, and transpose every activation that a tape keeps.
    """
    tf.config.optimizer.set_experimental_options({"layout_optimizer": device != "cuda"})


def create(program: Program, target: Target) -> Runner:
    return TensorFlowRunner(program, target)


class TensorFlowRunner(Runner):
    clips_gradients = True

    def __init__(
        self,
        program: Program,
        target: Target,
        device: str | None = None,
        learning: Learning | None = None,
    ) -> None:
        """Replicas that share their parameters also share their `learning`."""
        super().__init__(program, target)
        self._device = device or ("CPU:0" if target.device == "cpu" else "GPU:0")
        self.inputs: list[tf.Tensor] = []
        self.made: list[tf.Tensor] = []
        self._gradients: list[tf.Tensor] = []
        self._are_scaled = False
        self._tape = tf.GradientTape()
        self._network = self._compiled(program.native)
        if self.graph.loss is not None:
            self._loss_index = self.graph.outputs.index(self.graph.loss)
            self._parameters = [program.handles[name] for name in self.graph.parameters]
            with tf.device(self._device):
                self.learning = learning or Learning(program, target)
            self._update, self._scale = self.learning.update, self.learning.scale
            self._network = self._compiled(self._only_loss_differentiable)
            self._step = self._compiled(self._train_step)
            self._backward = explained(self._differentiate)

    def _compiled(self, function: Callable[..., Any]) -> Any:
        placed = self._placed(function)
        return explained(tf.function(placed, autograph=False, jit_compile=self.compiles))

    def _placed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def placed(*inputs: tf.Tensor) -> Any:
            with tf.device(self._device):
                results = function(*inputs)
            if self.target.device != "cpu" and not self.compiles:
                operations = tf.compat.v1.get_default_graph().get_operations()
                self.cpu_operators = sorted(
                    {*self.cpu_operators, *without_kernel(operations, "GPU")}
                )
            return results

        return placed

    def _only_loss_differentiable(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        # Under a tape, a `tf.function` would differentiate every output by every input.
        outputs = self.program.native(*map(tf.stop_gradient, inputs))
        return [
            output if index == self._loss_index else tf.stop_gradient(output)
            for index, output in enumerate(outputs)
        ]

    def traced_passes(self, inputs: list[tf.Tensor]) -> Any:
        """The outputs and the scaled gradients, as part of the caller's `tf.function`."""
        return (self._compiled if self.compiles else self._placed)(self._passes)(*inputs)

    def _passes(self, *inputs: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        if not self.graph.training:
            return self.program.native(*inputs), []
        with tf.GradientTape() as tape:
            outputs = self.program.native(*inputs)
        return outputs, self._differentiate(tape, outputs)

    def _train_step(self, *inputs: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        outputs, scaled = self._passes(*inputs)
        gradients = self.learning.apply(scaled)
        has_update = self.target.optimizer.name != "none"
        return outputs, [] if has_update else gradients  # or Grappler would drop the backward pass

    def _differentiate(self, tape: tf.GradientTape, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        loss = outputs[self._loss_index]
        scale = self._scale.factor.value() if self._scale else None
        return list(tape.gradient(loss, self._parameters, scale, unconnected_gradients="zero"))

    def feed(self, inputs: Arrays) -> None:
        with tf.device(self._device):
            self.inputs = [tf.identity(inputs[name]) for name in self.graph.inputs]

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        for name, array in weights.items():
            self.program.handles[name].assign(array)
        self._update.restart(learning_rate)
        if self._scale:
            self._scale.restart(self.loss_scale)

    def inference(self) -> None:
        self.made = self._network(*self.inputs)

    def forward(self) -> None:
        with tf.GradientTape() as self._tape:
            self.made = self._network(*self.inputs)

    def backward(self) -> None:
        self._gradients = self._backward(self._tape, self.made)
        self._are_scaled = True

    def iteration(self) -> None:
        self.made, self._gradients = self._step(*self.inputs)
        self._are_scaled = False

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            with tf.device(self._device):
                tf.raw_ops.SyncDevice()
        elif self.target.device == "mps":  # it has no such kernel, but runs all work in order
            with tf.device(self._device):
                tf.negative(0.0).numpy()

    def allocator_peak(self) -> int | None:
        if self.target.device != "cuda":
            return None
        return int(tf.config.experimental.get_memory_info(self._device)["peak"])

    def reset_allocator_peak(self) -> None:
        if self.target.device == "cuda":
            tf.config.experimental.reset_memory_stats(self._device)

    def outputs(self) -> Arrays:
        for output in self.made:
            # TensorFlow keeps int32 on the host, and lacks some GPU kernels for other integers.
            if output.dtype.is_floating and not output.backing_device.endswith(self._device):
                raise Unavailable(f"TensorFlow ran on {output.backing_device} instead")
        return _to_host(self.graph.outputs, self.made)

    def gradients(self) -> Arrays:
        scale = self._scale if self._are_scaled else None
        gradients = scale.unscaled(self._gradients) if scale else self._gradients
        return _to_host(self.graph.parameters, gradients)

    def state(self) -> Arrays:
        return _to_host(self.graph.state, (self.program.handles[name] for name in self.graph.state))

    def set_learning_rate(self, rate: float) -> None:
        self._update.set_rate(rate)

    def moments(self) -> list[Arrays]:
        return [_to_host(self.graph.parameters, slots) for slots in self._update.moments()]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        self._update.set_steps(steps)
        for slots, moment in zip(self._update.moments(), moments, strict=True):
            for name, slot in zip(self.graph.parameters, slots, strict=True):
                slot.assign(moment[name])


def _to_host(names: Iterable[str], tensors: Iterable[tf.Tensor]) -> Arrays:
    return {name: np.array(tensor.numpy()) for name, tensor in zip(names, tensors, strict=True)}


RUNNER = TensorFlowRunner
