"""Builds programs with a converter and a runner, and transposes their arrays as needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from samegraph.backends.contracts import ConverterModule, Program, Runner, RunnerModule, Source
from samegraph.config.optimizers import TIMING_LEARNING_RATE
from samegraph.config.precisions import changes_types
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import NeedsOnnxEngine, Unsupported
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.folding import with_norms_folded
from samegraph.graph.passes.precision import widened
from samegraph.plugins import load_plugin

# The loss scales to try for training in fp16, from 2**16 down to 2**-8.
_LOSS_SCALES = [2.0**exponent for exponent in range(16, -9, -4)]
# Divide the largest working loss scale by this, so that later steps, with new dropout masks and
# weights, do not overflow.
_LOSS_SCALE_MARGIN = 4
_USUAL_DTYPES = {"float32", "int32", "int64", "uint8", "bool"}


class Executable:
    """Wraps a runner, and transposes arrays between the graph's layout and its own, such as NHWC.

    Timed code calls `runner` directly, so that transposing is not timed. A training program needs
    `restart` before its first step.
    """

    def __init__(self, graph: Graph, runner: Runner) -> None:
        self.graph = graph
        self.runner = runner
        self._layout = runner.program.layout

    def prepare(self, inputs: Arrays, weights: Arrays | None = None) -> None:
        """Make ready for a first step on this batch."""
        self.feed(inputs)
        self.prepare_as_fed(weights)

    def prepare_as_fed(self, weights: Arrays | None = None) -> None:
        """Make ready for a first step on the batch that has already been fed."""
        if self.graph.training and self.runner.target.precision == Precision.FP16:
            self._fit_loss_scale(weights)
        self.restart(weights)

    def _fit_loss_scale(self, weights: Arrays | None) -> None:
        """Set the loss scale to about where dynamic loss scaling would settle.

        Until it settles, dynamic scaling skips updates, which would make the timed steps too fast.
        """
        for scale in _LOSS_SCALES:
            self.runner.loss_scale = scale
            self.restart(weights)
            if self._has_finite_gradients():
                break
        self.runner.loss_scale /= _LOSS_SCALE_MARGIN

    def _has_finite_gradients(self) -> bool:
        self.runner.forward()
        self.runner.backward()
        return all(np.isfinite(array).all() for array in self.runner.gradients().values())

    def feed(self, inputs: Arrays) -> None:
        """Put a batch on the device, for all later calls."""
        self.runner.feed(self._stored({name: inputs[name] for name in self.graph.inputs}))

    def feed_each(self, batches: Sequence[Arrays]) -> None:
        """Feed one batch to each replica. This class has one replica; a subclass has several."""
        self.feed(*batches)

    def outputs_each(self) -> list[Arrays]:
        """Copies of each replica's outputs."""
        return [self.outputs()]

    def restart(
        self, weights: Arrays | None = None, learning_rate: float = TIMING_LEARNING_RATE
    ) -> None:
        """Undo all training. An inference program's weights are frozen and need nothing."""
        if self.graph.training:
            chosen = self.graph.weights if weights is None else weights
            state = {name: chosen[name] for name in self.graph.state}
            self.runner.restart(self._stored(state), learning_rate)

    def _stored(self, arrays: Arrays) -> Arrays:
        """Convert arrays to the program's layout, and in fp64 to its type."""
        if self.runner.target.precision == Precision.FP64:
            arrays = {k: x.astype(float) if x.dtype.kind == "f" else x for k, x in arrays.items()}
        return self._layout.store(arrays)

    def outputs(self) -> Arrays:
        """Copies of the outputs of the last call."""
        return self._layout.restore(self.runner.outputs())

    def gradients(self) -> Arrays:
        """Copies of the parameters' gradients."""
        return self._layout.restore(self.runner.gradients())

    def state(self) -> Arrays:
        """Copies of the parameters and buffers."""
        return self._layout.restore(self.runner.state())

    def moments(self) -> list[Arrays]:
        """Copies of the optimiser's state tensors, such as Adam's mean, each by parameter."""
        held = self.runner.moments() if self.runner.target.optimizer.moments else []
        return [self._layout.restore(moment) for moment in held]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        """Restore the optimiser's state as of that many iterations. Call it after `restart`."""
        self.runner.set_moments([self._stored(moment) for moment in moments], steps)


@dataclass(frozen=True)
class ProgramBuilder:
    """A backend's converter and runner, with the target that they build programs for."""

    converter: ConverterModule
    runner: RunnerModule
    target: Target

    def data_formats(self, graph: Graph) -> tuple[str, ...]:
        """The layouts that the backend has for this graph, the usual one first."""
        offer = getattr(self.converter, "data_formats", None)
        return tuple(offer(graph, self.target)) if offer else ("nchw",)

    def in_format(self, data_format: str) -> "ProgramBuilder":
        """The same builder for another layout."""
        return replace(self, target=replace(self.target, data_format=data_format))

    def for_lone_nodes(self) -> "ProgramBuilder":
        """The builder for the parity gate's check of each node alone.

        A backend that compiles slowly can name a cheaper runner for it in `NODE_RUNNER`.
        """
        plugin = getattr(self.runner, "NODE_RUNNER", None)
        return replace(self, runner=load_plugin(plugin)) if plugin else self

    def without_optimizations(self) -> "ProgramBuilder | None":
        """The same backend with its graph optimisations off, if it has such a switch."""
        plugin = getattr(self.runner, "UNOPTIMIZED_RUNNER", None)
        return replace(self, runner=load_plugin(plugin)) if plugin else None

    def build(self, graph: Graph, source: Source | None = None) -> Executable:
        """Convert the graph, and put the program on the device."""
        return Executable(graph, self.runner.create(self.convert(graph, source), self.target))

    def convert(self, graph: Graph, source: Source | None = None) -> Program:
        """Convert the graph, after the graph passes that are the same for every backend.

        `source` is the module or ONNX file that the graph was made from, which some backends run
        instead of the graph.
        """
        target = self.target
        if graph.stored_dtypes:
            graph = self._for_low_precision(graph)
        elif not getattr(self.converter, "TAKES_ANY_DTYPE", False):
            _check_usual_types(graph, target.precision)
        source = replace(source, graph=graph) if source else None
        if source and changes_types(target.precision):
            # The user's ONNX file cannot run in another precision, so drop it and use the graph. A
            # file with operators that samegraph lacks has no graph to use. In training, the
            # converter rejects such a file itself, for that reason.
            if graph.unsupported_reason and not graph.training:
                raise Unsupported(f"the file can only run as it is, not in {target.precision}")
            source = replace(source, file=None)
        if target.data_format == "auto":
            target = replace(target, data_format=self.data_formats(graph)[0])
        has_file = source and source.file and not graph.training
        if not (has_file and getattr(self.converter, "RUNS_ONNX_FILES", False)):
            graph = self._with_shared_passes(graph)
        try:
            return self.converter.convert(graph, target, source)
        except NeedsOnnxEngine:
            if source and source.module and not source.file:
                reason = graph.unsupported_reason
                raise Unsupported(f"only PyTorch can run this module, as it is: {reason}") from None
            raise

    def _for_low_precision(self, graph: Graph) -> Graph:
        """Mark a quantised or half-precision graph, so that no converter runs it in float32."""
        reason = "it is quantised or in half precision, which is never simulated in float32"
        return replace(graph, unsupported_reason=reason)

    def _with_shared_passes(self, graph: Graph) -> Graph:
        """Widen to float64 if asked, and fold batch norms. `ReferenceBuilder` overrides this."""
        if graph.stored_dtypes:
            return graph
        is_double = self.target.precision == Precision.FP64
        return with_norms_folded(widened(graph) if is_double else graph)


def _check_usual_types(graph: Graph, precision: Precision) -> None:
    """Raise `Unsupported` if a node has a dtype that not every converter takes, or is empty."""
    usual = _USUAL_DTYPES | {"float64"} if precision == Precision.FP64 else _USUAL_DTYPES
    for node in graph.nodes:
        for kind in (graph.types[name] for name in (*node.inputs, *node.outputs)):
            if kind.dtype not in usual or not kind.size:
                what = f"{kind.dtype} tensors" if kind.size else "empty tensors"
                raise Unsupported(f"node {node.name}: this converter does not support {what}")
