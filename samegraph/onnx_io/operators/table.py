"""The registry of readers, by ONNX operator.

A reader takes the node's inputs by position, and its attributes by keyword. It may also ask for
`opset`, `builder` or `output_count`. It returns the node's outputs, and may leave out the last
ones: a graph that uses those is then unsupported.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from samegraph.graph.builder import Tensor
from samegraph.graph.padding import Ints

Reader = TypeVar("Reader", bound=Callable[..., Any])

Readers = dict[str, Callable[..., Any]]
READERS: Readers = {}


def reads(op_type: str) -> Callable[[Reader], Reader]:
    """Register the decorated function as the reader of an ONNX operator."""

    def add(reader: Reader) -> Reader:
        if READERS.setdefault(op_type, reader) is not reader:
            raise ValueError(f"{op_type} has two readers")
        return reader

    return add


def listed(given: Tensor | None, attribute: Ints | None) -> list[int] | None:
    """Return the integers that older opsets give as an attribute, and newer ones as an input."""
    if given is not None:
        return given.ints()
    return None if attribute is None else list(attribute)
