"""Records the PyTorch functions that a module calls on its inputs, and their results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from samegraph.graph.model import Array

from .binding import flat_tensors


@dataclass(frozen=True)
class Call:
    submodule: str
    """The name of the innermost submodule; empty in the module's own forward."""
    function: str
    arguments: dict[str, str]
    """The arguments that are not tensors, by keyword or position."""
    inputs: list[int]
    outputs: list[int]


@dataclass
class Record:
    """The calls that depend on the inputs. They refer to tensors by their index in `tensors`."""

    tensors: list[Array] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.record, self._scopes = Record(), list[str]()
        self._indices: dict[int, int] = {}
        self._alive: list[torch.Tensor] = []  # so that no id is used twice

    def enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._scopes:
            for tensor in _tensors((args, kwargs)):
                self._keep(tensor)
        self._scopes.append(name)

    def leave(self, _: nn.Module, args: Any, made: Any) -> None:
        self._scopes.pop()
        if not self._scopes:
            self.record.outputs = self._known(flat_tensors(made))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = self._known(_tensors((args, kwargs))) if self._scopes else []
        made = func(*args, **kwargs)
        name = getattr(func, "__name__", str(func))
        if inputs and (results := [args[0]] if name == "__setitem__" else _tensors(made)):
            given = {f"#{index}": value for index, value in enumerate(args)} | kwargs
            arguments = {key: str(value) for key, value in given.items() if not _tensors(value)}
            outputs = [self._keep(tensor) for tensor in results]
            self.record.calls.append(Call(self._scopes[-1], name, arguments, inputs, outputs))
        return made

    def _known(self, tensors: Any) -> list[int]:
        return [self._indices[id(tensor)] for tensor in tensors if id(tensor) in self._indices]

    def _keep(self, tensor: torch.Tensor) -> int:
        index = self._indices[id(tensor)] = len(self.record.tensors)
        self._alive.append(tensor)
        self.record.tensors.append(tensor.detach().numpy().copy())
        return index


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@contextmanager
def recording(network: nn.Module) -> Iterator[Record]:
    """Record the call of the network that is made in this block, on the CPU."""
    recorder = _Recorder()
    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            enter = partial(recorder.enter, name)
            hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(recorder.leave))
        with recorder:
            yield recorder.record
