"""Runs a symbol through a bound executor.

A program is the symbol and whether MXNet may fuse its operators. Handles name its variables.
For training in fp16 it has one more, `loss_scale`, and the scaled loss is its last output.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program, Runner
from samegraph.config.precisions import is_narrow
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays

from ..common.loss_scale import LossScale

vars(np).setdefault("bool", np.bool_)  # NumPy 1.24 removed it, and MXNet's import needs it

import mxnet as mx  # noqa: E402

from .optimizers import Update  # noqa: E402

__all__ = ["MXNetRunner", "configure", "create", "mx", "variable_set"]
PROFILER = "runners.mxnet.profiler"
_FUSION = "MXNET_SUBGRAPH_BACKEND"
# These optimisers round their settings by more than the parity gate allows in fp64.
_ROUND_SETTINGS = ("nesterov", "rmsprop", "adam")
_MAX_CHECKED_AT_ONCE = 200  # MXNet's limit


def configure(target: Target) -> dict[str, Any]:
    features = {feature.name for feature in mx.runtime.feature_list() if feature.enabled}
    on_cuda = target.device == "cuda"
    if on_cuda and not ("CUDA" in features and mx.context.num_gpus()):
        raise Unavailable(f"MXNet {mx.__version__} cannot use CUDA here")
    # MXNet reads these at its first product. The second would round float32 operands to float16.
    os.environ["MXNET_CUDA_ALLOW_TENSOR_CORE"] = str(int(is_narrow(target.precision)))
    os.environ["MXNET_CUDA_TENSOR_OP_MATH_ALLOW_CONVERSION"] = "0"
    os.environ["MXNET_RNN_USE_WEIGHT_CACHE"] = "1"  # or inference packs them anew at each call
    mx.random.seed(target.seed)
    cpu_kernels = sorted(name for name in features if name.startswith(("BLAS_", "MKLDNN")))
    return {"version": mx.__version__, "blas": "cuBLAS" if on_cuda else ", ".join(cpu_kernels)}


def create(program: Program, target: Target) -> Runner:
    return MXNetRunner(program, target)


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class MXNetRunner(Runner):
    clips_gradients = True

    def __init__(self, program: Program, target: Target, device: int = 0) -> None:
        super().__init__(program, target)
        on_cuda = target.device == "cuda"
        if (
            target.precision == Precision.FP64
            and (name := target.optimizer.name) in _ROUND_SETTINGS
        ):
            self.missing_iteration = f"MXNet's {name} kernel rounds its settings to float32"
        self.biased_running_variance = not on_cuda  # cuDNN's is unbiased
        symbol, may_fuse = program.native
        handles = program.handles
        trained = self.graph.parameters if self.graph.training else ()
        requests = dict.fromkeys(symbol.list_arguments(), "null")
        requests.update({handles[name]: "write" for name in trained if handles[name] in requests})
        self._context = mx.gpu(device) if on_cuda else mx.cpu(device)
        self.executor = self._bound(symbol, requests, may_fuse)
        bound = {**self.executor.arg_dict, **self.executor.aux_dict}
        self._arrays = {name: self._found(name, bound) for name in handles}
        self.parameter_gradients = [self._found(name, self.executor.grad_dict) for name in trained]
        self._averages = list(self._own_averages()) if trained else []
        self._assign(self.graph.weights)
        self._bound_scale = bound.get("loss_scale")
        self._scale = LossScale(1)

    def _bound(self, symbol: Any, requests: dict[str, str], may_fuse: bool) -> Any:
        """Bind the symbol. Without gradients, that also fuses convolutions with what follows."""
        if may_fuse:
            try:
                return symbol.simple_bind(self._context, requests)
            except RuntimeError as error:
                # This check fails if the fusion has changed the symbol's arguments.
                if "in_arg_ctx_map" not in str(error):
                    raise
                self.caveat = "MXNet's fusion of layers fails on this model, so it runs unfused"
        with variable_set(_FUSION, "NONE"):
            return symbol.simple_bind(self._context, requests)

    def _found(self, name: str, bound: dict[str, mx.nd.NDArray]) -> mx.nd.NDArray:
        """The array that is bound to a tensor, or zeros if no output of the symbol reads it."""
        if (handle := self.program.handles[name]) in bound:
            return bound[handle]
        dtype = "float64" if self.graph.types[name].dtype == "float64" else "float32"
        return mx.nd.zeros(self.graph.types[name].size or 1, self._context, dtype)

    def _own_averages(self) -> Iterator[tuple[mx.nd.NDArray, mx.nd.NDArray, float, Any]]:
        """The running statistics that `backward` must average itself.

        In float64, batch norm leaves just the batch's statistics where the running ones were.
        With each comes its scale's gradient, if it has one, which the same kernel writes.
        """
        for node in self.graph.nodes_of("BatchNormalization"):
            if self.graph.types[node.output].dtype != "float64":
                continue
            gradient = self.executor.grad_dict.get(self.program.handles.get(node.inputs[1]))
            for name in node.inputs[3:]:
                latest = self._arrays[name]
                self._arrays[name] = mx.nd.zeros_like(latest)
                yield self._arrays[name], latest, node.attributes["momentum"], gradient

    def _assign(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            target = self._arrays[name]
            if self.graph.types[name].dtype == "bfloat16":  # which NumPy lacks
                value = mx.nd.amp_cast(mx.nd.array(array.reshape(target.shape)), target.dtype)
            else:
                value = mx.nd.array(array.reshape(target.shape), dtype=target.dtype)
            # Unlike an assignment, a copy also takes filters that oneDNN has since reordered.
            value.copyto(target)
        self.synchronize()

    def feed(self, inputs: Arrays) -> None:
        # No node reads an empty input, and MXNet cannot hold one.
        self._assign({name: array for name, array in inputs.items() if array.size})

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        self._assign(weights)
        self.parameters = [self._arrays[name] for name in self.graph.parameters]
        self._update = Update(
            self.target.optimizer, self.parameters, self.parameter_gradients, learning_rate
        )
        if self._bound_scale is not None:
            self._scale = LossScale(self.loss_scale)
            self._bound_scale[:] = self.loss_scale

    def inference(self) -> None:
        self.executor.forward(is_train=False)

    def forward(self) -> None:
        self.executor.forward(is_train=True)

    def backward(self) -> None:
        self.executor.backward()
        for running, latest, momentum, gradient in self._averages:
            # The engine does not know that backward writes them, and would read them too soon.
            if gradient is None:
                self.synchronize()
            else:
                latest = latest + mx.nd.zeros_like(gradient)
            mx.nd.elemwise_add(momentum * running, (1 - momentum) * latest, out=running)

    def iteration(self) -> None:
        self.forward()
        self.backward()
        self.update()

    def update(self, summands: int = 1) -> None:
        """Apply the optimiser to the gradients, which may be sums over `summands` replicas."""
        if self._bound_scale is None:
            self._update.apply(summands)
        elif self.target.optimizer.name != "none":
            if is_finite := self._are_gradients_finite():
                self._update.apply(summands * self._scale.value)
            if self._scale.record(is_finite):
                self._bound_scale[:] = self._scale.value

    def _are_gradients_finite(self) -> bool:
        """Check for overflow, and wait for the answer, as MXNet's own mixed precision does."""
        answer = mx.nd.ones(1, self._context)
        for start in range(0, len(self.parameter_gradients), _MAX_CHECKED_AT_ONCE):
            some = self.parameter_gradients[start : start + _MAX_CHECKED_AT_ONCE]
            mx.nd.multi_all_finite(*some, num_arrays=len(some), init_output=False, out=answer)
        return bool(answer.asscalar())

    def synchronize(self) -> None:
        mx.nd.waitall()  # MXNet is asynchronous on the CPU too

    @staticmethod
    def release_cached_memory() -> None:
        mx.nd.waitall()
        if os.environ.get("CUDA_VISIBLE_DEVICES"):
            mx.gpu().empty_cache()

    def outputs(self) -> Arrays:
        return self._to_host(self.graph.outputs, self.executor.outputs[: len(self.graph.outputs)])

    def gradients(self) -> Arrays:
        return self._scale.removed_from(
            self._to_host(self.graph.parameters, self.parameter_gradients)
        )

    def state(self) -> Arrays:
        return self._to_host(self.graph.state, (self._arrays[name] for name in self.graph.state))

    def set_learning_rate(self, rate: float) -> None:
        self._update.set_rate(rate)

    def moments(self) -> list[Arrays]:
        names, unit = self.graph.parameters, self._update.unit
        return [self._to_host(names, (x / unit for x in slots)) for slots in self._update.moments()]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        self._update.steps = steps
        for slots, moment in zip(self._update.moments(), moments, strict=True):
            for name, slot in zip(self.graph.parameters, slots, strict=True):
                values = self._update.unit * moment[name].reshape(slot.shape)
                mx.nd.array(values, dtype=slot.dtype).copyto(slot)

    def _to_host(self, names: Iterable[str], arrays: Iterable[mx.nd.NDArray]) -> Arrays:
        self.synchronize()  # backward writes the running statistics without telling the engine
        copies = {name: array.asnumpy() for name, array in zip(names, arrays, strict=True)}
        # The converter keeps some tensors flat, and booleans as numbers.
        types = self.graph.types
        return {
            name: array.reshape(types[name].shape).astype(types[name].dtype, copy=False)
            for name, array in copies.items()
        }
