"""Chooses values for those inputs of a user's model that are not drawn at random."""

from dataclasses import dataclass

import numpy as np
import onnx

from samegraph.errors import UsageError
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.onnx_io.input_values import inferred_values, is_small, sets_sizes, unknown_settings
from samegraph.onnx_io.inputs import Declared, Inputs
from samegraph.onnx_io.recorded import as_type
from samegraph.run_config import RunConfig

_MAX_SHOWN = 8


@dataclass(frozen=True)
class GivenInputs:
    """The inputs whose values are given or inferred, by name."""

    arrays: Arrays
    fixed: list[str]
    """The names of the inputs that keep their values in every batch.

    They are those that `--input` sets, those that were inferred, and recorded ones that decide a
    branch or a shape.
    """
    shown: dict[str, list[float]]
    """The values of the small inputs, for the report's heading."""


def given_inputs(
    config: RunConfig,
    declared: dict[str, Declared],
    inputs: Inputs,
    proto: onnx.GraphProto,
    graph: Graph,
    recorded: Arrays,
    examples: Arrays,
    is_only_batch: bool,
) -> GivenInputs:
    """Collect the values of the inputs.

    `--input` takes precedence, then recorded inputs, a module's examples, and inferred values.

    `recorded` are the arrays of `--inputs`, or unless `is_only_batch` their first batch. A value is
    inferred from an input's name and shape.
    """
    typed = {name: _typed(name, values, inputs) for name, values in config.input_values.items()}
    inferred = inferred_values(declared, inputs, proto)
    # Keep inferred indices in range: `count` is the size of the table that an input indexes.
    for name, count in graph.ranges.items():
        if name in inferred:
            inferred[name] = inferred[name] % count
    example_shapes = {name: each.example for name, each in declared.items() if each.example}
    # If the shapes have changed, replace integer examples by inferred values: they may be lengths.
    if any(shape[1:] != inputs.types[name].shape[1:] for name, shape in example_shapes.items()):
        examples = {k: x for k, x in examples.items() if k not in inferred or x.dtype.kind == "f"}
    inferred = {name: x for name, x in inferred.items() if name not in examples | recorded}
    arrays = {
        name: as_type(name, array, graph.types[name].dtype, graph.ranges.get(name))
        for name, array in (inferred | examples | recorded | typed).items()
    }
    # Refuse to time a random value for an input that sets the amount of work, such as a length.
    if config.is_timed and not config.data:
        known = {*arrays, *graph.ranges, *example_shapes}
        if unknown := unknown_settings(inputs, proto, known):
            flags = " ".join(f"--input {name}=VALUE" for name in unknown)
            cause = f"may depend on the value of {' and '.join(unknown)}, which cannot be inferred"
            raise UsageError(f"the work of {config.model.name} {cause}; add {flags}")
    shown = {}
    for name, array in arrays.items():
        is_setting = name in typed or name in inferred or array.ndim < 2
        if is_setting and (name in typed or is_small(inputs.types[name], inputs.batch_size)):
            shown[name] = _summary(array)
    fixed = [*(inferred | typed)]
    if is_only_batch:
        for name in sorted(recorded.keys() - fixed):
            kind = inputs.types[name]
            is_setting = not kind.is_float and is_small(kind, inputs.batch_size)
            if is_setting and name not in graph.ranges and sets_sizes(name, proto):
                fixed.append(name)
    return GivenInputs(arrays, fixed, {k: x for k, x in shown.items() if x})


def _typed(name: str, values: list[float], inputs: Inputs) -> Array:
    """Turn the values of `--input` into an array of the input's shape."""
    if name not in inputs.types:
        known = ", ".join(inputs.types)
        raise UsageError(f"--input: the model has no input {name!r}; its inputs are {known}")
    kind = inputs.types[name]
    array = np.array(values)
    if not (kind.is_float or np.array_equal(array.astype(kind.dtype), array)):
        raise UsageError(f"--input: {name} takes {kind.dtype}, which cannot hold the values given")
    if array.size == kind.size:
        return array.reshape(kind.shape)
    if array.size == 1 or kind.shape[-1:] == array.shape:
        return np.broadcast_to(array, kind.shape)
    shape = format_shape(kind.shape)
    raise UsageError(f"--input: {name} is {shape}, and {array.size} values were given")


def _summary(array: Array) -> list[float]:
    """An array's values for a heading: one row or one value if they repeat, or [] if too many."""
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    values = rows[0] if (rows == rows[0]).all() else rows.reshape(-1)
    values = values[:1] if (values == values[0]).all() else values
    is_shown = len(values) <= _MAX_SHOWN and np.isfinite(values).all()
    return [float(f"{float(value):.7g}") for value in values] if is_shown else []
