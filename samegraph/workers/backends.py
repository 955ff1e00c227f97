"""The backends: which converter and runner each is, in which framework."""

from dataclasses import dataclass

from samegraph.replication import INDEPENDENT, REPLICATED, VARIABLE_UPDATES
from samegraph.workers import frameworks
from samegraph.workers.frameworks import Framework


@dataclass(frozen=True)
class Replicating:
    """A framework's engine for data parallelism."""

    plugin: str
    on_one_host: tuple[str, ...] = (REPLICATED, INDEPENDENT)
    across_hosts: tuple[str, ...] = (REPLICATED, INDEPENDENT)
    has_process_each: bool = False
    has_heartbeats: bool = False
    """Whether its processes would take a suspended peer for dead."""

    def updates(self, is_across_hosts: bool) -> tuple[str, ...]:
        return self.across_hosts if is_across_hosts else self.on_one_host


NO_ENGINE = Replicating("replicas", (INDEPENDENT,), (INDEPENDENT,), has_process_each=True)
_DDP = Replicating("runners.replicated.pytorch", has_process_each=True)
# TensorFlow's parameter server across hosts is asynchronous, and so computes something else.
_STRATEGIES = Replicating("runners.replicated.tensorflow", VARIABLE_UPDATES, has_heartbeats=True)
_BY_RUNNER = {
    "pytorch": _DDP,
    "pytorch_compile": _DDP,
    "tensorflow": _STRATEGIES,
    "tensorflow_xla": _STRATEGIES,
    "mxnet": Replicating("runners.replicated.mxnet", VARIABLE_UPDATES, VARIABLE_UPDATES),
    "jax": Replicating("runners.replicated.jax", has_heartbeats=True),
}


@dataclass(frozen=True)
class Engine:
    framework: Framework
    runner: str
    replicating: Replicating = NO_ENGINE


@dataclass(frozen=True)
class Backend:
    """A converter, and a runner for each mode. Plug-ins are as `load_plugin` takes them."""

    converter: str
    engines: dict[str, Engine]
    only_on: str | None = None
    """One kind of device, where the framework has more."""

    def devices(self, mode: str) -> list[str]:
        kinds = self.engines[mode].framework.recipes
        return [kind for kind in kinds if self.only_on in (None, kind)]

    def modes_by_framework(self) -> list[tuple[Framework, list[str]]]:
        grouped: dict[str, tuple[Framework, list[str]]] = {}
        for mode, engine in self.engines.items():
            grouped.setdefault(engine.framework.name, (engine.framework, []))[1].append(mode)
        return list(grouped.values())


def _training(
    framework: Framework, converter: str, runner: str, only_on: str | None = None
) -> Backend:
    engine = Engine(framework, f"runners.{runner}", _BY_RUNNER.get(runner, NO_ENGINE))
    return Backend(f"converters.{converter}", {"infer": engine, "train": engine}, only_on)


def _inferring(
    framework: Framework, converter: str, runner: str, only_on: str | None = None
) -> Backend:
    engine = Engine(framework, f"runners.{runner}")
    return Backend(f"converters.{converter}", {"infer": engine}, only_on)


BACKENDS = {
    "pytorch": _training(frameworks.PYTORCH, "pytorch", "pytorch"),
    "pytorch+graph": _training(frameworks.PYTORCH, "pytorch.from_graph", "pytorch"),
    "pytorch+compile": _training(frameworks.PYTORCH, "pytorch", "pytorch_compile"),
    "pytorch+cudagraphs": _training(frameworks.PYTORCH, "pytorch", "pytorch_cudagraphs", "cuda"),
    "pytorch+onnx2torch": _training(frameworks.ONNX2TORCH, "onnx2torch", "pytorch"),
    "tensorflow": _training(frameworks.TENSORFLOW, "tensorflow", "tensorflow"),
    "tensorflow+xla": _training(frameworks.TENSORFLOW, "tensorflow.for_xla", "tensorflow_xla"),
    "tensorflow+onnx-tf": _inferring(frameworks.ONNX_TF, "onnx_tf", "tensorflow"),
    "mxnet": _training(frameworks.MXNET, "mxnet", "mxnet"),
    "mxnet+cudagraphs": _inferring(frameworks.MXNET, "mxnet", "mxnet_cudagraphs", "cuda"),
    "onnxruntime": Backend(
        "converters.onnxruntime",
        {
            "infer": Engine(frameworks.ONNXRUNTIME, "runners.onnxruntime"),
            "train": Engine(frameworks.ONNXRUNTIME_TRAINING, "runners.onnxruntime_training"),
        },
    ),
    "onnxruntime+cudagraphs": _inferring(
        frameworks.ONNXRUNTIME, "onnxruntime", "onnxruntime_cudagraphs", "cuda"
    ),
    "onnxruntime+tensorrt": _inferring(
        frameworks.TENSORRT, "onnxruntime.for_tensorrt", "onnxruntime_tensorrt"
    ),
    "openvino": _inferring(frameworks.OPENVINO, "openvino", "openvino"),
    "jax": _training(frameworks.JAX, "jax", "jax"),
    "keras+tensorflow": _training(frameworks.KERAS_TENSORFLOW, "keras", "keras"),
    "keras+jax": _training(frameworks.KERAS_JAX, "keras", "keras"),
    "keras+torch": _training(frameworks.KERAS_TORCH, "keras", "keras"),
    "caffe": _training(frameworks.CAFFE, "caffe", "caffe"),
    "cntk": _training(frameworks.CNTK, "cntk", "cntk"),
    "dl4j": _training(frameworks.DL4J, "dl4j", "dl4j"),
}
ALL = ("pytorch", "tensorflow", "mxnet", "onnxruntime")
