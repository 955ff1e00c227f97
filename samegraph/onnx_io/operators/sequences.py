"""Sequences of tensors, which PyTorch's exporter uses for `split` and `unbind`.

With shapes fixed, a sequence is a tuple that exists only while the file is read.
"""

import itertools

from samegraph.errors import BadModel
from samegraph.graph.builder import Tensor, concat, stack

from .table import reads

Parts = tuple[Tensor, ...]

_MAX_PARTS = 100_000

# A reader returns a list of outputs, so one sequence is a tuple inside a list.
reads("SequenceConstruct")(lambda *parts: [parts])
reads("SequenceAt")(lambda parts, position: parts[position.static().item()])
reads("SequenceLength")(lambda parts, *, builder: builder.constant(len(parts), "int64"))
reads("SequenceEmpty")(lambda *, dtype=1: [()])


@reads("SequenceInsert")
def inserted(parts: Parts, x: Tensor, position: Tensor | None = None) -> list[Parts]:
    index = position.static().item() if position else len(parts)
    return [(*parts[:index], x, *parts[index:])]


@reads("SequenceErase")
def erased(parts: Parts, position: Tensor | None = None) -> list[Parts]:
    index = range(len(parts))[position.static().item() if position else -1]
    return [parts[:index] + parts[index + 1 :]]


@reads("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Parts]:
    axis = x.axis(axis)
    size = x.shape[axis]
    if split is not None and split.rank:
        ends = list(itertools.accumulate(split.ints(), initial=0))
    else:
        starts = range(0, size, 1 if split is None else split.static().item())
        if len(starts) > _MAX_PARTS:
            raise BadModel(f"it makes {len(starts):,} parts, and the limit is {_MAX_PARTS:,}")
        ends = [*starts, size]
    if ends[-1] != size:
        raise BadModel(f"its parts add up to {ends[-1]}, and the axis holds {size}")
    parts = [x.part(axis, start, end) for start, end in itertools.pairwise(ends)]
    if split is None and not keepdims:
        parts = [part.reshape(*x.shape[:axis], *x.shape[axis + 1 :]) for part in parts]
    return [tuple(parts)]


@reads("ConcatFromSequence")
def concat_from_sequence(parts: Parts, *, axis: int, new_axis: int = 0) -> Tensor:
    return stack(parts, axis) if new_axis else concat(parts, parts[0].axis(axis))
