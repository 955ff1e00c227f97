"""Keras's backends, and the tested pins that install it."""

from dataclasses import replace

from samegraph.environments.recipes import Framework

from ..common.definitions import for_both_modes
from ..jax.backends import JAX
from ..pytorch.backends import PYTORCH
from ..tensorflow.backends import TENSORFLOW


def _under_keras(framework: Framework, name: str) -> Framework:
    """Keras on a framework, whose environments it shares. `name` is its `KERAS_BACKEND`."""
    return replace(
        framework,
        name=f"keras-{name}",
        modules=(*framework.modules, "keras"),
        variables=framework.variables | {"KERAS_BACKEND": name},
        sibling=framework.name,
    )


KERAS_TENSORFLOW = _under_keras(TENSORFLOW, "tensorflow")
KERAS_JAX = _under_keras(JAX, "jax")
KERAS_TORCH = _under_keras(PYTORCH, "torch")
BACKENDS = {
    "keras+tensorflow": for_both_modes(KERAS_TENSORFLOW, "keras", "keras.runner"),
    "keras+jax": for_both_modes(KERAS_JAX, "keras", "keras.runner"),
    "keras+torch": for_both_modes(KERAS_TORCH, "keras", "keras.runner"),
}
