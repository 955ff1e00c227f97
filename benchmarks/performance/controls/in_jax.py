"""The networks in Flax, channels-last, each step one jitted function that reuses its buffers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.extend.core import jaxprs_in_params

from samegraph.config.optimizers import TIMING_LEARNING_RATE
from samegraph.config.settings import Target
from samegraph.graph.model import Array

from . import Control
from .stages import INCEPTION_STAGES, MOBILENET_STAGES


def _googlenet(x: Any, training: bool) -> Any:
    def conv(x: Any, filters: int, size: int = 1, stride: int = 1) -> Any:
        return nn.relu(nn.Conv(filters, (size, size), stride)(x))

    x = conv(conv(_pool(conv(x, 64, 7, 2), 2), 64), 192, 3)
    for stage in INCEPTION_STAGES:
        x = _pool(x, 2)
        for wide1, reduce3, wide3, reduce5, wide5, projection in stage:
            branches = [
                conv(x, wide1),
                conv(conv(x, reduce3), wide3, 3),
                conv(conv(x, reduce5), wide5, 5),
                conv(_pool(x, 1), projection),
            ]
            x = jnp.concatenate(branches, -1)
    return nn.Dense(1000)(x.mean((1, 2)))


def _pool(x: Any, stride: int) -> Any:
    return nn.max_pool(x, (3, 3), (stride, stride), "SAME")


def _conv_with_norm(training: bool) -> Callable[..., Any]:
    def conv(x: Any, filters: int, size: int = 1, stride: int = 1, groups: int = 1) -> Any:
        x = nn.Conv(filters, (size, size), stride, feature_group_count=groups, use_bias=False)(x)
        return nn.BatchNorm(not training, momentum=0.9, epsilon=1e-5)(x)

    return conv


def _resnet50(x: Any, training: bool) -> Any:
    conv = _conv_with_norm(training)
    x = _pool(nn.relu(conv(x, 64, 7, 2)), 2)
    for width, blocks in {64: 3, 128: 4, 256: 6, 512: 3}.items():
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else conv(x, 4 * width, 1, stride)
            x = nn.relu(conv(nn.relu(conv(x, width)), width, 3, stride))
            x = nn.relu(conv(x, 4 * width) + shortcut)
    return nn.Dense(1000)(x.mean((1, 2)))


def _mobilenet_v2(x: Any, training: bool) -> Any:
    conv = _conv_with_norm(training)
    x = conv(nn.relu6(conv(nn.relu6(conv(x, 32, 3, 2)), 32, 3, groups=32)), 16)
    for filters, blocks, stride in MOBILENET_STAGES:
        for block in range(blocks):
            wide = 6 * x.shape[-1]
            y = nn.relu6(conv(nn.relu6(conv(x, wide)), wide, 3, 1 if block else stride, wide))
            x = x + conv(y, filters) if block else conv(y, filters)
    x = nn.relu6(conv(x, 1280)).mean((1, 2))
    return nn.Dense(1000)(nn.Dropout(0.2, deterministic=not training)(x))


def _rnn_small(x: Any, training: bool) -> Any:
    for _ in range(2):
        x = nn.RNN(nn.OptimizedLSTMCell(256))(x)
    return nn.Dense(32)(x)


def _transformer(x: Any, training: bool) -> Any:
    for _ in range(4):
        x = nn.LayerNorm(1e-5)(x + nn.MultiHeadAttention(4)(x))
        fed = nn.gelu(nn.Dense(1024)(x), approximate=False)
        x = nn.LayerNorm(1e-5)(x + nn.Dense(256)(fed))
    return nn.Dense(10)(x.mean(1))


_NETWORKS: dict[str, Callable[[Any, bool], Any]] = {
    network.__name__[1:]: network
    for network in (_googlenet, _resnet50, _mobilenet_v2, _rnn_small, _transformer)
}


class _Network(nn.Module):
    model: str

    @nn.compact
    def __call__(self, x: Any, training: bool = False) -> Any:
        return _NETWORKS[self.model](x, training)


def build(model: str, batch: Sequence[Array], training: bool, target: Target) -> Control:
    jax.config.update("jax_enable_x64", False)  # as it is for those who do not ask
    images = batch[0].transpose(0, 2, 3, 1) if batch[0].ndim == 4 else batch[0]
    x, *labels = jax.device_put([np.ascontiguousarray(images), *batch[1:]])
    network, key = _Network(model), jax.random.key(target.seed)
    shapes = jax.eval_shape(network.init, key, x)
    variables = _initialised(shapes, target.seed)
    step = jax.jit(_trainer(network), donate_argnums=0) if training else jax.jit(network.apply)
    state, result = (variables, key), None

    def run() -> None:
        nonlocal state, result
        if training:
            state, result = step(state, x, *labels)
        else:
            result = step(variables, x)
        jax.block_until_ready(result)

    cells = [each for name, each in shapes["params"].items() if "LSTMCell" in name]
    return Control(
        step=run,
        is_finite=lambda: bool(np.isfinite(np.asarray(result)).all()),
        parameters=sum(each.size for each in jax.tree.leaves(shapes["params"])),
        flops=2 * _multiply_adds(jax.make_jaxpr(network.apply)(shapes, x).jaxpr),
        absent_parameters=sum(4 * cell["hi"]["bias"].size for cell in cells),
    )


def _trainer(network: _Network) -> Callable[..., Any]:
    optimizer = optax.sgd(TIMING_LEARNING_RATE)

    def train(state: Any, x: Any, labels: Any) -> Any:
        variables, (key, used) = state[0], jax.random.split(state[1])

        def loss_of(parameters: Any) -> Any:
            given = variables | {"params": parameters}
            y, changed = network.apply(given, x, True, mutable="batch_stats", rngs=used)
            if labels.dtype.kind == "f":
                return optax.squared_error(y, labels).mean(), changed
            logits = y.reshape(-1, y.shape[-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

        parameters = variables["params"]
        (loss, changed), gradients = jax.value_and_grad(loss_of, has_aux=True)(parameters)
        updates, _ = optimizer.update(gradients, optimizer.init(parameters))  # it has no memory
        return (changed | {"params": optax.apply_updates(parameters, updates)}, key), loss

    return train


def _initialised(shapes: Any, seed: int) -> Any:
    """By NumPy, since Flax's own initialisers take as long to compile as the step."""
    random = np.random.default_rng(seed)

    def values(path: Any, weight: Any) -> Array:
        if path[-1].key != "kernel":
            return np.full(weight.shape, path[-1].key in ("scale", "var"), np.float32)
        gain = 2 if weight.ndim == 4 else 1  # or activations would fade towards denormals
        deviation = math.sqrt(gain * weight.shape[-1] / weight.size)
        return np.asarray(random.normal(0, deviation, weight.shape), np.float32)

    return jax.device_put(jax.tree.map_with_path(values, shapes))


def _multiply_adds(jaxpr: Any) -> int:
    count = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        if name == "conv_general_dilated":
            count += equation.outvars[0].aval.size * math.prod(equation.invars[1].aval.shape[:-1])
        elif name == "dot_general":
            (summed, _), _ = settings["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            count += equation.outvars[0].aval.size * terms
        else:
            repeats = settings["length"] if name == "scan" else 1
            count += repeats * sum(map(_multiply_adds, jaxprs_in_params(settings)))
    return count
