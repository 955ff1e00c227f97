"""The reference's part in finding the nodes at fault: it evaluates groups of them alone."""

from dataclasses import replace
from pathlib import Path

from samegraph.backends.executable import ProgramBuilder
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.passes.modes import pruned
from samegraph.ipc.reference_protocol import ReferenceService
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference_data import ReferenceData, load_case


class GroupService(ReferenceService):
    """`open_groups` comes before `evaluate_group`."""

    _builder: ProgramBuilder

    def open_groups(self, case: str, from_file: bool, folder: str, target: Target) -> list[str]:
        from samegraph.parity.reference.generation import groups_of

        self._reference = Reference(self._builder, target.device)
        self._stored = ReferenceData(Path(folder), target.precision)
        whole = load_case(Path(case), Precision.FP32)
        self._groups = groups_of(self._reference, whole, Path(folder), from_file)
        return self._groups.names

    def evaluate_group(self, names: list[str]) -> str | None:
        from samegraph.parity.reference.sensitivity import group_case

        case = group_case(self._reference, self._groups.group(names))
        return str(self._reference.add_program(self._stored, "group", case)) if case else None

    def find_overflow(
        self, case: str, precision: Precision, before: str | None = None
    ) -> tuple[str, str] | None:
        stored = load_case(Path(case), Precision.FP32)
        if before:
            graph = replace(stored.graph, outputs=(before,), loss=None)
            stored = replace(stored, graph=pruned(graph))
        found = Reference(self._builder, "cpu").first_overflow(stored, precision)
        return (found[0].name, found[1]) if found else None
