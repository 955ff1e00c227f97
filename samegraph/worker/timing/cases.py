"""Times stored cases, for the search for the nodes that a release runs more slowly."""

from functools import lru_cache
from pathlib import Path

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import ProgramBuilder
from samegraph.parity.checks.passes import without_passes
from samegraph.parity.reference_data import load_case
from samegraph.stats.rounds import SHORT_BLOCK_MS
from samegraph.worker.timing.clock import time_block


class CaseTimer:
    """Builds the programs of cases, and keeps the last two, which may be timed in turn."""

    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        self._runner = lru_cache(maxsize=2)(self._warmed_up)

    def block(self, path: Path, passes_off: tuple[str, ...]) -> list[float]:
        """Time one block of steps, and return each step's ms."""
        return _steps_ms(self._runner(path, passes_off))

    def _warmed_up(self, path: Path, passes_off: tuple[str, ...]) -> Runner:
        case = load_case(path, self._builder.target.precision)
        # A framework may optimise a program only in its first call.
        with without_passes(self._builder, list(passes_off)) as builder:
            executable = builder.build(case.graph, case.source)
            executable.prepare(case.inputs)
            _steps_ms(executable.runner)
        return executable.runner


def _steps_ms(runner: Runner) -> list[float]:
    phases = ("forward", "backward") if runner.graph.training else ("inference",)
    samples = time_block(runner, phases, SHORT_BLOCK_MS, drop_first=True)
    return [sum(step) for step in zip(*samples.values(), strict=True)]
