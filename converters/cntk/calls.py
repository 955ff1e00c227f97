"""Calls of CNTK's functions, written down for its own Python to make.

CNTK keeps the batch on a dynamic axis, apart from a tensor's shape. Its convolutions, pools and
batch norm need it there, and any operator that works across samples needs it in the shape. A
tensor changes between the two only where its next reader asks for that.
"""

from dataclasses import dataclass
from typing import Any

from samegraph.graph.shapes import Shape


class Calls:
    def __init__(self) -> None:
        self.made: list[tuple[str, list[Any], dict[str, Any]]] = []

    def add(self, function: str, *arguments: Any, **keywords: Any) -> int:
        """A tensor among the arguments is spelt as the number of the call that made it."""
        format_shape = [{"call": x.call} if isinstance(x, Tensor) else x for x in arguments]
        named = {k: {"call": x.call} if isinstance(x, Tensor) else x for k, x in keywords.items()}
        self.made.append((function, format_shape, named))
        return len(self.made) - 1


@dataclass(frozen=True)
class Tensor:
    calls: Calls
    call: int
    shape: Shape
    """The graph's, whole."""
    is_batched: bool = False
    """Whether its first axis is the dynamic one."""

    def made(
        self, function: str, *arguments: Any, shape: Shape | None = None, **rest: Any
    ) -> "Tensor":
        """A function's result, whose batch lies where this tensor's does."""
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
        """In a form in which an operator can work along these axes."""
        return self.whole() if 0 in axes else self

    def axis(self, axis: int) -> int:
        return axis - self.is_batched

    def reshape(self, shape: Shape) -> "Tensor":
        x = self if len(shape) > 1 and shape[:1] == self.shape[:1] else self.whole()
        return x.apply("reshape", shape[x.is_batched :], shape=shape)


def alike(*operands: Tensor) -> list[Tensor]:
    """All batched, if one is; those that only broadcast along the batch stay as they are."""
    rank = max(len(x.shape) for x in operands)
    leading = [x.shape[0] if x.shape and len(x.shape) == rank else 1 for x in operands]
    batch = max(leading)
    spans = [
        size == batch and len(x.shape) == rank for x, size in zip(operands, leading, strict=True)
    ]
    if not any(x.is_batched and is_full for x, is_full in zip(operands, spans, strict=True)):
        return [x.whole() for x in operands]
    return [
        x.batched() if is_full else x.whole().reshape(x.shape[len(x.shape) == rank :])
        for x, is_full in zip(operands, spans, strict=True)
    ]
