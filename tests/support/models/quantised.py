"""Small float models, and their quantised and half-precision copies."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.models.networks import Network, normal, parsed


def convolutional():
    """Three convolutions with a residual, a pool, and a dense layer."""
    network = Network(3, 12, 12).conv(8, 3, 3, 3, pads=[1] * 4, name="first").add("Relu")
    shortcut = network.last
    network.conv(8, 8, 3, 3, pads=[1] * 4, name="second").add("Add", shortcut, name="sum")
    network.add("Relu").add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    return network.conv(16, 8, 3, 3, name="third").add("Relu").classify()


def save_encoder(path):
    """An embedding, attention with a mask, a norm and two dense layers."""
    text = """encoder (int64[batch, 8] input_ids, int64[batch, 8] attention_mask)
        => (float[batch, 8, 32] hidden)
        <float one = {1}, float far = {-10000}, int64[1] axis = {1}> {
        x = Gather(table, input_ids)
        query = MatMul(x, wq)
        key = MatMul(x, wk)
        keys = Transpose<perm = [0, 2, 1]>(key)
        scores = MatMul(query, keys)
        mask = Cast<to = 1>(attention_mask)
        padding = Sub(one, mask)
        row = Unsqueeze(padding, axis)
        penalty = Mul(row, far)
        masked = Add(scores, penalty)
        attention = Softmax(masked)
        mixed = MatMul(attention, x)
        normal = LayerNormalization(mixed, gain)
        up = MatMul(normal, w1)
        active = Relu(up)
        hidden = MatMul(active, w2)
    }"""
    weights = {name: normal(32, 32, seed=n) / 8 for n, name in enumerate(("wq", "wk", "w1", "w2"))}
    return parsed(path, text, table=normal(50, 32), gain=1 + normal(32) / 9, **weights)


def save_copies(lab, folder):
    """Save both models and their copies, and return the paths by name."""
    paths = {"cnn": convolutional().save(folder / "cnn.onnx")}
    paths["encoder"] = save_encoder(folder / "encoder.onnx")
    np.savez(samples := folder / "samples.npz", input=normal(16, 3, 12, 12))
    for name, kinds in (("cnn", "qdq qoperator dynamic fp16"), ("encoder", "dynamic int4 fp16")):
        for kind in kinds.split():
            path = paths[f"{name}-{kind}"] = folder / f"{name}-{kind}.onnx"
            lab.quantiser().convert(str(paths[name]), str(path), kind, str(samples))
    return paths


def stored_values(model, name):
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    return numpy_helper.to_array(tensor)


def replace_stored(model, name, values):
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    tensor.CopyFrom(
        numpy_helper.from_array(np.asarray(values, stored_values(model, name).dtype), name)
    )


def with_ruined_scale(source, path, layer, factor, of_weights):
    """Save a QDQ file with one scale of a layer multiplied: its weights' or its output's."""
    model = onnx.load(source)
    (node,) = (each for each in model.graph.node if each.name == layer)
    if of_weights:
        holder = next(each for each in model.graph.node if node.input[1] in each.output)
    else:
        holder = next(each for each in model.graph.node if node.output[0] in each.input)
    replace_stored(model, holder.input[1], stored_values(model, holder.input[1]) * factor)
    onnx.save(model, path)
    return path
