"""`verify`: runs only the parity gate, and ignores cached verdicts."""

from typing import TYPE_CHECKING

from samegraph.config import options as opts
from samegraph.enums import Mode, Precision, Status, Verdict
from samegraph.errors import UsageError
from samegraph.run_config import RunConfig
from samegraph.tables.formatting import short_version
from samegraph.tables.grouping import Group
from samegraph.tables.table import Line, Table
from samegraph.workloads.workload import Workload, is_verify_only

if TYPE_CHECKING:
    from samegraph.workloads.cells.cell import Cell, PreparedRun

_MARGINS = (
    "Each pair is the relative error nearest to its bound, and that bound. Absolute is the largest"
    " difference in that tensor of the whole program."
)


class Verify(Workload):
    """The `verify` command."""

    name = "verify"
    summary = "check that each backend, or an exported file, computes the same model"
    examples = (
        "verify --model net.py:build --against net.onnx",
        "verify --model net.onnx --backends onnxruntime,openvino --mode infer",
    )
    option_groups = (
        opts.AgainstOptions,
        opts.ModeOptions,
        opts.OptimizerOptions,
        opts.ReplicaOptions,
    )
    is_timed = False

    def new_cell(self, run: "PreparedRun", mode: Mode) -> "Cell":
        from samegraph.workloads.cells.verify import VerifyCell

        return VerifyCell(run, mode)

    def check(self, config: RunConfig) -> None:
        if not config.against:
            return
        options, settings = config.options, config.settings
        if config.replication:
            raise UsageError("--against cannot be used with several replicas")
        if (settings.precision, settings.data_format) != (Precision.FP32, "auto"):
            raise UsageError("--against runs two models as they are, with no --precision or layout")
        has_backends = options[opts.BackendOptions].backends != ("all",)
        if config.expect or has_backends or options[opts.ModeOptions].mode == Mode.TRAIN:
            raise UsageError(
                "--against compares two models in inference, with no --backends or --expect"
            )

    def tables(self, groups: list[Group]) -> list[Table]:
        return [_verdicts(groups)] if is_verify_only(groups) else []


def _verdicts(groups: list[Group]) -> Table:
    lines: list[Line] = []
    label = ""
    for group in groups:
        if group.label != label:
            label = group.label
            lines.append(label or "with the usual settings")
        for row in group.rows:
            # For each check that passed, the error that came closest to its bound, and that bound.
            own = row.parity.margins
            # The whole program's check has two possible keys. Result files of format 1 may use the
            # one with "nudged", if the program ran more than once.
            whole = ("replicas", "replicas nudged") if row.replicas > 1 else ("program", "nudged")
            margins = [own.get("nodes"), own.get(whole[0]) or own.get(whole[1])]
            has_verdict = row.parity.verdict != Verdict.SKIPPED or row.status == Status.OK
            verdict = row.parity.verdict if has_verdict else row.status
            errors = [f"{m['error']:.1e} < {m['allowed']:.1e}" if m else "" for m in margins]
            absolute = (margins[1] or {}).get("absolute")
            errors.append("" if absolute is None else f"{absolute:.1e}")
            lines.append((row.label, short_version(row.version), row.mode, verdict, *errors))
    has_margins = any(row.parity.margins for group in groups for row in group.rows)
    header = ("Backend", "Version", "Mode", "Parity", "Nodes", "Whole program", "Absolute")
    return Table("Parity", header, "<<<<<<<", lines, _MARGINS if has_margins else "", ("Version",))
