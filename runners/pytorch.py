"""Runs an `nn.Module` that maps the graph's inputs to a tuple of its outputs, eagerly."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from samegraph.contracts import Program, Runner, Target
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays
from samegraph.optimizers import ADAM_BETAS, EPSILON, MOMENTUM, RMSPROP_DECAY, Optimizer

PROFILER = "runners.profilers.pytorch"


def configure(target: Target) -> dict[str, Any]:
    if target.device == "cuda" and not torch.cuda.is_available():
        raise Unavailable(f"PyTorch {torch.__version__} cannot use CUDA with this driver")
    if target.device == "mps" and not torch.backends.mps.is_available():
        raise Unavailable(f"PyTorch {torch.__version__} cannot use MPS on this system")
    torch.set_num_threads(target.threads)
    torch.manual_seed(target.seed)
    # Not the newer `fp32_precision`, after which `torch.export` refuses to run.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    build = torch.__config__.show()
    blas, onednn = re.search(r"BLAS_INFO=(\w+)", build), re.search(r"(?:DNN) v([\d.]+)", build)
    on_cuda = target.device == "cuda"
    return {
        "version": str(torch.__version__),
        "blas": "cuBLAS" if on_cuda else blas and blas[1],
        "onednn": onednn and onednn[1],
    }


def create(program: Program, target: Target) -> Runner:
    return PyTorchRunner(program, target)


class PyTorchRunner(Runner):
    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._module = program.native
        self._parameters = [program.handles[name] for name in self.graph.parameters]
        self._loss_index = self.graph.outputs.index(self.graph.loss) if self.graph.loss else 0
        self._inputs: list[torch.Tensor] = []
        self._outputs: tuple[torch.Tensor, ...] = ()
        self._optimizer: torch.optim.Optimizer | None = None

    def feed(self, inputs: Arrays) -> None:
        self._inputs = [self._on_device(torch.tensor(inputs[name])) for name in self.graph.inputs]

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.target.precision == "fp64" and tensor.is_floating_point():
            tensor = tensor.double()
        if self.program.data_format == "nhwc" and tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor.to(self.target.device)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        with torch.no_grad():
            for name, array in weights.items():
                self.program.handles[name].copy_(torch.tensor(array))
        self._module.zero_grad()
        self._optimizer = _optimizer(self.target.optimizer, self._parameters, learning_rate)

    def inference(self) -> None:
        with torch.inference_mode():
            self._outputs = self._module(*self._inputs)

    def forward(self) -> None:
        self._outputs = self._module(*self._inputs)

    def backward(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._outputs[self._loss_index].backward()

    def iteration(self) -> None:
        self.forward()
        self.backward()
        if self._optimizer is not None:
            self._optimizer.step()

    def synchronize(self) -> None:
        if self.target.device == "cuda":
            torch.cuda.synchronize()
        elif self.target.device == "mps":
            torch.mps.synchronize()

    def allocator_peak(self) -> int | None:
        return int(torch.cuda.max_memory_allocated()) if self.target.device == "cuda" else None

    def reset_allocator_peak(self) -> None:
        if self.target.device == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def outputs(self) -> Arrays:
        return _to_host(self.graph.outputs, self._outputs)

    def gradients(self) -> Arrays:
        return _to_host(self.graph.parameters, (parameter.grad for parameter in self._parameters))

    def state(self) -> Arrays:
        return _to_host(self.graph.state, (self.program.handles[name] for name in self.graph.state))


def _to_host(names: Iterable[str], tensors: Iterable[torch.Tensor]) -> Arrays:
    return {
        name: tensor.detach().cpu().numpy().copy()
        for name, tensor in zip(names, tensors, strict=True)
    }


def _optimizer(
    chosen: Optimizer, parameters: list[torch.Tensor], learning_rate: float
) -> torch.optim.Optimizer | None:
    shared = {"params": parameters, "lr": learning_rate, "weight_decay": chosen.weight_decay}
    match chosen.name:
        case "none":
            return None
        case "adam":
            return torch.optim.AdamW(**shared, betas=ADAM_BETAS, eps=EPSILON, fused=True)
        case "rmsprop":
            return torch.optim.RMSprop(**shared, alpha=RMSPROP_DECAY, eps=EPSILON)
        case _:
            momentum = 0 if chosen.name == "sgd" else MOMENTUM
            nesterov = chosen.name == "nesterov"
            return torch.optim.SGD(**shared, momentum=momentum, nesterov=nesterov, fused=True)
