"""Small ONNX files, written node by node."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference


class Network:
    """Each node reads the one before it, unless it is given `on`."""

    def __init__(self, *sample_shape, dtype=TensorProto.FLOAT):
        self.last = "input"
        self._shape, self._dtype = ("batch", *sample_shape), dtype
        self._nodes, self._stored, self._exposed = [], [], []
        self._random = np.random.default_rng(0)

    def stored(self, values):
        self._stored.append(numpy_helper.from_array(np.asarray(values), f"w{len(self._stored)}"))
        return self._stored[-1].name

    def weight(self, *shape, mean=0.0, deviation=0.3):
        return self.stored(self._random.normal(mean, deviation, shape).astype(np.float32))

    def constant(self, values):
        name = f"constant{len(self._nodes)}"
        value = numpy_helper.from_array(np.asarray(values))
        self._nodes.append(helper.make_node("Constant", [], [name], name, value=value))
        return name

    def add(self, op, *operands, on=None, name=None, **attributes):
        name = name or f"{op}{len(self._nodes)}"
        inputs = [on or self.last, *operands]
        self.last = f"{name}:0"
        self._nodes.append(helper.make_node(op, inputs, [self.last], name, **attributes))
        return self

    def expose(self):
        self._exposed.append(self.last)
        return self

    def conv(self, filters, channels, *kernel, bias=True, **attributes):
        weights = [self.weight(filters, channels, *kernel), *([self.weight(filters)] * bias)]
        return self.add("Conv", *weights, **attributes)

    def batch_norm(self, channels, **attributes):
        weights = [self.weight(channels, mean=mean, deviation=0.1) for mean in (1, 0, 0, 1)]
        return self.add("BatchNormalization", *weights, **attributes)

    def classify(self):
        self.add("Flatten")
        width = self._model(opset=22).graph.output[-1].type.tensor_type.shape.dim[1].dim_value
        weight = self.weight(5, width, deviation=width**-0.5)
        return self.add("Gemm", weight, self.weight(5), transB=1, name="head")

    def save(self, path):
        onnx.save(self._model(opset=20), path)
        return path

    def _model(self, opset):
        graph = helper.make_graph(
            self._nodes,
            "network",
            [helper.make_tensor_value_info("input", self._dtype, self._shape)],
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
                for name in (*self._exposed, self.last)
            ],
            self._stored,
        )
        opsets = [helper.make_opsetid("", opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return shape_inference.infer_shapes(model)


def parsed(path, text, opset=18, **weights):
    """Saves a graph in ONNX's text form. Each node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    onnx.save(model, path)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def every_kind():
    """Two convolutions, batch norm, a residual, a pool, dropout and two dense layers."""
    network = Network(3, 8, 8).conv(8, 3, 3, 3, pads=[1] * 4, name="first").add("Relu")
    shortcut = network.last
    network.conv(8, 8, 3, 3, pads=[1] * 4, name="second").batch_norm(8, name="norm")
    network.add("Add", shortcut).add("MaxPool", kernel_shape=[2, 2], strides=[2, 2]).add("Flatten")
    network.add("Dropout", network.constant(np.float32(0.25)), name="dropout")
    network.add("Gemm", network.weight(16, 128, deviation=0.05), network.weight(16), transB=1)
    network.add("Relu")
    return network.add("Gemm", network.weight(5, 16), network.weight(5), transB=1, name="head")


def windows():
    """Strided, uneven and grouped convolutions, and each kind of pool, around layers in NCHW."""
    network = Network(3, 36, 36).conv(8, 3, 3, 3, pads=[1] * 4, strides=[2, 2]).batch_norm(8)
    network.add("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1).add("LRN", size=3)
    network.conv(8, 8, 2, 2, pads=[0, 0, 1, 1]).conv(8, 1, 3, 3, pads=[1] * 4, group=8)
    network.add("AveragePool", kernel_shape=[3, 3], pads=[1] * 4)
    network.add("Pad", network.stored([0, 0, 1, 2, 0, 0, 2, 1]))
    network.add("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    network.add("Concat", network.last, axis=1).add("Mul", network.weight(16, 1, 1))
    network.add("AveragePool", kernel_shape=[2, 2], strides=[2, 2]).expose()
    network.add("ReduceMax", network.stored([3]))
    return network.classify()
