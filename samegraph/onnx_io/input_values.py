"""Values for the inputs that must agree with the shapes: lengths, positions, rates and scales."""

import re
from collections import defaultdict

import numpy as np
import onnx

from samegraph.graph.model import Array, Arrays, TensorType
from samegraph.onnx_io.file import all_graphs, inputs_of
from samegraph.onnx_io.inputs import Declared, Inputs

# An input with at most this many elements counts as small.
_FEW = 8
# These patterns match the names of inputs. This one's first group says what the length is of.
_LENGTH = re.compile(r"(.*?)_?(seq_?)?(len|lens|length|lengths)")
# Words for a length that is not an input sequence's, such as a cache's, a limit or a window's.
_OF_A_CACHE = re.compile(r"past|cache|total|max|min|out|hop|win|prompt")
_POSITION = re.compile(r"(.*_)?(position_ids?|positions|pos_ids|cache_position)")
_SAMPLING_RATE = re.compile(r"sr|sampl(e|ing)_?rate")
_SCALE = re.compile(r"(.*_)?(scales?|speed|temperature)|scale_factor")
_IMAGE_SIZE = re.compile(r"(im|img|image|orig_target|orig_im)_(shape|size|sizes)")
# This pattern matches the name of a time axis, not of an input.
_TIME = re.compile(r"seq|time|token|len|frame|sample|step|^[tl]$", re.I)
# The defaults of Piper's text-to-speech models: noise, length, and the noise of durations.
_PIPER_SCALES = (0.667, 1.0, 0.8)
# By operator, the first and last input whose values decide a shape or a number of steps.
_SIZING_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "If", "NonZero"), (0, 0)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "Split", "OneHot"), (1, 1)),
    **dict.fromkeys(("Compress", "Upsample"), (1, 1)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (4, 4)),
    **{"Range": (0, 2), "Loop": (0, 1), "Slice": (1, 4), "Resize": (1, 3)},
    **{"NonMaxSuppression": (2, 4), "GroupQueryAttention": (5, 6)},
}


def is_small(kind: TensorType, batch_size: int) -> bool:
    """Whether an input holds only a few numbers, such as a length, in all or for each sample."""
    per_sample = kind.size // batch_size if kind.shape[:1] == (batch_size,) else kind.size
    return kind.size <= _FEW or per_sample <= 2


def inferred_values(
    declared: dict[str, Declared], inputs: Inputs, graph: onnx.GraphProto
) -> Arrays:
    """Make a value for each input whose name and shape tell what it is."""
    values = {}
    for name, kind in inputs.types.items():
        found = _value(name, declared, inputs, graph)
        if found is not None:
            values[name] = np.broadcast_to(found, kind.shape).astype(kind.dtype)
    return values


def _value(
    name: str, declared: dict[str, Declared], inputs: Inputs, graph: onnx.GraphProto
) -> Array | float | None:
    """Infer one input's value from its name, its shape or its use. None if it is not known."""
    # Drop a suffix such as the ":0" of TensorFlow's names.
    word = name.lower().partition(":")[0]
    kind = inputs.types[name]
    others = {k: x for k, x in inputs.types.items() if not is_small(x, inputs.batch_size)}
    if _POSITION.fullmatch(word) and kind.shape and not kind.is_float:
        # Positions continue after the tokens that are already in a key-value cache.
        pasts = [x.shape[-2] for k, x in inputs.types.items() if "past" in k and len(x.shape) > 2]
        return np.arange(kind.shape[-1]) + max(pasts, default=0)
    if (positions := _scatter_positions(name, kind, graph)) is not None:
        return positions
    if not is_small(kind, inputs.batch_size):
        return None
    for node in graph.node:
        # A recurrent node's fifth input holds the sequence lengths. Its `layout`, 0 or 1, is also
        # the index of the time axis.
        is_recurrent = node.op_type in ("LSTM", "GRU", "RNN") and node.input[4:5] == [name]
        if is_recurrent and node.input[0] in inputs.types:
            layout = next((each.i for each in node.attribute if each.name == "layout"), 0)
            return inputs.types[node.input[0]].shape[layout]
    if (length := _LENGTH.fullmatch(word)) and not _OF_A_CACHE.search(word):
        sequences = {k: x for k, x in inputs.types.items() if k != name and len(x.shape) > 1}
        return _length(length[1], sequences, declared, inputs.batch_size)
    if word == "use_cache_branch":  # a merged decoder, whose cache is never empty here
        return 1
    if _SAMPLING_RATE.fullmatch(word):
        # Voice activity detectors take 32 ms of audio at a time, so a length of 256 means 8 kHz.
        return 8000 if next((x.shape[-1] for x in others.values()), 0) == 256 else 16000
    if _SCALE.fullmatch(word) and kind.is_float and not _resizes(name, graph):
        return np.array(_PIPER_SCALES) if (word, kind.shape) == ("scales", (3,)) else 1.0
    images = [x.shape for x in others.values() if len(x.shape) == 4]
    if _IMAGE_SIZE.fullmatch(word) and kind.shape[-1:] == (2,) and len(images) == 1:
        # Give the height and width. An image whose last axis is 1 or 3 long is taken to be NHWC.
        return np.array(images[0][1:3] if images[0][3] in (1, 3) else images[0][2:])
    return None


def _scatter_positions(name: str, kind: TensorType, graph: onnx.GraphProto) -> Array | None:
    """Indices that do not repeat, if the input holds those of a scatter without a reduction."""
    for node in graph.node:
        if not node.op_type.startswith("Scatter") or node.input[1:2] != [name] or not kind.shape:
            continue
        attributes = {each.name: each for each in node.attribute}
        if "reduction" in attributes and attributes["reduction"].s != b"none":
            continue
        if node.op_type in ("Scatter", "ScatterElements"):
            axis = attributes["axis"].i if "axis" in attributes else 0
            return np.asarray(np.indices(kind.shape)[axis % len(kind.shape)])
        if node.op_type == "ScatterND" and kind.shape[-1] == 1:
            return np.arange(kind.size).reshape(kind.shape)
    return None


def _length(
    owner: str, sequences: dict[str, TensorType], declared: dict[str, Declared], batch_size: int
) -> int | None:
    """The size of the time axis of the input whose name is, or starts with, `owner`.

    If no name matches, all `sequences` are candidates. Returns None unless they agree on one size.
    """
    named = [name for name in sequences if name.lower() == owner]
    named = named or [name for name in sequences if owner and name.lower().startswith(owner)]
    sizes = set()
    for name in named or sequences:
        shape, dims = sequences[name].shape, declared[name].dims or ()
        batch_axis = shape.index(batch_size) if batch_size in shape[:2] else 0
        axes = [axis for axis, size in enumerate(shape) if axis != batch_axis and size > 1]
        free = [axis for axis in axes if dims and isinstance(dims[axis], str)]
        # An unnamed axis is called "input[1]". Leave out the input's name, which might match.
        timed = [axis for axis in free if _TIME.search(str(dims[axis]).rpartition("[")[2])]
        sizes |= {shape[axis] for axis in timed or free or axes}
    return sizes.pop() if len(sizes) == 1 else None


def _resizes(name: str, graph: onnx.GraphProto) -> bool:
    return any(x.op_type in ("Resize", "Upsample") and name in x.input for x in _nodes(graph))


def _nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for each in all_graphs(graph) for node in each.node]


def unknown_settings(inputs: Inputs, graph: onnx.GraphProto, known: set[str]) -> list[str]:
    """List the small inputs, other than the `known`, that are lengths or that set a size.

    The model's work may depend on their values, so the user must give them before it is timed.
    """
    largest = max((kind.size for kind in inputs.types.values()), default=0)
    unknown = []
    for name, kind in inputs.types.items():
        is_data = kind.is_float and kind.size == largest and len(kind.shape) > 1
        if name in known or is_data or not is_small(kind, inputs.batch_size):
            continue
        if (_LENGTH.fullmatch(name.lower()) and not kind.is_float) or sets_sizes(name, graph):
            unknown.append(name)
    return unknown


def sets_sizes(name: str, graph: onnx.GraphProto) -> bool:
    """Whether the input's values decide a shape or a number of steps."""
    consumers = defaultdict(list)
    for node in _nodes(graph):
        for tensor in inputs_of(node):
            consumers[tensor].append(node)
    seen, waiting = {name}, [name]
    while waiting:
        tensor = waiting.pop()
        for node in consumers[tensor]:
            # The default, (0, -1), selects no inputs.
            first, last = _SIZING_INPUTS.get(node.op_type, (0, -1))
            if tensor in node.input[first : last + 1]:
                return True
            if node.op_type not in ("Shape", "Size"):
                waiting += set(node.output) - seen
                seen.update(node.output)
    return False
