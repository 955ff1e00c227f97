"""Trains a serialised ONNX model whose inputs are the batch, the parameters and the buffers.

The public training API fuses forward and backward. The classes under it keep them apart, and
will not change: 1.19.2 was the last release.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as core

from samegraph.backends.contracts import Program, Runner
from samegraph.config.precisions import changes_types
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unavailable
from samegraph.graph.edges import producers_of
from samegraph.graph.model import Arrays, Graph

from ..common.loss_scale import LossScale
from . import runner as inference
from .gradients import register_max_pool_gradient, register_zero_gradients
from .optimizers import OverflowCheck, Update, device_of, vector_of
from .placement import PlacementWatch
from .runner import on_device
from .sessions import Opener, open_session, refusing, session_options

PROFILER = "runners.onnxruntime.training_profiler"
_OPTIMIZERS = ("none", "sgd", "adam")
_DISABLED_PASSES = "optimization.disable_specified_optimizers"


def configure(target: Target) -> dict[str, Any]:
    if not hasattr(core, "TrainingAgent"):
        raise Unavailable(f"this build of ONNX Runtime {ort.__version__} does not train")
    details = inference.configure(target)
    register_zero_gradients()
    if target.device == "cuda":
        register_max_pool_gradient()
    return details


def create(program: Program, target: Target) -> Runner:
    # A group of nodes that the parity gate checks alone may have nothing to train.
    return (TrainingRunner if program.graph.training else inference.create)(program, target)


def _has_unfusable_residual(graph: Graph) -> bool:
    """Whether 1.19's CUDA fusion of Conv, Add and Relu would produce an invalid node.

    It assumes that the convolution has a bias, and that the addition does not broadcast.
    """
    producers = producers_of(graph)
    for relu in graph.nodes_of("Relu"):
        add = producers.get(relu.inputs[0])
        if add is None or add.op != "Add":
            continue
        broadcasts = len({graph.types[name].shape for name in add.inputs}) > 1
        for source in filter(None, map(producers.get, add.inputs)):
            # On CUDA, average pooling becomes a convolution without a bias.
            if source.op in ("Conv", "AveragePool") and (broadcasts or len(source.inputs) < 3):
                return True
    return False


class TrainingRunner(Runner):
    clips_gradients = True

    def __init__(self, program: Program, target: Target, opener: Opener = open_session) -> None:
        super().__init__(program, target)
        self.biased_running_variance = target.device == "cpu"  # cuDNN's is unbiased
        if target.optimizer.name not in _OPTIMIZERS:
            self.missing_iteration = f"ONNX Runtime has no {target.optimizer.name} optimiser"
        graph, names = self.graph, program.handles
        device = device_of(target)
        open_network = open_update = opener
        self._network_watch: PlacementWatch | None = None
        self._update_watch: PlacementWatch | None = None
        if target.device == "cuda" and opener is open_session:
            self._network_watch, self._update_watch = PlacementWatch(), PlacementWatch()
            open_network, open_update = self._network_watch.open, self._update_watch.open

        settings = core.OrtModuleGraphBuilderConfiguration()
        settings.initializer_names = [names[name] for name in graph.state]
        settings.initializer_names_to_train = [names[name] for name in graph.parameters]
        settings.build_gradient_graph = True
        rewriting = core.TrainingGraphTransformerConfiguration()
        rewriting.propagate_cast_ops_config.level = -1  # it would move the casts, some wrongly
        builder = core.OrtModuleGraphBuilder()

        # The settings under which ONNX Runtime's own ORTModule pauses a run between the passes.
        options = session_options(target)
        options.enable_mem_pattern = options.enable_mem_reuse = False
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
        if target.device == "cuda" and _has_unfusable_residual(graph):
            options.add_session_config_entry(_DISABLED_PASSES, "ConvActivationFusion")
        may_refuse = changes_types(target.precision)
        with refusing(f"train this model in {target.precision}") if may_refuse else nullcontext():
            builder.initialize(program.native, settings)
            builder.build(rewriting)
            self._session = open_network(builder.get_gradient_model(), target, options)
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
        unseeded = set(builder.get_graph_info().output_grad_indices_non_differentiable)
        self._seeded = [name for index, name in enumerate(graph.outputs) if index not in unseeded]
        self._values: dict[str, ort.OrtValue] = {}
        self._update: Update | None = None
        self._check: OverflowCheck | None = None
        if target.optimizer.name in ("sgd", "adam"):
            if target.precision == Precision.FP16:
                self._check = OverflowCheck(len(graph.parameters), target, open_update)
            self._update = Update(len(graph.parameters), target, open_update)

    def _assign(self, arrays: Arrays) -> None:
        self.synchronize()  # the arrays that this frees may still be read by the last step
        for name, array in arrays.items():
            self._values[name] = on_device(array, self.target.device)
        self._feeds = vector_of(self._values[n] for n in self._feed_names if n in self._values)

    def feed(self, inputs: Arrays) -> None:
        self._assign(inputs)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        self._assign(weights)
        if self._update is not None:
            self._update.restart([self._values[n] for n in self.graph.parameters], learning_rate)
        self._scale = LossScale(self.loss_scale)
        self._seed()

    def _seed(self) -> None:
        """The backward pass starts from the loss scale, where it would start from one."""
        graph, scale = self.graph, self._scale.value
        self.synchronize()
        kinds = {name: graph.types[name] for name in self._seeded}
        seeds = (
            np.full(kind.shape, scale if name == graph.loss else 0, kind.dtype)
            for name, kind in kinds.items()
        )
        self._seeds = [on_device(seed, self.target.device) for seed in seeds]
        self._seed_vector = vector_of(self._seeds)
        if self._update is not None:
            self._update.set_loss_scale(scale)

    def forward(self) -> None:
        self._paused = core.PartialGraphExecutionState()
        self._outputs = core.OrtValueVector()
        self._agent.run_forward(self._feeds, self._outputs, self._paused, None)

    def backward(self) -> None:
        self._gradients = core.OrtValueVector()
        self._agent.run_backward(self._seed_vector, self._gradients, self._paused)
        if self._network_watch:
            self.cpu_operators, self._network_watch = self._network_watch.finish(), None

    def iteration(self) -> None:
        self.forward()
        self.backward()
        self._update_weights()

    def iteration_parts(self) -> list[Callable[[], None]]:
        # A subclass may take its step in another way.
        if self.target.device != "cpu" or type(self) is not TrainingRunner:
            return []
        return [self.forward, self.backward, self._update_weights]

    def _update_weights(self) -> None:
        if self._update is None:
            return
        if is_finite := self._check is None or self._check.are_finite(self._gradients):
            self._update.apply(self._gradients)
        if self._check is not None and self._scale.record(is_finite):
            self._seed()
        if self._update_watch and is_finite:
            self.cpu_operators = [*self.cpu_operators, *self._update_watch.finish()]
            self._update_watch = None

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            self._fence.synchronize_outputs()

    def outputs(self) -> Arrays:
        return self._to_host(self.graph.outputs, self._outputs)

    def gradients(self) -> Arrays:
        return self._scale.removed_from(self._to_host(self.graph.parameters, self._gradients))

    def state(self) -> Arrays:
        return self._to_host(self.graph.state, (self._values[name] for name in self.graph.state))

    def set_learning_rate(self, rate: float) -> None:
        assert self._update is not None
        self.synchronize()
        self._update.set_rate(rate)

    def moments(self) -> list[Arrays]:
        assert self._update is not None
        return [self._to_host(self.graph.parameters, values) for values in self._update.moments()]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        assert self._update is not None
        names, device = self.graph.parameters, self.target.device
        self._update.set_moments([[on_device(x[n], device) for n in names] for x in moments], steps)

    def _to_host(self, names: Iterable[str], values: Iterable[Any]) -> Arrays:
        self.synchronize()
        return {name: np.array(value.numpy()) for name, value in zip(names, values, strict=True)}
