"""Time per operator, from a framework's own profiler. It runs in the worker."""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from statistics import median

from samegraph.backends.contracts import Event, Profiler, Source
from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.errors import Inconclusive, Unsupported
from samegraph.graph.model import Arrays, Graph
from samegraph.graph.passes.folding import with_norms_folded
from samegraph.graph.work_rank import work_rank
from samegraph.plugins import load_plugin
from samegraph.results.measures import Kernel, Profile
from samegraph.worker.timing.clock import phase_sequences

_WARM_UP_MS = 200
_PROFILED_MS = 1000
_FEWEST_STEPS = 3
# Profile few steps, since reading a profiler's records takes longer than the steps do.
_MAX_STEPS = 15


def take_profile(
    builder: ProgramBuilder, graph: Graph, source: Source | None, batch: Arrays
) -> Profile:
    """Time each operator. The program is rebuilt, as some profilers attach only to a new one."""
    plugin = getattr(builder.runner, "PROFILER", None)
    if plugin is None:
        raise Unsupported("this runner has no profiler")
    program = builder.convert(graph, source)
    if program.graph is graph:  # an engine that runs the file folds its batch norms itself
        program = replace(program, graph=with_norms_folded(graph))
    profiler: Profiler = load_plugin(plugin).create(graph, program, builder.target)
    runner = profiler.runner
    executable = Executable(graph, runner)
    executable.prepare(batch)
    phases = phase_sequences(runner)[-1]
    durations: list[float] = []

    def step() -> None:
        began = time.perf_counter()
        for phase in phases:
            getattr(runner, phase)()
        runner.synchronize()
        durations.append((time.perf_counter() - began) * 1e3)

    step()  # the first call traces, autotunes and packs weights, so it is not counted as warm-up
    step()
    while sum(durations[1:]) < _WARM_UP_MS and len(durations) < _MAX_STEPS:
        step()
    count = max(_FEWEST_STEPS, min(_MAX_STEPS, int(_PROFILED_MS / durations[-1])))
    kernels = kernels_of(profiler.record(step, count), graph)
    if not kernels:
        raise Inconclusive("the framework's profiler recorded no operator")
    notes = [profiler.note] if profiler.note else []
    if graph.unsupported_reason:
        notes.append("The file has no canonical graph to attribute kernels to.")
    return Profile(
        phase=" and ".join(phases),
        steps=count,
        step_ms=median(durations[-count:]),
        kernels=kernels,
        note=" ".join(notes) or None,
    )


def kernels_of(steps: list[list[Event]], graph: Graph) -> list[Kernel]:
    """Reduce the events of several steps to one step's kernels, with median times.

    Events are matched by name, part (forward, backward or update) and nodes, since their order may
    change from step to step. A kernel's `op` is that of its costliest node, by `work_rank`.
    """
    # By name, part, nodes and occurrence within a step: the start and the duration in each step.
    runs: dict[tuple[str, str, tuple[str, ...], int], list[tuple[float, float]]] = defaultdict(list)
    for events in filter(None, steps):
        began = min(event.start_ms for event in events)
        seen: Counter[tuple[str, str, tuple[str, ...]]] = Counter()
        for event in sorted(events, key=lambda event: event.start_ms):
            kind = event.name, event.part, event.nodes
            seen[kind] += 1
            runs[*kind, seen[kind]].append((event.start_ms - began, event.ms))
    heaviest = {node.name: node for node in sorted(graph.nodes, key=lambda x: work_rank(x, graph))}
    kernels = []
    for (name, part, names, _), times in runs.items():
        if 2 * len(times) > len(steps):  # drop a kernel that ran in half the steps or fewer
            nodes = [heaviest[x] for x in dict.fromkeys(names) if x in heaviest]
            nodes.sort(key=lambda node: work_rank(node, graph), reverse=True)
            start, ms = map(median, zip(*times, strict=True))
            op = nodes[0].op if nodes else None
            own = [node.name for node in nodes]
            kernels.append(Kernel(name=name, nodes=own, op=op, part=part, ms=ms, start_ms=start))
    kernels.sort(key=lambda kernel: kernel.start_ms)
    free_at = 0.0
    for kernel in kernels:  # delay a kernel whose median times overlap the previous kernel's
        kernel.start_ms = max(kernel.start_ms, free_at)
        free_at = kernel.start_ms + kernel.ms
    return kernels
