"""Finds the nodes and the optimiser pass behind a slowdown, by timing groups of nodes alone."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from samegraph.bisection.groups import NodesAtFault, find_group, loaded_worker, whole_case
from samegraph.enums import Mode
from samegraph.errors import Inconclusive, Unsupported
from samegraph.execution.context import RunContext
from samegraph.ipc.protocol import BackendService
from samegraph.run_config import BackendSpec
from samegraph.stats.intervals import paired_ratio, time_of

# A group is at fault if it has this share of the whole model's extra time.
_SHARE = 0.5
# A comparison starts with few rounds. If it finds a group or a pass at fault, more must confirm it.
_FIRST_ROUNDS, _CONFIRMING_ROUNDS = 3, 12


def find_slow_nodes(
    context: RunContext, mode: Mode, good: BackendSpec, bad: BackendSpec, folder: Path
) -> NodesAtFault:
    """Find the smallest group of nodes that has half of the slowdown. Its case is in `folder`.

    Raises `Inconclusive` if no group is clearly slower.
    """
    whole = whole_case(context, mode)
    with (
        closing(loaded_worker(context, good, mode)) as old,
        closing(loaded_worker(context, bad, mode)) as new,
    ):
        fast, slow = (_Engine(x.rpc(context.prepared.tracing_seconds)) for x in (old, new))
        if not (whole_ms := _extra_ms(fast, slow, whole)):
            raise Inconclusive("a short run at the reference's batch size does not show it")
        shows_fault = partial(_is_slower_by, fast, slow, _SHARE * whole_ms)
        names, case = find_group(context, whole, slow.service.reads_the_file(), folder, shows_fault)
        if not (group_ms := _extra_ms(fast, slow, case)):
            raise Inconclusive("no group of nodes has half of it")
        passes = _pass_at_fault(slow, _SHARE * group_ms, case)
    detail = (
        f"these nodes alone take {group_ms:.3g} ms more than on {good.label}, and the whole model"
        f" {whole_ms:.3g} ms more"
    )
    return NodesAtFault(names, case, passes, detail)


@dataclass(frozen=True)
class _Engine:
    """One release's worker, with these optimiser passes off."""

    service: BackendService
    passes_off: tuple[str, ...] = ()


def _extra_ms(fast: _Engine, slow: _Engine, case: Path, rounds: int = _CONFIRMING_ROUNDS) -> float:
    """Time a case in alternating blocks. Returns 0 unless `slow` clearly takes longer."""
    fast_times, slow_times = [], []
    for _ in range(rounds):
        fast_times.append(fast.service.time_case(str(case), fast.passes_off))
        slow_times.append(slow.service.time_case(str(case), slow.passes_off))
    ratio = paired_ratio(slow_times, fast_times)
    lowest = ratio.interval[0] if ratio.interval else ratio.value
    return (ratio.value - 1) * time_of(fast_times).value if lowest > 1 else 0


def _is_slower_by(fast: _Engine, slow: _Engine, ms: float, case: Path) -> bool:
    """Whether `slow` takes at least this much longer."""
    try:
        return (
            _extra_ms(fast, slow, case, _FIRST_ROUNDS) >= ms and _extra_ms(fast, slow, case) >= ms
        )
    except Unsupported:  # it cannot run these nodes alone, or without that pass
        return False


def _pass_at_fault(slow: _Engine, ms: float, case: Path) -> list[str]:
    """The first pass without which the release is this much faster, if there is one."""
    for name in slow.service.pass_names():
        if _is_slower_by(_Engine(slow.service, (name,)), slow, ms, case):
            return [name]
    return []
