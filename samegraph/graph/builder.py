"""Builds canonical nodes from expressions on typed tensors, with constant folding."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.constants import FOLDED
from samegraph.graph.model import Array, Arrays, Node, TensorType
from samegraph.graph.padding import Ints
from samegraph.graph.shapes import Shape, format_shape, result_type

# The most elements in one folded constant.
_LARGEST_FOLDED = 2**24
# The most elements that one builder may fold in total, so that a small file cannot fill the memory.
_FOLDING_BUDGET = 2**28


@dataclass(eq=False)
class PendingNode:
    """A node under construction, whose operands and results are still `Tensor` objects."""

    node_name: str
    op: str
    operands: list["Tensor"]
    attributes: dict[str, Any]
    results: list["Tensor"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Tensor:
    """A symbolic tensor. Each operation on it adds nodes to its builder."""

    builder: "GraphBuilder"
    name: str
    shape: Shape
    dtype: str
    value: Array | None = None
    """The array of a weight or a constant."""
    is_constant: bool = False
    """Whether the value is fixed, and so may be folded. False for a weight that training changes.
    """
    producer: PendingNode | None = None
    """The node that computes it. None for an input, a weight or a constant."""
    stored_dtype: str | None = None
    """Its dtype in the ONNX file, which for a float32 tensor may be float16, int8 and so on."""
    known: Array | None = None
    """The value that an input has in every call, such as a sample rate, which `static` may use."""

    @property
    def type(self) -> TensorType:
        """Its shape and dtype."""
        return TensorType(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def axis(self, given: int, rank: int | None = None) -> int:
        """Check an axis against `rank`, by default the tensor's, and make it non-negative."""
        rank = self.rank if rank is None else rank
        if not -rank <= given < rank:
            raise BadModel(f"axis {given} is outside a tensor of shape {format_shape(self.shape)}")
        return int(given) % rank

    def static(self) -> Array:
        """Compute the tensor's value now. Raises `Unsupported` if it is known only at run time."""
        values: dict[Tensor, Array] = {}
        waiting = [self]
        while waiting:
            tensor, step = waiting[-1], waiting[-1].producer
            own = tensor.known if tensor.value is None else tensor.value
            if tensor.known is not None:
                self.builder.assumed[tensor.name] = tensor.known
            if own is not None or tensor in values:
                values.setdefault(waiting.pop(), np.asarray(own))
            elif step is None or step.op not in FOLDED or tensor.size > _LARGEST_FOLDED:
                raise Unsupported(f"it needs the value of {self.name}, known only at run time")
            elif unknown := [operand for operand in step.operands if operand not in values]:
                waiting += unknown
            else:
                self.builder.spend(tensor.size)
                operands = [values[operand] for operand in step.operands]
                values[tensor] = _fold(step.op, operands, step.attributes, tensor.dtype)
        return values[self]

    def ints(self) -> list[int]:
        """Compute the tensor's value now, as a flat list of integers."""
        return [int(number) for number in self.static().reshape(-1)]

    def apply(self, op: str, *others: "Operand", **attributes: Any) -> "Tensor":
        """Add a node with this tensor as its first operand, and return the result."""
        return self.builder.add(op, self, *others, **attributes)

    def __add__(self, other: "Operand") -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return self if isinstance(other, int | float) and other == 1 else self.apply("Mul", other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return self.apply("Div", other)

    def __neg__(self) -> "Tensor":
        return self.apply("Neg")

    def where(self, if_true: "Operand", if_false: "Operand") -> "Tensor":
        """Select between two operands, with this tensor as the condition."""
        return self.apply("Where", if_true, if_false)

    def cast(self, dtype: str) -> "Tensor":
        """Convert to another dtype."""
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype)

    def reshape(self, *shape: int) -> "Tensor":
        """Change the shape. A size of -1 is inferred."""
        if -1 in shape and (known := -math.prod(shape)) > 0:
            shape = tuple(self.size // known if size == -1 else size for size in shape)
        return self if shape == self.shape else self.apply("Reshape", shape=shape)

    def unsqueeze(self, axis: int) -> "Tensor":
        """Insert an axis of size one."""
        axis = self.axis(axis, self.rank + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def move_axis(self, source: int, destination: int) -> "Tensor":
        """Move one axis to another position, and keep the order of the others."""
        order = list(range(self.rank))
        moved = order.pop(self.axis(source))
        order.insert(self.axis(destination), moved)
        return self.transpose(*order)

    def select(self, axis: int, index: int) -> "Tensor":
        """Take one entry along an axis, and drop that axis."""
        axis = self.axis(axis)
        return self.part(axis, index, index + 1).reshape(
            *self.shape[:axis], *self.shape[axis + 1 :]
        )

    def transpose(self, *perm: int) -> "Tensor":
        """Permute the axes."""
        return self if perm == tuple(range(self.rank)) else self.apply("Transpose", perm=perm)

    def expand(self, *shape: int) -> "Tensor":
        """Broadcast to a shape."""
        aligned = self.reshape(*(1,) * (len(shape) - self.rank), *self.shape)
        return aligned if shape == aligned.shape else aligned.apply("Expand", shape=shape)

    def reduce(self, op: str, axes: Iterable[int], keepdims: bool = True) -> "Tensor":
        """Apply a reduction such as ReduceSum. With no axes, it does nothing."""
        chosen = tuple(sorted({self.axis(axis) for axis in axes}))
        return self.apply(op, axes=chosen, keepdims=keepdims) if chosen else self

    def take(self, indices: "Tensor | Array", axis: int) -> "Tensor":
        """Gather entries along an axis."""
        if not isinstance(indices, Tensor):
            indices = self.builder.constant(indices, "int64")
        return self.apply("Gather", indices, axis=axis)

    def part(self, axis: int, start: int, end: int, step: int = 1) -> "Tensor":
        """Slice along one axis."""
        return self.parts({axis: range(start, end, step)})

    def parts(self, ranges: dict[int, range]) -> "Tensor":
        """Slice along several axes, given the range to keep of each."""
        kept = [ranges.get(axis, range(size)) for axis, size in enumerate(self.shape)]
        if kept == [range(size) for size in self.shape]:
            return self
        return self.apply(
            "Slice",
            starts=tuple(each.start for each in kept),
            ends=tuple(each[-1] + 1 if each else each.start for each in kept),
            steps=tuple(each.step if len(each) > 1 else 1 for each in kept),
        )

    def split(self, count: int, axis: int) -> list["Tensor"]:
        """Split into `count` equal parts along an axis."""
        size = self.shape[axis] // count
        return [self.part(axis, index * size, (index + 1) * size) for index in range(count)]

    def flip(self, axis: int) -> "Tensor":
        """Reverse the order along an axis."""
        size = self.shape[axis]
        self.builder.spend(size)
        return self.take(np.arange(size)[::-1], axis) if size > 1 else self

    def pad(self, starts: Ints, ends: Ints, value: float = 0, mode: str = "constant") -> "Tensor":
        """Pad the last axes, as many as are given. A negative pad crops."""
        starts, ends = ((0,) * (self.rank - len(side)) + tuple(side) for side in (starts, ends))
        if mode == "constant" and min(starts + ends) < 0 < max(starts + ends):
            # Pad first and crop afterwards, since a crop may reach into the other side's padding.
            widened = self.pad([max(x, 0) for x in starts], [max(x, 0) for x in ends], value)
            return widened.pad([min(x, 0) for x in starts], [min(x, 0) for x in ends])
        sides = enumerate(zip(self.shape, starts, ends, strict=True))
        cropped = self.parts({axis: range(max(-a, 0), n - max(-b, 0)) for axis, (n, a, b) in sides})
        pads = tuple(max(pad, 0) for pad in (*starts, *ends))
        return cropped.apply("Pad", pads=pads, mode=mode, value=value) if any(pads) else cropped


Operand = Tensor | float | Array


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate along an axis, leaving out empty tensors."""
    first, *rest = [part for part in parts if part.size] or parts
    return first.apply("Concat", *rest, axis=axis) if rest else first


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors of one shape along a new axis."""
    axis = parts[0].axis(axis, parts[0].rank + 1)
    return concat([part.unsqueeze(axis) for part in parts], axis)


def _fold(op: str, operands: list[Array], attributes: dict[str, Any], dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(FOLDED[op](*operands, **attributes), dtype)


@dataclass(frozen=True)
class Subgraph:
    """Finished nodes, with the types and weights of their tensors."""

    nodes: list[Node]
    types: dict[str, TensorType]
    weights: Arrays
    constants: set[str]
    """The names of the weights that were marked as constant."""


class GraphBuilder:
    """Collects the nodes that tensor expressions add. New tensors avoid the `taken` names."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._steps: list[PendingNode] = []
        self._taken = set(taken)
        self._name_count = 0
        self._budget = _FOLDING_BUDGET
        self.assumed: Arrays = {}
        """The inputs whose known values have been used to build nodes."""
        self.node_name = self.stem = ""
        """The name that new nodes get, and the prefix of their tensors' names."""
        self.store: Callable[[Array], Array] = lambda array: array
        """Gives the array to keep for a new weight, which may be a memory-mapped copy."""

    def fresh_name(self, wanted: str | None = None) -> str:
        """Reserve an unused tensor name: `wanted` itself if that is free."""
        name = wanted
        while name is None or name in self._taken:
            self._name_count += 1
            name = f"{wanted or self.stem}~{self._name_count}"
        self._taken.add(name)
        return name

    def spend(self, elements: int) -> None:
        """Deduct a new constant's size from the number of elements that may still be folded.

        Raises `Unsupported` if the constant is too large.
        """
        if elements > min(_LARGEST_FOLDED, self._budget):
            raise Unsupported("the constants that it would take are too large")
        self._budget -= elements

    def leaf(self, name: str, kind: TensorType) -> Tensor:
        """Refer to a tensor that is defined elsewhere, such as an input."""
        return Tensor(self, name, kind.shape, kind.dtype)

    def weight(self, name: str, value: Array, is_constant: bool) -> Tensor:
        """Refer to a stored array. Only a constant one may be folded."""
        return Tensor(self, name, value.shape, value.dtype.name, self.store(value), is_constant)

    def constant(self, value: Any, dtype: str | None = None) -> Tensor:
        """Make a constant under a new name."""
        return self.weight(self.fresh_name(), np.asarray(value, dtype), is_constant=True)

    def arange(self, count: int) -> Tensor:
        """Make the int64 constant 0, 1, ... up to `count`, which is left out."""
        self.spend(count)
        return self.constant(np.arange(count), "int64")

    def full(self, shape: Ints, value: Any, dtype: str) -> Tensor:
        """Make a tensor filled with one value."""
        return self.constant(value, dtype).expand(*shape)

    def add(self, op: str, *given: Operand, **attributes: Any) -> Tensor:
        """Add a node and return its result, or fold it if all its operands are constant.

        A number or an array takes the dtype of the last tensor among the operands.
        """
        dtype = [each.dtype for each in given if isinstance(each, Tensor)][-1]
        operands = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in given]
        kind = result_type(op, [operand.type for operand in operands], attributes)
        # An empty result has no values to compute, so it needs no node.
        if not kind.size:
            return self.constant(np.empty(kind.shape, kind.dtype))
        is_small = kind.size <= min(_LARGEST_FOLDED, self._budget)
        if op in FOLDED and is_small and all(operand.is_constant for operand in operands):
            self._budget -= kind.size
            return self.constant(_fold(op, [x.static() for x in operands], attributes, kind.dtype))
        self._steps.append(PendingNode(self.node_name, op, operands, attributes))
        return self.extra_output(self._steps[-1], kind)

    def extra_output(self, step: PendingNode, kind: TensorType) -> Tensor:
        """Append an output to a node, and return it."""
        step.results.append(Tensor(self, self.fresh_name(), kind.shape, kind.dtype, producer=step))
        return step.results[-1]

    def named(self, tensor: Tensor, name: str) -> Tensor:
        """Return the tensor under this name. If its name differs, add a no-op Reshape."""
        if tensor.name == name:
            return tensor
        self._steps.append(
            PendingNode(self.node_name, "Reshape", [tensor], {"shape": tensor.shape})
        )
        copy = self.extra_output(self._steps[-1], tensor.type)
        copy.name = name
        return copy

    def build(self, outputs: Sequence[Tensor]) -> Subgraph:
        """Return the nodes that the outputs depend on, of those added since the last call."""
        needed = dict.fromkeys(outputs)
        steps = []
        while self._steps:
            step = self._steps.pop()
            if any(result in needed for result in step.results):
                needed.update(dict.fromkeys([*step.results, *reversed(step.operands)]))
                steps.append(step)
        nodes = []
        for step in reversed(steps):
            first, *rest = (result.name for result in step.results)
            inputs = tuple(operand.name for operand in step.operands)
            nodes.append(Node(step.node_name, step.op, inputs, first, step.attributes, tuple(rest)))
        tensors = list(reversed(needed))
        return Subgraph(
            nodes,
            {tensor.name: tensor.type for tensor in tensors},
            {tensor.name: tensor.value for tensor in tensors if tensor.value is not None},
            {tensor.name for tensor in tensors if tensor.is_constant},
        )
