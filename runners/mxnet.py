"""Runs a symbol through a bound executor.

A program is the symbol and whether MXNet may fuse its operators. Handles name its variables.
"""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from samegraph.contracts import Program, Runner, Target
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays
from samegraph.optimizers import ADAM_BETAS, EPSILON, MOMENTUM, RMSPROP_DECAY, Optimizer

vars(np).setdefault("bool", np.bool_)  # NumPy 1.24 removed it, and MXNet's import needs it

import mxnet as mx  # noqa: E402

PROFILER = "runners.profilers.mxnet"
_FUSION = "MXNET_SUBGRAPH_BACKEND"


def configure(target: Target) -> dict[str, Any]:
    features = {feature.name for feature in mx.runtime.feature_list() if feature.enabled}
    on_cuda = target.device == "cuda"
    if on_cuda and not ("CUDA" in features and mx.context.num_gpus()):
        raise Unavailable(f"MXNet {mx.__version__} cannot use CUDA here")
    mx.random.seed(target.seed)
    cpu_kernels = sorted(name for name in features if name.startswith(("BLAS_", "MKLDNN")))
    return {"version": mx.__version__, "blas": "cuBLAS" if on_cuda else ", ".join(cpu_kernels)}


def create(program: Program, target: Target) -> Runner:
    return MXNetRunner(program, target)


@contextmanager
def _without_fusion() -> Iterator[None]:
    before = os.environ.get(_FUSION)
    os.environ[_FUSION] = "NONE"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_FUSION]
        else:
            os.environ[_FUSION] = before


class MXNetRunner(Runner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        on_cuda = target.device == "cuda"
        self.biased_running_variance = not on_cuda  # cuDNN's is unbiased
        (symbol, may_fuse), handles = program.native, program.handles
        trained = self.graph.parameters if self.graph.training else ()
        requests = dict.fromkeys(symbol.list_arguments(), "null")
        requests.update({handles[name]: "write" for name in trained if handles[name] in requests})
        self._context = mx.gpu(0) if on_cuda else mx.cpu()
        # Without gradients, binding also fuses convolutions with what follows them.
        with nullcontext() if may_fuse else _without_fusion():
            self.executor = symbol.simple_bind(self._context, requests)
        bound = {**self.executor.arg_dict, **self.executor.aux_dict}
        self._arrays = {name: self._found(name, bound) for name in handles}
        self._gradients = [self._found(name, self.executor.grad_dict) for name in trained]
        self._assign(self.graph.weights)

    def _found(self, name: str, bound: dict[str, mx.nd.NDArray]) -> mx.nd.NDArray:
        """A symbol knows only the variables that its outputs read. The others get zeros."""
        if (handle := self.program.handles[name]) in bound:
            return bound[handle]
        return mx.nd.zeros(self.graph.types[name].size or 1, self._context)

    def _assign(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            target = self._arrays[name]
            # Unlike an assignment, a copy also takes filters that oneDNN has since reordered.
            mx.nd.array(array.reshape(target.shape), dtype=target.dtype).copyto(target)
        self.synchronize()

    def feed(self, inputs: Arrays) -> None:
        # No node reads an empty input, and MXNet cannot hold one.
        self._assign({name: array for name, array in inputs.items() if array.size})

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        self._assign(weights)
        parameters = [self._arrays[name] for name in self.graph.parameters]
        self._update = _Update(self.target.optimizer, parameters, self._gradients, learning_rate)

    def inference(self) -> None:
        self.executor.forward(is_train=False)

    def forward(self) -> None:
        self.executor.forward(is_train=True)

    def backward(self) -> None:
        self.executor.backward()

    def iteration(self) -> None:
        self.forward()
        self.backward()
        self._update.apply()

    def synchronize(self) -> None:
        mx.nd.waitall()  # MXNet is asynchronous on the CPU too

    def outputs(self) -> Arrays:
        return self._to_host(self.graph.outputs, self.executor.outputs)

    def gradients(self) -> Arrays:
        return self._to_host(self.graph.parameters, self._gradients)

    def state(self) -> Arrays:
        return self._to_host(self.graph.state, (self._arrays[name] for name in self.graph.state))

    def _to_host(self, names: Iterable[str], arrays: Iterable[mx.nd.NDArray]) -> Arrays:
        self.synchronize()  # backward writes the running statistics without telling the engine
        copies = {name: array.asnumpy() for name, array in zip(names, arrays, strict=True)}
        # The converter keeps some tensors flat, and booleans as numbers.
        types = self.graph.types
        return {
            name: array.reshape(types[name].shape).astype(types[name].dtype, copy=False)
            for name, array in copies.items()
        }


class _Update:
    """The optimisers on MXNet's fused kernels. Its multi-tensor ones are slower on the CPU."""

    def __init__(
        self,
        chosen: Optimizer,
        parameters: list[mx.nd.NDArray],
        gradients: list[mx.nd.NDArray],
        learning_rate: float,
    ) -> None:
        self._name, self._decay, self._rate = chosen.name, chosen.weight_decay, learning_rate
        self._steps = 0
        self._operands = [
            (weight, gradient, *(mx.nd.zeros_like(weight) for _ in range(chosen.slots)))
            for weight, gradient in zip(parameters, gradients, strict=True)
        ]

    def apply(self) -> None:
        self._steps += 1
        match self._name:
            case "sgd":
                self._each(mx.nd.sgd_update, lr=self._rate, wd=self._decay)
            case "momentum":
                self._each(mx.nd.sgd_mom_update, lr=self._rate, momentum=MOMENTUM, wd=self._decay)
            case "nesterov":
                self._nesterov()
            case "rmsprop":
                # MXNet's RMSprop has epsilon under the root; its Adam without momentum has not.
                settings = {"beta1": 0, "beta2": RMSPROP_DECAY, "epsilon": EPSILON}
                self._each(mx.nd.adam_update, lr=self._rate, wd=self._decay, **settings)
            case "adam":
                self._adam()

    def _nesterov(self) -> None:
        # The kernel's own decay reads the weight after it has changed it.
        if self._decay:
            for weight, gradient, _ in self._operands:
                gradient += self._decay * weight
        self._each(mx.nd.nag_mom_update, lr=self._rate, momentum=MOMENTUM)

    def _adam(self) -> None:
        if self._decay:
            for weight, *_ in self._operands:
                weight *= 1 - self._rate * self._decay
        # The kernel leaves bias correction to its caller.
        first, second = ADAM_BETAS
        root = math.sqrt(1 - second**self._steps)
        rate = self._rate * root / (1 - first**self._steps)
        self._each(mx.nd.adam_update, lr=rate, beta1=first, beta2=second, epsilon=EPSILON * root)

    def _each(self, kernel: Any, **settings: float) -> None:
        for operands in self._operands:
            kernel(*operands, out=operands[0], **settings)
