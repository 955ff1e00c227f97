"""The sessions that follow ONNX Runtime's backward pass."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state as core

from samegraph.config.optimizers import ADAM_BETAS, EPSILON
from samegraph.config.settings import Target
from samegraph.enums import Precision

from .runner import on_device
from .sessions import Opener


def vector_of(values: Iterable[ort.OrtValue]) -> core.OrtValueVector:
    vector = core.OrtValueVector()
    for value in values:
        vector.push_back(value._get_c_value())
    return vector


def device_of(target: Target) -> core.OrtDevice:
    kind = core.OrtDevice.cuda() if target.device == "cuda" else core.OrtDevice.cpu()
    return core.OrtDevice(kind, core.OrtDevice.default_memory(), 0)


def _session(
    nodes: list[Any], names: list[str], target: Target, opener: Opener
) -> ort.InferenceSession:
    """A session of these nodes, with inputs of these names and the one output `done`."""
    inputs = [
        helper.make_tensor_value_info(
            name, TensorProto.INT64 if name.startswith("step") else TensorProto.FLOAT, None
        )
        for name in names
    ]
    done = helper.make_tensor_value_info("done", TensorProto.FLOAT, None)
    model = helper.make_model(
        helper.make_graph(nodes, "update", inputs, [done]),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
        ir_version=8,
    )
    options = ort.SessionOptions()
    # Its idle threads must not compete with those of the next forward pass.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return opener(model.SerializeToString(), target, options)


class OverflowCheck:
    """Detects gradients that are not finite, from the sum of them all.

    Gradients that came through float16 are too small for their sum to overflow by itself.
    """

    def __init__(self, count: int, target: Target, opener: Opener) -> None:
        self._names = [f"gradient{index}" for index in range(count)]
        sums = [helper.make_node("ReduceSum", [x], [f"sum_{x}"], keepdims=0) for x in self._names]
        total = helper.make_node("Sum", [node.output[0] for node in sums], ["done"])
        self._session = _session([*sums, total], self._names, target, opener)
        self._run_options = ort.RunOptions()
        self._devices = [device_of(Target("cpu"))]

    def are_finite(self, gradients: core.OrtValueVector) -> bool:
        total = core.OrtValueVector()
        self._session.run_with_ortvaluevector(
            self._run_options, self._names, gradients, ["done"], total, self._devices
        )
        return bool(np.isfinite(total[0].numpy()))


def _clipping(count: int, limit: float) -> list[Any]:
    """Nodes for the `divisor` that removes the loss scale and clips the gradients' norm."""
    squares = [
        helper.make_node("ReduceSumSquare", [f"gradient{n}"], [f"square{n}"], keepdims=0)
        for n in range(count)
    ]
    return [
        *squares,
        helper.make_node("Sum", [node.output[0] for node in squares], ["squares"]),
        helper.make_node("Sqrt", ["squares"], ["length"]),
        helper.make_node("Constant", [], ["limit"], value_float=limit),
        helper.make_node("Div", ["length", "limit"], ["excess"]),
        helper.make_node("Max", ["excess", "loss_scale"], ["divisor"]),
    ]


class Update:
    """A session of ONNX Runtime's optimiser kernels, which write to their inputs in place."""

    def __init__(self, count: int, target: Target, opener: Opener) -> None:
        self._target = target
        self._is_adam = target.optimizer.name == "adam"
        kept = ("weight", "step", "first", "second") if self._is_adam else ("weight",)
        self._names = [
            *("rate", "loss_scale"),
            *(f"{kind}{index}" for index in range(count) for kind in kept),
            *(f"gradient{index}" for index in range(count)),
        ]
        nodes = _clipping(count, target.optimizer.clip_norm) if target.optimizer.clip_norm else []
        unclipped = "loss_scale" if target.precision == Precision.FP16 else None
        self._divisor = "divisor" if nodes else unclipped
        nodes += [node for index in range(count) for node in self._nodes(index)]
        nodes.append(helper.make_node("Identity", ["rate"], ["done"]))  # a graph needs an output
        self._session = _session(nodes, self._names, target, opener)
        self._run_options = ort.RunOptions()
        self._devices = [device_of(target)]

    def _nodes(self, index: int) -> list[Any]:
        weight, gradient = f"weight{index}", f"gradient{index}"
        decay = self._target.optimizer.weight_decay
        nodes = []
        if self._divisor:
            nodes.append(helper.make_node("Div", [gradient, self._divisor], [f"unscaled{index}"]))
            gradient = f"unscaled{index}"
        if self._is_adam:
            step, first, second = f"step{index}", f"first{index}", f"second{index}"
            settings = {"alpha": ADAM_BETAS[0], "beta": ADAM_BETAS[1], "epsilon": EPSILON}
            return [
                *nodes,
                helper.make_node(
                    "AdamOptimizer",
                    ["rate", step, weight, gradient, first, second],
                    [f"new_{name}" for name in (step, first, second, weight)],
                    domain="com.microsoft",
                    **settings,
                    **{"lambda": float(decay)},
                ),
            ]
        if decay:
            nodes += [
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
        self._kept = [on_device(np.array(x, np.float32), device) for x in ([learning_rate], 1)]
        for weight in weights:
            self._kept.append(weight)
            if self._is_adam:
                self._kept.append(on_device(np.ones(1, np.int64), "cpu"))
                self._kept += [
                    on_device(np.zeros(weight.shape(), np.float32), device) for _ in range(2)
                ]

    def set_rate(self, rate: float) -> None:
        self._kept[0] = on_device(np.array([rate], np.float32), self._target.device)

    def moments(self) -> list[list[ort.OrtValue]]:
        """Adam's moments. After the two settings, each weight is kept with its step and these."""
        return [self._kept[4::4], self._kept[5::4]]

    def set_moments(self, moments: list[list[ort.OrtValue]], steps: int) -> None:
        self._kept[3::4] = [on_device(np.array([steps + 1], np.int64), "cpu") for _ in moments[0]]
        self._kept[4::4], self._kept[5::4] = moments

    def set_loss_scale(self, scale: float) -> None:
        self._kept[1] = on_device(np.array(scale, np.float32), self._target.device)

    def apply(self, gradients: core.OrtValueVector) -> None:
        feeds = vector_of(self._kept)
        for index in range(len(gradients)):
            feeds.push_back(gradients[index])
        self._session.run_with_ortvaluevector(
            self._run_options, self._names, feeds, ["done"], core.OrtValueVector(), self._devices
        )
