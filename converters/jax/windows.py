"""Images in either layout, and sliding windows as sums and maxima of shifted slices.

On the CPU, XLA makes one vectorised loop of such slices. Its own operators for depthwise
convolutions and for the gradients of pools are many times slower.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samegraph.graph.padding import Ints, halves, spans

_MAX_SLICES = 49  # the time to compile grows with them


@dataclass(frozen=True)
class Images:
    is_last: bool
    """Whether the channels are the last axis."""
    on_cpu: bool

    @property
    def channel_axis(self) -> int:
        return -1 if self.is_last else 1

    def space_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank - 1) if self.is_last else range(2, rank))

    def sizes(self, shape: Ints) -> tuple[int, ...]:
        return tuple(shape[axis] for axis in self.space_axes(len(shape)))

    def for_all_axes(self, spatial: Iterable[Any], other: Any) -> tuple[Any, ...]:
        """Extend per-axis spatial values with `other` for the batch and the channels."""
        return (other, *spatial, other) if self.is_last else (other, other, *spatial)

    def by_channel(self, vector: Array, rank: int) -> Array:
        return vector if self.is_last else vector.reshape(-1, *(1,) * (rank - 2))


@dataclass(frozen=True)
class Window:
    images: Images
    kernel: Ints
    strides: Ints
    pads: Ints
    dilations: Ints

    @property
    def widths(self) -> list[tuple[int, int]]:
        return list(zip(*halves(self.pads), strict=True))

    @property
    def is_sliced(self) -> bool:
        return self.images.on_cpu and math.prod(self.kernel) <= _MAX_SLICES

    def slices(self, x: Array, filling: float = 0) -> list[Array]:
        """Return one strided slice for each kernel offset: what all the windows hold there."""
        whole = self.images.for_all_axes
        x = jnp.pad(x, whole(self.widths, (0, 0)), constant_values=np.array(filling, x.dtype))
        reach = np.array(x.shape) - whole(spans(self.kernel, self.dilations), 1) + 1
        corners = (whole(offset, 0) for offset in self._offsets())
        return [lax.slice(x, at, (reach + at).tolist(), whole(self.strides, 1)) for at in corners]

    def put_back(self, slices: list[Array], shape: Ints) -> Array:
        """The transpose of `slices`: their sum, each where it came from in images of this shape."""
        sizes, counts = self.images.sizes(shape), self.images.sizes(slices[0].shape)
        axes = list(zip(sizes, counts, self.strides, halves(self.pads)[0], strict=True))

        def placed(part: Array, offset: Ints) -> Array:
            widths = (
                (at - start, size - 1 - (at - start) - (count - 1) * stride, stride - 1)
                for at, (size, count, stride, start) in zip(offset, axes, strict=True)
            )
            zero = np.zeros((), part.dtype)
            return lax.pad(part, zero, self.images.for_all_axes(widths, (0, 0, 0)))

        return total(map(placed, slices, self._offsets()))

    def _offsets(self) -> Iterable[tuple[int, ...]]:
        ends = spans(self.kernel, self.dilations)
        return itertools.product(*map(range, itertools.repeat(0), ends, self.dilations))


def total(terms: Iterable[Array]) -> Array:
    return reduce(operator.add, terms)


def unfused(function: Callable[..., Any], *operands: Array) -> Any:
    """The function's result, from a kernel of its own.

    XLA would fuse its neighbours in, and compute them again for every slice. On the CPU it drops
    a barrier before it fuses, but not a branch that was behind the barrier.
    """

    def never(*_: Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(traced_once, *operands))

    traced_once = jax.jit(function)
    return lax.cond(lax.optimization_barrier(True), traced_once, never, *operands)


def widened(x: Array) -> Array:
    """Widen half precision to float32, in which sums are accumulated."""
    return x.astype(jnp.promote_types(x.dtype, "float32"))
