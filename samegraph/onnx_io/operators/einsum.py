"""Einsum, as transposes and matrix products."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from samegraph.errors import BadModel
from samegraph.graph.builder import Tensor

from .table import reads


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: Sequence[str]) -> Tensor:
        """The tensor with its axes in this order."""
        return self.tensor.transpose(*map(self.labels.index, labels))

    def summed_to(self, kept: Collection[str]) -> "_Term":
        """Sum over the axes whose labels are not `kept`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return _Term(self.tensor.reduce("ReduceSum", axes, keepdims=False), labels)


@reads("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    pairs = zip(operands, left.split(","), strict=True)
    terms = [_Term(x, _labels(text, x.rank - len(text.replace("...", "")))) for x, text in pairs]
    if any(len(term.labels) != term.tensor.rank for term in terms):
        raise BadModel(f"its operands do not have the axes of {equation}")
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    wanted = _labels(right, sum(not label.isalpha() for label in counts))
    result, *rest = _without_broadcast_axes([_on_diagonals(term) for term in terms])
    while rest:
        other, *rest = rest
        result = _product(result, other, {*wanted, *(x for term in rest for x in term.labels)})
    return result.summed_to(wanted).ordered(wanted)


def _labels(text: str, hidden: int) -> list[str]:
    """One label for each axis. The `hidden` axes of an ellipsis are numbered from its end."""
    before, ellipsis, after = text.partition("...")
    return [*before, *(map(str, range(hidden, 0, -1)) if ellipsis else ()), *after]


def _on_diagonals(term: _Term) -> _Term:
    """Replace each two axes of one label by their diagonal."""
    for first, second in itertools.combinations(range(term.tensor.rank), 2):
        if term.labels[first] == term.labels[second]:
            others = [axis for axis in range(term.tensor.rank) if axis not in (first, second)]
            square = term.tensor.transpose(*others, first, second)
            size = square.shape[-1]
            rows = square.reshape(*square.shape[:-2], size * size)
            diagonal = rows.part(len(others), 0, size * size, size + 1)
            return _on_diagonals(_Term(diagonal, [term.labels[x] for x in (*others, first)]))
    return term


def _without_broadcast_axes(terms: list[_Term]) -> list[_Term]:
    """Drop each axis of size one whose label has another size in another term."""
    wide = {label for term in terms for label in term.labels if term.sizes([label]) != [1]}
    narrowed = []
    for term in terms:
        labels = [x for x in term.labels if x not in wide or term.sizes([x]) != [1]]
        narrowed.append(_Term(term.tensor.reshape(*term.sizes(labels)), labels))
    return narrowed


def _product(a: _Term, b: _Term, kept: set[str]) -> _Term:
    """Multiply two terms, and sum over the labels that are not `kept`."""
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, first: list[str], second: list[str]) -> Tensor:
        groups = [batch, first, second] if batch else [first, second]
        shape = (math.prod(term.sizes(group)) for group in groups)
        return term.ordered([*batch, *first, *second]).reshape(*shape)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    if not inner:
        product = left * right
    elif left.type.is_float:
        product = left.apply("MatMul", right)
    else:
        product = (left.unsqueeze(-1) * right.unsqueeze(-3)).reduce("ReduceSum", [-2])
    shape = (*a.sizes(batch + rows), *b.sizes(columns))
    return _Term(product.reshape(*shape), batch + rows + columns)
