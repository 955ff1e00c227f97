"""Checks that a quantised or half-precision file runs on kernels of its own precision."""

from samegraph.backends.contracts import Runner
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph


def check_kernels(runner: Runner, graph: Graph, quantised_products: int) -> None:
    """Raise `Unsupported` if the engine simulates most of the quantised products in floats.

    If it simulates some, or widens half precision, that becomes the runner's caveat.
    """
    is_half = any("float" in dtype for dtype in graph.stored_dtypes.values())
    if not (quantised_products or is_half) or (types := runner.weight_types()) is None:
        return
    integer = types.count("integer")
    # An engine may merge several products into one kernel, so count its float kernels too.
    simulated = min(quantised_products - integer, len(types) - integer)
    caveat = None
    if quantised_products and (not integer or 2 * simulated > quantised_products):
        raise Unsupported(
            f"it has integer kernels for {integer} of the file's {quantised_products} quantised"
            " convolutions and matrix products, and a simulation in floats is not timed"
        )
    if simulated > 0:
        caveat = f"it runs {simulated} of the {quantised_products} quantised products in floats"
    elif is_half and "float32" in types and "half" not in types:
        caveat = "it computes this half-precision file in float32 on this device"
    runner.caveat = "; ".join(filter(None, (runner.caveat, caveat))) or None
