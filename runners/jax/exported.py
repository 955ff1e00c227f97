"""Loads a model that was exported as JAX source."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samegraph.exporting.contracts import LoadedModel, Signature
from samegraph.graph.model import Array, Arrays

from ..common.exported_source import import_model


def load(folder: Path, signature: Signature) -> LoadedModel:
    return _Loaded(folder)


def _with_users_types(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run a method with 64 bits only if `model.py` enables them. A worker always has them on."""

    @wraps(method)
    def wrapped(self: "_Loaded", *arguments: Any) -> Any:
        with jax.enable_x64(self.needs_x64):
            return method(self, *arguments)

    return wrapped


class _Loaded(LoadedModel):
    def __init__(self, folder: Path) -> None:
        jax.config.update("jax_enable_x64", False)
        self._module = import_model(folder)
        self.needs_x64 = jax.config.jax_enable_x64
        self._params, self._state = self._module.load()
        jax.config.update("jax_enable_x64", True)
        self._rates = self._module.DROPOUT_RATES

    def weights(self) -> Arrays:
        return {name: np.array(x) for name, x in (self._params | self._state).items()}

    def assign(self, weights: Arrays) -> None:
        for name, array in weights.items():
            (self._params if name in self._params else self._state)[name] = jnp.asarray(array)

    @_with_users_types
    def infer(self, inputs: list[Array]) -> list[Array]:
        outputs, _ = jax.jit(self._module.apply)(self._params, self._state, *inputs)
        return list(map(np.array, jax.tree.leaves(outputs)))

    def switch_dropout_off(self) -> list[float]:
        self._rates = (0.0,) * len(self._rates)
        return list(self._module.DROPOUT_RATES)

    @_with_users_types
    def forward(self, inputs: list[Array]) -> list[Array]:
        @jax.jit
        def run(params: Any, state: Any, inputs: Any) -> Any:
            settings = {"training": True, "key": jax.random.key(0), "dropout_rates": self._rates}
            outputs, state = self._module.apply(params, state, *inputs, **settings)
            return jax.tree.leaves(outputs), state

        self._outputs, self._pull_back, self._state = jax.vjp(
            lambda params: run(params, self._state, inputs), self._params, has_aux=True
        )
        return list(map(np.array, self._outputs))

    @_with_users_types
    def backward(self, output_gradients: dict[int, Array]) -> Arrays:
        given = [output_gradients.get(index, _zeros(x)) for index, x in enumerate(self._outputs)]
        (gradients,) = self._pull_back(given)
        return {name: np.array(gradient) for name, gradient in gradients.items()}


def _zeros(output: jax.Array) -> Array:
    """An output's zero gradient. That of integers and booleans has a dtype of its own."""
    return np.zeros(output.shape, output.dtype if output.dtype.kind == "f" else jax.dtypes.float0)
