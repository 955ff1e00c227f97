"""Finds the nodes and the cause behind a backend's failure, and saves a reproducer.

A case is a graph with inputs and the reference's outputs, on which the gate checks a backend.
A verdict's `part` names the check that failed, such as `nodes`, which runs each node in isolation.
A reproducer is a folder with only the nodes at fault, as an ONNX file.
"""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from samegraph.enums import Mode, Precision, Verdict
from samegraph.errors import Failure, ModelFailure, OutOfMemory, Timeout, WorkerDied
from samegraph.execution.context import RunContext
from samegraph.execution.group_search import smallest_group
from samegraph.execution.rows import apply_verdict
from samegraph.files.cache import scratch_folder
from samegraph.graph.model import Graph
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import BackendService
from samegraph.models.reference_client import ReferenceClient
from samegraph.onnx_io.file import node_name, open_onnx
from samegraph.parity.findings import describe_node
from samegraph.parity.onnx_files.nodes import describe_onnx_node
from samegraph.parity.overflow import as_overflow
from samegraph.parity.reference_data import Case, ReferenceData, load_case
from samegraph.parity.reproducer import node_case, save_reproducer, with_inputs
from samegraph.results.records import Parity, Row

# The checks that cover many nodes, so that the ones at fault must be searched for: loading the
# model, and running a group of nodes, the whole program, or the same on rescaled inputs.
_PARTS_TO_REDUCE = ("load", "fusions", "program", "rescaled", "segments", "whole")
# By operand: the cause and its explanation, if an integer kernel is right once that is clipped.
_INTEGER_OVERFLOWS = {
    "bias": (
        "overflow",
        "its bias is so large that the int32 sum overflows. A channel whose weights are all tiny"
        " gets such a bias: quantise with a MinimumRealRange, or per tensor",
    ),
    "weights": (
        "kernel",
        "its integer kernel saturates, and is right with 7-bit weights. Processors without VNNI add"
        " 8-bit products in 16 bits: quantise with reduce_range for them, or run"
        " onnxruntime:x64quantprecision=on",
    ),
}


@dataclass
class Diagnosis:
    """Adds the nodes at fault and the cause to a failed row. `worker` is the failed worker."""

    context: RunContext
    row: Row
    worker: Worker[BackendService]
    reference_data: ReferenceData

    def __post_init__(self) -> None:
        context = self.context
        self._prepared = context.prepared.for_mode(self.row.mode)
        # If the model has unsupported nodes, the cases are of the other ones.
        self._graph = self.reference_data.readable_graph() or self._prepared.graph
        self._reference = ReferenceClient(context.config.target, context.launcher, context.progress)

    def run(self) -> None:
        """Update the row's verdict with the nodes at fault and the cause, if they are found."""
        parity = self.row.parity
        with closing(self._reference):
            if parity.part == "nodes" and self._graph.stored_dtypes:
                self._explain_low_precision_node()
            elif parity.part == "left-out":
                cases = self.reference_data.cases("left-out")
                case = next(each for each in cases if each.nodes == [parity.first_bad_node])
                self._conclude(replace(parity, node=None), case)
            elif parity.part == "nodes" and parity.node:
                # Each output is described as [name, type, shape].
                self._explain_node(parity.node["outputs"][0][0])
            elif parity.cause == "overflow":
                apply_verdict(self.row, self._in_the_files_terms(parity))
            elif parity.part in _PARTS_TO_REDUCE and not self._reduce():
                unknown = f"{parity.detail}; the node at fault is not known"
                apply_verdict(self.row, replace(parity, detail=unknown))

    def _explain_node(self, output: str) -> None:
        """Blame the node with this output, or in fp16 an earlier node that overflows."""
        parity = self.row.parity
        programs = self.reference_data.paths("program")
        # An `error` of None means that the wrong tensor was not finite.
        if self.reference_data.precision == Precision.FP16 and parity.error is None and programs:
            parity = self._as_overflow(programs[0], before=output) or parity
        case = node_case(output, self._graph, self.reference_data)
        if self.row.mode == Mode.INFER and parity.cause == "kernel":
            with scratch_folder() as scratch:
                stored = ReferenceData(scratch, self.reference_data.precision)
                parity = self._with_passes(parity, stored.add("node", case, case.bounds))
        self._conclude(parity, case)

    def _explain_low_precision_node(self) -> None:
        """Find why a node of a quantised or half-precision file fails, and save its case."""
        data = self.reference_data
        parity = replace(self.row.parity, node=None)
        paths = data.paths("conversions") + data.paths("nodes")
        cases = ((path, load_case(path, data.precision)) for path in paths)
        path, case = next(pair for pair in cases if pair[1].nodes == [parity.first_bad_node])
        if explained := self._as_integer_overflow(parity, path):
            parity = explained
        elif not self._reference.rpc().is_confirmed(str(path)):
            detail = (
                f"node {parity.first_bad_node} differs from samegraph's reference, but so does"
                " every evaluator, so samegraph may have misread it"
            )
            apply_verdict(
                self.row, Parity(verdict=Verdict.INCONCLUSIVE, part="source", detail=detail)
            )
            return
        elif _passed(self._verdict(path, optimized=False)):
            detail = f"{parity.detail}; it is right with optimisations off"
            parity = self._with_passes(replace(parity, cause="optimizer", detail=detail), path)
        self._conclude(parity, case)

    def _as_integer_overflow(self, parity: Parity, path: Path) -> Parity | None:
        """The verdict with its cause, if the case passes with a smaller bias or smaller weights."""
        for operand, (cause, explanation) in _INTEGER_OVERFLOWS.items():
            with scratch_folder() as scratch:
                reduced = self._reference.rpc().with_reduced_range(str(path), operand, str(scratch))
                if reduced and _passed(self._verdict(Path(reduced))):
                    return replace(parity, cause=cause, detail=f"{parity.detail}; {explanation}")
        return None

    def _reduce(self) -> bool:
        """Name the smallest group of nodes that still fails, and tell whether there is one."""
        parity, graph = self.row.parity, self._graph
        # Do not search after a wrong weight update, or in training without a canonical graph.
        if parity.direction == "update" or (graph.unsupported_reason and graph.training):
            return False
        # The `load` check has no cases of its own, so it uses the whole program's.
        parts = ("program", "whole") if parity.part == "load" else (str(parity.part),)
        whole = [path for part in parts for path in self.reference_data.paths(part)]
        if (start := next((path for path in whole if self._fails(path)), None)) is None:
            return False
        with scratch_folder() as scratch, suppress(ModelFailure):
            if found := self._smallest_group(start, scratch):
                group, path = found
                case = load_case(path, self.reference_data.precision)
                overflow = None if case.graph.unsupported_reason else self._as_overflow(path)
                blamed = overflow or self._blamed(group, case, path)
                self._conclude(blamed, with_inputs(case, graph))
                return True
        return False

    def _smallest_group(self, start: Path, scratch: Path) -> tuple[list[str], Path] | None:
        """The smallest failing group of this case's nodes, and the path of the group's case."""
        doing = f"{self.row.label} ({self.row.mode}): looking for the nodes at fault"
        target = replace(self.context.config.target, precision=self.reference_data.precision)
        # Some backends run the ONNX file itself, so their groups must be cut from that file.
        from_file = self.worker.rpc().reads_the_file()
        names = self._reference.rpc(doing).open_groups(str(start), from_file, str(scratch), target)
        return smallest_group(self._reference, names, self._fails)

    def _as_overflow(self, case: Path, before: str | None = None) -> Parity | None:
        """The row's verdict with the first node of the case that overflows, if one does."""
        precision = self.reference_data.precision
        if not (found := self._reference.rpc().find_overflow(str(case), precision, before)):
            return None
        name, text = found
        return _with_nodes(as_overflow(self.row.parity, text), [name], self._graph)

    def _verdict(self, path: Path, optimized: bool = True) -> Parity | None:
        """A case's verdict. None if the backend cannot run it, or cannot do so unoptimised."""
        seconds = self._prepared.tracing_seconds
        try:
            return self.worker.rpc(seconds).check_case(str(path), optimized)
        except (WorkerDied, OutOfMemory, Timeout):
            raise
        except Failure:
            return None

    def _fails(self, path: Path) -> bool:
        """Whether the case fails as the row did: both while loading, or both while running."""
        parity = self._verdict(path)
        if parity is None or parity.verdict != Verdict.FAIL:
            return False
        return (parity.part == "load") == (self.row.parity.part == "load")

    def _blamed(self, group: list[str], case: Case, path: Path) -> Parity:
        """The row's verdict, with this group as the nodes at fault and with the likely cause."""
        parity = self._as_integer_overflow(self.row.parity, path) if case.nodes else None
        if parity is None:
            parity = _with_cause(self.row.parity, group, self._verdict(path, optimized=False))
            parity = self._with_passes(parity, path)
        return _with_nodes(parity, group, case.graph)

    def _with_passes(self, parity: Parity, path: Path) -> Parity:
        """Add the optimiser's passes without which the case is right, if the backend finds any."""
        passes = []
        with suppress(Failure):  # a framework that fails without a pass must not cost the nodes
            passes = self.worker.rpc(self._prepared.tracing_seconds).passes_at_fault(str(path))
        if not passes:
            return parity
        detail = f"{parity.detail}; it is right without {', '.join(passes)}"
        return replace(parity, cause="optimizer", passes=passes, detail=detail)

    def _conclude(self, parity: Parity, case: Case) -> None:
        """Store the final verdict in the row, and save the case as a reproducer."""
        apply_verdict(self.row, parity := self._in_the_files_terms(parity))
        if folder := self.context.config.reproducers:
            parity.reproducer = str(save_reproducer(self.row, case, folder))

    def _in_the_files_terms(self, parity: Parity) -> Parity:
        """Describe the node as the ONNX file has it, since import may change its operator."""
        if not (file := self._prepared.ref.file):
            return parity
        graph = open_onnx(Path(file)).model.graph
        for node in graph.node:
            is_other = parity.node is None or parity.node["op"] != node.op_type
            if node_name(node) == parity.first_bad_node and is_other:
                own = self._graph
                types = {
                    name: replace(kind, dtype=own.stored_dtypes.get(name, kind.dtype))
                    for name, kind in own.types.items()
                }
                return replace(parity, node=describe_onnx_node(node, graph, types))
        return parity


def _passed(parity: Parity | None) -> bool:
    return parity is not None and parity.verdict == Verdict.PASS


def _with_nodes(parity: Parity, names: list[str], graph: Graph) -> Parity:
    # Import may split one node into several that share its name. Describe the last.
    parts = [node for node in graph.nodes if node.name == names[0]]
    node = describe_node(parts[-1], graph) if parts else None
    return replace(parity, first_bad_node=names[0], bad_nodes=names, node=node)


def _with_cause(parity: Parity, group: list[str], unoptimized: Parity | None) -> Parity:
    """Add the cause. `unoptimized` is the group's verdict with graph optimisations off, if any."""
    cause: str | None
    if len(group) == 1:
        cause, text = "kernel", f"node {group[0]} fails alone"
    else:
        cause, text = "optimizer", f"nodes {', '.join(group)} fail together"
    if _passed(unoptimized):
        cause, text = "optimizer", f"{text}, but not with optimisations off"
    elif unoptimized:
        cause = "kernel" if len(group) == 1 else None
        text += ", also with optimisations off"
    return replace(parity, cause=cause, detail=f"{parity.detail}; {text}")
