"""How MXNet holds a tensor: a scalar has the shape (1,), and a boolean is a float32 0 or 1."""

from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.padding import Ints

_DTYPES = ("bool", "float16", "float32", "float64", "int8", "int32", "int64", "uint8")
_MOST_ELEMENTS = 2**31 - 2  # its wheels index with 32 bits


def stored_shape(shape: Ints) -> tuple[int, ...]:
    return tuple(shape) or (1,)


def stored_dtype(dtype: str) -> str:
    return "float32" if dtype == "bool" else dtype


def check_storable(graph: Graph) -> None:
    for name in (*graph.inputs, *graph.outputs):
        if (dtype := graph.types[name].dtype) not in _DTYPES:
            raise Unsupported(f"MXNet has no {dtype}, which is the type of {name}")
        if not graph.types[name].size:
            raise Unsupported(f"MXNet cannot hold the empty tensor {name}")
    for name, kind in graph.types.items():
        if kind.size > _MOST_ELEMENTS:
            raise Unsupported(f"{name} is above MXNet's limit of {_MOST_ELEMENTS:,} elements")


def reshaped(x: Symbol, shape: Ints, wanted: Ints) -> Symbol:
    return (
        x if stored_shape(shape) == stored_shape(wanted) else sym.reshape(x, stored_shape(wanted))
    )


def expanded(x: Symbol, shape: Ints, wanted: Ints) -> Symbol:
    aligned = (*(1,) * (len(wanted) - len(shape)), *shape)
    x = reshaped(x, shape, aligned)
    return x if aligned == tuple(wanted) else sym.broadcast_to(x, tuple(wanted))
