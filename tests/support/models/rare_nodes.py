"""A file of the operators that only PyTorch, TensorFlow, JAX and the ONNX engines all have."""

import numpy as np
from onnx import TensorProto, helper

from tests.support.models.random_nodes import Sheet


def _order(s, *shape):
    """Distinct indices along the last axis, which are known only at run time."""
    return s.inner("TopK", s.input(*shape), s.stored([shape[-1]]), count=2)[1]


def functions(s):
    for op in ("Tan", "Asin", "Acos", "Atanh"):
        s.add(op, s.inner("Softsign", s.input(*s.shape())))
    for op in ("Sinh", "Cosh", "Atan", "Asinh", "Round", "Shrink", "Hardmax"):
        s.add(op, s.input(*s.shape()))
    s.add("Acosh", s.inner("Add", s.positive(3, 4), s.stored(1.5, np.float32)))
    s.add("Mod", s.input(3, 4), s.positive(4), fmod=1)
    in_float64 = s.inner("Cast", s.input(3, 4), to=TensorProto.DOUBLE)
    s.add("Cast", s.inner("Sin", s.inner("Mul", in_float64, in_float64)), to=TensorProto.FLOAT)


def integers(s):
    for kind in (TensorProto.INT8, TensorProto.UINT8, TensorProto.UINT32):
        a, b = (s.inner("Abs", s.integers(3, 4)) for _ in range(2))
        a, b = (s.inner("Cast", s.inner("Mul", x, s.stored(9)), to=kind) for x in (a, b))
        for op in ("Sub", "Mul", "Max", "Less", "BitwiseXor"):
            s.add(op, a, b)


def selections(s):
    s.add("TopK", s.input(2, 40, 3), s.stored([4]), axis=1, largest=s.pick(0, 1), count=2)
    s.add("OneHot", _order(s, 2, 5), s.stored(6), s.weight(2), axis=s.pick(0, 1, -1))
    lengths = s.inner("Add", _order(s, 3), s.stored(1))
    s.add("ReverseSequence", s.input(4, 3, 2), lengths)
    s.add("ReverseSequence", s.input(3, 4, 2), lengths, batch_axis=0, time_axis=1)
    pooled, offsets = s.inner("MaxPool", s.input(2, 3, 6, 4), count=2, **_WINDOW)
    s.add("MaxUnpool", pooled, offsets, **_WINDOW)


_WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}


def scatters(s):
    s.add("ScatterElements", s.input(3, 6), _order(s, 3, 4), s.input(3, 4), axis=1)
    for reduction in ("add", "max", "min"):
        rows = s.inner("Unsqueeze", s.inner("Div", _order(s, 5), s.stored(2)), s.stored([1]))
        s.add("ScatterND", s.input(4, 3), rows, s.input(5, 3), reduction=reduction)
    s.add("Col2Im", s.input(2, 12, 6), s.stored([4, 5]), s.stored([2, 3]), strides=[1, 2])


def products(s):
    s.add("Einsum", s.input(2, 3, 4), s.input(2, 4, 5, 2), equation="bqc,bchw->bqhw")
    s.add("Einsum", s.input(2, 3, 4), s.weight(4, 5), s.input(5, 2), equation="...a,ab,bc")
    s.add("Einsum", s.input(3, 3, 2), s.input(4), equation="iij,k->kji")
    s.add("STFT", s.input(2, 40, 1), s.stored(6), s.weight(16), onesided=s.pick(0, 1))
    s.add("DFT", s.input(2, 8, 2), inverse=s.pick(0, 1))


def sampling(s):
    for mode, padding in (("linear", "zeros"), ("linear", "border"), ("cubic", "reflection")):
        settings = {"mode": mode, "padding_mode": padding, "align_corners": s.pick(0, 1)}
        s.add("GridSample", s.input(2, 3, 5, 4), s.input(2, 3, 6, 2), **settings)
    boxes = s.stored([[0.3, 1.2, 4.4, 5.1], [-2.6, 2.2, 3.3, 9.4]], np.float32)
    bins = {"output_height": 2, "output_width": 3, "sampling_ratio": 2}
    s.add("RoiAlign", s.input(2, 3, 7, 6), boxes, s.stored([1, 0]), **bins)


def losses(s):
    labels = _order(s, 2, 5)
    s.add("SoftmaxCrossEntropyLoss", s.input(2, 5, 5), labels, s.positive(5), ignore_index=1)
    s.add("NegativeLogLikelihoodLoss", s.input(2, 5, 5), labels, reduction="none")


def padded_sequences(s):
    lengths = s.inner("Cast", s.inner("Add", _order(s, 3), s.stored(2)), to=TensorProto.INT32)
    for op, gates, outputs, direction in (
        ("GRU", 3, 2, "reverse"),
        ("LSTM", 4, 3, "bidirectional"),
    ):
        ways, rows = 1 + (direction == "bidirectional"), gates * 3
        weights = s.weight(ways, rows, 2), s.weight(ways, rows, 3), s.weight(ways, 2 * rows)
        settings = {"hidden_size": 3, "direction": direction, "count": outputs}
        s.add(op, s.input(4, 3, 2), *weights, lengths, **settings)


def loops(s):
    def body(nodes, inputs, outputs):
        declared = (
            [
                helper.make_tensor_value_info(x, kind, None if kind == real else [])
                for x, kind in side.items()
            ]
            for side in (inputs, outputs)
        )
        return helper.make_graph(nodes, "body", *declared)

    real, weight = TensorProto.FLOAT, s.weight(3, 3)
    step = [
        helper.make_node("MatMul", ["state", weight], ["product"]),
        helper.make_node("Add", ["product", "row"], ["next"]),
        helper.make_node("Tanh", ["next"], ["seen"]),
    ]
    scanned = body(step, {"state": real, "row": real}, {"next": real, "seen": real})
    backwards = {"num_scan_inputs": 1, "scan_input_directions": [1], "scan_output_axes": [1]}
    s.add("Scan", s.input(2, 3), s.input(4, 2, 3), body=scanned, count=2, **backwards)
    counting = [
        helper.make_node("Less", ["step", s.stored(2)], ["goes_on"]),
        helper.make_node("Cast", ["step"], ["row"], to=real),
    ]
    inputs = {"step": TensorProto.INT64, "went_on": TensorProto.BOOL, "state": real}
    looped = body(
        counting + step, inputs, {"goes_on": TensorProto.BOOL, "next": real, "seen": real}
    )
    s.add("Loop", s.stored(9), s.stored(True, bool), s.input(2, 3), body=looped, count=2)


FAMILIES = (
    *(functions, integers, selections, scatters, products),
    *(sampling, losses, padded_sequences, loops),
)


def rare_sheet(seed, families=FAMILIES):
    made = Sheet(seed, opset=20)
    for family in families:
        family(made)
    return made
