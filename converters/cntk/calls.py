"""Calls of CNTK's functions, written down for its own Python to make.

CNTK keeps the batch on a dynamic axis, apart from a tensor's shape. Its convolutions, pools and
batch norm need it there, and any operator that works across samples needs it in the shape. A
tensor changes between the two only where its next consumer asks for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from samegraph.graph.shapes import Shape


class Calls:
    def __init__(self) -> None:
        self.made: list[tuple[str, list[Any], dict[str, Any]]] = []

    def add(self, function: str, *arguments: Any, **keywords: Any) -> int:
        """Record a call and return its index. A tensor is recorded as the index of its own call."""
        positional = [{"call": x.call} if isinstance(x, Tensor) else x for x in arguments]
        named = {k: {"call": x.call} if isinstance(x, Tensor) else x for k, x in keywords.items()}
        self.made.append((function, positional, named))
        return len(self.made) - 1


@dataclass(frozen=True)
class Tensor:
    calls: Calls
    call: int
    shape: Shape
    """The shape in the graph, including the batch axis."""
    is_batched: bool = False
    """Whether its first axis is the dynamic one."""

    def made(
        self, function: str, *arguments: Any, shape: Shape | None = None, **rest: Any
    ) -> "Tensor":
        """Record a call, whose result is batched if this tensor is."""
        call = self.calls.add(function, *arguments, **rest)
        return Tensor(self.calls, call, self.shape if shape is None else shape, self.is_batched)

    def apply(self, function: str, *arguments: Any, **rest: Any) -> "Tensor":
        return self.made(function, self, *arguments, **rest)

    def batched(self) -> "Tensor":
        if self.is_batched:
            return self
        return Tensor(self.calls, self.calls.add("to_batch", self), self.shape, is_batched=True)

    def whole(self) -> "Tensor":
        if not self.is_batched:
            return self
        unpacked = Tensor(self.calls, self.calls.add("unpack_batch", self), self.shape)
        return unpacked.apply("reshape", self.shape)  # which fixes the batch's size again

    def along(self, *axes: int) -> "Tensor":
        """Return the tensor in a form in which an operator can work along these axes."""
        return self.whole() if 0 in axes else self

    def axis(self, axis: int) -> int:
        return axis - 1 if self.is_batched else axis

    def static_axes(self, per_axis: Sequence[Any]) -> Sequence[Any]:
        """Drop the batch's entry from a list with one for each axis, if that axis is dynamic."""
        return per_axis[1:] if self.is_batched else per_axis

    def reshape(self, shape: Shape) -> "Tensor":
        x = self if len(shape) > 1 and shape[:1] == self.shape[:1] else self.whole()
        return x.apply("reshape", x.static_axes(shape), shape=shape)


def alike(*operands: Tensor) -> list[Tensor]:
    """Batch all operands if one is batched, except those that only broadcast along the batch."""
    rank = max(len(x.shape) for x in operands)
    leading = [x.shape[0] if x.shape and len(x.shape) == rank else 1 for x in operands]
    batch = max(leading)
    spans = [
        size == batch and len(x.shape) == rank for x, size in zip(operands, leading, strict=True)
    ]
    if not any(x.is_batched and is_full for x, is_full in zip(operands, spans, strict=True)):
        return [x.whole() for x in operands]
    return [
        x.batched()
        if is_full
        else x.whole().reshape(x.shape[1:] if len(x.shape) == rank else x.shape)
        for x, is_full in zip(operands, spans, strict=True)
    ]
