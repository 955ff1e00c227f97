"""ONNX classifiers of identical blocks, whose time is proportional to their number."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save_stack(path, blocks, channels=64, side=28, batch="batch", names=("image", "logits")):
    """Each block is a 3x3 convolution and a ReLU. The logits are the channels' means."""
    random = np.random.default_rng(0)
    nodes, weights, last = [], [], names[0]
    for n in range(blocks):
        kernel = random.normal(0, (2 / (9 * channels)) ** 0.5, (channels, channels, 3, 3))
        weights.append(numpy_helper.from_array(kernel.astype(np.float32), f"w{n}"))
        nodes.append(helper.make_node("Conv", [last, f"w{n}"], [f"c{n}"], f"conv{n}", pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{n}"], [last := f"r{n}"], f"relu{n}"))
    nodes.append(helper.make_node("GlobalAveragePool", [last], ["means"], "pool"))
    nodes.append(helper.make_node("Flatten", ["means"], [names[1]], "flatten"))
    shapes = [batch, channels, side, side], [batch, channels]
    image, logits = map(helper.make_tensor_value_info, names, [TensorProto.FLOAT] * 2, shapes)
    graph = helper.make_graph(nodes, "stack", [image], [logits], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path
