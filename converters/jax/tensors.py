"""Changes of shape, indexing and reductions."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samegraph.graph.padding import Ints, halves

from .broadcasting import expand
from .table import OPERATORS

# As methods, so that NumPy rearranges a frozen weight once.
OPERATORS.register("Reshape")(lambda x, shape: x.reshape(shape))
OPERATORS.register("Transpose")(lambda x, perm: x.transpose(perm))
OPERATORS.register("Expand")(expand)
OPERATORS.register("Concat")(lambda *parts, axis: jnp.concatenate(parts, axis))
OPERATORS.register("Slice")(lambda x, starts, ends, steps: lax.slice(x, starts, ends, steps))
OPERATORS.register("Gather")(lambda x, indices, axis: jnp.take(x, indices, axis, mode="wrap"))
OPERATORS.register("ArgMax")(lambda x, axis: jnp.argmax(x, axis, keepdims=True))
OPERATORS.register("CumSum")(lambda x, axis: lax.cumsum(x, axis))


OPERATORS.register("TopK")(lambda x, k: lax.top_k(x, k)[1].astype(jnp.int64))


@OPERATORS.register("Scatter")
def scatter(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    rows = jnp.asarray(x).at[indices]
    if reduction == "none":  # ONNX forbids repeated indices here
        return rows.set(updates, unique_indices=True)
    combine = {"add": rows.add, "mul": rows.multiply, "max": rows.max, "min": rows.min}
    return combine[reduction](updates)


@OPERATORS.register("RFFT")
def real_fft(x: Array) -> Array:
    spectrum = jnp.fft.rfft(x[:, :, 0])
    return jnp.stack([spectrum.real, spectrum.imag], 2)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wrap a reduction to keep its input's dtype, since JAX would widen a sum of int32."""
    return lambda x, axes, keepdims: function(x, axes, keepdims=keepdims).astype(x.dtype)


for _kind in ("Sum", "Mean", "Max", "Min", "Prod"):
    OPERATORS.register(f"Reduce{_kind}")(_reduction(getattr(jnp, _kind.lower())))


@OPERATORS.register("Pad")
def pad(x: Array, *, pads: Ints, mode: str, value: float) -> Array:
    filling = {"constant_values": np.array(value, x.dtype)} if mode == "constant" else {}
    return jnp.pad(x, list(zip(*halves(pads), strict=True)), mode, **filling)
