"""Wraps any module as a function from a flat list of named tensors to another."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from samegraph.backends.contracts import BoundModule

Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Loaded:
    """A module with its example inputs."""

    network: nn.Module
    example: Any = None
    """A tensor, a tuple of arguments or a dict of keywords. What is not a tensor stays fixed."""
    is_positional: bool = False
    """Whether the dict's keys only name the inputs."""
    untrained: tuple[str, ...] = ()
    """The weights that a repository lacks, and that are therefore random."""

    def examples(self) -> dict[str, torch.Tensor]:
        return {name: torch.as_tensor(x) for name, x in _named(self._arguments(), "", _is_array)}

    def outputs(self, names: Sequence[str], inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Run the module. Outputs are named by their keys, or else `output`, `output_0`, ..."""
        made = self._run(names, inputs)
        is_keyed = isinstance(made, Mapping) or is_dataclass(made) or hasattr(made, "_fields")
        return dict(_named(made, "" if is_keyed else "output", torch.is_tensor))

    def bound(self, names: Sequence[str], around: Context | None = None) -> BoundModule:
        """The module as a flat function. Each call runs in a context from `around`, if given."""
        if around:
            plain = self.bound(names).call

            def call(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
                with around():
                    return plain(*inputs)

            return BoundModule(self.network, call)
        arguments = self._arguments()
        if all(map(_is_array, arguments.values())) and not self._by_keyword(arguments or names):
            return BoundModule(self.network, lambda *inputs: flat_tensors(self.network(*inputs)))
        return BoundModule(self.network, lambda *inputs: flat_tensors(self._run(names, inputs)))

    def _arguments(self) -> dict[str, Any]:
        if self.example is None or isinstance(self.example, Mapping):
            return dict(self.example or {})
        given = self.example if isinstance(self.example, tuple | list) else (self.example,)
        names = self._parameter_names()
        names += [f"input_{index}" for index in range(len(names), len(given))]
        return dict(zip(names, given, strict=False))

    def _parameter_names(self) -> list[str]:
        parameters = inspect.signature(self.network.forward).parameters.values()
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    def _by_keyword(self, names: Any) -> bool:
        if self.example is None:
            return set(names) <= set(self._parameter_names())
        return isinstance(self.example, Mapping) and not self.is_positional

    def _run(self, names: Sequence[str], inputs: Sequence[torch.Tensor]) -> Any:
        if self.example is None:
            arguments = dict(zip(names, inputs, strict=True))
        else:
            given = iter(inputs)
            arguments = pytree.tree_map(
                lambda x: next(given) if _is_array(x) else x, self._arguments()
            )
        if self._by_keyword(arguments):
            return self.network(**arguments)
        return self.network(*arguments.values())


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def flat_tensors(made: Any) -> Sequence[torch.Tensor]:
    return (made,) if torch.is_tensor(made) else [x for _, x in _named(made, "", torch.is_tensor)]


def _named(value: Any, name: str, is_wanted: Any) -> Iterator[tuple[str, Any]]:
    if is_wanted(value):
        yield name, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif is_dataclass(value):
        items = [(field.name, getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    for key, item in items:
        yield from _named(item, f"{name}_{key}" if name else str(key), is_wanted)
