"""Builds the program that a worker times, in the faster of its layouts."""

import gc
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.passes.layout import has_images
from samegraph.stats.ranking import faster_layout
from samegraph.worker.timing.clock import time_block
from samegraph.worker.timing.layouts import time_layouts
from samegraph.worker.timing.rss import peak_rss_bytes


@dataclass(frozen=True)
class BuiltProgram:
    """A program whose phases have each been called once, so that any compilation is over."""

    builder: ProgramBuilder
    executable: Executable
    runner: Runner
    """What is timed: the executable's own runner, or a `RoundTrip` around it."""
    seconds: dict[str, float]
    """The times of the conversion, the first call and any compilation."""


def candidate_formats(builder: ProgramBuilder, graph: Graph) -> list[str]:
    """The backend's layouts that are worth trying, given `--data-format` and the graph."""
    offered, asked = builder.data_formats(graph), builder.target.data_format
    if not has_images(graph):
        return [offered[0]]
    if asked != "auto" and asked not in offered:
        raise Unsupported(f"on {builder.target.device} it has no {asked}, only {offered[0]}")
    return list(offered) if asked == "auto" else [asked]


def time_first_calls(
    runner: Runner, sequences: list[tuple[str, ...]], compiles: bool
) -> dict[str, float]:
    """Call each phase for the first time, and return the total seconds as `first_call`.

    If the runner `compiles`, each phase is called again, and the difference is `compilation`.
    """

    def call_each_once() -> float:
        began = time.perf_counter()
        for phases in sequences:
            time_block(runner, phases, min_ms=0)
        return time.perf_counter() - began

    seconds = {"first_call": call_each_once()}
    if compiles:
        seconds["compilation"] = max(0, seconds["first_call"] - call_each_once())
    return seconds


def fastest(
    formats: list[str], make: Callable[[str], BuiltProgram], free_bytes: int
) -> tuple[BuiltProgram, dict[str, float]]:
    """Build and time each layout. Returns the fastest program, and each layout's step time.

    The first of `formats` is the backend's usual layout. The times are empty if there was no other
    layout to compare it with. `make` builds one layout, and `free_bytes` is the free host memory.
    """
    before = peak_rss_bytes()
    built = {formats[0]: make(formats[0])}
    # Keep the layouts in memory together, to time them interleaved, only on a CPU with room for
    # all. On a GPU, a later layout would be autotuned with less free memory than the first had.
    on_cpu = built[formats[0]].builder.target.device == "cpu"
    fit_together = on_cpu and len(formats) * (peak_rss_bytes() - before) < free_bytes / 2
    times: dict[str, float] = {}
    # The start-up seconds and the caveat of each layout that was timed and then freed.
    first_builds: dict[str, tuple[dict[str, float], str | None]] = {}
    release_memory = built[formats[0]].executable.runner.release_cached_memory

    def time_and_drop() -> None:
        times.update(_step_times(built))
        first_builds.update({k: (x.seconds, x.executable.runner.caveat) for k, x in built.items()})
        built.clear()
        gc.collect()
        release_memory()

    for name in formats[1:]:
        if not fit_together and built:
            time_and_drop()
        try:
            built[name] = make(name)
        except Exception:
            # Log the error and skip the layout: the user did not ask for it, so the run goes on.
            traceback.print_exc()
            continue
        if built[name].executable.runner.program.data_format != name:
            del built[name]  # the backend ignored this layout, so it is not a candidate
    if times or len(built) > 1:
        times |= _step_times(built)
    winner = faster_layout(formats, times, on_cpu)
    kept = built.get(winner)
    built.clear()
    if times:
        gc.collect()
        release_memory()
    if kept is None:
        # The winner was freed, so rebuild it. Report its first build's times, which had no caches.
        seconds, caveat = first_builds[winner]
        kept = replace(make(winner), seconds=seconds)
        kept.executable.runner.caveat = caveat
    return kept, times


def _step_times(built: dict[str, BuiltProgram]) -> dict[str, float]:
    return time_layouts({name: x.executable.runner for name, x in built.items()}) if built else {}
