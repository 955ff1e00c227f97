"""Arithmetic, logic and activations."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from samegraph.graph.shapes import TRIGONOMETRIC

from .broadcasting import add, multiply, subtract
from .table import OPERATORS

_SAME_NAME = (
    *("Abs", "Ceil", "Cos", "Equal", "Exp", "Floor", "IsNaN", "Less", "Log", "Pow"),
    *("Sign", "Sin", "Sqrt", "Tanh", "Where"),
)
_OTHER_NAME = {
    "Add": add,
    "And": jnp.logical_and,
    "BitwiseAnd": jnp.bitwise_and,
    "Erf": lax.erf,
    "LessOrEqual": jnp.less_equal,
    "Max": jnp.maximum,
    "Min": jnp.minimum,
    "Mod": jnp.fmod,
    "Mul": multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Sub": subtract,
}
for _op, _function in ({op: getattr(jnp, op.lower()) for op in _SAME_NAME} | _OTHER_NAME).items():
    OPERATORS.register(_op)(_function)

for _op in TRIGONOMETRIC:
    OPERATORS.register(_op)(getattr(lax, _op.lower()))
OPERATORS.register("Round")(lambda x, offset: jnp.round(x + offset))
# As a method, so that NumPy casts a frozen weight once.
OPERATORS.register("Cast")(lambda x, dtype: x.astype(jnp.dtype(dtype)))
OPERATORS.register("Div")(lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)))  # rounds to zero
OPERATORS.register("Elu")(lambda x, alpha: jax.nn.elu(x, jnp.asarray(alpha, x.dtype)))


@OPERATORS.register("Gelu", when=lambda x, approximate: approximate == "tanh")
def gelu(x: Array, *, approximate: str) -> Array:
    """The exact one is decomposed: JAX's goes through erfc, which is slower than erf."""
    return jax.nn.gelu(x, approximate=True)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _clipped(low: float, high: float, x: Array) -> Array:
    x = jnp.maximum(x, low)
    return x if high == math.inf else jnp.minimum(x, high)


def _clipped_gradient(low: float, high: float, y: Array, dy: Array) -> tuple[Array]:
    """Compute the gradient from the result, which the next layer keeps anyway."""
    is_inside = y > low if high == math.inf else (y > low) & (y < high)
    return (lax.select(is_inside, dy, jnp.zeros_like(dy)),)


_clipped.defvjp(lambda low, high, x: (_clipped(low, high, x),) * 2, _clipped_gradient)
OPERATORS.register("Clip")(lambda x, low, high: _clipped(low, high, x))
OPERATORS.register("Relu")(lambda x: _clipped(0, math.inf, x))
