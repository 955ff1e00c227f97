"""JAX's profiler, which sees the instructions that are left after XLA has fused them.

The converter puts each node in a name scope, which gradients inherit. The compiled program's text
tells the scopes of all that went into an instruction.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax

from samegraph.backends.contracts import Event, Profiler, Program
from samegraph.config.settings import Target
from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.tags import tagged

from ..common.timeline import DEVICE_TIMES, by_step
from .runner import JaxInferrer, JaxRunner, JaxTrainer

_STEP = "samegraph step"
_ENTRY = "ENTRY"
_COMPUTATION = re.compile(r"%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*? ([\w-]+)\(")
_CALLS = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{.*?\}|\S+)")
_SCOPE = re.compile(r'op_name="(.*?)"')
_NO_ARITHMETIC = ("parameter", "constant", "broadcast", "bitcast")
_HOLDERS = ("while", "conditional", "call")
_HEAVY = ("convolution", "dot", "select-and-scatter", "reduce-window", "reduce")
_SIDE_BY_SIDE = "XLA runs independent kernels side by side, so their times can exceed the step's."


class _Instruction(NamedTuple):
    name: str
    opcode: str
    scope: str
    calls: list[str]


class _KernelByKernel(JaxRunner):
    """On CUDA, XLA replays kernels as CUDA graphs, whose events do not name their instructions."""

    def _compiled(self, function: Callable[..., Any], *donated: int) -> Any:
        if self.target.device != "cuda":
            return super()._compiled(function, *donated)
        options = {"xla_gpu_enable_command_buffer": ""}
        return jax.jit(function, donate_argnums=donated, compiler_options=options)


class _Inferrer(_KernelByKernel, JaxInferrer):
    pass


class _Trainer(_KernelByKernel, JaxTrainer):
    pass


def create(graph: Graph, program: Program, target: Target) -> Profiler:
    return JaxProfiler(graph, program, target)


class JaxProfiler(Profiler):
    runner: JaxInferrer | JaxTrainer

    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        super().__init__(graph, program, target)
        self.runner = (_Trainer if program.graph.training else _Inferrer)(program, target)
        self.note = _SIDE_BY_SIDE if target.device == "cpu" else DEVICE_TIMES

    def record(self, step: Callable[[], None], count: int) -> list[list[Event]]:
        kernels = _kernels(self.runner.compiled_step().as_text(), self.program.graph)
        starts: list[float] = []
        events: list[Event] = []
        for plane in _traced(step, count).planes:
            is_chosen = self.target.device == "cpu" or plane.name.startswith("/device:")
            for line in plane.lines:
                starts += [x.start_ns / 1e6 for x in line.events if x.name == _STEP]
                if is_chosen:
                    events += _timed(line, kernels)
        return by_step(events, starts)


def _traced(step: Callable[[], None], count: int) -> Any:
    if not hasattr(jax.profiler, "ProfileData"):
        raise Unsupported(f"JAX {jax.__version__} cannot read its own profiles")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(count):
                with jax.profiler.TraceAnnotation(_STEP):
                    step()
        (file,) = Path(folder).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_file(str(file))


def _timed(line: Any, kernels: dict[str, Event]) -> Iterator[Event]:
    for event in line.events:
        if kernel := kernels.get(dict(event.stats).get("hlo_op", "")):
            yield replace(kernel, start_ms=event.start_ns / 1e6, ms=event.duration_ns / 1e6)


def _kernels(text: str, graph: Graph) -> dict[str, Event]:
    """The kernel of each instruction. Loops and branches are left out, but not their bodies."""
    computations = _computations(text)
    kernels = {}

    def with_parts(instruction: _Instruction) -> Iterator[_Instruction]:
        yield instruction
        if instruction.opcode == "fusion":
            for called in instruction.calls:
                for part in computations[called]:
                    yield from with_parts(part)

    def visit(computation: str, outer_scope: str) -> None:
        for each in computations[computation]:
            if each.opcode in _HOLDERS:
                for called in each.calls:
                    visit(called, f"{outer_scope}/{each.scope}")
            else:
                kernels[each.name] = _kernel(list(with_parts(each)), outer_scope, graph)

    visit(_ENTRY, "")
    return kernels


def _kernel(parts: list[_Instruction], outer_scope: str, graph: Graph) -> Event:
    """Describe an instruction, given itself and then the instructions that are fused into it."""
    heavy = next((x for opcode in _HEAVY for x in parts if x.opcode == opcode), None)
    name = heavy.opcode if heavy else re.sub(r"(\.\d+|\.clone)+$", "", parts[0].name)
    main = f"{outer_scope}/{(heavy or parts[0]).scope}"
    if "/update/" in main:
        return Event(name, 0, 0, "update")
    scopes = [f"{outer_scope}/{x.scope}" for x in parts if x.opcode not in _NO_ARITHMETIC]
    # A gradient's kernel may repeat cheap steps of the forward pass, which are not its job.
    gradients = [scope for scope in scopes if "transpose(" in scope]
    nodes = dict.fromkeys(node.name for x in gradients or scopes for node in tagged(graph, x))
    return Event(name, 0, 0, "backward" if gradients else "forward", tuple(nodes))


def _computations(text: str) -> dict[str, list[_Instruction]]:
    computations: dict[str, list[_Instruction]] = {}
    for line in text.splitlines():
        if heading := _COMPUTATION.match(line):
            body = computations[heading[1]] = []
        elif found := _INSTRUCTION.match(line):
            calls = re.findall(r"[\w.-]+", " ".join(_CALLS.findall(line)))
            body.append(_Instruction(found[1], found[2], "".join(_SCOPE.findall(line)), calls))
    return computations
