"""The reference's part in finding the nodes at fault: it evaluates groups of them alone."""

from dataclasses import replace
from pathlib import Path

from samegraph.backends.executable import ProgramBuilder
from samegraph.graph.passes.modes import pruned
from samegraph.parity.reference.evaluation import Reference
from samegraph.parity.reference_data import ReferenceData, load_case


class GroupService:
    """`open_groups` comes before `evaluate_group`."""

    _builder: ProgramBuilder

    def open_groups(
        self, case: str, from_file: bool, folder: str, device: str, precision: str
    ) -> list[str]:
        """Make ready to evaluate groups of a stored case's nodes, and tell their names."""
        from samegraph.parity.reference.generation import groups_of

        self._reference, self._stored = (
            Reference(self._builder, device),
            ReferenceData(Path(folder), precision),
        )
        self._groups = groups_of(
            self._reference, load_case(Path(case), "fp32"), Path(folder), from_file
        )
        return self._groups.names

    def evaluate_group(self, names: list[str]) -> str | None:
        """Store the case of these nodes alone, and tell its path. Nothing if they have none."""
        from samegraph.parity.reference.sensitivity import group_case

        case = group_case(self._reference, self._groups.group(names))
        return str(self._reference.add_program(self._stored, "group", case)) if case else None

    def find_overflow(
        self, case: str, precision: str, before: str | None = None
    ) -> tuple[str, str] | None:
        """The first node of a stored case whose output is out of range, and what to say of it.

        With `before`, only among the nodes that lead to that tensor.
        """
        stored = load_case(Path(case), "fp32")
        if before:
            graph = replace(stored.graph, outputs=(before,), loss=None)
            stored = replace(stored, graph=pruned(graph))
        found = Reference(self._builder, "cpu").first_overflow(stored, precision)
        return (found[0].name, found[1]) if found else None
