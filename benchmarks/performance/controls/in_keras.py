"""The networks in Keras on any framework, stepped by the functions behind `predict` and `fit`."""

from collections.abc import Sequence

import keras
import numpy as np

from samegraph.config.optimizers import TIMING_LEARNING_RATE
from samegraph.config.settings import Target
from samegraph.graph.model import Array

from . import Control
from .keras_networks import control_of, network_for


def build(model: str, batch: Sequence[Array], training: bool, target: Target) -> Control:
    x, *labels = batch
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if x.ndim == 4 else x
    network = network_for(model, x.shape, target.seed)
    if not training:
        return control_of(network, lambda: network.predict_on_batch(x))
    (y,) = labels
    if y.dtype.kind == "f":
        loss = keras.losses.MeanSquaredError()
    else:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        y = y.reshape(network.output.shape[:-1])
    network.compile(keras.optimizers.SGD(TIMING_LEARNING_RATE), loss)
    return control_of(network, lambda: network.train_on_batch(x, y))
