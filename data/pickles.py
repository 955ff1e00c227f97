"""Reads pickles of lists and integer arrays, without calling anything that they name.

NumPy's own constructors are not called either: they can make objects out of raw bytes.
"""

import io
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from samegraph.graph.model import Array


class _Parts:
    """Stands in for an array or a type, which pickle makes empty and then gives its state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _array(raw: bytes, kind: _Parts, shape: Any = (), order: str = "C") -> Array:
    code, byte_order = _text(kind.arguments[0]), _text(kind.state[1])
    if not re.fullmatch("[<>|=][ui][1248]", byte_order + code):
        raise ValueError(f"it holds an array of type {code}")
    return np.frombuffer(raw, byte_order + code).reshape(shape, order="F" if order == "F" else "C")


def _text(word: Any) -> str:
    return word.decode("latin-1") if isinstance(word, bytes) else str(word)


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "_reconstruct"): _Parts,
    ("numpy", "ndarray"): _Parts,
    ("numpy", "dtype"): _Parts,
    ("numpy", "_frombuffer"): _array,
    ("numpy", "scalar"): lambda kind, raw: int(_array(raw, kind)),
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin-1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not (stand_in := _STAND_INS.get((module.partition(".")[0], name))):
            raise ValueError(f"it asks for {module}.{name}, and only data is allowed")
        return lambda *arguments: stand_in(*arguments)  # a copy, as a pickle can set attributes


def read_pickled(raw: bytes) -> dict[str, Any]:
    """Raises `ValueError` for anything but a dictionary of plain values and arrays."""
    with _expecting("a dictionary"):
        loaded = _Unpickler(io.BytesIO(raw), encoding="bytes").load()
        return {_text(key): _finished(value) for key, value in loaded.items()}


def read_object_array(raw: bytes) -> list[Any]:
    """The items of a pickled object array. Raises `ValueError` unless they are plain data."""
    with _expecting("an object array"):
        *_, items = _Unpickler(io.BytesIO(raw), encoding="bytes").load().state
        return [_finished(item) for item in items]


@contextmanager
def _expecting(contents: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"it is not a valid pickle of {contents} ({error})") from error


def _finished(value: Any) -> Any:
    if not isinstance(value, _Parts):
        return value
    _, shape, kind, is_fortran, raw = value.state
    return _array(raw, kind, shape, "F" if is_fortran else "C")
