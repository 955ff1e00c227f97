"""The networks in Keras on TensorFlow, each step a `tf.function` without XLA."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from samegraph.config.optimizers import TIMING_LEARNING_RATE
from samegraph.config.settings import Target
from samegraph.graph.model import Array

from . import Control
from .keras_networks import control_of, network_for


def build(model: str, batch: Sequence[Array], training: bool, target: Target) -> Control:
    x, *labels = map(tf.constant, batch)
    x = tf.transpose(x, (0, 2, 3, 1)) if x.ndim == 4 else x
    network = network_for(model, tuple(x.shape), target.seed)
    step = tf.function(_trainer(network) if training else network)
    return control_of(network, lambda: step(x, *labels))


def _trainer(network: keras.Model) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    weights, optimizer = network.trainable_weights, keras.optimizers.SGD(TIMING_LEARNING_RATE)
    optimizer.build(weights)

    def train(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            y = network(x, training=True)
            if labels.dtype.is_floating:
                loss = keras.losses.MeanSquaredError()(labels, y)
            else:
                entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
                loss = entropy(labels, tf.reshape(y, (-1, y.shape[-1])))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return train
