"""Finds the nodes and the optimiser pass behind a slowdown, by timing groups of nodes alone."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from samegraph.enums import Mode
from samegraph.errors import Inconclusive, Unsupported
from samegraph.execution.context import RunContext, start_configured
from samegraph.execution.group_search import smallest_group
from samegraph.ipc.protocol import BackendService
from samegraph.models.reference_client import ReferenceClient
from samegraph.parity.reference_data import Case, ReferenceData, load_case
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import paired_ratio, time_of

# A group is at fault if it has this share of the time that the whole model loses.
_SHARE = 0.5
# A comparison starts with few rounds. If it finds a group or a pass at fault, more must confirm it.
_FIRST_ROUNDS, _CONFIRMING_ROUNDS = 3, 12


@dataclass(frozen=True)
class SlowNodes:
    """The smallest group of nodes that accounts for half of a release's slowdown."""

    names: list[str]
    case: Case
    passes: list[str]
    """The optimiser's pass that makes them slow, if there is one."""
    detail: str


def find_slow_nodes(
    context: RunContext, mode: Mode, good: BackendSpec, bad: BackendSpec, folder: Path
) -> SlowNodes:
    """Time groups of nodes on both releases. Their cases are stored in `folder`.

    Raises `Inconclusive` if no group is clearly slower.
    """
    data = ReferenceData(context.reference_data(mode), context.config.target.precision)
    if not data.paths("program"):
        raise Inconclusive("the whole model has no reference")
    whole = data.paths("program")[0]
    with ExitStack() as opened:
        services: list[BackendService] = []
        for backend in (good, bad):
            worker = start_configured(context.launcher, context.config, backend, mode).worker
            opened.callback(worker.close)
            services.append(worker.rpc(context.prepared.tracing_seconds))
            context.prepared.for_mode(mode).load_into(services[-1], mode)
        fast, slow = map(_Program, services)
        if not (lost_ms := _lost_ms(fast, slow, whole)):
            raise Inconclusive("a short run at the reference's batch size does not show it")
        reference = ReferenceClient(context.config.target, context.launcher, context.progress)
        opened.callback(reference.close)
        doing = f"{bad.label}: looking for the nodes that became slower"
        from_file, target = slow.service.reads_the_file(), context.config.target
        names = reference.rpc(doing).open_groups(str(whole), from_file, str(folder), target)
        found = smallest_group(reference, names, partial(_loses, fast, slow, _SHARE * lost_ms))
        if found is None or not (own_ms := _lost_ms(fast, slow, found[1])):
            raise Inconclusive("no group of nodes has half of it")
        group, path = found
        passes = _pass_at_fault(slow, _SHARE * own_ms, path)
    detail = (
        f"these nodes alone take {own_ms:.3g} ms more than on {good.label}, and the whole model"
        f" {lost_ms:.3g} ms more"
    )
    return SlowNodes(group, load_case(path, data.precision), passes, detail)


@dataclass(frozen=True)
class _Program:
    """One release's worker, with these optimiser passes off."""

    service: BackendService
    passes_off: tuple[str, ...] = ()


def _lost_ms(fast: _Program, slow: _Program, case: Path, rounds: int = _CONFIRMING_ROUNDS) -> float:
    """Time a case in alternating blocks. Returns 0 unless `slow` clearly takes longer."""
    fast_times, slow_times = [], []
    for _ in range(rounds):
        fast_times.append(fast.service.time_case(str(case), fast.passes_off))
        slow_times.append(slow.service.time_case(str(case), slow.passes_off))
    ratio = paired_ratio(slow_times, fast_times)
    lowest = ratio.interval[0] if ratio.interval else ratio.value
    return (ratio.value - 1) * time_of(fast_times).value if lowest > 1 else 0


def _loses(fast: _Program, slow: _Program, ms: float, case: Path) -> bool:
    """Whether `slow` takes at least this much longer."""
    try:
        return _lost_ms(fast, slow, case, _FIRST_ROUNDS) >= ms and _lost_ms(fast, slow, case) >= ms
    except Unsupported:  # it cannot run these nodes alone, or without that pass
        return False


def _pass_at_fault(slow: _Program, ms: float, case: Path) -> list[str]:
    """The first pass without which the release is this much faster, if there is one."""
    for name in slow.service.pass_names():
        if _loses(_Program(slow.service, (name,)), slow, ms, case):
            return [name]
    return []
