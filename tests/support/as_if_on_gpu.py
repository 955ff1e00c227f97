"""A converter and a runner with which the CPU runs what was written for a GPU.

That tests the casts, the loss scaling and the bookkeeping, and none of the GPU's kernels.
"""

import os
from dataclasses import replace

from samegraph.plugins import load_plugin
from samegraph.workers.backends import BACKENDS, Backend, Engine


def convert(graph, target, source):
    converter = load_plugin(os.environ["GPU_CONVERTER"])
    return converter.convert(graph, replace(target, device="cuda"), source)


def configure(target):
    return load_plugin("runners.onnxruntime").configure(target)


def create(program, target):
    opener = load_plugin("runners.onnxruntime_sessions").open_session
    return load_plugin("runners.onnxruntime").CompilingRunner(program, target, opener)


def backend(name, runner=None):
    real, engines = BACKENDS[name], {}
    for mode, engine in real.engines.items():
        variables = engine.framework.variables | {"GPU_CONVERTER": real.converter}
        framework = replace(engine.framework, variables=variables)
        engines[mode] = Engine(framework, runner or engine.runner)
    return Backend(__file__, engines)
