"""A converter and a runner with which the CPU runs what was written for a GPU.

That tests the casts, the loss scaling and the bookkeeping, and none of the GPU's kernels.
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

from samegraph.backends.catalogue import BACKENDS
from samegraph.backends.definition import Backend, RunnerSpec
from samegraph.plugins import load_plugin


def data_formats(graph, target):
    name = os.environ["GPU_CONVERTER"]
    # TensorFlow's CPU kernels have no nchw.
    device = "cpu" if name == "converters.tensorflow" else "cuda"
    return load_plugin(name).data_formats(graph, replace(target, device=device))


def convert(graph, target, source):
    name = os.environ["GPU_CONVERTER"]
    converter = load_plugin(name)
    if name == "converters.tensorflow":  # its variables must stay on the CPU
        return converter.program_of(converter.OPERATORS.lower(graph), target, "GPU")
    if name == "converters.onnxruntime" and graph.training:
        load_plugin("runners.onnxruntime.gradients").register_max_pool_gradient()
    with _nhwc_convolutions() if name == "converters.mxnet" else nullcontext():
        return converter.convert(graph, replace(target, device="cuda"), source)


def _nhwc_convolutions():
    """MXNet has them only in cuDNN. Here they are transposes around its NCHW one."""
    from mxnet import sym

    real = sym.Convolution

    def convolve(x, w, b, layout, **window):
        if layout is None:
            return real(x, w, b, **window)
        x, w = (sym.transpose(each, (0, 3, 1, 2)) for each in (x, w))
        return sym.transpose(real(x, w, b, **window), (0, 2, 3, 1))

    return mock.patch.object(sym, "Convolution", convolve)


def configure(target):
    return load_plugin("runners.onnxruntime.runner").configure(target)


def create(program, target):
    opener = load_plugin("runners.onnxruntime.sessions").open_session
    return load_plugin("runners.onnxruntime.runner").CompilingRunner(program, target, opener)


def backend(name, runner=None):
    real, runners = BACKENDS[name], {}
    for mode, engine in real.runners.items():
        variables = engine.framework.variables | {"GPU_CONVERTER": real.converter}
        variables["TF_ENABLE_ONEDNN_OPTS"] = "0"  # oneDNN's gradients take no explicit pads
        # Under another name it gets a worker of its own, since gradients stay registered.
        title = f"{engine.framework.name}-as-if-on-gpu"
        framework = replace(engine.framework, name=title, variables=variables)
        runners[mode] = RunnerSpec(framework, runner or engine.plugin)
    return Backend(__file__, runners)
