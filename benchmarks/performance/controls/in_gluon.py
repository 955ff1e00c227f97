"""The networks in Gluon: hybridized with static memory, and fused for oneDNN in inference.

Its model zoo has other networks under these names. That ResNet-50 strides in the first convolution
of a block, and that MobileNetV2 expands in its first block too and has no last bias.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import HybridConcurrent
from mxnet.gluon.model_zoo.vision.mobilenet import RELU6

from samegraph.config.optimizers import TIMING_LEARNING_RATE
from samegraph.config.settings import Target
from samegraph.graph.model import Array

from . import Control
from .stages import INCEPTION_STAGES, MOBILENET_STAGES

# Channels, blocks and the first block's stride.
_RESNET_STAGES = ((256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2))
_WIDTH, _HEADS, _HIDDEN, _LAYERS, _CLASSES = 256, 4, 1024, 4, 10


def _stack(*layers: gluon.HybridBlock) -> nn.HybridSequential:
    stack = nn.HybridSequential()
    stack.add(*layers)
    return stack


def _conv_relu(filters: int, kernel: int, stride: int = 1) -> nn.Conv2D:
    return nn.Conv2D(filters, kernel, stride, kernel // 2, activation="relu")


def _conv_norm(filters: int, kernel: int, stride: int = 1, groups: int = 1) -> gluon.HybridBlock:
    conv = nn.Conv2D(filters, kernel, stride, kernel // 2, groups=groups, use_bias=False)
    return _stack(conv, nn.BatchNorm())


class _Residual(gluon.HybridBlock):
    def __init__(self, body: gluon.HybridBlock, shortcut: gluon.HybridBlock | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


def _googlenet() -> gluon.HybridBlock:
    net = _stack(_conv_relu(64, 7, 2), nn.MaxPool2D(3, 2, 1), _conv_relu(64, 1), _conv_relu(192, 3))
    for stage in INCEPTION_STAGES:
        net.add(nn.MaxPool2D(3, 2, 1))
        for wide1, reduce3, wide3, reduce5, wide5, projection in stage:
            inception = HybridConcurrent(axis=1)
            inception.add(
                _conv_relu(wide1, 1),
                _stack(_conv_relu(reduce3, 1), _conv_relu(wide3, 3)),
                _stack(_conv_relu(reduce5, 1), _conv_relu(wide5, 5)),
                _stack(nn.MaxPool2D(3, 1, 1), _conv_relu(projection, 1)),
            )
            net.add(inception)
    net.add(nn.AvgPool2D(7), nn.Dense(1000))
    return net


def _resnet50() -> gluon.HybridBlock:
    net = _stack(_conv_norm(64, 7, 2), nn.Activation("relu"), nn.MaxPool2D(3, 2, 1))
    for channels, blocks, stride in _RESNET_STAGES:
        for block in range(blocks):
            body = _stack(
                *(_conv_norm(channels // 4, 1), nn.Activation("relu")),
                *(_conv_norm(channels // 4, 3, 1 if block else stride), nn.Activation("relu")),
                _conv_norm(channels, 1),
            )
            shortcut = None if block else _conv_norm(channels, 1, stride)
            net.add(_Residual(body, shortcut), nn.Activation("relu"))
    net.add(nn.GlobalAvgPool2D(), nn.Dense(1000))
    return net


def _mobilenet_v2() -> gluon.HybridBlock:
    def separable(width: int, filters: int, stride: int) -> gluon.HybridBlock:
        return _stack(_conv_norm(width, 3, stride, width), RELU6(), _conv_norm(filters, 1))

    net, channels = _stack(_conv_norm(32, 3, 2), RELU6(), separable(32, 16, 1)), 16
    for filters, blocks, stride in MOBILENET_STAGES:
        for block in range(blocks):
            narrowing = separable(6 * channels, filters, 1 if block else stride)
            body = _stack(_conv_norm(6 * channels, 1), RELU6(), narrowing)
            net.add(_Residual(body) if block else body)
            channels = filters
    net.add(_conv_norm(1280, 1), RELU6(), nn.GlobalAvgPool2D(), nn.Dropout(0.2), nn.Dense(1000))
    return net


def _rnn_small() -> gluon.HybridBlock:
    lstm = gluon.rnn.LSTM(256, num_layers=2, layout="NTC", input_size=256)
    return _stack(lstm, nn.Dense(32, flatten=False))


class _SelfAttention(gluon.HybridBlock):
    """On the kernels that MXNet has for it, which take the tokens' axis first."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Dense(3 * _WIDTH, flatten=False)
        self.merge = nn.Dense(_WIDTH, flatten=False)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        projected = self.project(x)
        weights = F.softmax(F.contrib.interleaved_matmul_selfatt_qk(projected, heads=_HEADS))
        mixed = F.contrib.interleaved_matmul_selfatt_valatt(projected, weights, heads=_HEADS)
        return self.merge(mixed)


def _transformer() -> gluon.HybridBlock:
    net = _stack(nn.HybridLambda(lambda F, x: F.transpose(x, (1, 0, 2))))
    for _ in range(_LAYERS):
        widen, narrow = (nn.Dense(units, flatten=False) for units in (_HIDDEN, _WIDTH))
        net.add(_Residual(_SelfAttention()), nn.LayerNorm())
        net.add(_Residual(_stack(widen, nn.GELU(), narrow)), nn.LayerNorm())
    net.add(nn.HybridLambda(lambda F, x: F.mean(x, axis=0)), nn.Dense(_CLASSES))
    return net


_NETWORKS: dict[str, Callable[[], gluon.HybridBlock]] = {
    "googlenet": _googlenet,
    "resnet50": _resnet50,
    "mobilenet_v2": _mobilenet_v2,
    "rnn_small": _rnn_small,
    "transformer": _transformer,
}


def _flops(net: gluon.HybridBlock, shape: tuple[int, ...]) -> int:
    inner = net(mx.sym.var("data")).get_internals()
    shapes = dict(zip(inner.list_outputs(), inner.infer_shape(data=shape)[1], strict=True))
    nodes, products = json.loads(inner.tojson())["nodes"], 0

    def shape_of(node: dict[str, Any]) -> tuple[int, ...]:
        return tuple(shapes[node["name"] + ("" if node["op"] == "null" else "_output")])

    for node in nodes:
        operands = [nodes[index] for index, *_ in node["inputs"]]
        if node["op"] in ("Convolution", "FullyConnected"):
            products += math.prod(shape_of(node)) * math.prod(shape_of(operands[1])[1:])
        elif node["op"].endswith("selfatt_qk"):  # the product with the values is as large
            depth = shape_of(operands[0])[-1] // (3 * int(node["attrs"]["heads"]))
            products += 2 * math.prod(shape_of(node)) * depth
        elif node["op"] == "RNN":
            matrices = net.collect_params(".*2h_weight").values()
            products += math.prod(shape_of(operands[0])[:2]) * sum(x.data().size for x in matrices)
    return 2 * products


def build(model: str, batch: list[Array], training: bool, target: Target) -> Control:
    net = _NETWORKS[model]()
    net.initialize(mx.init.Xavier("gaussian", "in", 2))
    x = mx.nd.array(batch[0])
    net.infer_shape(x)
    trained = [each for each in net.collect_params().values() if each.grad_req != "null"]
    parameters, flops = sum(math.prod(each.shape) for each in trained), _flops(net, x.shape)
    static = {"static_alloc": True, "static_shape": True}
    latest = {}

    if training:
        net.hybridize(**static)
        labels = mx.nd.array(batch[1].reshape(len(x), -1))
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        loss.hybridize(**static)
        settings = {"learning_rate": TIMING_LEARNING_RATE}
        trainer = gluon.Trainer(net.collect_params(), "sgd", settings)

        def step() -> None:
            with autograd.record():
                latest["result"] = loss(net(x), labels)
            latest["result"].backward()
            trainer.step(len(x))
            mx.nd.waitall()

    else:
        net.optimize_for(x, backend="MKLDNN", **static)

        def step() -> None:
            latest["result"] = net(x)
            mx.nd.waitall()

    return Control(
        step, lambda: bool(np.isfinite(latest["result"].asnumpy()).all()), parameters, flops
    )
