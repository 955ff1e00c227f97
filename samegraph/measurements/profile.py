"""The time of each operator, from the frameworks' own profilers, side by side."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from samegraph.config.flag_values import whole_number
from samegraph.config.option_groups import OptionGroup, Options, option
from samegraph.enums import Mode
from samegraph.measurements.measurement import Measurement
from samegraph.results.measures import Kernel, Profile
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import Group
from samegraph.tables.table import WIDTH, Line, Table

if TYPE_CHECKING:
    from samegraph.execution.session import BackendSession

_NO_NODE = "(no node)"
_FUSED = "A fused kernel counts for its main node, and shows as + under its others."


class ProfileOptions(OptionGroup):
    """The options for showing and saving profiles."""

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
        profile = session.row.profile = session.rpc().profile()
        prepared = session.context.prepared
        if prepared.graph.stored_dtypes:
            _use_file_operators(profile, Path(str(prepared.ref.file)))

    def tables(self, groups: list[Group]) -> list[Table]:
        return [table for group in groups for table in _tables(group)]


def _use_file_operators(profile: Profile, path: Path) -> None:
    """Name each kernel's operator as a quantised file does, and not as its arithmetic on import."""
    from samegraph.onnx_io.file import node_name, open_onnx  # slow to import

    operators = {node_name(node): node.op_type for node in open_onnx(path).model.graph.node}
    for kernel in profile.kernels:
        # A QuantizeLinear or DequantizeLinear that is fused with another node counts as that node.
        kernel.nodes.sort(
            key=lambda name: operators.get(name) in ("QuantizeLinear", "DequantizeLinear")
        )
        if kernel.nodes:
            kernel.op = operators.get(kernel.nodes[0], kernel.op)


def _tables(group: Group) -> list[Table]:
    profiles = {row.label: row.profile for row in group.rows if row.profile}
    if not profiles:
        return []
    what = group.heading("inference" if group.mode == Mode.INFER else "training")
    profiled = profiles.values()
    totals: list[Line] = [
        ["All operators", *(figure(sum(x.ms for x in each.kernels)) for each in profiled)],
        ["Step, profiled", *(figure(each.step_ms) for each in profiled)],
    ]
    legend = " ".join(f"{label}: {each.note}" for label, each in profiles.items() if each.note)
    by_operator = _lines(profiles, _operator)
    nodes = _lines(profiles, lambda x: _with_part(x.nodes[0], x) if x.nodes else None)
    alignments = "<" + ">" * len(profiles)
    header = ["Operators, ms", *profiles]
    tables = [Table(header[0], header, alignments, [what, *by_operator, *totals], legend)]
    if nodes:
        header = ["Slowest nodes, ms", *profiles]
        table = Table(header[0], header, alignments, [what, *nodes], _FUSED, is_limited_by_top=True)
        tables.append(table)
    return tables


def _operator(kernel: Kernel) -> str:
    """A kernel's line in the table: its operator, or its own name in brackets if it has none."""
    if kernel.part == "update":
        return "(update)"
    return _with_part(kernel.op, kernel) if kernel.op else f"({kernel.name})"


def _with_part(name: str, kernel: Kernel) -> str:
    """Mark the name if the kernel belongs to the backward pass."""
    return f"{name}, back" if kernel.part == "backward" else name


def _lines(profiles: dict[str, Profile], name_of: Callable[[Kernel], str | None]) -> list[Line]:
    """Sum each backend's kernel times by `name_of`, and list the names slowest first."""
    times: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    # The (node, backend) pairs whose time is counted under another node of a fused kernel.
    fused = set()
    for label, profile in profiles.items():
        total = sum(kernel.ms for kernel in profile.kernels)
        without_node: dict[str, float] = defaultdict(float)
        for kernel in profile.kernels:
            without_node[kernel.name] += 0 if kernel.nodes else kernel.ms
        for kernel in profile.kernels:
            if name := name_of(kernel):
                # Put kernels without a node on one shared line, if they take under 2% of the time.
                is_minor = name == f"({kernel.name})" and without_node[kernel.name] < 0.02 * total
                times[_NO_NODE if is_minor else name][label] += kernel.ms
            fused |= {(_with_part(node, kernel), label) for node in kernel.nodes[1:]}
    slowest = sorted(times, key=lambda name: -max(times[name].values()))
    # The room that the backends' columns leave for the names.
    width = max(24, WIDTH - sum(max(len(label), 7) + 1 for label in profiles))
    lines: list[Line] = []
    for name in slowest:
        ms = [figure(times[name].get(x)) or ("+" if (name, x) in fused else "") for x in profiles]
        lines.append([name if len(name) <= width else f"…{name[1 - width :]}", *ms])
    return lines
