"""Runs an `nn.Module` that maps the graph's inputs to a tuple of its outputs, eagerly."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from samegraph.backends.contracts import Program, Runner
from samegraph.config.optimizers import (
    ADADELTA_DECAY,
    ADAM_BETAS,
    EPSILON,
    MOMENTUM,
    RMSPROP_DECAY,
    Optimizer,
)
from samegraph.config.precisions import HALF_TYPES, changes_types
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unavailable, Unsupported, summary
from samegraph.graph.model import Array, Arrays
from samegraph.graph.shapes import GATES

GENERATOR = "runners.pytorch.generation"
PROFILER = "runners.pytorch.profiler"
_ABOUT_A_TYPE = re.compile("half|bfloat16|double|primitive descriptor", re.IGNORECASE)
_MOMENTS = {
    "adam": ("exp_avg", "exp_avg_sq"),
    "rmsprop": ("square_avg",),
    "adadelta": ("square_avg", "acc_delta"),
    **dict.fromkeys(("momentum", "nesterov"), ("momentum_buffer",)),
}


def configure(target: Target) -> dict[str, Any]:
    if target.device == "cuda" and not torch.cuda.is_available():
        raise Unavailable(f"PyTorch {torch.__version__} cannot use CUDA with this driver")
    if target.device == "mps" and not torch.backends.mps.is_available():
        raise Unavailable(f"PyTorch {torch.__version__} cannot use MPS on this system")
    torch.set_num_threads(target.threads)
    torch.manual_seed(target.seed)
    # Not the newer `fp32_precision`, after which `torch.export` refuses to run.
    is_tf32 = target.precision == Precision.TF32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_tf32
    # Its LSTM would be chosen for a float32 input, and fail once autocast has rounded that.
    torch.backends.mkldnn.enabled = not _is_emulated(target)
    # The transformer's fused layer escapes autocast, and steps aside by itself only on CUDA.
    torch.backends.mha.set_fastpath_enabled(target.precision not in HALF_TYPES)
    torch.backends.cudnn.benchmark = True
    build = torch.__config__.show()
    blas, onednn = re.search(r"BLAS_INFO=(\w+)", build), re.search(r"(?:DNN) v([\d.]+)", build)
    on_cuda = target.device == "cuda"
    return {
        "version": str(torch.__version__),
        "blas": "cuBLAS" if on_cuda else blas and blas[1],
        "onednn": onednn and onednn[1],
    }


def _is_emulated(target: Target) -> bool:
    """Whether oneDNN has no kernels for this half precision on this processor."""
    if target.device != "cpu" or target.precision not in HALF_TYPES:
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{target.precision}_supported")()


def create(program: Program, target: Target) -> Runner:
    return PyTorchRunner(program, target)


class PyTorchRunner(Runner):
    clips_gradients = True

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._module = program.native
        trained = self.graph.parameters if self.graph.training else ()
        self._parameters = [program.handles[name] for name in trained]
        self._loss_index = self.graph.outputs.index(self.graph.loss) if self.graph.loss else 0
        self._inputs: list[torch.Tensor] = []
        self._outputs: tuple[torch.Tensor, ...] = ()
        self._optimizer: torch.optim.Optimizer | None = None
        half = HALF_TYPES.get(target.precision)
        self._half = getattr(torch, half) if half else None
        self._scaler = torch.amp.GradScaler(target.device) if half == "float16" else None
        if _is_emulated(target):
            self.caveat = f"PyTorch only emulates {target.precision} on this processor, slowly"
        if self._half is torch.bfloat16 and target.device == "cuda":
            self._check_recurrent_layers()

    def wrap_module(self, wrap: Callable[[torch.nn.Module], torch.nn.Module]) -> None:
        self._module = wrap(self._module)

    def _check_recurrent_layers(self) -> None:
        if any(node.op in GATES for node in self.graph.nodes):
            with torch.autocast("cuda", self._half):
                made, _ = torch.nn.LSTM(8, 8, device="cuda")(torch.ones(1, 1, 8, device="cuda"))
            if made.dtype is torch.float16:
                raise Unsupported("asked for bf16, autocast runs cuDNN's recurrent layers in fp16")

    def feed(self, inputs: Arrays) -> None:
        self._inputs = [self._on_device(inputs[name]) for name in self.graph.inputs]

    def _on_device(self, array: Array) -> torch.Tensor:
        """Copy to the device, always with the same strides, which compiled code counts on."""
        given = host_tensor(array)
        is_wide = self.target.precision == Precision.FP64 and given.is_floating_point()
        is_last = self.program.data_format == "nhwc" and given.dim() == 4
        return torch.empty(
            given.shape,
            dtype=torch.float64 if is_wide else given.dtype,
            device=self.target.device,
            memory_format=torch.channels_last if is_last else torch.contiguous_format,
        ).copy_(given)

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        with torch.no_grad():
            for name, array in weights.items():
                self.program.handles[name].copy_(host_tensor(array))
        self.program.native.zero_grad()
        if self.graph.training:
            self._optimizer = self._new_optimizer(learning_rate)
        if self._scaler is not None:
            start = {"scale": self.loss_scale, "_growth_tracker": 0}
            self._scaler.load_state_dict(self._scaler.state_dict() | start)

    def _new_optimizer(self, learning_rate: float) -> torch.optim.Optimizer | None:
        return make_optimizer(self.target.optimizer, self._parameters, learning_rate)

    def inference(self) -> None:
        with torch.inference_mode():
            self._run()

    def forward(self) -> None:
        self._run()

    def _run(self) -> None:
        try:
            if self._half is None:
                self._outputs = self._module(*self._inputs)
                return
            with torch.autocast(self.target.device, self._half):
                outputs = self._module(*self._inputs)
            self._outputs = tuple(x.float() if x.dtype is self._half else x for x in outputs)
        except RuntimeError as error:
            self._blame_the_precision(error)
            raise

    def backward(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._outputs[self._loss_index]
        try:
            (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        except RuntimeError as error:
            self._blame_the_precision(error)
            raise

    def _blame_the_precision(self, error: RuntimeError) -> None:
        precision = self.target.precision
        if changes_types(precision) and _ABOUT_A_TYPE.search(str(error)):
            raise Unsupported(f"PyTorch cannot run it in {precision} ({summary(error)})") from error

    def iteration(self) -> None:
        self.forward()
        self.backward()
        self._update()

    def iteration_parts(self) -> list[Callable[[], None]]:
        # A subclass may take its step in another way.
        if self.target.device != "cpu" or type(self) is not PyTorchRunner:
            return []
        return [self.forward, self.backward, self._update]

    def _update(self) -> None:
        if self._optimizer is None:
            return
        if length := self.target.optimizer.clip_norm:
            if self._scaler is not None:
                self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._parameters, length)
        if self._scaler is None:
            self._optimizer.step()
        else:
            self._scaler.step(self._optimizer)
            self._scaler.update()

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

    @staticmethod
    def release_cached_memory() -> None:
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()

    def outputs(self) -> Arrays:
        return _to_host(self.graph.outputs, self._outputs)

    def gradients(self) -> Arrays:
        # A module may skip a layer at random.
        gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in self._parameters)
        if self._scaler is not None:
            scale = self._scaler.get_scale()
            gradients = (gradient / scale for gradient in gradients)
        return _to_host(self.graph.parameters, gradients)

    def state(self) -> Arrays:
        return _to_host(self.graph.state, (self.program.handles[name] for name in self.graph.state))

    def set_learning_rate(self, rate: float) -> None:
        assert self._optimizer is not None
        self._optimizer.param_groups[0]["lr"] = rate

    def moments(self) -> list[Arrays]:
        assert self._optimizer is not None
        held = [(self._optimizer.state[weight], weight) for weight in self._parameters]
        return [
            _to_host(self.graph.parameters, (x.get(key, 0 * weight) for x, weight in held))
            for key in _MOMENTS[self.target.optimizer.name]
        ]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        assert self._optimizer is not None
        chosen = self.target.optimizer.name
        for name, weight in zip(self.graph.parameters, self._parameters, strict=True):
            state = self._optimizer.state[weight]
            counted_on = weight.device if chosen == "adam" else "cpu"
            state["step"] = torch.tensor(float(steps), device=counted_on)
            for key, moment in zip(_MOMENTS[chosen], moments, strict=True):
                # The fused kernels count on the weight's own strides.
                state[key] = torch.empty_like(weight).copy_(host_tensor(moment[name]))


def host_tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _to_host(names: Iterable[str], tensors: Iterable[torch.Tensor]) -> Arrays:
    return {
        name: tensor.detach().cpu().numpy().copy()
        for name, tensor in zip(names, tensors, strict=True)
    }


def make_optimizer(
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
        case "adadelta":
            return torch.optim.Adadelta(**shared, rho=ADADELTA_DECAY, eps=EPSILON)
        case _:
            momentum = 0 if chosen.name == "sgd" else MOMENTUM
            nesterov = chosen.name == "nesterov"
            return torch.optim.SGD(**shared, momentum=momentum, nesterov=nesterov, fused=True)
