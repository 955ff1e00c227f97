"""Finds out what precision a backend really multiplies in, from the error that it makes."""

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

_SIDE = 64
# Use larger matrices on a GPU. For small ones, an autotuner may not choose the tensor cores.
_SIDE_ON_A_GPU = 512
_WINDOW = {"kernel": (1, 1), "strides": (1, 1), "pads": (0,) * 4, "dilations": (1, 1)}
# By operator: its name in messages, the spatial shape of its input, and its attributes.
_PROBES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Gemm": ("matrix products", (), {"transpose_b": True}),
    "Conv": ("convolutions", (8, 8), _WINDOW | {"groups": 1, "filters": _SIDE}),
}
# How far the measured bits may be above and below the precision's own. The precisions are at least
# three bits apart, and rounding only the operands measures about half a bit high.
_MOST_EXTRA_BITS, _MOST_LOST_BITS = 2.5, 1.5
# This is below float64's 53 bits, to allow for the rounding of the sum itself.
_LEAST_FLOAT64_BITS = 44


def check_arithmetic(builder: ProgramBuilder, graph: Graph) -> None:
    """Raise `Unsupported` if the backend multiplies in another precision than was asked for.

    fp32 needs no probe, since the parity gate itself would fail.
    """
    precision = builder.target.precision
    if precision == Precision.FP32:
        return
    # cuDNN is allowed to use TF32 but need not, so convolutions are not probed in TF32.
    has_convolutions = graph.nodes_of("Conv") and precision != Precision.TF32
    ops = ["Gemm", "Conv"] if has_convolutions else ["Gemm"]
    wanted = BITS[precision]
    for op in ops:
        bits = _measured_bits(builder, op, graph.training)
        if is_narrow(precision):
            is_right = wanted - _MOST_LOST_BITS <= bits <= wanted + _MOST_EXTRA_BITS
        else:
            is_right = bits >= _LEAST_FLOAT64_BITS
        if not is_right:
            raise Unsupported(
                f"asked for {precision}, which has {wanted} bits, it computes {_PROBES[op][0]}"
                f" to about {bits:.0f} on this device"
            )


def _measured_bits(builder: ProgramBuilder, op: str, training: bool) -> float:
    """Run one product on the backend, and return how many bits of its result are correct."""
    _, image, attributes = _PROBES[op]
    random = np.random.default_rng(0)
    side = _SIDE if builder.target.device == "cpu" or op == "Conv" else _SIDE_ON_A_GPU
    x: Array = random.standard_normal((side, side, *image), np.float32)
    w: Array = random.standard_normal((side, side, *(1 for _ in image)), np.float32)
    probe = Graph(
        nodes=(Node("probe", op, ("x", "w"), "y", attributes),),
        types={"x": TensorType(x.shape), "w": TensorType(w.shape), "y": TensorType(x.shape)},
        inputs=("x",),
        outputs=("y",),
        weights={"w": w},
        parameters=("w",),
    )
    executable = builder.build(with_cotangents(probe) if training else probe)
    product = outputs_of(executable, {"x": x, cotangent_name("y"): x})["y"]
    exact = np.einsum("ni...,oi->no...", x.astype(float), w.reshape(side, side).astype(float))
    return -math.log2(min(max(relative_error(product, exact), 2.0**-64), 1))
