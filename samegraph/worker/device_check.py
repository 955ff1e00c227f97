"""Runs a first kernel on a GPU, since a framework may list a device that it cannot use."""

from dataclasses import replace

import numpy as np

from samegraph.backends.executable import ProgramBuilder
from samegraph.enums import Precision
from samegraph.errors import Unavailable, Unsupported, summary
from samegraph.graph.model import Array, Graph, Node, TensorType
from samegraph.parity.distance import relative_error
from samegraph.parity.observation import outputs_of
from samegraph.worker.out_of_memory import is_out_of_memory

_WINDOW = {"kernel": (3, 3), "strides": (1, 1), "pads": (0,) * 4, "dilations": (1, 1)}
_SHAPES = {"x": (2, 8, 6, 6), "filters": (8, 8, 3, 3), "dense": (4, 128), "y": (2, 4)}
_INNER_SHAPES = {"a": (2, 8, 4, 4), "b": (2, 8, 4, 4), "c": (2, 128)}
# The bound is loose, since TF32 may be on. The parity gate checks precision later.
_LARGEST_ERROR = 1e-2


def check_device(builder: ProgramBuilder) -> bool:
    """Raise `Unavailable` unless a convolution, a ReLU and a matrix product come out right.

    Returns False if the backend lacks these operators, as a third-party backend may.
    """
    random = np.random.default_rng(0)
    shapes = (_SHAPES[name] for name in ("x", "filters", "dense"))
    x, filters, dense = (random.standard_normal(shape, np.float32) for shape in shapes)
    precision = Precision.FP64 if builder.target.precision == Precision.FP64 else Precision.FP32
    target = replace(builder.target, precision=precision, data_format="auto")
    try:
        executable = replace(builder.for_lone_nodes(), target=target).build(_graph(filters, dense))
        result = outputs_of(executable, {"x": x})["y"]
    except Unsupported:
        return False
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Unavailable(f"a first kernel fails on {target.device} ({summary(error)})") from error
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    features = np.einsum("nchwij,ocij->nohw", windows, filters).clip(min=0)
    if not relative_error(result, features.reshape(2, -1) @ dense.T) < _LARGEST_ERROR:
        raise Unavailable(f"a first kernel gives wrong values on {target.device}")
    return True


def _graph(filters: Array, dense: Array) -> Graph:
    return Graph(
        nodes=(
            Node("conv", "Conv", ("x", "filters"), "a", _WINDOW | {"groups": 1, "filters": 8}),
            Node("relu", "Relu", ("a",), "b", {}),
            Node("flatten", "Reshape", ("b",), "c", {"shape": (2, 128)}),
            Node("product", "Gemm", ("c", "dense"), "y", {"transpose_b": True}),
        ),
        types={name: TensorType(shape) for name, shape in (_SHAPES | _INNER_SHAPES).items()},
        inputs=("x",),
        outputs=("y",),
        weights={"filters": filters, "dense": dense},
        parameters=("filters", "dense"),
    )
