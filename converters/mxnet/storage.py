"""How MXNet holds a tensor.

A boolean is a float32 0 or 1. A scalar is flat, and so is a tensor with too many axes for oneDNN.
"""

import math
from typing import Any

import numpy as np
from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.padding import Ints

MAX_STORED_AXES = 6
_DTYPES = ("bool", "float16", "float32", "float64", "int8", "int32", "int64", "uint8")
_STORED_AS = {"bool": "float32", "bfloat16": np.dtype([("bfloat16", np.uint16)])}
_MAX_ELEMENTS = 2**31 - 2  # its wheels index with 32 bits


def stored_shape(shape: Ints) -> tuple[int, ...]:
    return tuple(shape) if 0 < len(shape) <= MAX_STORED_AXES else (math.prod(shape),)


def stored_dtype(dtype: str) -> Any:
    return _STORED_AS.get(dtype, dtype)


def check_storable(graph: Graph) -> None:
    for name in graph.outputs:
        if (dtype := graph.types[name].dtype) not in _DTYPES:
            raise Unsupported(f"MXNet has no {dtype}, which is the type of {name}")
        if not graph.types[name].size:
            raise Unsupported(f"MXNet cannot hold the empty output {name}")
    for name, kind in graph.types.items():
        if kind.size > _MAX_ELEMENTS:
            raise Unsupported(f"{name} is above MXNet's limit of {_MAX_ELEMENTS:,} elements")


def reshaped(x: Symbol, shape: Ints, wanted: Ints) -> Symbol:
    return (
        x if stored_shape(shape) == stored_shape(wanted) else sym.reshape(x, stored_shape(wanted))
    )


def expanded(x: Symbol, shape: Ints, wanted: Ints) -> Symbol:
    aligned = (*(1,) * (len(wanted) - len(shape)), *shape)
    x = reshaped(x, shape, aligned)
    return x if aligned == tuple(wanted) else sym.broadcast_to(x, tuple(wanted))
