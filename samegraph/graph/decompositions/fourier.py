"""Fourier transforms as matrix products.

A signal has the axes (batch, length, parts). It has one part if it is real, and two if complex.
"""

from collections.abc import Callable

import numpy as np

from samegraph.graph.builder import Tensor
from samegraph.graph.model import Array

from .table import decomposes


def as_matrix_product(x: Tensor, transform: Callable[[Array], Array]) -> Tensor:
    """Apply a linear transform, given as a NumPy function of rows of real or complex numbers."""
    batch, length, parts = x.shape
    x.builder.spend((length * parts) ** 2)
    # The matrix holds the transform of each unit vector.
    units = np.eye(length * parts).reshape(-1, length, parts)
    results = transform(units[..., 0] if parts == 1 else units @ [1, 1j])
    is_complex = np.iscomplexobj(results)
    matrix = np.stack([results.real, results.imag], 2) if is_complex else results[..., None]
    product = x.reshape(batch, -1).apply("MatMul", matrix.reshape(len(matrix), -1))
    return product.reshape(batch, *matrix.shape[1:])


@decomposes("RFFT")
def real_fft(x: Tensor) -> Tensor:
    return as_matrix_product(x, np.fft.rfft)
