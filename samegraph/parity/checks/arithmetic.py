"""Finds out what precision a backend really multiplies in, from the error that it makes.

"Bits" here are significand bits: 8 for bf16, 11 for fp16 and tf32, and 24 for fp32.
"""

import math
from typing import Any

import numpy as np

from samegraph.backends.executable import ProgramBuilder
from samegraph.config.precisions import BITS, is_narrow
from samegraph.enums import Precision
from samegraph.errors import Unsupported
from samegraph.graph.model import Array, Graph, Node, TensorType
from samegraph.parity.distance import relative_error
from samegraph.parity.isolation import cotangent_name, with_cotangents
from samegraph.parity.observation import outputs_of

_MATRIX_SIZE = 64
# Use larger matrices on a GPU. For small ones, an autotuner may not choose the tensor cores.
_MATRIX_SIZE_ON_A_GPU = 512
_CONV_1X1 = {"kernel": (1, 1), "strides": (1, 1), "pads": (0,) * 4, "dilations": (1, 1)}
# A probe is a graph of one product, whose exact result is known.
# By operator: its name in messages, the spatial shape of its input, and its attributes.
_PROBES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Gemm": ("matrix products", (), {"transpose_b": True}),
    "Conv": ("convolutions", (8, 8), _CONV_1X1 | {"groups": 1, "filters": _MATRIX_SIZE}),
}
# How far the measured bits may be above and below the precision's own. The precisions are at least
# three bits apart. A backend that rounds its inputs but accumulates in fp32 scores about half a bit
# more than the format has.
_MAX_EXTRA_BITS, _MAX_LOST_BITS = 2.5, 1.5
# This is below float64's 53 bits, to allow for the rounding of the sum itself.
_MIN_FLOAT64_BITS = 44


def check_arithmetic(builder: ProgramBuilder, graph: Graph) -> None:
    """Raise `Unsupported` if the backend multiplies in another precision than was asked for.

    fp32 needs no probe: a backend that used a lower precision would fail the parity gate itself.
    """
    precision = builder.target.precision
    if precision == Precision.FP32:
        return
    # cuDNN is allowed to use TF32 but need not, so convolutions are not probed in TF32.
    probes_convolutions = graph.nodes_of("Conv") and precision != Precision.TF32
    ops = ["Gemm", "Conv"] if probes_convolutions else ["Gemm"]
    wanted = BITS[precision]
    for op in ops:
        bits = _measured_bits(builder, op, graph.training)
        if is_narrow(precision):  # lower than fp32
            is_right = wanted - _MAX_LOST_BITS <= bits <= wanted + _MAX_EXTRA_BITS
        else:
            is_right = bits >= _MIN_FLOAT64_BITS
        if not is_right:
            raise Unsupported(
                f"{precision} has {wanted} significand bits, but this backend's {_PROBES[op][0]}"
                f" are accurate to about {bits:.0f} bits on this device"
            )


def _measured_bits(builder: ProgramBuilder, op: str, training: bool) -> float:
    """Run one product on the backend, and return how many bits of its result are correct."""
    _, spatial, attributes = _PROBES[op]
    random = np.random.default_rng(0)
    size = _MATRIX_SIZE if builder.target.device == "cpu" or op == "Conv" else _MATRIX_SIZE_ON_A_GPU
    x: Array = random.standard_normal((size, size, *spatial), np.float32)
    w: Array = random.standard_normal((size, size, *(1 for _ in spatial)), np.float32)
    probe = Graph(
        nodes=(Node("probe", op, ("x", "w"), "y", attributes),),
        types={"x": TensorType(x.shape), "w": TensorType(w.shape), "y": TensorType(x.shape)},
        inputs=("x",),
        outputs=("y",),
        weights={"w": w},
        parameters=("w",),
    )
    # A training program needs a gradient for its output. Any array of that shape will do, so use x.
    executable = builder.build(with_cotangents(probe) if training else probe)
    product = outputs_of(executable, {"x": x, cotangent_name("y"): x})["y"]
    exact = np.einsum("ni...,oi->no...", x.astype(float), w.reshape(size, size).astype(float))
    return -math.log2(min(max(relative_error(product, exact), 2.0**-64), 1))
