"""Lowers a PyTorch module to ExecuTorch's XNNPACK backend, and runs it."""

from importlib import metadata
from typing import Any

import numpy as np
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.errors import Unavailable
from samegraph.graph.model import Arrays

from ..common.engines import Float32Engine


def configure(target: Target) -> dict[str, Any]:
    if not Runtime.get().backend_registry.is_available("XnnpackBackend"):
        raise Unavailable("this build of ExecuTorch has no XNNPACK backend")
    # "Unsafe" refers to programs that are already loaded, and there are none yet.
    if portable_lib._threadpool_get_thread_count() != target.threads:
        portable_lib._unsafe_reset_threadpool(target.threads)
    return {"version": metadata.version("executorch"), "blas": "XNNPACK"}


def create(program: Program, target: Target) -> Runner:
    return InferenceRunner(program, target)


class InferenceRunner(Float32Engine):
    name = "ExecuTorch"
    errors = (Exception,)

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        with self.refusing("lower"):
            exported = torch.export.export(*program.native)
            edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
            self.warn_of_fallback(_undelegated_operators(edge.exported_program()))
            self._content = edge.to_executorch().buffer
        with self.refusing("load"):
            self._loaded = Runtime.get().load_program(self._content)
            self._method = self._loaded.load_method("forward")

    def feed(self, inputs: Arrays) -> None:
        self._inputs = [torch.from_numpy(np.array(inputs[x], order="C")) for x in self.graph.inputs]

    def run(self) -> None:
        # Each call takes the inputs again, since the program reuses their memory.
        self._outputs = self._method.execute(self._inputs, clone_outputs=False)

    def outputs(self) -> Arrays:
        pairs = zip(self.graph.outputs, self._outputs, strict=True)
        return {name: np.array(np.asarray(tensor)) for name, tensor in pairs}


def _undelegated_operators(program: torch.export.ExportedProgram) -> set[str]:
    """The names of the operators that were not delegated, such as `mean` for `aten.mean.dim`."""
    calls = (node.target.__name__ for node in program.graph.nodes if node.op == "call_function")
    return {name.split(".")[1] for name in calls if "." in name}
