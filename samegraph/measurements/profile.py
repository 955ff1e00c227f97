"""The time of each operator, from the frameworks' own profilers, side by side."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from samegraph.config.option_groups import OptionGroup, Options, option, whole_number
from samegraph.enums import Mode
from samegraph.measurements.measurement import Measurement
from samegraph.results.measures import Kernel, Profile
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import Group
from samegraph.tables.table import WIDTH, Line, Table

if TYPE_CHECKING:
    from samegraph.execution.session import BackendSession

_NO_NODE = "(no node)"


class ProfileOptions(OptionGroup):
    """What becomes of the profiles."""

    title = "output"
    trace: str | None = option("write the operators' timeline, for Perfetto", "PATH")
    top: int = option("list this many slowest nodes (default: 15)", "N", 15, whole_number(0, 10**6))


class OperatorProfile(Measurement):
    """Profiles a fresh copy of the timed program."""

    name = "profile"
    commands = ("profile",)
    option_groups = (ProfileOptions,)

    def is_requested(self, options: Options) -> bool:
        return True

    def collect(self, session: "BackendSession") -> None:
        session.show_progress("profiling")
        session.row.profile = session.rpc().profile()

    def tables(self, groups: list[Group]) -> list[Table]:
        return [table for group in groups for table in _tables(group)]


def _tables(group: Group) -> list[Table]:
    profiles = {row.label: row.profile for row in group.rows if row.profile}
    if not profiles:
        return []
    what = group.heading("inference" if group.mode == Mode.INFER else "training")
    everyone = profiles.values()
    totals: list[Line] = [
        ["All operators", *(figure(sum(x.ms for x in each.kernels)) for each in everyone)],
        ["Step, profiled", *(figure(each.step_ms) for each in everyone)],
    ]
    legend = " ".join(f"{label}: {each.note}" for label, each in profiles.items() if each.note)
    by_operator = _lines(profiles, _operator)
    nodes = _lines(profiles, lambda x: _with_part(x.nodes[0], x) if x.nodes else None)
    alignments = "<" + ">" * len(profiles)
    fusing = "A fused kernel counts for its main node, and shows as + under its others."
    by_node = "Slowest nodes, ms"
    tables = [
        Table(
            "Operators, ms",
            ["Operators, ms", *profiles],
            alignments,
            [what, *by_operator, *totals],
            legend,
        ),
        Table(
            by_node,
            [by_node, *profiles],
            alignments,
            [what, *nodes],
            fusing,
            is_limited_by_top=True,
        ),
    ]
    return tables if nodes else tables[:1]


def _operator(kernel: Kernel) -> str:
    if kernel.part == "update":
        return "(update)"
    return _with_part(kernel.op, kernel) if kernel.op else f"({kernel.name})"


def _with_part(name: str, kernel: Kernel) -> str:
    return f"{name}, back" if kernel.part == "backward" else name


def _lines(profiles: dict[str, Profile], name_of: Callable[[Kernel], str | None]) -> list[Line]:
    times: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    fused = set()
    for label, profile in profiles.items():
        total = sum(kernel.ms for kernel in profile.kernels)
        unplaced: dict[str, float] = defaultdict(float)
        for kernel in profile.kernels:
            unplaced[kernel.name] += 0 if kernel.nodes else kernel.ms
        for kernel in profile.kernels:
            if name := name_of(kernel):
                # The framework's own work gets a line only where it matters.
                is_minor = name == f"({kernel.name})" and unplaced[kernel.name] < 0.02 * total
                times[_NO_NODE if is_minor else name][label] += kernel.ms
            fused |= {(_with_part(node, kernel), label) for node in kernel.nodes[1:]}
    slowest = sorted(times, key=lambda name: -max(times[name].values()))
    room = max(24, WIDTH - sum(max(len(label), 7) + 1 for label in profiles))
    return [
        [
            name if len(name) <= room else f"…{name[1 - room :]}",
            *(figure(times[name].get(x)) or "+" * ((name, x) in fused) for x in profiles),
        ]
        for name in slowest
    ]
