"""Finds the passes of a framework's graph optimiser that make a case fail."""

from collections.abc import Iterator
from contextlib import contextmanager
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


def pass_names(builder: ProgramBuilder) -> list[str]:
    """The passes that the backend can switch off."""
    return _plugin(builder).names(builder.target) if hasattr(builder.runner, "PASSES") else []


@contextmanager
def without_passes(builder: ProgramBuilder, passes: list[str]) -> Iterator[ProgramBuilder]:
    """Yield a builder whose programs run without these passes, inside the `with` block."""
    if not pass_names(builder):
        yield builder
        return
    with _plugin(builder).without(passes) as create:
        yield replace(builder, runner=SimpleNamespace(create=create))


def _plugin(builder: ProgramBuilder) -> PassesModule:
    plugin: PassesModule = load_plugin(vars(builder.runner)["PASSES"])
    return plugin


def passes_at_fault(builder: ProgramBuilder, case: Case) -> list[str]:
    """A smallest set of passes without which a failing case is right. Empty if there is none."""

    def is_right_without(passes: list[str]) -> bool:
        with without_passes(builder, passes) as changed:
            try:
                return check_node_group(changed, case).verdict == Verdict.PASS
            except Unsupported:  # the model needs one of them
                return False

    names = pass_names(builder)
    # The fault may not show in the plug-in's programs.
    if not names or is_right_without([]):
        return []
    if single := next((name for name in names if is_right_without([name])), None):
        return [single]
    return (is_right_without(names) and smallest_failing(names, is_right_without)) or []
