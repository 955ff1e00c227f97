"""A small ONNX file with what an export must carry, under names that would break source code."""

import onnx
from onnx import TensorProto, helper

from tests.support.models.random_nodes import Sheet

INPUTS = ["pixel values\n", "input_ids"]
OUTPUTS = ["softmax", '"""); import os #', "class"]
PLAIN_WEIGHT, HOSTILE_WEIGHT = "features.0.weight", 'a"); raise SystemExit("größe.forward'


class Mixed(Sheet):
    """Convolutions and batch norm on images, and an embedding, an LSTM and dropout on tokens."""

    def __init__(self):
        super().__init__(0, opset=20)
        inner, weight = self.inner, self.weight
        images, tokens = self.input(2, 3, 6, 5), self.input(4, 2, kind=TensorProto.INT64)
        filters, scale = weight(4, 3, 3, 3), weight(4, 1, 1)
        x = inner("Conv", images, filters, weight(4), pads=[1] * 4)
        x = inner(
            "BatchNormalization", x, *(weight(4, mean=m, deviation=0.1) for m in (1, 0, 0, 1))
        )
        x = inner("MaxPool", inner("Relu", x), kernel_shape=[2, 2])
        features = inner("Mul", inner("Conv", x, weight(4, 1, 2, 2), group=4), scale)
        steps = inner("Gather", weight(7, 3), tokens)
        lstm = weight(2, 20, 3), weight(2, 20, 5), weight(2, 40)
        steps = inner("LSTM", steps, *lstm, hidden_size=5, direction="bidirectional")
        x = inner("ReduceMean", steps, self.stored([0, 1]), keepdims=0)
        x = inner("Dropout", x, self.stored(0.25, "float32"))
        x = inner("Gemm", x, weight(5, 5), weight(5), transB=1)
        x = inner("Mul", inner("LayerNormalization", x, weight(5), weight(5)), self.stored(2, "f"))
        self._results = [inner("Softmax", x), features, inner("ArgMax", x, axis=1)]
        self._names = dict(zip([images, tokens, *self._results], INPUTS + OUTPUTS, strict=True))
        self._names |= {filters: PLAIN_WEIGHT, scale: HOSTILE_WEIGHT}

    def save(self, path):
        kinds = TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.INT64
        outputs = map(helper.make_tensor_value_info, self._results, kinds, [None] * 3)
        graph = helper.make_graph(self._nodes, "mixed", self._inputs, list(outputs), self._stored)
        for value in (*graph.input, *graph.output, *graph.initializer):
            value.name = self._names.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [self._names.get(name, name) for name in node.input]
            node.output[:] = [self._names.get(name, name) for name in node.output]
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path
