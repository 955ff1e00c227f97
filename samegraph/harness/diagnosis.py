"""Finds the nodes and the cause behind a backend's failure, and saves a reproducer."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from samegraph.cache import scratch_folder
from samegraph.errors import Died, Failure, ModelFailure, OutOfMemory, Timeout
from samegraph.harness.reference import ReferenceWorker
from samegraph.harness.rows import settle
from samegraph.harness.setting import Setting
from samegraph.parity.evidence import Case, Evidence, load_case
from samegraph.parity.file_nodes import described_in_file
from samegraph.parity.findings import described
from samegraph.parity.overflow import as_overflow
from samegraph.parity.reduction import smallest_failing
from samegraph.parity.reproducer import node_case, save_reproducer, with_inputs
from samegraph.reading.file import node_name, open_onnx
from samegraph.results import Parity, Row
from samegraph.workers.process import Worker

_CASES_OF_PART = {
    "load": "program",
    "program": "program",
    "rescaled": "rescaled",
    "segments": "segments",
}


class Diagnosis:
    """Adds what it finds to a row that has failed. `worker` is the one that failed."""

    def __init__(self, setting: Setting, row: Row, worker: Worker, evidence: Evidence) -> None:
        self._setting, self._row, self._worker, self._evidence = setting, row, worker, evidence
        self._subject = setting.subject.for_mode(row.mode)

    def run(self) -> None:
        parity, graph = self._row.parity, self._subject.graph
        if parity.part == "nodes" and parity.node:
            case = node_case(parity.node["outputs"][0][0], graph, self._evidence)
            self._conclude(parity, case)
        elif parity.cause == "overflow":
            settle(self._row, self._in_the_files_terms(parity))
        elif parity.part in _CASES_OF_PART and not self._reduce():
            unknown = f"{parity.detail}; the node at fault is not known"
            settle(self._row, replace(parity, detail=unknown))

    def _reduce(self) -> bool:
        """Name the smallest group of nodes that still fails, and tell whether there is one."""
        setting, parity = self._setting, self._row.parity
        if parity.direction == "update" or (
            self._subject.graph.opaque and self._row.mode == "train"
        ):
            return False
        whole = self._evidence.paths(_CASES_OF_PART[str(parity.part)])
        if (start := next((path for path in whole if self._fails(path)), None)) is None:
            return False
        reference = ReferenceWorker(setting.plan.target, setting.launcher, setting.progress)
        with scratch_folder() as scratch, closing(reference), suppress(ModelFailure):
            doing = f"{self._row.label} ({self._row.mode}): looking for the nodes at fault"
            names = reference.call(
                doing,
                "open_groups",
                case=str(start),
                from_file=self._worker.call("reads_the_file"),
                folder=str(scratch),
                device=setting.plan.target.device,
                precision=self._evidence.precision,
            )
            paths: dict[tuple[str, ...], str] = {}

            def fails(group: list[str]) -> bool:
                with suppress(ModelFailure):  # these nodes make no model on their own
                    paths[(*group,)] = reference.call(None, "evaluate_group", names=group)
                return bool(path := paths.get((*group,))) and self._fails(Path(str(path)))

            group = smallest_failing(names, fails)
            if group is None or not ((*group,) in paths or fails(group)):
                return False
            path = paths[(*group,)]
            case = load_case(Path(path), self._evidence.precision)
            overflow = (
                None if case.graph.opaque else reference.call(None, "find_overflow", case=path)
            )
            self._conclude(self._blamed(group, case, Path(path), overflow), case)
            return True
        return False

    def _verdict(self, path: Path, optimized: bool = True) -> Parity | None:
        """Nothing if the backend cannot run the case, or has no way to do so unoptimised."""
        seconds = self._subject.tracing_seconds
        try:
            reply = self._worker.call("check_case", seconds, path=str(path), optimized=optimized)
        except (Died, OutOfMemory, Timeout):
            raise
        except Failure:
            return None
        return reply and Parity(**reply)

    def _fails(self, path: Path) -> bool:
        verdict, to_load = self._verdict(path), self._row.parity.part == "load"
        return bool(verdict and verdict.verdict == "fail" and (verdict.part == "load") == to_load)

    def _blamed(
        self, group: list[str], case: Case, path: Path, overflow: list[str] | None
    ) -> Parity:
        parity = self._row.parity
        if overflow:
            group, parity = overflow[:1], as_overflow(parity, overflow[1])
        else:
            parity = _with_cause(parity, group, self._verdict(path, optimized=False))
        parts = [node for node in case.graph.nodes if node.name == group[0]]
        node = described(parts[-1], case.graph) if parts else None
        return replace(parity, first_bad_node=group[0], bad_nodes=group, node=node)

    def _conclude(self, parity: Parity, case: Case) -> None:
        settle(self._row, parity := self._in_the_files_terms(parity))
        if folder := self._setting.plan.reproducers:
            case = case if parity.part == "nodes" else with_inputs(case, self._subject.graph)
            parity.reproducer = str(save_reproducer(self._row, case, folder))

    def _in_the_files_terms(self, parity: Parity) -> Parity:
        """The user's node may have become canonical ones of other operators."""
        if not (file := self._subject.handle.file):
            return parity
        graph = open_onnx(Path(file)).model.graph
        for node in graph.node:
            is_other = parity.node is None or parity.node["op"] != node.op_type
            if node_name(node) == parity.first_bad_node and is_other:
                return replace(
                    parity, node=described_in_file(node, graph, self._subject.graph.types)
                )
        return parity


def _with_cause(parity: Parity, group: list[str], unoptimized: Parity | None) -> Parity:
    """`unoptimized` is the group's verdict with graph optimisations off, where there is one."""
    is_single = len(group) == 1
    cause: str | None = "kernel" if is_single else "optimizer"
    text = (
        f"node {group[0]} fails alone" if is_single else f"nodes {', '.join(group)} fail together"
    )
    if unoptimized and unoptimized.verdict == "pass":
        cause, text = "optimizer", f"{text}, but not with optimisations off"
    elif unoptimized:
        cause, text = "kernel" if is_single else None, f"{text}, also with optimisations off"
    return replace(parity, cause=cause, detail=f"{parity.detail}; {text}")
