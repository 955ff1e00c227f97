"""Seeded chains of the nodes that graph optimisers fuse.

A chain is a list of steps, each of one or a few nodes. Any of its steps can be left out, and the
rest still make a valid model, so a failing chain can be reduced.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from tests.support.models.random_nodes import Sheet

OPSET = 21


class _Builder:
    """Appends nodes to a sheet. `x` is the latest tensor, and `shape` is its shape."""

    def __init__(self, sheet, shape):
        self.s, self.shape = sheet, list(shape)
        self.x = sheet.input(*shape)
        self.earlier = []

    def then(self, op, *operands, **attributes):
        self.x = self.s.inner(op, self.x, *operands, **attributes)
        return self.x

    def scalar(self, value):
        return self.s.stored(value, np.float32)

    def operand(self, mean=0.0, deviation=0.4):
        """A weight in one of the shapes that broadcast against `x`."""
        s, shape = self.s, self.shape
        by_channel = [shape[1]] + [1] * (len(shape) - 2)
        with_ones = [s.pick(1, size) for size in shape]
        chosen = s.pick([], [1], shape[-1:], by_channel, [1, *by_channel], with_ones)
        return s.weight(*chosen, mean=mean, deviation=deviation)

    def window(self):
        """Random attributes for a window that fits the image. `shape` becomes the result's."""
        s = self.s
        kernel = [min(s.number(1, 3), side) for side in self.shape[2:]]
        strides = [s.pick(1, 1, 2) for _ in kernel]
        starts = [s.pick(0, size // 2) for size in kernel]
        ends = s.pick(starts, starts, [s.number(0, size - 1) for size in kernel])
        sides = zip(self.shape[2:], kernel, strides, starts, ends, strict=True)
        self.shape[2:] = [(n + a + b - size) // step + 1 for n, size, step, a, b in sides]
        return {"kernel_shape": kernel, "strides": strides, "pads": starts + ends}


def add(b):
    operands = [b.x, b.operand()]
    b.x = b.s.inner(b.s.pick("Add", "Add", "Sub"), *operands[:: b.s.pick(1, 1, -1)])


def scale(b):
    b.then(b.s.pick("Mul", "Mul", "Div"), b.operand(b.s.pick(1.5, 1.5, -1.5), 0.2))


def relu(b):
    b.then("Relu")


def clip(b):
    low, high = b.s.pick((0, 6), (-1, 1), (0.5, 2), (-2, -0.25))
    b.then("Clip", b.scalar(low), b.scalar(high))


def leaky_relu(b):
    b.then("LeakyRelu", alpha=b.s.pick(0.01, 0.2, 1.5))


def prelu(b):
    b.then("PRelu", b.operand())


def activation(b):
    b.then(b.s.pick("Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Elu", "Softplus", "Gelu"))


def gate(b):
    """SiLU, or QuickGELU if the factor is not 1."""
    factor = b.s.pick(1, 1.702)
    scaled = b.x if factor == 1 else b.s.inner("Mul", b.x, b.scalar(factor))
    b.then("Mul", b.s.inner("Sigmoid", scaled))


def written_gelu(b):
    """GELU as old exporters write it, or a near miss that must not be fused."""
    s = b.s
    root, half = s.pick((2**0.5, 0.5), (2**0.5, 0.5), (1.4, 0.5), (2**0.5, 0.6))
    erf = s.inner("Erf", s.inner("Div", b.x, b.scalar(root)))
    b.then("Mul", s.inner("Add", erf, b.scalar(1)))
    b.then("Mul", b.scalar(half))


def written_norm(b):
    """Layer norm or RMS norm as old exporters write it, on any of the last two axes."""
    s = b.s
    axes = s.stored([s.pick(-1, -1, -2)])
    if s.pick(0, 1, 1):
        b.then("Sub", s.inner("ReduceMean", b.x, axes))
    variance = s.inner("ReduceMean", s.inner("Pow", b.x, b.scalar(2)), axes)
    b.then("Div", s.inner("Sqrt", s.inner("Add", variance, b.scalar(s.pick(1e-2, 0.1)))))
    b.then("Mul", s.weight(b.shape[-1], mean=1))
    b.then("Add", s.weight(b.shape[-1]))


def layer_norm(b):
    weights = b.s.weight(b.shape[-1], mean=1), b.s.weight(b.shape[-1])
    b.then("LayerNormalization", *weights, epsilon=1e-2)


def batch_norm(b):
    weights = [b.s.weight(b.shape[1], mean=mean, deviation=0.1) for mean in (1, 0, 0, 1)]
    b.then("BatchNormalization", *weights, epsilon=b.s.pick(1e-3, 1e-2))


def softmax(b):
    b.then(b.s.pick("Softmax", "Softmax", "LogSoftmax"), axis=b.s.pick(-1, 1))


def residual(b):
    """Add an earlier tensor of the same shape, or else a new input."""
    matching = [name for name, shape in b.earlier if shape == b.shape and name != b.x]
    b.then("Add", b.s.pick(*matching) if matching else b.s.input(*b.shape))


def second_use(b):
    """Make the tensor an output too, which forbids fusing across it."""
    b.s.add("Neg", b.x)


def transpose(b):
    order = [0, *map(int, 1 + b.s.random.permutation(len(b.shape) - 1))]
    b.shape = [b.shape[axis] for axis in order]
    b.then("Transpose", perm=order)


def reshape(b):
    b.shape[-2:] = b.shape[:-3:-1]
    b.then("Reshape", b.s.stored(b.shape))


def concat(b):
    axis = b.s.pick(1, len(b.shape) - 1)
    b.then("Concat", b.s.pick(b.x, b.s.input(*b.shape)), axis=axis)
    b.shape[axis] *= 2


def crop(b):
    axis, step = b.s.pick(1, len(b.shape) - 1), b.s.pick(1, 2)
    start = min(b.s.pick(0, 1), b.shape[axis] - 1)
    b.then("Slice", *(b.s.stored([x]) for x in (start, b.shape[axis], axis, step)))
    b.shape[axis] = len(range(start, b.shape[axis], step))


def cast_and_back(b):
    b.then("Cast", to=TensorProto.DOUBLE)
    b.then("Cast", to=TensorProto.FLOAT)


def matmul(b):
    width = b.s.pick(4, 8, 16, 5)
    b.then("MatMul", b.s.weight(b.shape[-1], width))
    b.shape[-1] = width


def gemm(b):
    s, width, is_transposed = b.s, b.s.pick(4, 8, 5), b.s.pick(0, 1)
    b.then("Reshape", s.stored([-1, b.shape[-1]]))
    weight = s.weight(*[b.shape[-1], width][:: -1 if is_transposed else 1])
    factors = {"alpha": s.pick(1.0, 1.0, 0.5), "beta": s.pick(1.0, 1.0, 2.0)}
    b.then("Gemm", weight, s.weight(width), transB=is_transposed, **factors)
    b.shape[-1] = width
    b.then("Reshape", s.stored(b.shape))


def attention(b):
    s, rank = b.s, len(b.shape)
    keys = s.inner("Transpose", s.input(*b.shape), perm=[*range(rank - 2), rank - 1, rank - 2])
    b.then("MatMul", keys)
    b.then(s.pick("Mul", "Div"), b.scalar(s.pick(0.35, 2.0)))
    if s.pick(0, 1):
        b.then("Add", b.scalar(np.triu(np.full((b.shape[-2],) * 2, -1e4), 1)))
    b.then("Softmax", axis=s.pick(-1, -1, -2))
    b.then("MatMul", s.input(*b.shape))


def conv(b):
    s, channels = b.s, b.shape[1]
    groups = s.pick(1, 1, channels)
    filters = channels * s.pick(1, 2) if groups > 1 else s.pick(3, 8, 16)
    window = b.window()
    weights = [s.weight(filters, channels // groups, *window["kernel_shape"]), s.weight(filters)]
    b.then("Conv", *weights[: s.number(1, 2)], group=groups, **window)
    b.shape[1] = filters


def conv_transpose(b):
    filters = b.s.pick(3, 8)
    weights = [b.s.weight(b.shape[1], filters, 2, 2), b.s.weight(filters)]
    b.then("ConvTranspose", *weights[: b.s.number(1, 2)], strides=[2, 2])
    b.shape[1:] = [filters, *(2 * side for side in b.shape[2:])]


def pad(b):
    s = b.s
    starts, ends = s.numbers(2, 0, 1), s.numbers(2, 0, 1)
    mode = s.pick("constant", "constant", "constant", "edge")
    value = [b.scalar(1.5)] if mode == "constant" and s.pick(0, 0, 0, 1) else []
    b.then("Pad", s.stored([0, 0, *starts, 0, 0, *ends]), *value, mode=mode)
    b.shape[2:] = map(sum, zip(b.shape[2:], starts, ends, strict=True))


def max_pool(b):
    b.then("MaxPool", **b.window())


def average_pool(b):
    b.then("AveragePool", **b.window(), count_include_pad=b.s.pick(0, 1))


def squeeze_and_excite(b):
    b.then("Mul", b.s.inner("Sigmoid", b.s.inner("GlobalAveragePool", b.x)))


def upsample(b):
    b.then("Resize", "", b.scalar([1, 1, 2, 2]), mode=b.s.pick("nearest", "linear"))
    b.shape[2:] = [2 * side for side in b.shape[2:]]


_FOR_ANY = [add, add, scale, scale, relu, clip, leaky_relu, prelu, activation, gate, batch_norm]
_FOR_ANY += [residual, second_use, transpose, concat, crop, softmax]
_FOR_IMAGES = [*_FOR_ANY, *[conv] * 6, pad, pad, pad, max_pool, average_pool, average_pool]
_FOR_IMAGES += [conv_transpose, squeeze_and_excite, upsample]
_FOR_TOKENS = [*_FOR_ANY, *[matmul] * 5, gemm, gemm, attention, attention, reshape]
_FOR_TOKENS += [written_gelu, written_norm, written_norm, layer_norm, cast_and_back]


@dataclass(frozen=True)
class Chain:
    seed: int
    shape: tuple[int, ...]
    steps: dict[str, object]
    """Each step's function, by a name that has its position in the whole chain."""

    def with_only(self, names):
        return replace(self, steps={name: self.steps[name] for name in names})

    @property
    def pattern(self):
        return " > ".join(step.__name__ for step in self.steps.values())

    def add_to(self, sheet):
        builder = _Builder(sheet, self.shape)
        for name, step in self.steps.items():
            # A step draws the same numbers whichever others are left out.
            sheet.random = np.random.default_rng([self.seed, int(name)])
            builder.earlier.append((builder.x, list(builder.shape)))
            step(builder)
        sheet.expose(builder.x)


def random_chain(seed):
    s = Sheet(seed)
    if s.pick(0, 1):
        shape, choices = (2, s.pick(3, 8, 16), *s.numbers(2, 5, 8)), _FOR_IMAGES
    else:
        shape, choices = (2, *s.numbers(s.pick(1, 1, 2), 3, 5), s.pick(6, 8, 16)), _FOR_TOKENS
    steps = {str(position): s.pick(*choices) for position in range(s.number(3, 6))}
    return Chain(seed, shape, steps)


def sheet_of(chains):
    """One file with these chains, which are not connected to each other."""
    sheet = Sheet(0, OPSET)
    for chain in chains:
        chain.add_to(sheet)
    return sheet
