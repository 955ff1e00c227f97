"""Files of unconnected nodes with seeded random attributes and shapes, one family to a file."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Sheet:
    """Each node has inputs of its own, and its outputs are the file's."""

    def __init__(self, seed, opset=22, integer_bits=64):
        self.large_integer = 2 ** min(40, integer_bits - 2) + 1
        self.random, self._opset = np.random.default_rng(seed), opset
        self._nodes, self._inputs, self._stored, self._outputs = [], [], [], []

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def shape(self, least_rank=1, most_rank=4):
        return self.numbers(self.number(least_rank, most_rank), 2, 5)

    def input(self, *shape, kind=TensorProto.FLOAT):
        self._inputs.append(helper.make_tensor_value_info(f"x{len(self._inputs)}", kind, shape))
        return self._inputs[-1].name

    def stored(self, values, dtype=np.int64):
        name = f"w{len(self._stored)}"
        self._stored.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def weight(self, *shape, mean=0.0, deviation=0.4):
        return self.stored(self.random.normal(mean, deviation, shape), np.float32)

    def inner(self, op, *operands, count=1, **attributes):
        name = f"{op}{len(self._nodes)}"
        outputs = [f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op, operands, outputs, name, **attributes))
        return outputs[0] if count == 1 else outputs

    def add(self, op, *operands, count=1, **attributes):
        made = self.inner(op, *operands, count=count, **attributes)
        self._outputs += [made] if count == 1 else made

    def expose(self, name):
        """Make a tensor an output. An input gets a node for that."""
        is_input = any(value.name == name for value in self._inputs)
        self._outputs.append(self.inner("Identity", name) if is_input else name)

    def positive(self, *shape):
        return self.inner("Exp", self.input(*shape))

    def integers(self, *shape):
        scaled = self.inner("Mul", self.input(*shape), self.stored(5, np.float32))
        return self.inner("Cast", scaled, to=self.pick(TensorProto.INT64))

    def pieces(self):
        """By name, a sheet for each node at an output, with only what that needs."""
        for last in (x for x in self._nodes if x.output[0] in self._outputs):
            piece, needed = Sheet(0, self._opset), set(last.output)
            for node in reversed(self._nodes):
                if needed & set(node.output):
                    piece._nodes.insert(0, node)
                    needed |= set(node.input)
            piece._inputs = [x for x in self._inputs if x.name in needed]
            piece._stored = [x for x in self._stored if x.name in needed]
            piece._outputs = list(last.output)
            yield last.name, piece

    def save(self, path):
        outputs = [onnx.ValueInfoProto(name=name) for name in self._outputs]
        graph = helper.make_graph(self._nodes, "sheet", self._inputs, outputs, self._stored)
        opsets = [helper.make_opsetid("", self._opset)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
        return path


def _window(s, rank, dilates=True):
    kernel, strides = s.numbers(rank, 1, 3), s.numbers(rank, 1, 3)
    dilations = s.numbers(rank, 1, 2) if dilates and s.pick(0, 0, 1) else [1] * rank
    settings = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    starts = [s.number(0, size - 1) for size in kernel]
    if max(dilations) == 1 and s.pick(0, 0, 0, 1):
        settings["strides"] = list(map(min, strides, kernel))
        return settings | {"auto_pad": s.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
    return settings | {"pads": starts + s.pick(starts, [s.number(0, size - 1) for size in kernel])}


def convolutions(s):
    for op in ("Conv", "ConvTranspose"):
        for rank in (1, 2, 2, 2, 3):
            groups, window = s.pick(1, 1, 2, 3), _window(s, rank)
            each_in, each_out = s.pick(1, 2, 8), s.pick(1, 2, 8)
            x = s.input(2, groups * each_in, *s.numbers(rank, 5, 8))
            filters = (groups * each_out, each_in) if op == "Conv" else (groups * each_in, each_out)
            if op == "ConvTranspose" and "pads" in window:
                window["output_padding"] = [s.number(0, step - 1) for step in window["strides"]]
            weights = [s.weight(*filters, *window["kernel_shape"]), s.weight(groups * each_out)]
            s.add(op, x, *weights[: s.number(1, 2)], group=groups, **window)


def pools(s):
    for rank in (1, 2, 2, 3):
        for op in ("MaxPool", "AveragePool"):
            window = _window(s, rank)
            window |= {"ceil_mode": s.pick(0, 1)} if "pads" in window else {}
            window |= (
                {"count_include_pad": s.pick(0, max(window["dilations"]) % 2)}
                if op == "AveragePool"
                else {}
            )
            s.add(op, s.input(2, s.pick(3, 8), *s.numbers(rank, 5, 8)), **window)
    s.add("LpPool", s.input(2, 3, 6, 5), p=s.pick(2, 3), **_window(s, 2, dilates=False))
    for op in ("GlobalAveragePool", "GlobalMaxPool"):
        s.add(op, s.input(*s.shape(3, 5)))


def norms(s):
    def epsilon():
        return {"epsilon": s.pick(1e-12, 1e-5, 1e-2)}

    def affine(*shape):
        return s.weight(*shape, mean=1), s.weight(*shape)

    for rank in (2, 3, 4, 5):
        statistics = s.weight(6), s.weight(6, mean=1, deviation=0.1)
        x = s.input(4, 6, *s.numbers(rank - 2, 2, 4))
        s.add(
            "BatchNormalization",
            x,
            *affine(6),
            *statistics,
            momentum=s.pick(0.9, 0.6),
            epsilon=s.pick(1e-5, 1e-2),
        )
    for _ in range(2):
        shape = [*s.shape(1, 3), s.number(4, 9)]
        axis = s.number(1, len(shape) - 1)
        weights = affine(*shape[axis:])[: s.number(1, 2)]
        s.add("LayerNormalization", s.input(*shape), *weights, axis=axis, **epsilon())
        images = (2, 6, *s.numbers(s.number(1, 3), 3, 5))
        s.add("InstanceNormalization", s.input(*images), *affine(6), **epsilon())
        s.add(
            "GroupNormalization",
            s.input(*images),
            *affine(6),
            num_groups=s.pick(1, 2, 3),
            **epsilon(),
        )
        s.add(
            "LRN",
            s.input(2, 8, 3, 4),
            size=s.pick(1, 3, 5),
            alpha=s.pick(1.0, 0.3),
            beta=s.pick(0.75, 0.4),
            bias=s.pick(1.0, 2.0),
        )
        for op in ("Softmax", "LogSoftmax", "LpNormalization"):
            shape = s.shape()
            s.add(op, s.input(*shape), axis=s.number(-len(shape), len(shape) - 1))


def recurrent(s):
    for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)] * 2:
        direction = s.pick("forward", "reverse", "bidirectional")
        ways, (steps, batch, width, hidden) = 1 + (direction[0] == "b"), s.numbers(4, 1, 5)
        weights = [s.weight(ways, gates * hidden, size) for size in (width, hidden)]
        weights.append(s.pick("", s.weight(ways, 2 * gates * hidden)))
        states = [s.input(ways, batch, hidden) for _ in range(s.pick(0, 1 + (op == "LSTM")))]
        own = {
            "RNN": {"activations": [s.pick("Tanh", "Relu")] * ways},
            "GRU": {"linear_before_reset": s.pick(0, 1)},
            "LSTM": {},
        }[op]
        count = s.number(1, 2 + (op == "LSTM"))
        settings = {"hidden_size": hidden, "direction": direction, **own}
        s.add(op, s.input(steps, batch, width), *weights, "", *states, count=count, **settings)


def activations(s):
    plain = "Abs Ceil Cos Erf Exp Floor HardSwish Mish Neg Relu Selu Sigmoid Sign Sin Softplus"
    for op in [*plain.split(), "Softsign", "Tanh"]:
        s.add(op, s.inner("Mul", s.input(*s.shape()), s.stored(3, np.float32)))
    for op in ("Log", "Sqrt", "Reciprocal"):
        s.add(op, s.positive(*s.shape()))
    for op in ("Elu", "Celu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu"):
        s.add(op, s.input(*s.shape(2)), alpha=s.pick(0.1, 0.7, 1.0, 1.5))
    for approximate in ("none", "tanh"):
        s.add("Gelu", s.input(*s.shape()), approximate=approximate)
    low, high = (s.stored(bound, np.float32) for bound in (s.pick(-0.5, 0), s.pick(0.4, 6)))
    s.add("Clip", s.input(*s.shape(2)), *s.pick((low, high), (low,), ("", high)))
    s.add("PRelu", s.input(2, 3, 4), s.weight(3, 1))


def arithmetic(s):
    def partner(shape):
        return [s.pick(size, size, 1) for size in shape][s.number(0, len(shape)) :]

    for op in ("Add", "Sub", "Mul", "Max", "Min", "Less", "GreaterOrEqual", "Mean"):
        shape = s.shape(1, 5)
        operands = [s.input(*shape), s.pick(s.input, s.weight)(*partner(shape))]
        s.add(op, *operands[:: s.pick(1, -1)])
    shape = s.shape(2)
    s.add("Div", s.input(*shape), s.positive(*partner(shape)))
    s.add("Pow", s.positive(*shape), s.input(*partner(shape)))
    s.add("Pow", s.input(*shape), s.stored(s.pick(2, 3), np.float32))
    condition = s.input(*partner(shape), kind=TensorProto.BOOL)
    s.add("Where", condition, s.input(*shape), s.weight(*partner(shape)))
    s.add("Where", condition, s.stored(-3.4e38, np.float32), s.input(*shape))
    s.add(
        s.pick("And", "Or", "Xor"),
        condition,
        s.inner("Not", s.input(*shape, kind=TensorProto.BOOL)),
    )
    s.add("Mul", s.inner("Cast", condition, to=TensorProto.FLOAT), s.input(*shape))
    for op in ("Add", "Mul", "Div", "Mod", "Max", "Equal", "LessOrEqual"):
        s.add(op, s.integers(*shape), s.stored(s.pick(-3, 2, 4)))
    s.add("Add", s.integers(*shape), s.stored(s.large_integer))
    rows, inner, columns = s.numbers(3, 1, 6)
    for left, right in [([], []), ([2, 3], []), ([2, 3], [2, 3]), ([2, 1], [3]), ([], [2])]:
        s.add(
            "MatMul", s.input(*left, rows, inner), s.pick(s.input, s.weight)(*right, inner, columns)
        )
    s.add("MatMul", s.input(2, rows, inner), s.weight(inner))
    for _ in range(2):
        turns = {"transA": s.pick(0, 1), "transB": s.pick(0, 1)}
        a = s.input(*(rows, inner)[:: -1 if turns["transA"] else 1])
        b = s.weight(*(inner, columns)[:: -1 if turns["transB"] else 1])
        c = s.weight(*s.pick((columns,), (rows, 1), (rows, columns)))
        s.add("Gemm", a, b, c, alpha=s.pick(1.0, 0.5), beta=s.pick(1.0, 2.0), **turns)


def reductions(s):
    for kind in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]:
        shape = s.shape(1, 2 if kind == "Prod" else 5)
        axes = s.random.permutation(len(shape))[: s.number(0, len(shape))] - s.pick(0, len(shape))
        s.add(
            f"Reduce{kind}",
            s.input(*shape),
            *[s.stored(axes)] * bool(len(axes)),
            keepdims=s.pick(0, 1),
        )
    shape = s.shape(2)
    s.add(s.pick("ReduceSum", "ReduceMax"), s.integers(*shape), s.stored([1]))
    for op in ("ArgMax", "ArgMin"):
        s.add(
            op,
            s.input(*shape),
            axis=s.pick(0, -1),
            keepdims=s.pick(0, 1),
            select_last_index=s.pick(0, 1),
        )
    for x in (s.input(*shape), s.integers(*shape)):
        s.add("CumSum", x, s.stored(s.pick(0, -1)), exclusive=s.pick(0, 1), reverse=s.pick(0, 1))


def moves(s):
    for _ in range(2):
        shape = s.shape(2, 5)
        rank, axis = len(shape), s.number(0, len(shape) - 1)
        s.add("Transpose", s.input(*shape), perm=s.random.permutation(rank).tolist())
        s.add("Concat", s.input(*shape), s.weight(*shape), axis=axis - s.pick(0, rank))
        s.add("Split", s.input(*shape), s.stored([1, shape[axis] - 1]), axis=axis, count=2)
        step = s.pick(1, 2, -1, -2)
        bounds = [s.pick(0, 1, -9), 99] if step > 0 else [s.pick(-1, 99), s.pick(0, -99)]
        s.add("Slice", s.input(*shape), *(s.stored([x]) for x in (*bounds, axis, step)))
        indices = s.random.integers(-shape[axis], shape[axis], s.shape(0, 2))
        s.add("Gather", s.input(*shape), s.stored(indices), axis=axis)
        s.add("Expand", s.input(*shape[:axis], 1, *shape[axis + 1 :]), s.stored([2, *shape][-5:]))
        s.add("Tile", s.input(*shape), s.stored(s.numbers(rank, 1, 2)))
    for mode in ("constant", "reflect", "edge", "wrap"):
        shape = s.pick(s.shape(), [2, 3, 4, 5])
        pads = [
            s.number(-(mode == "constant"), 1) * (axis > 1 or s.pick(0, 0, 1))
            for axis in [*range(len(shape))] * 2
        ]
        x = s.input(*(size + 1 for size in shape))
        s.add("Pad", x, s.stored(pads), s.stored(s.pick(0, 1.5), np.float32), mode=mode)
    tokens = s.input(2, 5, kind=s.pick(TensorProto.INT64, TensorProto.INT32))
    s.add("Gather", s.weight(7, 4), tokens)
    s.add("Gather", s.weight(3, 7), s.inner("Neg", tokens), axis=1)
    s.add("GatherND", s.input(3, 4, 2), s.stored(s.random.integers(-3, 3, (2, 3, 2))))
    s.add("GatherElements", s.input(3, 4), s.stored(s.random.integers(-4, 4, (2, 5))), axis=1)
    s.add("ScatterND", s.input(3, 4, 2), s.stored([[2, -1], [0, 1]]), s.input(2, 2))
    s.add("Trilu", s.input(2, 4, 5), s.stored(s.number(-1, 1)), upper=s.pick(0, 1))
    s.add("DepthToSpace", s.input(2, 8, 3, 2), blocksize=2, mode=s.pick("DCR", "CRD"))
    s.add("SpaceToDepth", s.input(2, 3, 4, 6), blocksize=2)
    flags = s.inner("Transpose", s.input(3, 1, 2, kind=TensorProto.BOOL))
    s.add("Gather", s.inner("Expand", flags, s.stored([2, 4, 3])), s.stored([2, 0]), axis=2)


def resizes(s):
    def resize(scales=None, sizes=None, **settings):
        given = (
            [s.stored([1, 1, *scales], np.float32)] if scales else ["", s.stored([2, 3, *sizes])]
        )
        s.add(
            "Resize", s.input(2, 3, *s.numbers(len(scales or sizes), 4, 7)), "", *given, **settings
        )

    def coordinates(*choices):
        return {"coordinate_transformation_mode": s.pick(*choices)}

    resize(s.numbers(2, 2, 3), nearest_mode="floor", **coordinates("asymmetric"))
    resize(
        [s.pick(0.5, 1.5, 2) for _ in range(s.number(1, 3))],
        nearest_mode=s.pick("ceil", "round_prefer_floor", "round_prefer_ceil"),
    )
    for rule in ("half_pixel", "align_corners"):
        resize(sizes=s.numbers(2, 2, 12), mode="linear", **coordinates(rule))
    resize(
        sizes=s.numbers(s.pick(1, 3), 2, 9),
        mode="linear",
        **coordinates("asymmetric", "half_pixel"),
    )
    resize(sizes=s.numbers(2, 2, 12), mode="cubic", exclude_outside=s.pick(0, 1))
    resize(sizes=s.numbers(2, 2, 3), mode="linear", antialias=1)


FAMILIES = {
    family.__name__: family
    for family in (
        convolutions,
        pools,
        norms,
        recurrent,
        activations,
        arithmetic,
        reductions,
        moves,
        resizes,
    )
}


def sheet(seed, families=tuple(FAMILIES), integer_bits=64):
    made = Sheet(seed, integer_bits=integer_bits)
    for family in families:
        FAMILIES[family](made)
    return made
