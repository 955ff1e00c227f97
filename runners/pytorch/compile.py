"""Runs the module through `torch.compile`, with Inductor. The optimiser's step stays eager."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Inconclusive, Unavailable, Unsupported

from . import runner
from .backends import COMPILE_MODE

GENERATOR = "runners.pytorch.compiled_generation"
NODE_RUNNER = UNOPTIMIZED_RUNNER = "runners.pytorch.runner"
_COMPILING_CALLS = 2  # the second may find what the first has left in the module
_MAX_VERSIONS = 10_000  # of one function, which all of a worker's programs may share
# Each of these would otherwise silently end in eager code. Older releases say "cache size".
_NEVER_EAGER = {
    "suppress_errors": False,
    "fail_on_recompile_limit_hit": True,
    "recompile_limit": _MAX_VERSIONS,
    "accumulated_recompile_limit": _MAX_VERSIONS,
    "cache_size_limit": _MAX_VERSIONS,
    "accumulated_cache_size_limit": _MAX_VERSIONS,
}


def configure(target: Target) -> dict[str, Any]:
    details = runner.configure(target)
    if target.device != "mps":
        _check_toolchain()
    for name, value in _NEVER_EAGER.items():
        if hasattr(dynamo_config, name):
            setattr(dynamo_config, name, value)
    inductor_config.freezing = True  # which only applies without gradients
    return details


def _check_toolchain() -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(compiler):
        raise Unavailable(
            f"torch.compile needs a C++ compiler and finds no {compiler}; install one or set CXX"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Unavailable("torch.compile needs Python.h; install this Python's development files")


def create(program: Program, target: Target) -> Runner:
    return CompiledRunner(program, target)


class CompiledRunner(runner.PyTorchRunner):
    compiles = True

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._calls = 0
        self._pieces: list[int] = []
        pieces = self._pieces
        # `torch.compile` applies its `mode` only to its own backend, so pass the mode's settings.
        settings = torch._inductor.list_mode_options(COMPILE_MODE.value_in(target))
        self._uses_cuda_graphs = target.device == "cuda" and "triton.cudagraphs" in settings

        def counting_inductor(piece: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
            pieces.append(len(piece.graph.nodes))
            return torch._inductor.compile(piece, inputs, dict(settings))

        self._module = torch.compile(program.native, backend=counting_inductor, dynamic=False)

    def _run(self) -> None:
        self._calls += 1
        if self._calls == 1:
            self._run_first()
            return
        before = len(self._pieces)
        self._call_module()
        if len(self._pieces) > before and self._calls > _COMPILING_CALLS:
            raise Inconclusive(f"torch.compile was still compiling at call {self._calls}")

    def _call_module(self) -> None:
        if not self._uses_cuda_graphs:
            super()._run()
            return
        torch.compiler.cudagraph_mark_step_begin()
        super()._run()
        # All of a process's CUDA graphs share memory, so the next replay overwrites these outputs.
        self._outputs = tuple(output.clone() for output in self._outputs)

    def _run_first(self) -> None:
        counters.clear()
        self._call_module()
        caveats = [self.caveat] if self.caveat else []
        reasons = "; ".join(x.strip().partition("\n")[0] for x in counters["graph_break"])
        if not self._pieces:
            raise Unsupported(f"torch.compile would compile none of it ({reasons or 'it is off'})")
        if reasons:
            caveats.append(f"torch.compile leaves part of it to eager code ({reasons})")
        if self._uses_cuda_graphs and counters["inductor"]["cudagraph_skips"]:
            caveats.append("Inductor runs part or all of it without CUDA graphs")
        if counters["inductor"]["fxgraph_cache_hit"]:
            caveats.append("Inductor had it in its cache, so the compile time is not a first run's")
        self.caveat = "; ".join(caveats) or None
