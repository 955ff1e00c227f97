"""Prints a jaxpr as Python statements that call `jax.lax`.

Most primitives have a function of the same name there, which takes their parameters as keywords.
"""

import enum
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from samegraph.errors import Unsupported
from samegraph.exporting.source_code import indented, literal, tuple_of, without_defaults
from samegraph.graph.model import Array

_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_MATRIX_PRODUCT = (((1,), (0,)), ((), ()))
_FUNCTION_NAMES = {x: f"bitwise_{x}" for x in ("and", "or", "not", "xor")} | {
    "iota": "broadcasted_iota"
}
# The primitives that only call another jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# Functions of `jax.nn` that are called rather than inlined, to keep their gradients at zero.
_ACTIVATIONS = ("relu", "softplus")
# The primitives whose function takes its operands in a list, from this position on.
_LISTS_FROM = {"concatenate": 0, "stack": 0, "sort": 0, "dynamic_slice": 1}
_POOLS = {"reduce_window_max": "-np.inf, lax.max", "reduce_window_sum": "0.0, lax.add"}
# Parameters that the functions work out themselves.
_DERIVED = ("weak_type", "update_jaxpr", "update_consts")
# Parameters for which a one on every axis is the default.
_STEPS = ("lhs_dilation", "rhs_dilation", "base_dilation", "window_dilation", "strides")


class Printer:
    """Collects statements in `lines`, with temporary variables t0, t1 and so on.

    `constant` stores an array that the jaxpr holds, and returns an expression that reads it.
    """

    def __init__(self, constant: Callable[[Array], str]) -> None:
        self.lines: list[str] = []
        self._constant = constant
        self._numbers = itertools.count()

    def expression(self, closed: ClosedJaxpr, operands: list[str]) -> str:
        """Print a jaxpr up to its last step, and return an expression for its results."""
        results = ", ".join(self._inlined(closed, operands))
        if self.lines and self.lines[-1].startswith(f"{results} = "):
            return self.lines.pop().removeprefix(f"{results} = ")
        return results

    def _inlined(self, closed: ClosedJaxpr, operands: list[str]) -> list[str]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, operands, strict=True))
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            known[variable] = self._array(np.asarray(value, variable.aval.dtype))

        def read(atom: Any) -> str:
            if isinstance(atom, Literal):
                return self._array(np.asarray(atom.val, atom.aval.dtype))
            return known[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _array(self, array: Array) -> str:
        if array.ndim:
            return self._constant(array)
        is_decimal = array.dtype.kind == "f" and np.isfinite(array)
        # NumPy prints the fewest digits that identify the number in its own dtype.
        digits = str(array[()]) if is_decimal else literal(array.item())
        return f"{_dtype(array.dtype)}({digits})"

    def _temporaries(self, count: int) -> list[str]:
        return [f"t{next(self._numbers)}" for _ in range(count)]

    def _equation(self, equation: JaxprEqn, operands: list[str]) -> list[str]:
        name, params = equation.primitive.name, equation.params
        name = "jit" if name == "pjit" else name  # as older releases call it
        if name == "jit" and params["name"] in _ACTIVATIONS:
            call = f"jax.nn.{params['name']}({operands[0]})"
        elif name in _CALLS:
            return self._inlined(params[_CALLS[name]], operands)
        elif name == "scan":
            return self._scan(params, operands)
        elif _changes_nothing(equation):
            return operands
        else:
            call = _call(equation, operands)
        results = self._temporaries(len(equation.outvars))
        is_tuple = equation.primitive.multiple_results and name != "jit"
        self.lines.append(f"{tuple_of(results) if is_tuple else results[0]} = {call}")
        return results

    def _scan(self, params: dict[str, Any], operands: list[str]) -> list[str]:
        fixed, carried = params["num_consts"], params["num_carry"]
        first, sequences = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, row = self._temporaries(carried), self._temporaries(len(sequences))
        outer, self.lines = self.lines, [f"{tuple_of(carry)}, {tuple_of(row)} = carry, row"]
        made = self._inlined(params["jaxpr"], [*operands[:fixed], *carry, *row])
        body = [*self.lines, f"return {tuple_of(made[:carried])}, {tuple_of(made[carried:])}"]
        results = self._temporaries(len(made))
        targets = f"{tuple_of(results[:carried])}, {tuple_of(results[carried:])}"
        settings = f"length={params['length']}, reverse={params['reverse']}"
        scan = f"{targets} = lax.scan(step, {tuple_of(first)}, {tuple_of(sequences)}, {settings})"
        self.lines = [*outer, "def step(carry, row):", *indented(body), scan]
        return results


def _changes_nothing(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in ("convert_element_type", "copy"):
        return False
    return bool(equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype)


def _call(equation: JaxprEqn, operands: list[str]) -> str:
    """The expression for one primitive."""
    name = equation.primitive.name.replace("-", "_")
    keywords = _keywords(equation)
    if name in _INFIX and not keywords:
        return f" {_INFIX[name]} ".join(operands)
    is_of_matrices = all(len(atom.aval.shape) == 2 for atom in equation.invars)
    if is_of_matrices and keywords == {"dimension_numbers": _MATRIX_PRODUCT}:
        return " @ ".join(operands)
    if name in _POOLS:
        name, operands = "reduce_window", [*operands, _POOLS[name]]
    if (start := _LISTS_FROM.get(name)) is not None:
        operands = [*operands[:start], f"[{', '.join(operands[start:])}]"]
    name = _FUNCTION_NAMES.get(name, name)
    function = getattr(lax, name, None)
    if function is None and name in ("reduce_sum", "reduce_max", "reduce_min"):  # older releases
        return f"jax.numpy.{name.removeprefix('reduce_')}({operands[0]}, {keywords['axes']})"
    if function is None or not keywords.keys() <= inspect.signature(function).parameters.keys():
        raise Unsupported(f"JAX's {name} cannot be written as source code")
    named = (f"{k}={literal(x, _special)}" for k, x in without_defaults(function, keywords).items())
    return f"lax.{name}({', '.join([*operands, *named])})"


def _keywords(equation: JaxprEqn) -> dict[str, Any]:
    """A primitive's parameters as its function takes them, without those that say nothing."""

    def is_needed(key: str, value: Any) -> bool:
        if value is None or key in _DERIVED:
            return False
        if key == "preferred_element_type":
            return bool(value != equation.invars[0].aval.dtype)
        if isinstance(value, lax.ConvDimensionNumbers):
            return any(list(order) != sorted(order) for order in value)
        return key not in _STEPS or set(value) != {1}

    keywords = {key: value for key, value in equation.params.items() if is_needed(key, value)}
    if equation.primitive.name in ("argmax", "argmin"):
        (keywords["axis"],) = keywords.pop("axes")
    return keywords


def _special(value: Any) -> str | None:
    kind = type(value).__name__
    if isinstance(value, np.dtype):
        return _dtype(value)
    if isinstance(value, enum.Enum):
        return f"lax.{kind}.{value.name}"
    if isinstance(value, tuple) and hasattr(lax, kind):  # a named tuple of dimension numbers
        return f"lax.{kind}{literal(tuple(value))}"
    return None


def _dtype(dtype: np.dtype[Any]) -> str:
    return f"np.{dtype.name.replace('bool', 'bool_')}"
