"""Fourier transforms and their windows.

The last axis of a signal has one entry if the signal is real, and two if it is complex.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from samegraph.errors import BadModel, Unsupported
from samegraph.graph.builder import Tensor, concat
from samegraph.graph.decompositions.fourier import as_matrix_product
from samegraph.onnx_io.stored import plain_dtype

from .table import reads


@reads("DFT")
def fourier_transform(
    x: Tensor,
    given_length: Tensor | None = None,
    given_axis: Tensor | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    if given_axis is not None:
        axis = given_axis.static().item()
    axis = x.axis((-2 if opset >= 20 else 1) if axis is None else axis)
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = given_length.static().item() if given_length else length
    moved = x.move_axis(axis, -2)
    signals = moved.reshape(-1, *moved.shape[-2:])
    if inverse:
        x.builder.spend(length * signals.shape[1])
        transform = np.fft.irfft if onesided else np.fft.ifft
        y = as_matrix_product(signals, partial(transform, n=length))
    else:
        y = _spectrum(signals.pad((0, 0), (length - signals.shape[1], 0)), onesided)
    return y.reshape(*moved.shape[:-2], *y.shape[1:]).move_axis(-2, axis)


def _spectrum(signals: Tensor, onesided: int) -> Tensor:
    """Transform signals that have the axes (batch, length, parts)."""
    length = signals.shape[1]
    if signals.shape[2] == 2:
        whole = as_matrix_product(signals, np.fft.fft)
        return whole.part(1, 0, length // 2 + 1) if onesided else whole
    half = signals.apply("RFFT")
    if onesided:
        return half
    # The upper half of a real signal's spectrum is the conjugate of the lower, reversed.
    upper = half.part(1, 1, (length + 1) // 2).flip(1) * np.array([1, -1])
    return concat([half, upper], 1)


@reads("STFT")
def short_time_transform(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x.unsqueeze(2) if x.rank == 2 else x
    batch, total, parts = x.shape
    length = window.size if window else total
    length = frame_length.static().item() if frame_length else length
    if length > total:
        raise BadModel(f"its frames of {length} are longer than the signal of {total}")
    starts = np.arange(0, total - length + 1, step.static().item())
    x.builder.spend(starts.size * length)
    frames = x.take(starts[:, None] + np.arange(length), 1)
    if window:
        frames = frames * window.unsqueeze(1)
    spectra = _spectrum(frames.reshape(-1, length, parts), onesided)
    return spectra.reshape(batch, starts.size, *spectra.shape[1:])


def _cosine_window(size: Tensor, terms: Sequence[float], periodic: int, element: int) -> Tensor:
    """A sum of cosines, whose n-th term makes n periods over the window."""
    if (dtype := plain_dtype(element)) is None:
        raise Unsupported(f"the element type {element} is not supported")
    count = size.static().item()
    angles = size.builder.arange(count).static() * math.tau / (count if periodic else count - 1)
    values = sum(weight * np.cos(n * angles) for n, weight in enumerate(terms))
    return size.builder.constant(values, dtype.name)


@reads("HannWindow")
def hann_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@reads("BlackmanWindow")
def blackman_window(size: Tensor, *, periodic: int = 1, output_datatype: int = 1) -> Tensor:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@reads("HammingWindow")
def hamming_window(
    size: Tensor,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
    opset: int,
) -> Tensor:
    terms = (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)
    return _cosine_window(size, terms, periodic, output_datatype)
