"""Operator tables for importers that support no opset after 17."""

from collections.abc import Callable

from samegraph.graph.builder import Tensor
from samegraph.graph.decompositions.table import DECOMPOSITIONS
from samegraph.graph.operators import OperatorTable
from samegraph.graph.shapes import REDUCTIONS

from .table import INFERENCE, settled, unchanged

_FIRST_OPSETS = {
    **dict.fromkeys(("Gelu", "GridSample", "RFFT"), 20),
    "GroupNormalization": 18,
    "LayerNormalization": 17,
}


def table_for(importer: str, opset: int) -> OperatorTable:
    """Make an importer's table. What its opset lacks is decomposed, as an exporter would do."""
    table = INFERENCE.copy_for(importer)

    def with_axes_as_attribute(op: str) -> Callable[..., Tensor]:
        table.register(f"Settled{op}")(unchanged(op))
        return lambda x, **attributes: settled(x.apply(op, **attributes))

    for op, first in _FIRST_OPSETS.items():
        if opset < first:
            table.rewrite(op)(DECOMPOSITIONS[op])
    table.rewrite("Pad", when=lambda x, mode, **_: mode == "wrap")(DECOMPOSITIONS["Pad"])
    for op in set(REDUCTIONS) - {"ReduceSum"}:
        table.rewrite(op)(with_axes_as_attribute(op))
    return table
