"""Installs the frameworks' real CUDA builds, and starts workers in them without a GPU."""

import os
from contextlib import closing, contextmanager
from pathlib import Path

from samegraph.backends.catalogue import BACKENDS
from samegraph.config.settings import Target
from samegraph.environments.cached import Environment
from samegraph.files.cache import new_log_folder
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import ServiceModule
from samegraph.progress import Progress
from tests.support import fake_gpu

KERNEL_LIBRARIES = {
    "pytorch": "torch/lib/libtorch_cuda.so",
    "tensorflow": "tensorflow/libtensorflow_cc.so.2",
    "mxnet": "mxnet/libmxnet.so",
    "onnxruntime": "onnxruntime/capi/libonnxruntime_providers_cuda.so",
    "jax": "jax_plugins/*/xla_cuda_plugin.so",
}


def installed(recipe):
    environment = Environment(recipe)
    if not environment.is_ready():
        environment.install(Progress(), new_log_folder() / "install.log")
    return environment


def kernel_library(environment):
    pattern = KERNEL_LIBRARIES[environment.recipe.name.partition("-")[0]]
    (library,) = environment.folder.glob(f"venv/lib/*/site-packages/{pattern}")
    return library


class CudaBuilds:
    """ONNX Runtime and MXNet place, allocate and launch as on a GPU. The others are traced."""

    def __init__(self, folder):
        self._folder, self._preloads = folder, {}
        self.driver = fake_gpu.build_driver(folder)

    def tracer(self, backend):
        """A worker on the CPU in the backend's CUDA build, for training."""
        environment = installed(BACKENDS[backend].runners["train"].framework.recipes["cuda"])
        return _started(environment, "tracing.py", backend, "train", Target(), {})

    def worker(self, backend, mode, is_older=False, gpu=fake_gpu.GPUS[2], **settings):
        """`settings` are the target's. `is_older` takes the framework's CUDA 12 build."""
        framework = BACKENDS[backend].runners[mode].framework
        environment = installed(framework.older_cuda if is_older else framework.recipes["cuda"])
        variables = fake_gpu.variables(self.driver, gpu) | {"CUDA_VISIBLE_DEVICES": "0"}
        variables["LD_PRELOAD"] = self._preload(environment)
        target = Target("cuda", **settings)
        return _started(environment, "service.py", backend, mode, target, variables)

    def _preload(self, environment):
        name = environment.recipe.name
        if name not in self._preloads:
            (self._folder / name).mkdir()
            self._preloads[name] = fake_gpu.build_libraries(
                self._folder / name, self.driver, environment, kernel_library(environment)
            )
        return self._preloads[name]


@contextmanager
def _started(environment, service, backend, mode, target, variables):
    engine, log = BACKENDS[backend].runners[mode], new_log_folder() / f"{backend}.log"
    variables = engine.framework.variables | dict(os.environ) | variables
    variables = environment.variables(variables | {"ORT_DISABLE_TELEMETRY": "1"})
    service = ServiceModule(str(Path(__file__).with_name(service)))
    with closing(Worker(str(environment.python), service, variables, log, 1800)) as worker:
        plugins = {"converter": BACKENDS[backend].converter, "runner": engine.plugin}
        worker.rpc().start(**plugins, target=target)
        yield worker


def load(worker, graph, mode, ref=None):
    """`graph` is the path of a stored one."""
    worker.rpc().load(graph=str(graph), mode=mode, ref=ref or ModelRef())
    return worker
