"""Generates the reference data for a file that has a canonical graph only in part.

The readable part gets the usual cases. Each node that is left out gets a case whose expected
outputs two engines agree on, if they do.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from samegraph.backends.contracts import Source
from samegraph.enums import Precision, Verdict
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays, Graph
from samegraph.onnx_io.file import node_name, open_onnx
from samegraph.onnx_io.from_onnx import inputs_like, read_for_batch
from samegraph.parity.left_out import Handling
from samegraph.parity.low_precision.generation import generate_file_cases
from samegraph.parity.observation import OUTPUT
from samegraph.parity.onnx_files.evaluators import run_reference_evaluator
from samegraph.parity.onnx_files.splitting import SplitFile, is_random
from samegraph.parity.perturbation import perturbable, perturbed
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference.generation import generate_reference_data
from samegraph.parity.reference.node_by_node import ill_conditioned_nodes
from samegraph.parity.reference.source_check import unconfirmed
from samegraph.parity.reference.without_graph import PLAINLY_WRONG, add_whole_file, case_from_file
from samegraph.parity.reference_data import ReferenceData
from samegraph.results.records import Parity

# ONNX's evaluator loops in Python, and would take hours over a detector's thousands of boxes.
_SECOND_ENGINE_SECONDS = 15


def generate_in_parts(
    reference: Reference,
    graph: Graph,
    inputs: Arrays,
    other: Arrays,
    fixed: list[str],
    source: Source,
    recorded: Arrays,
    data: ReferenceData,
) -> Parity | None:
    """Store the cases in `data`. Returns a verdict if no backend can pass.

    `fixed` names the inputs that never change. The rest is as for `generate_reference_data`.
    """
    if source.file is None:  # a module that cannot be exported
        return Parity(detail=f"there is no reference: {graph.unsupported_reason}")
    try:
        unverified = add_whole_file(reference, graph, inputs, source, recorded, data)
    except Unsupported as error:
        return Parity(detail=f"there is no reference: {graph.unsupported_reason}; {error}")
    # The engines run the file in its own precision, which says little about another.
    if unverified.verdict == Verdict.SKIPPED and data.precision == Precision.FP32:
        with suppress(Unsupported):
            split = SplitFile(Path(source.file), inputs, fixed, data.folder / "recording.onnx")
            return _add_parts(reference, split, other, data)
    return unverified


def _add_parts(
    reference: Reference, split: SplitFile, other: Arrays, data: ReferenceData
) -> Parity | None:
    """Store the cases of the file's nodes. Raises `Unsupported` if none can be checked."""
    graph, fed = _save_readable(split, data.readable_file)
    # Leave out the nodes that magnify rounding errors, or nothing after them could be compared.
    if graph and not graph.stored_dtypes and (amplifying := ill_conditioned_nodes(graph, fed)):
        split.leave_out(amplifying, "it magnifies rounding errors")
        graph, fed = _save_readable(split, data.readable_file)
    handled = {}
    for index, node in enumerate(split.left_out):
        own_file = data.folder / f"node-{index}.onnx"
        handled[node_name(node)] = _add_node(split, node, own_file, reference.seed, data)
    if graph is None:
        if Handling.COMPARED not in handled.values():
            raise Unsupported("none of its nodes can be checked")
        data.set_parts(None, handled, split.reasons)
        return None
    source = Source(file=str(data.readable_file))
    if graph.stored_dtypes:
        error = generate_file_cases(reference, graph, fed, source, {}, data)
    else:
        # The recorded tensors have no second batch, so change them by about 50%.
        changed = perturbed(perturbable(fed), 0.5, np.random.default_rng([reference.seed, 8]))
        second = fed | changed | {name: x for name, x in other.items() if name in fed}
        error = generate_reference_data(reference, graph, [fed], second, source, {}, data)
    data.set_parts(graph, handled, split.reasons)
    return error


def _save_readable(split: SplitFile, path: Path) -> tuple[Graph | None, Arrays]:
    """Write the readable part's file, if there is such a part. Returns its graph and inputs."""
    if (readable := split.readable()) is None:
        return None, {}
    model, inputs = readable
    onnx.save(model, path, format="protobuf")
    graph = read_for_batch(open_onnx(path), inputs)
    if graph.unsupported_reason:
        raise Unsupported(graph.unsupported_reason)
    return graph, inputs


def _add_node(
    split: SplitFile, node: onnx.NodeProto, path: Path, seed: int, data: ReferenceData
) -> Handling:
    """Store the case of a node that is left out, if a second engine confirms its outputs."""
    if (alone := split.alone(node)) is None:
        return Handling.NO_TENSOR
    model, inputs = alone
    # A Dropout is left out only if it is switched on.
    if node.op_type == "Dropout" or any(map(is_random, model.graph.node)):
        return Handling.RANDOM
    onnx.save(model, path, format="protobuf")
    outputs = tuple(value.name for value in model.graph.output)
    bare = Graph((), inputs_like(inputs).types, tuple(inputs), outputs)
    case = case_from_file(replace(bare, unsupported_reason="it is one node"), path, inputs, seed)
    bounds = {name: min(bound, PLAINLY_WRONG) for name, bound in case.bounds[OUTPUT].items()}
    case = replace(case, bounds={OUTPUT: bounds}, nodes=[node_name(node)])
    second = None
    with suppress(Exception), _time_limit(_SECOND_ENGINE_SECONDS):
        second = run_reference_evaluator(path, inputs, outputs)
    if second is None:
        return Handling.ONE_ENGINE
    if unconfirmed(case, second).expected[OUTPUT]:
        return Handling.DISPUTED
    data.add("left-out", case)
    return Handling.COMPARED


@contextmanager
def _time_limit(seconds: int) -> Iterator[None]:
    """Raise `TimeoutError` in the `with` block after this long."""

    def expire(*_: object) -> None:
        raise TimeoutError

    handler = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
