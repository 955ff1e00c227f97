"""Finds the passes of a framework's graph optimiser that make a case fail."""

from dataclasses import replace
from types import SimpleNamespace

from samegraph.backends.contracts import PassesModule
from samegraph.backends.executable import ProgramBuilder
from samegraph.enums import Verdict
from samegraph.errors import Unsupported
from samegraph.parity.checks.gate import check_node_group
from samegraph.parity.reduction import smallest_failing
from samegraph.parity.reference_data import Case
from samegraph.plugins import load_plugin


def passes_at_fault(builder: ProgramBuilder, case: Case) -> list[str]:
    """A smallest set of passes without which a failing case is right. Empty if there is none."""
    if not (reference := getattr(builder.runner, "PASSES", None)):
        return []
    plugin: PassesModule = load_plugin(reference)

    def is_right_without(passes: list[str]) -> bool:
        with plugin.without(passes) as create:
            changed = replace(builder, runner=SimpleNamespace(create=create))
            try:
                return check_node_group(changed, case).verdict == Verdict.PASS
            except Unsupported:  # the model needs one of them
                return False

    if is_right_without([]):  # the fault does not show in the plug-in's programs
        return []
    names = plugin.names(builder.target)
    if single := next((name for name in names if is_right_without([name])), None):
        return [single]
    return (is_right_without(names) and smallest_failing(names, is_right_without)) or []
