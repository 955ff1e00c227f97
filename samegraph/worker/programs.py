"""Builds the program that a worker times, in the faster of its layouts."""

import gc
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from samegraph.backends.contracts import Runner
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.errors import Unsupported
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.layout import has_images
from samegraph.stats.ranking import faster_layout
from samegraph.worker.timing.clock import time_block
from samegraph.worker.timing.layouts import race
from samegraph.worker.timing.rss import peak_rss_bytes


@dataclass(frozen=True)
class BuiltProgram:
    """A program that has had its first calls."""

    builder: ProgramBuilder
    executable: Executable
    runner: Runner
    """What is timed: the executable's own runner, or one around it."""
    seconds: dict[str, float]


def candidate_formats(builder: ProgramBuilder, graph: Graph) -> list[str]:
    """Of those that the backend has, the ones that were asked for and make a difference."""
    offered, asked = builder.data_formats(graph), builder.target.data_format
    if not has_images(graph):
        return [offered[0]]
    if asked != "auto" and asked not in offered:
        raise Unsupported(f"on {builder.target.device} it has no {asked}, only {offered[0]}")
    return list(offered) if asked == "auto" else [asked]


def build_program(
    builder: ProgramBuilder,
    build: Callable[[], Executable],
    batch: Arrays,
    wrap: Callable[[Executable], Runner],
    passes: Callable[[Runner], list[tuple[str, ...]]],
) -> BuiltProgram:
    began = time.perf_counter()
    executable = build()
    executable.restart()
    executable.feed(batch)
    seconds, runner = {"conversion": time.perf_counter() - began}, wrap(executable)

    def call_each_once() -> float:
        began = time.perf_counter()
        for phases in passes(runner):
            time_block(runner, phases, least_ms=0)
        return time.perf_counter() - began

    seconds["first_call"] = call_each_once()
    if executable.runner.compiles:
        seconds["compilation"] = max(0, seconds["first_call"] - call_each_once())
    return BuiltProgram(builder, executable, runner, seconds)


def fastest(
    formats: list[str], make: Callable[[str], BuiltProgram], free_bytes: int
) -> tuple[BuiltProgram, dict[str, float]]:
    """The winner, and the time of each layout that ran. The usual one comes first."""
    before = peak_rss_bytes()
    ready = {formats[0]: make(formats[0])}
    # On a GPU the second would be tuned in what memory the first has left.
    on_cpu = ready[formats[0]].builder.target.device == "cpu"
    fit_together = on_cpu and len(formats) * (peak_rss_bytes() - before) < free_bytes / 2
    times: dict[str, float] = {}
    first_builds: dict[str, tuple[dict[str, float], str | None]] = {}
    release_memory = ready[formats[0]].executable.runner.release_cached_memory

    def race_and_drop() -> None:
        times.update(_race(ready))
        first_builds.update({k: (x.seconds, x.executable.runner.caveat) for k, x in ready.items()})
        ready.clear()
        gc.collect()
        release_memory()

    for name in formats[1:]:
        if not fit_together and ready:
            race_and_drop()
        try:
            ready[name] = make(name)
        except Exception:  # a layout that nobody asked for must not cost the row
            traceback.print_exc()
            continue
        if ready[name].executable.runner.program.data_format != name:
            del ready[name]
    if times or len(ready) > 1:
        times |= _race(ready)
    winner = faster_layout(formats, times, on_cpu)
    kept = ready.get(winner)
    ready.clear()
    if times:
        gc.collect()
        release_memory()
    if kept is None:
        # Its first build had no caches to draw on, and so tells the time that a start takes.
        seconds, caveat = first_builds[winner]
        kept = replace(make(winner), seconds=seconds)
        kept.executable.runner.caveat = caveat
    return kept, times


def _race(ready: dict[str, BuiltProgram]) -> dict[str, float]:
    return race({name: each.executable.runner for name, each in ready.items()}) if ready else {}
