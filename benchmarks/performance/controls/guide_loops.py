"""Each engine as its maker's guide uses it, from the model's own ONNX file or PyTorch module.

It is both the converter and the runner. `CONTROL_ENGINE` names the engine.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from samegraph.backends.contracts import Program, Runner, Source
from samegraph.config.settings import Target
from samegraph.graph.model import Arrays, Graph
from samegraph.plugins import load_plugin

_Step = Callable[[], Any]


def _opencv(source: Source, inputs: Arrays, threads: int) -> _Step:
    import cv2

    cv2.setNumThreads(threads)
    net = cv2.dnn.readNetFromONNX(source.file)

    def step() -> Any:
        for name, array in inputs.items():
            net.setInput(array, name)
        return net.forward()

    return step


def _iree(source: Source, inputs: Arrays, threads: int) -> _Step:
    """It takes the backend's compiler flags, with which it is faster than with the guide's."""
    import iree.runtime

    flags = load_plugin("runners.iree.compiler").FLAGS
    tools = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as folder:
        imported, compiled = Path(folder, "model.mlir"), Path(folder, "model.vmfb")
        subprocess.run([tools / "iree-import-onnx", str(source.file), "-o", imported], check=True)
        subprocess.run([tools / "iree-compile", imported, *flags, "-o", compiled], check=True)
        iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
        module = iree.runtime.load_vm_flatbuffer(compiled.read_bytes(), driver="local-task")
    function = module[next(x for x in module.vm_module.function_names if "$" not in x)]
    return lambda: function(*inputs.values())


def _module_and_inputs(source: Source, inputs: Arrays) -> tuple[Any, tuple[Any, ...]]:
    import torch

    assert source.module is not None
    bound = source.module(list(inputs))

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = bound.network

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(bound.call(*tensors))

    return Flat().eval(), tuple(map(torch.tensor, inputs.values()))


def _executorch(source: Source, inputs: Arrays, threads: int) -> _Step:
    import torch
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(threads)
    module, tensors = _module_and_inputs(source, inputs)
    exported = torch.export.export(module, tensors)
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    method = Runtime.get().load_program(lowered.to_executorch().buffer).load_method("forward")
    return lambda: method.execute(tensors)


def _litert(source: Source, inputs: Arrays, threads: int) -> _Step:
    import litert_torch
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import Options

    content = litert_torch.convert(*_module_and_inputs(source, inputs)).model_content()
    options = Options()
    options.cpu_options.num_threads = threads
    model = CompiledModel.from_buffer(content, options=options)
    buffers = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, array in zip(buffers[0], inputs.values(), strict=True):
        buffer.write(array.astype(np.int32) if array.dtype == np.int64 else array)
    return lambda: model.run_by_index(0, *buffers)


_LOOPS = {"opencv": _opencv, "iree": _iree, "executorch": _executorch, "litert": _litert}


def convert(graph: Graph, target: Target, source: Source | None) -> Program:
    return Program(graph, source, {})


def configure(target: Target) -> dict[str, Any]:
    return {"version": "0", "blas": "the engine's own"}


def create(program: Program, target: Target) -> Runner:
    return GuideLoop(program, target)


class GuideLoop(Runner):
    """It is only timed: it keeps its first batch, and returns no outputs."""

    _step: _Step | None = None

    def feed(self, inputs: Arrays) -> None:
        build = _LOOPS[os.environ["CONTROL_ENGINE"]]
        self._step = self._step or build(self.program.native, inputs, self.target.threads)

    def inference(self) -> None:
        assert self._step is not None
        self._step()

    def synchronize(self) -> None:
        """Every step returns when it has finished."""

    def outputs(self) -> Arrays:
        return {}
