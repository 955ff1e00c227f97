"""Trains a serialised ONNX model whose inputs are the batch, the parameters and the buffers.

The public training API fuses forward and backward. The classes under it keep them apart, and
will not change: 1.19.2 was the last release.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state as core

from samegraph.contracts import Program, Runner, Target
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays
from samegraph.optimizers import ADAM_BETAS, EPSILON

from . import onnxruntime as inference
from .onnxruntime import Opener, on_device, open_session

PROFILER = "runners.profilers.onnxruntime_training"
_OPTIMIZERS = ("none", "sgd", "adam")


def configure(target: Target) -> dict[str, Any]:
    if not hasattr(core, "TrainingAgent"):
        raise Unavailable(f"this build of ONNX Runtime {ort.__version__} does not train")
    for op in ("Ceil", "Floor", "Sign"):  # the gradient builder would fail at these, not stop
        zeros = [_step("Shape", "I(0)", "shape"), _step("ConstantOfShape", "shape", "GI(0)")]
        core.register_gradient_definition(f"::{op}", zeros)
    return inference.configure(target)


def _step(op: str, operand: str, result: str) -> core.GradientNodeDefinition:
    step = core.GradientNodeDefinition()
    step.op_type, step.domain, step.inputs, step.outputs = op, "", [operand], [result]
    return step


def create(program: Program, target: Target) -> Runner:
    # A share of the gate's nodes may have nothing to train.
    return (TrainingRunner if program.graph.training else inference.create)(program, target)


def _vector(values: Iterable[ort.OrtValue]) -> core.OrtValueVector:
    vector = core.OrtValueVector()
    for value in values:
        vector.push_back(value._get_c_value())
    return vector


def _device(target: Target) -> core.OrtDevice:
    kind = core.OrtDevice.cuda() if target.device == "cuda" else core.OrtDevice.cpu()
    return core.OrtDevice(kind, core.OrtDevice.default_memory(), 0)


class TrainingRunner(Runner):
    def __init__(self, program: Program, target: Target, opener: Opener = open_session) -> None:
        super().__init__(program, target)
        self.biased_running_variance = target.device == "cpu"  # cuDNN's is unbiased
        if target.optimizer.name not in _OPTIMIZERS:
            self.missing_iteration = f"ONNX Runtime has no {target.optimizer.name} optimiser"
        graph, names, device = self.graph, program.handles, _device(target)
        if target.device == "cuda" and (graph.nodes_of("MaxPool") or graph.nodes_of("AveragePool")):
            self.caveat = (
                "ONNX Runtime has no CUDA kernel for a pool's gradient, so backward and iteration"
                " include computing those on the CPU, and the copies there and back."
            )

        settings = core.OrtModuleGraphBuilderConfiguration()
        settings.initializer_names = [names[name] for name in graph.state]
        settings.initializer_names_to_train = [names[name] for name in graph.parameters]
        settings.build_gradient_graph = True
        builder = core.OrtModuleGraphBuilder()
        builder.initialize(program.native, settings)
        builder.build(core.TrainingGraphTransformerConfiguration())
        built = builder.get_graph_info()

        # The settings under which ONNX Runtime's own ORTModule pauses a run between the passes.
        options = ort.SessionOptions()
        options.enable_mem_pattern = options.enable_mem_reuse = False
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
        self._session = opener(builder.get_gradient_model(), target, options)
        self._fence = self._session.io_binding()
        feeds = [value.name for value in self._session.get_inputs()]
        in_graph = {handle: name for name, handle in names.items()}
        self._feed_names = [in_graph[handle] for handle in feeds]
        self._agent = core.TrainingAgent(
            self._session._sess,
            feeds,
            [device] * len(graph.outputs),
            [f"{names[name]}_grad" for name in graph.parameters],
            [device] * len(graph.parameters),
            0,
        )
        unseeded = set(built.output_grad_indices_non_differentiable)
        self._seeds = [
            on_device(
                np.full(graph.types[name].shape, name == graph.loss, np.float32), target.device
            )
            for index, name in enumerate(graph.outputs)
            if index not in unseeded
        ]
        self._seed_vector = _vector(self._seeds)
        self._values: dict[str, ort.OrtValue] = {}
        self._update: _Update | None = None
        if target.optimizer.name in ("sgd", "adam"):
            self._update = _Update(len(graph.parameters), target, opener)

    def _assign(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self._values[name] = on_device(array, self.target.device)
        self._feeds = _vector(self._values[n] for n in self._feed_names if n in self._values)

    def feed(self, inputs: Arrays) -> None:
        self._assign(inputs)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        self._assign(weights)
        if self._update is not None:
            self._update.restart([self._values[n] for n in self.graph.parameters], learning_rate)

    def forward(self) -> None:
        self._paused = core.PartialGraphExecutionState()
        self._outputs = core.OrtValueVector()
        self._agent.run_forward(self._feeds, self._outputs, self._paused, None)

    def backward(self) -> None:
        self._gradients = core.OrtValueVector()
        self._agent.run_backward(self._seed_vector, self._gradients, self._paused)

    def iteration(self) -> None:
        self.forward()
        self.backward()
        if self._update is not None:
            self.synchronize()  # the update is another session, and so another CUDA stream
            self._update.apply(self._gradients)

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            self._fence.synchronize_outputs()

    def outputs(self) -> Arrays:
        return self._to_host(self.graph.outputs, self._outputs)

    def gradients(self) -> Arrays:
        return self._to_host(self.graph.parameters, self._gradients)

    def state(self) -> Arrays:
        return self._to_host(self.graph.state, (self._values[name] for name in self.graph.state))

    def _to_host(self, names: Iterable[str], values: Iterable[Any]) -> Arrays:
        self.synchronize()
        return {name: np.array(value.numpy()) for name, value in zip(names, values, strict=True)}


class _Update:
    """A session of ONNX Runtime's optimiser kernels, which write to their inputs in place."""

    def __init__(self, count: int, target: Target, opener: Opener) -> None:
        self._target = target
        self._is_adam = target.optimizer.name == "adam"
        kept = ("weight", "step", "first", "second") if self._is_adam else ("weight",)
        self._names = [
            "rate",
            *(f"{kind}{index}" for index in range(count) for kind in kept),
            *(f"gradient{index}" for index in range(count)),
        ]
        inputs = [
            helper.make_tensor_value_info(
                name, TensorProto.INT64 if name.startswith("step") else TensorProto.FLOAT, None
            )
            for name in self._names
        ]
        nodes = [node for index in range(count) for node in self._nodes(index)]
        nodes.append(helper.make_node("Identity", ["rate"], ["done"]))  # a graph needs an output
        done = helper.make_tensor_value_info("done", TensorProto.FLOAT, None)
        model = helper.make_model(
            helper.make_graph(nodes, "update", inputs, [done]),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
            ir_version=8,
        )
        options = ort.SessionOptions()
        # Its idle threads must not compete with those of the next forward pass.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = opener(model.SerializeToString(), target, options)
        self._run_options, self._devices = ort.RunOptions(), [_device(target)]

    def _nodes(self, index: int) -> list[Any]:
        weight, gradient = f"weight{index}", f"gradient{index}"
        decay = self._target.optimizer.weight_decay
        if self._is_adam:
            step, first, second = f"step{index}", f"first{index}", f"second{index}"
            settings = {"alpha": ADAM_BETAS[0], "beta": ADAM_BETAS[1], "epsilon": EPSILON}
            return [
                helper.make_node(
                    "AdamOptimizer",
                    ["rate", step, weight, gradient, first, second],
                    [f"new_{name}" for name in (step, first, second, weight)],
                    domain="com.microsoft",
                    **settings,
                    **{"lambda": float(decay)},
                )
            ]
        nodes = []
        if decay:
            nodes = [
                helper.make_node("Constant", [], [f"decay{index}"], value_float=decay),
                helper.make_node("Mul", [weight, f"decay{index}"], [f"penalty{index}"]),
                helper.make_node("Add", [gradient, f"penalty{index}"], [f"total{index}"]),
            ]
            gradient = f"total{index}"
        operands = ["rate", weight, gradient]
        sgd = helper.make_node("SGDOptimizer", operands, [f"new_{weight}"], domain="com.microsoft")
        return [*nodes, sgd]

    def restart(self, weights: list[ort.OrtValue], learning_rate: float) -> None:
        device = self._target.device
        self._kept = [on_device(np.array([learning_rate], np.float32), device)]
        for weight in weights:
            self._kept.append(weight)
            if self._is_adam:
                self._kept.append(on_device(np.ones(1, np.int64), "cpu"))
                self._kept += [
                    on_device(np.zeros(weight.shape(), np.float32), device) for _ in "mv"
                ]

    def apply(self, gradients: core.OrtValueVector) -> None:
        feeds = _vector(self._kept)
        for index in range(len(gradients)):
            feeds.push_back(gradients[index])
        self._session.run_with_ortvaluevector(
            self._run_options, self._names, feeds, ["done"], core.OrtValueVector(), self._devices
        )
