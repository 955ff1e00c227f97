"""Backends for `--device cuda` that compute on the CPU, and take memory from the stand-in driver.

`python -m tests.support.fake_gpu.backend` is the command with these backends added.
"""

import ctypes
import os
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path

from samegraph.plugins import load_plugin
from samegraph.system.cuda_driver import free_share

_GIB = 2**30


def _real(part):
    return load_plugin(os.environ[f"FAKE_{part}"])


def _on_cpu(target):
    return replace(target, device="cpu")


def _allocate(gib):
    address, size = ctypes.c_void_p(), ctypes.c_size_t(int(gib * _GIB))
    has_failed = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.pointer(address), size)
    return None if has_failed else address


def _free(address):
    ctypes.CDLL("libcuda.so.1").cuMemFree_v2(address)


def data_formats(graph, target):
    return ("nchw",)


def convert(graph, target, source):
    return _real("CONVERTER").convert(graph, _on_cpu(target), source)


def configure(target):
    return _real("RUNNER").configure(_on_cpu(target))


def create(program, target):
    fault = os.environ["FAKE_FAULT"]
    if fault == "no kernels":
        raise RuntimeError("no kernel image is available for execution on the device")
    if (share := free_share()) is None:
        raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
    runner = _real("RUNNER").create(program, _on_cpu(target))
    if fault == "wrong values":
        outputs = runner.outputs
        runner.outputs = lambda: {name: 0 * x for name, x in outputs().items()}
    # A first kernel, or the gate's lone nodes.
    if program.graph.parameter_count < 10_000 or len(program.graph.model_inputs) > 1:
        return runner
    if fault == "needs an empty GPU" and share < 1:
        raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
    if fault == "partly on the CPU":
        runner.cpu_operators = ["MaxPoolGrad"]
    if (held := _allocate(float(os.environ["FAKE_HELD"]))) is None:
        raise RuntimeError("CUDA out of memory")
    weakref.finalize(runner, _free, held)
    if workspace := _allocate(float(os.environ["FAKE_WORKSPACE"])):
        time.sleep(0.3)  # as an autotuner tries its algorithms
        _free(workspace)
    else:
        Path(os.environ["FAKE_GPU_FOLDER"], "tuned without its workspace").touch()
    return runner


def _backend(real, held=0.5, workspace=0.5, fault=""):
    from samegraph.backends.catalogue import BACKENDS
    from samegraph.backends.definition import Backend, RunnerSpec

    runners = {}
    for mode, engine in BACKENDS[real].runners.items():
        variables = {"CONVERTER": BACKENDS[real].converter, "RUNNER": engine.plugin}
        variables |= {"HELD": held, "WORKSPACE": workspace, "FAULT": fault}
        framework = replace(
            engine.framework,
            recipes={"cuda": engine.framework.recipes["cpu"]},
            variables={f"FAKE_{name}": str(x) for name, x in variables.items()},
            older_cuda=None,
        )
        runners[mode] = RunnerSpec(framework, __file__)
    return Backend(__file__, runners)


if __name__ == "__main__":
    from samegraph.backends.catalogue import BACKENDS
    from samegraph.cli.main import main
    from samegraph.workloads.cells import timing

    timing._GPU_MATMUL_SIDE = 64
    BACKENDS |= {
        "small": _backend("onnxruntime"),
        "medium": _backend("onnxruntime", held=2.5, workspace=0.5),
        "large": _backend("onnxruntime", held=2, workspace=4),
        "huge": _backend("onnxruntime", held=9),
        "pytorch-gpu": _backend("pytorch", held=5),
        "no-kernels": _backend("onnxruntime", fault="no kernels"),
        "wrong": _backend("onnxruntime", fault="wrong values"),
        "unsharing": _backend("onnxruntime", fault="needs an empty GPU"),
        "offloading": _backend("onnxruntime", fault="partly on the CPU"),
    }
    sys.exit(main())
