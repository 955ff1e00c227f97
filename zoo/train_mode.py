"""Finds out what a user's module does in `train()`, and rewrites that for the exporter."""

import pickle
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from samegraph.backends.contracts import TrainMode
from samegraph.errors import BadModel, summary

from .binding import Loaded
from .randomness import argument

_BatchNorm = nn.modules.batchnorm._BatchNorm
_CHANNEL_DROPOUTS = {functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}


class _Operators(TorchDispatchMode):
    """Lists the operators that run, with their settings and wiring, and the random ones."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.dropped: Counter[float] = Counter()
        self.other_random: list[str] = []
        self._made_by = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        may_draw = torch.Tag.nondeterministic_seeded in func.tags
        state = torch.get_rng_state() if may_draw else None
        made = func(*args, **kwargs or {})
        if func is torch.ops.aten.bernoulli_.float:
            keep = argument(args, kwargs or {}, 1, "p", 0.5)
            self.dropped[1 - keep] += made.numel()
        elif state is not None and not torch.equal(state, torch.get_rng_state()):
            self.other_random.append(func.overloadpacket.__name__)
        if func is not torch.ops.aten.detach.default and "mkldnn_rnn" not in str(func):
            self.calls.append(f"{func}{pytree.tree_map(self._described, (args, kwargs))}")
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(made)):
            self._made_by[tensor] = len(self.calls)
        return made

    def _described(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return id(value) if isinstance(value, nn.Parameter) else self._made_by.get(value, 0)


class _Functions(TorchFunctionMode):
    """Records the batch norms, and whether any call may change the flow of gradients."""

    def __init__(self) -> None:
        super().__init__()
        self.updated: Counter[int] = Counter()
        self.has_frozen_norm = self.alters_gradients = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and args[1] is not None:
            if argument(args, kwargs, 5, "training", False):
                self.updated.update(map(id, args[1:3]))
            else:
                self.has_frozen_norm = True
        given = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        had_gradient = any(tensor.requires_grad for tensor in given)
        made = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        is_detached = torch.is_tensor(made) and made.is_floating_point() and not made.requires_grad
        takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
        if had_gradient and (name == "register_hook" or (is_detached and not takes_only_a_shape)):
            self.alters_gradients = True
        return made


@contextmanager
def _leaving_buffers(network: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Gives copies of the buffers, and puts their values back afterwards."""
    before = {name: buffer.clone() for name, buffer in network.named_buffers()}
    try:
        yield before
    finally:
        with torch.no_grad():
            for name, values in before.items():
                if not torch.equal(buffer := network.get_buffer(name), values):
                    buffer.copy_(values)
        network.eval()


def _as_the_usual_export_trains(network: nn.Module) -> None:
    network.eval()  # an override of train() need not return the module
    for layer in network.modules():
        layer.training = isinstance(layer, _BatchNorm | nn.Dropout)


def _other_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def inspected(loaded: Loaded, inputs: dict[str, torch.Tensor]) -> TrainMode:
    """Run the module once in `train()`, and once with only batch norm and `nn.Dropout` training."""
    network = loaded.network
    usual, own = _Operators(), _Operators()
    functions = _Functions()

    def run() -> dict[str, torch.Tensor]:
        try:
            return loaded.outputs(list(inputs), [x.clone() for x in inputs.values()])
        except Exception as error:
            raise BadModel(f"it does not run in train(): {summary(error)}") from error

    with _leaving_buffers(network), usual, _Functions():
        _as_the_usual_export_trains(network)
        run()
    with _leaving_buffers(network) as before:
        generators = _other_generators()
        with own, functions:
            network.train()
            outputs = run()
        if _other_generators() != generators:
            own.other_random.append("NumPy or Python")
        after = dict(network.named_buffers())
        changed = [name for name, x in before.items() if not torch.equal(x, after[name])]
        changed = [name for name in changed if not name.endswith("num_batches_tracked")]
        obstacle = _obstacle(network, own, functions, {name: after[name] for name in changed})
    has_own_backward = any(isinstance(step, BackwardCFunction) for step in _backward_steps(outputs))
    # Another pass may reach the layers that this one has skipped at random.
    parameters = network.named_parameters(remove_duplicate=False)
    trainable = [name for name, parameter in parameters if parameter.requires_grad]
    return TrainMode(
        differs=own.calls != usual.calls or functions.has_frozen_norm,
        obstacle=obstacle,
        dropped=list(own.dropped.items()),
        is_random=bool(own.dropped or own.other_random),
        alters_gradients=functions.alters_gradients or has_own_backward,
        outputs={
            name: (tuple(x.shape), str(x.dtype).removeprefix("torch."), x.requires_grad)
            for name, x in outputs.items()
        },
        parameters=trainable if own.other_random else trained_names(network, outputs),
        buffers=[name for name in changed if name in network.state_dict()],
    )


def _obstacle(
    network: nn.Module, own: _Operators, functions: _Functions, changed: dict[str, torch.Tensor]
) -> str | None:
    """What the module does that a graph of weights, batch norm and dropout cannot."""
    if own.other_random:
        return f"it draws random numbers other than dropout's, by {own.other_random[0]}"
    for name, buffer in changed.items():
        if not functions.updated[id(buffer)]:
            return f"it changes its buffer {name}"
        if functions.updated[id(buffer)] > 1:
            return f"it updates {name} more than once in a step"
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training and layer.momentum is None:
            return f"its batch norm {name} keeps a cumulative average"
    return None


def _backward_steps(outputs: dict[str, torch.Tensor]) -> set[Any]:
    seen = set()
    waiting = [output.grad_fn for output in outputs.values()]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return seen


def trained_names(network: nn.Module, outputs: dict[str, torch.Tensor]) -> list[str]:
    """The parameters that autograd reaches. ONNX knows nothing of `no_grad` and `detach`."""
    reached = {id(step.variable) for step in _backward_steps(outputs) if hasattr(step, "variable")}
    parameters = network.named_parameters(remove_duplicate=False)
    return [name for name, parameter in parameters if id(parameter) in reached]


class ForExport(TorchFunctionMode):
    """Rewrites what a module does in `train()` in the operators of the canonical graph.

    There, a batch norm in inference form is one that trains, and all dropout is by element.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and args[1] is not None:
            return _batch_norm(*args, **kwargs)
        if func is functional.dropout or func in _CHANNEL_DROPOUTS:
            return _dropout(_CHANNEL_DROPOUTS.get(func, 0), *args, **kwargs)
        if func is torch.Tensor.bernoulli_:
            keep = argument(args, kwargs, 1, "p", 0.5)
            ones = torch.ones(args[0].shape, dtype=args[0].dtype)
            return args[0].copy_(_dropout(0, ones, 1 - keep) * keep)
        return func(*args, **kwargs)


def _batch_norm(
    x: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    if training:
        return functional.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    scale = torch.rsqrt(variance + eps) if weight is None else weight * torch.rsqrt(variance + eps)
    shift = -mean * scale if bias is None else bias - mean * scale
    by_channel = (-1, *[1] * (x.dim() - 2))
    return x * scale.reshape(by_channel) + shift.reshape(by_channel)


def _dropout(
    shared_axes: int, x: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """Dropout with one mask over the last `shared_axes`.

    It never works in place, which would be exported as random numbers.
    """
    if not (training and p):
        return x
    if not shared_axes:
        return functional.dropout(x, p)
    ones = torch.ones(*x.shape[:-shared_axes], *[1] * shared_axes, dtype=x.dtype)
    return x * functional.dropout(ones, p)


@contextmanager
def exportable_in_training(network: nn.Module) -> Iterator[None]:
    """Put the module in `train()`, without batch norm's counters, which an export cannot update."""
    norms = [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]
    counters = {layer: layer.num_batches_tracked for layer in norms}
    for layer in norms:
        layer.num_batches_tracked = None
    network.train()
    try:
        yield
    finally:
        for layer, counter in counters.items():
            layer.num_batches_tracked = counter
        network.eval()
