"""The networks in Keras's layers, on whichever framework is underneath."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from . import Control
from .stages import INCEPTION_STAGES


def _googlenet(x: Any) -> Any:
    def conv(x: Any, filters: int, size: int = 1, stride: int = 1) -> Any:
        return layers.Conv2D(filters, size, stride, "same", activation="relu")(x)

    x = conv(conv(layers.MaxPool2D(3, 2, "same")(conv(x, 64, 7, 2)), 64), 192, 3)
    for stage in INCEPTION_STAGES:
        x = layers.MaxPool2D(3, 2, "same")(x)
        for wide1, reduce3, wide3, reduce5, wide5, projection in stage:
            branches = [
                conv(x, wide1),
                conv(conv(x, reduce3), wide3, 3),
                conv(conv(x, reduce5), wide5, 5),
                conv(layers.MaxPool2D(3, 1, "same")(x), projection),
            ]
            x = layers.Concatenate()(branches)
    return layers.Dense(1000)(layers.GlobalAveragePooling2D()(x))


def _resnet50(x: Any) -> Any:
    """That of keras.applications has biases and strides in its 1x1 layers, so it does less work."""

    def conv(x: Any, filters: int, size: int = 1, stride: int = 1) -> Any:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    x = layers.MaxPool2D(3, 2, "same")(layers.ReLU()(conv(x, 64, 7, 2)))
    for width, blocks in {64: 3, 128: 4, 256: 6, 512: 3}.items():
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else conv(x, 4 * width, 1, stride)
            x = layers.ReLU()(conv(layers.ReLU()(conv(x, width)), width, 3, stride))
            x = layers.ReLU()(layers.Add()([conv(x, 4 * width), shortcut]))
    return layers.Dense(1000)(layers.GlobalAveragePooling2D()(x))


def _mobilenet_v2(x: Any) -> Any:
    trunk = keras.applications.MobileNetV2(
        input_tensor=x, include_top=False, weights=None, pooling="avg"
    )
    return layers.Dense(1000)(layers.Dropout(0.2)(trunk.output))


def _rnn_small(x: Any) -> Any:
    for _ in range(2):
        x = layers.LSTM(256, return_sequences=True)(x)
    return layers.Dense(32)(x)


def _transformer(x: Any) -> Any:
    for _ in range(4):
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(4, 64)(x, x))
        fed = layers.Dense(256)(layers.Dense(1024, activation="gelu")(x))
        x = layers.LayerNormalization(epsilon=1e-5)(x + fed)
    return layers.Dense(10)(layers.GlobalAveragePooling1D()(x))


_NETWORKS: dict[str, Callable[[Any], Any]] = {
    network.__name__[1:]: network
    for network in (_googlenet, _resnet50, _mobilenet_v2, _rnn_small, _transformer)
}


def network_for(model: str, batch_shape: tuple[int, ...], seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    given = keras.Input(batch_shape=batch_shape)
    network = keras.Model(given, _NETWORKS[model](given))
    _initialise_filters(network, seed)
    return network


def control_of(network: keras.Model, step: Callable[[], Any]) -> Control:
    """`step` returns its result."""
    latest: list[Any] = []

    def run() -> None:
        latest[:] = [step()]

    lstms = [layer for layer in network.layers if isinstance(layer, layers.LSTM)]
    return Control(
        step=run,
        is_finite=lambda: bool(np.isfinite(latest[0]).all()),
        parameters=sum(math.prod(weight.shape) for weight in network.trainable_weights),
        flops=2 * sum(map(_multiply_adds, network.layers)),
        absent_parameters=sum(4 * layer.units for layer in lstms),
    )


def _initialise_filters(network: keras.Model, seed: int) -> None:
    """As He does. From Keras's default, activations fade towards denormals, which are slow."""
    random = np.random.default_rng(seed)
    for layer in network.layers:
        if isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D):
            shape = tuple(layer.kernel.shape)
            fan_in = math.prod(shape) // layer.output.shape[-1]
            layer.kernel.assign(random.standard_normal(shape, np.float32) * (2 / fan_in) ** 0.5)


def _multiply_adds(layer: layers.Layer) -> int:
    products = layers.Conv2D, layers.DepthwiseConv2D, layers.Dense, layers.LSTM
    if not isinstance(layer, (*products, layers.MultiHeadAttention)):
        return 0
    kernels = sum(math.prod(weight.shape) for weight in layer.weights if "kernel" in weight.name)
    places = math.prod(layer.output.shape[:-1])
    if isinstance(layer, layers.MultiHeadAttention):
        kernels += layer.output.shape[1] * layer.num_heads * (layer.key_dim + layer.value_dim)
    return int(places * kernels)
