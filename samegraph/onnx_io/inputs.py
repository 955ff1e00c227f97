"""The inputs that a model declares, and their shapes once the options are applied."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import onnx

from samegraph.errors import BadModel, UsageError
from samegraph.graph.model import TensorType
from samegraph.graph.shapes import Shape, check_size, format_shape
from samegraph.onnx_io.dimensions import as_expression, evaluated, size_by_name, variables
from samegraph.onnx_io.stored import plain_dtype

DEFAULT_BATCH = 2
_WAVEFORM = re.compile(r"(waveforms?|wavs?|audio|^input_values)$", re.I)
_SECOND_OF_AUDIO = 16_000  # samples, at the usual rate of speech models
_BATCH = re.compile(r"batch|^(n|b|bs)$", re.I)
# The operators through which `index_ranges` follows an input's values to the table they index.
_KEEPS_VALUES = {
    *("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze", "Gather", "DequantizeLinear"),
}
# By operator and the position of an input with indices: the position of the table that they index.
_INDEXED_TABLES = {
    **{(op, 1): 0 for op in ("Gather", "GatherElements", "GatherBlockQuantized")},
    **{("EmbedLayerNormalization", indices): table for indices, table in ((0, 2), (1, 4), (8, 3))},
}


@dataclass(frozen=True)
class Declared:
    """An input as the model declares it."""

    dims: tuple[int | str, ...] | None
    """Each axis's size, or its name if it is free (dynamic). Inputs may share a name. None if even
    the number of axes is unknown.
    """
    dtype: str
    example: Shape | None = None
    """The shape of a PyTorch module's example input, which gives the free axes their defaults."""


@dataclass(frozen=True)
class ShapeRequest:
    """The batch size and the shapes that the user asked for."""

    batch_size: int | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)
    """Keyed by the name of an input or of a free dimension. The key "" means the only input."""
    usual_batch: int | None = None
    """The batch size to use if the batch dimension is free and no option sets it."""


@dataclass(frozen=True)
class Inputs:
    """A model's inputs with every dimension fixed."""

    types: dict[str, TensorType]
    batch_size: int
    has_free_batch: bool
    """Whether the model lets the batch size vary. If not, `batch_size` is the model's own."""
    guesses: dict[str, int] = field(default_factory=dict)
    """The sizes of the free dimensions that neither an option nor an example has set."""
    batch_dimensions: frozenset[str] = frozenset()
    """The names of the free dimensions that hold the batch."""


def declared_inputs(graph: onnx.GraphProto) -> dict[str, Declared]:
    """Read the graph's inputs, other than its initializers."""
    stored = {tensor.name for tensor in graph.initializer}
    declared = {}
    for value in (value for value in graph.input if value.name not in stored):
        kind = value.type.tensor_type
        if (dtype := plain_dtype(kind.elem_type)) is None:
            raise BadModel(f"the input {value.name} is not a tensor of numbers that NumPy has")
        dims = tuple(
            dim.dim_value if dim.dim_value > 0 else _free(dim.dim_param, value.name, axis)
            for axis, dim in enumerate(kind.shape.dim)
        )
        declared[value.name] = Declared(dims if kind.HasField("shape") else None, dtype.name)
    return declared


def _free(given: str, owner: str, axis: int) -> str:
    """Name a free dimension: as the file does, or else after its input and axis."""
    is_named = isinstance(given, str) and given not in ("", "?", "None")
    return given if is_named else f"{owner}[{axis}]"


def with_fixed_sizes(
    declared: dict[str, Declared], like: dict[str, Declared]
) -> dict[str, Declared]:
    """Fix the inputs' free dimensions at the sizes that another model's inputs have.

    Inputs are paired by name, or else in order.
    """
    names = like if set(like) <= set(declared) else declared
    sizes = {
        own: other
        for name, theirs in zip(names, like.values(), strict=False)
        for own, other in zip(declared[name].dims or (), theirs.dims or (), strict=False)
        if isinstance(own, str) and isinstance(other, int)
    }
    return {
        name: replace(each, dims=tuple(sizes.get(str(x), x) for x in each.dims))
        if each.dims
        else each
        for name, each in declared.items()
    }


def resolve(
    declared: dict[str, Declared], request: ShapeRequest, guesses: dict[str, int] | None = None
) -> Inputs:
    """Give every free dimension a size. Raises `UsageError` if the request does not fit.

    `guesses` replace the default sizes of the dimensions that the request leaves open.
    """
    batch_names = {name for each in declared.values() if (name := batch_name(each))}
    whole, sizes = _requested(declared, request)
    stated = {sizes[name] for name in batch_names & set(sizes)} | {request.batch_size} - {None}
    if len(stated) > 1:
        both = " and ".join(sorted(map(str, stated)))
        raise UsageError(f"the flags and inputs give different batch sizes: {both}")
    if stated:
        sizes |= dict.fromkeys(batch_names, next(iter(stated)) or 0)
    defaults: dict[str, int] = {}
    for name, each in declared.items():
        for axis, dim in enumerate(() if name in whole else each.dims or ()):
            if isinstance(dim, str) and dim not in sizes:
                usual = request.usual_batch if dim in batch_names else None
                defaults.setdefault(dim, usual or _usual_size(name, each, axis, dim in batch_names))
    parsed = {dim: as_expression(dim, _free_dims(declared)) for dim in defaults}
    expressions = {dim: tree for dim, tree in parsed.items() if tree}
    # An expression may have a variable that is no input's dimension by itself.
    for name in (name for tree in expressions.values() for name in variables(tree)):
        if name not in sizes:
            defaults.setdefault(name, size_by_name(name) or 1)
    guessed = defaults | (guesses or {})
    sizes = guessed | sizes
    for dim, tree in expressions.items():
        if size := evaluated(tree, sizes.__getitem__):
            sizes[dim] = size
            del guessed[dim]
    if any(each.example for each in declared.values()):
        guessed = {}
    types = {}
    for name, each in declared.items():
        if name not in whole and each.dims is None:
            raise UsageError(f"the model gives {name} no shape; add --shape {name}=2x3x...")
        dims = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in each.dims or ())
        types[name] = TensorType(whole.get(name, dims), each.dtype)
        check_size(f"the input {name}", types[name].shape)
    free = [sizes[name] for name in sorted(batch_names)]
    fixed = next((kind.shape[0] for kind in types.values() if kind.shape), 1)
    if not free and request.batch_size not in (None, fixed):
        raise UsageError(f"--batch-size {request.batch_size}: the batch is fixed at {fixed}")
    return Inputs(types, free[0] if free else fixed, bool(free), guessed, frozenset(batch_names))


def _free_dims(declared: dict[str, Declared]) -> set[str]:
    return {dim for each in declared.values() for dim in each.dims or () if isinstance(dim, str)}


def batch_name(declared: Declared) -> str | None:
    """The name of the input's free batch dimension, or None.

    That is a dimension named like a batch, or else a free first axis with no other known meaning.
    """
    names = [dim for dim in declared.dims or () if isinstance(dim, str)]
    if named := [name for name in names if _BATCH.search(name)]:
        return named[0]
    is_first = names and declared.dims and declared.dims[0] == names[0]
    return names[0] if is_first and size_by_name(names[0]) is None else None


def _usual_size(name: str, declared: Declared, axis: int, is_batch: bool) -> int:
    """The default size of a free axis, from the input's name, the axis's name or its position."""
    dims = declared.dims or ()
    if declared.example:
        return declared.example[axis]
    if is_batch:
        return DEFAULT_BATCH
    if _WAVEFORM.search(name) and len(dims) <= 2 and declared.dtype.startswith("float"):
        return _SECOND_OF_AUDIO
    role = "sequence"
    if len(dims) == 4 and axis:  # images, whose channels come first unless they are plainly last
        channels = 3 if dims[3] in (1, 3) else 1
        role = "channels" if axis == channels else "height"
    return size_by_name(str(dims[axis])) or size_by_name(role) or 1


def _requested(
    declared: dict[str, Declared], request: ShapeRequest
) -> tuple[dict[str, Shape], dict[str, int]]:
    """The inputs whose whole shape is given, and the free dimensions that are given a size."""
    free = _free_dims(declared)
    expressions = filter(None, (as_expression(dim, free) for dim in free))
    free = free.union(*map(variables, expressions))
    whole: dict[str, Shape] = {}
    sizes: dict[str, int] = {}
    for given, shape in request.shapes.items():
        name = given or (next(iter(declared)) if len(declared) == 1 else "")
        if name in declared:
            whole[name] = shape
            dims = declared[name].dims
            pairs = list(zip(dims or (), shape, strict=False))
            if dims is not None and (
                len(dims) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs)
            ):
                hint = " (commas make a sweep: write 1x128)" if len(shape) == 1 < len(dims) else ""
                mismatch = f"takes {format_shape(dims)}, not {format_shape(shape)}"
                raise UsageError(f"the input {name} {mismatch}{hint}")
            for dim, size in pairs:
                is_new_batch = dim == batch_name(declared[name]) and dim in sizes
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size and is_new_batch:
                    raise UsageError(f"the inputs' batch sizes differ: {sizes[dim]} and {size}")
        elif name in free and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            wrong = f"the model has no input {given!r}" if given else "say which input is meant"
            raise UsageError(f"--shape: {wrong}; its inputs are {', '.join(declared)}")
    return whole, sizes


def index_ranges(graph: onnx.GraphProto, names: list[str]) -> dict[str, int]:
    """Find, for each input that indexes stored tables, the length of the shortest table."""
    tables = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    consumers = defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input):
            consumers[name].append((node, position))
        if node.op_type == "Constant" and node.attribute and node.output:
            tables[node.output[0]] = tuple(node.attribute[0].t.dims)
        elif node.op_type in ("Identity", "Cast", "DequantizeLinear") and node.input:
            tables |= dict.fromkeys(node.output, tables.get(node.input[0], ()))
    ranges = {}
    for name in names:
        lengths = []
        seen, waiting = {name}, [name]
        while waiting:
            for node, position in consumers[waiting.pop()]:
                if position == 0 and node.op_type in _KEEPS_VALUES:
                    waiting += set(node.output) - seen
                    seen.update(node.output)
                elif (table := _INDEXED_TABLES.get((node.op_type, position))) is not None:
                    axes = (a.i for a in node.attribute if a.name in ("axis", "gather_axis"))
                    axis = next(axes, 0)
                    dims = tables.get(node.input[table], ())
                    lengths += [dims[axis]] if -len(dims) <= axis < len(dims) else []
        if lengths:
            ranges[name] = min(lengths)
    return ranges
