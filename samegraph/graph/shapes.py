"""Shape and dtype inference for the canonical operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from samegraph.errors import BadModel
from samegraph.graph.model import TensorType
from samegraph.graph.padding import Ints, halves, spans

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**32
"""The limit for one tensor: several times the largest embedding table of today's LLMs."""
MAX_AXES = 16
# The recurrent operators, and the number of gates in each.
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# The operators that multiply matrices or convolve.
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", *GATES)
# The operators that write into a KV cache, at a position that is one of their operands.
CACHE_WRITES = ("CachedAttention", "CacheUpdate", "GroupQueryAttention")
COMPARISONS = ("Equal", "Less", "LessOrEqual")
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min"),
    *("And", "Or", "BitwiseAnd", "Where", *COMPARISONS),
)
# The trigonometric and hyperbolic functions other than Sin, Cos and Tanh.
TRIGONOMETRIC = ("Tan", "Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")
REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
_FIXED_DTYPES = {
    **dict.fromkeys(("ArgMax", "TopK"), "int64"),
    **dict.fromkeys(("IsNaN", *COMPARISONS), "bool"),
}


def format_shape(shape: Sequence[object]) -> str:
    """Write a shape as text, such as 2x3x224x224."""
    return "x".join(map(str, shape)) or "scalar"


def check_size(what: str, shape: Ints) -> None:
    """Raise `BadModel` if a shape is negative or too large. `what` names the tensor."""
    if len(shape) > MAX_AXES:
        raise BadModel(f"{what} has {len(shape)} axes, and the limit is {MAX_AXES}")
    if any(size < 0 for size in shape):
        raise BadModel(f"{what} has the impossible shape {format_shape(shape)}")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        limit = f"the limit of {MAX_ELEMENTS:,} elements"
        raise BadModel(f"{what} has the shape {format_shape(shape)}, above {limit}")


def result_type(op: str, operands: Sequence[TensorType], attributes: dict[str, Any]) -> TensorType:
    """Infer the type of a node's result. Raises `BadModel` if its operands do not fit together."""
    shapes = [kind.shape for kind in operands]
    # The operands must share a dtype, except for a condition, indices and labels.
    has_indices = op in ("Gather", "Scatter", "ScatterND", "SoftmaxCrossEntropyLoss")
    alike = operands[1:] if op == "Where" else operands[::2] if has_indices else operands
    if op in CACHE_WRITES:
        alike = [kind for kind in operands if kind.is_float]
    if len({kind.dtype for kind in alike}) > 1:
        raise BadModel(f"it mixes {' and '.join(sorted({kind.dtype for kind in alike}))}")
    try:
        shape = _SHAPES[op](*shapes, **attributes) if op in _SHAPES else shapes[0]
    except ValueError as error:
        raise BadModel(f"its shapes do not fit: {', '.join(map(format_shape, shapes))}") from error
    check_size("its result", shape)
    dtype = _FIXED_DTYPES.get(op) or attributes.get("dtype", alike[0].dtype)
    return TensorType(tuple(map(int, shape)), dtype)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast shapes as NumPy does. Raises `ValueError` if they do not fit."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    sizes = [set(column) - {1} or {1} for column in columns]
    _require(all(len(choices) == 1 for choices in sizes))
    return tuple(choices.pop() for choices in sizes)


def _reduced(x: Shape, *, axes: Ints, keepdims: bool) -> Shape:
    kept = [(axis, size) for axis, size in enumerate(x) if keepdims or axis not in axes]
    return tuple(1 if axis in axes else size for axis, size in kept)


def _reshaped(x: Shape, *, shape: Shape) -> Shape:
    _require(math.prod(x) == math.prod(shape))
    return shape


def _expanded(x: Shape, *, shape: Shape) -> Shape:
    _require(len(x) == len(shape) and broadcast(x, shape) == shape)
    return shape


def _transposed(x: Shape, *, perm: Ints) -> Shape:
    _require(sorted(perm) == list(range(len(x))))
    return tuple(x[axis] for axis in perm)


def _joined(*parts: Shape, axis: int) -> Shape:
    _require(len({(len(part), part[:axis], part[axis + 1 :]) for part in parts}) == 1)
    return (*parts[0][:axis], sum(part[axis] for part in parts), *parts[0][axis + 1 :])


def _sliced(x: Shape, *, starts: Ints, ends: Ints, steps: Ints) -> Shape:
    return tuple(len(range(*bounds)) for bounds in zip(starts, ends, steps, strict=True))


def _padded(x: Shape, *, pads: Ints, **_: Any) -> Shape:
    return tuple(map(sum, zip(x, *halves(pads), strict=True)))


def _product(a: Shape, b: Shape) -> Shape:
    _require(a[-1] == b[-2])
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def _dense(x: Shape, w: Shape, *bias: Shape, transpose_b: bool) -> Shape:
    _require(len(x) == len(w) == 2)
    return _product(x, w[::-1] if transpose_b else w)


def _windows(
    x: Shape, *, kernel: Ints, strides: Ints, pads: Ints, dilations: Ints = (), **_: Any
) -> Shape:
    window = spans(kernel, dilations) if dilations else kernel
    axes = zip(_padded(x[2:], pads=pads), window, strides, strict=True)
    sizes = [(size - span) // stride + 1 for size, span, stride in axes]
    _require(min(sizes) > 0)
    return (*x[:2], *sizes)


def _convolved(x: Shape, w: Shape, *bias: Shape, groups: int, filters: int, **rest: Any) -> Shape:
    _require(x[1] == w[1] * groups and filters % groups == 0 and bias in ((), ((filters,),)))
    return (x[0], filters, *_windows(x, **rest)[2:])


def _deconvolved(
    x: Shape,
    w: Shape,
    *bias: Shape,
    kernel: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    output_padding: Ints,
    groups: int,
    filters: int,
) -> Shape:
    _require(x[1] == w[0] and x[1] % groups == 0 and bias in ((), ((filters,),)))
    axes = zip(x[2:], strides, spans(kernel, dilations), output_padding, *halves(pads), strict=True)
    sizes = [(size - 1) * step + span + more - a - b for size, step, span, more, a, b in axes]
    return (x[0], filters, *sizes)


def _per_channel(x: Shape, *weights: Shape, **attributes: Any) -> Shape:
    _require(set(weights) == {x[1:2]} and x[1] % attributes.get("groups", 1) == 0)
    return x


def _largest(x: Shape, *, k: int) -> Shape:
    _require(0 <= k <= x[-1])
    return (*x[:-1], k)


def _scattered(x: Shape, indices: Shape, updates: Shape, *, reduction: str) -> Shape:
    _require(len(indices) == 1 and updates == (*indices, *x[1:]))
    return x


def _sampled(x: Shape, grid: Shape, *, align_corners: bool) -> Shape:
    _require(len(x) == len(grid) == 4 and (grid[0], grid[3]) == (x[0], 2))
    return (*x[:2], *grid[1:3])


def _attended(query: Shape, key: Shape, value: Shape, *_: Shape, **__: Any) -> Shape:
    _require(query[3] == key[3] and key[:3] == value[:3] and query[1] % key[1] == 0)
    return (*query[:3], value[3])


def _recurrent(gates: int) -> Callable[..., Shape]:
    def sequence(x: Shape, w: Shape, r: Shape, b: Shape, *states: Shape, **_: Any) -> Shape:
        (steps, batch, width), (directions, _rows, hidden) = x, r
        rows = gates * hidden
        _require((w, r[1], b) == ((directions, rows, width), rows, (directions, 2 * rows)))
        _require(set(states) == {(directions, batch, hidden)})
        return (steps, directions, batch, hidden)

    return sequence


_SHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(BROADCASTING, broadcast),
    **dict.fromkeys(REDUCTIONS, _reduced),
    **{op: _recurrent(gates) for op, gates in GATES.items()},
    "ArgMax": lambda x, *, axis: _reduced(x, axes=(axis,), keepdims=True),
    **dict.fromkeys(("Attention", "CachedAttention"), _attended),
    "AveragePool": _windows,
    "BatchNormalization": _per_channel,
    "Concat": _joined,
    "Conv": _convolved,
    "ConvTranspose": _deconvolved,
    "Expand": _expanded,
    "Gather": lambda x, indices, *, axis: (*x[:axis], *indices, *x[axis + 1 :]),
    "Gemm": _dense,
    "GlobalAveragePool": lambda x: (*x[:2], 1, 1),
    "GridSample": _sampled,
    "GroupNormalization": _per_channel,
    "MatMul": _product,
    "MaxPool": _windows,
    "Pad": _padded,
    "Reshape": _reshaped,
    "Resize": lambda x, *, sizes, **_: (*x[:2], *sizes),
    "RFFT": lambda x: (x[0], x[1] // 2 + 1, 2),
    "Scatter": _scattered,
    "Slice": _sliced,
    "SoftmaxCrossEntropyLoss": lambda logits, labels: (),
    "TopK": _largest,
    "Transpose": _transposed,
}
