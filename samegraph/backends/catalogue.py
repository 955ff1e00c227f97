"""The backends: which converter and runner each is, in which framework."""

from dataclasses import dataclass

from samegraph.config.replication import INDEPENDENT, REPLICATED, VARIABLE_UPDATES
from samegraph.environments import recipes
from samegraph.environments.recipes import Framework


@dataclass(frozen=True)
class DistributedSupport:
    """A framework's engine for data parallelism."""

    plugin: str
    on_one_host: tuple[str, ...] = (REPLICATED, INDEPENDENT)
    across_hosts: tuple[str, ...] = (REPLICATED, INDEPENDENT)
    has_process_each: bool = False
    has_heartbeats: bool = False
    """Whether its processes would take a suspended peer for dead."""

    def updates(self, is_across_hosts: bool) -> tuple[str, ...]:
        return self.across_hosts if is_across_hosts else self.on_one_host


NOT_DISTRIBUTED = DistributedSupport(
    "replicas", (INDEPENDENT,), (INDEPENDENT,), has_process_each=True
)
_DDP = DistributedSupport("runners.pytorch.distributed", has_process_each=True)
# TensorFlow's parameter server across hosts is asynchronous, and so computes something else.
_STRATEGIES = DistributedSupport(
    "runners.tensorflow.distributed", VARIABLE_UPDATES, has_heartbeats=True
)
_BY_RUNNER = {
    "pytorch.runner": _DDP,
    "pytorch.compile": _DDP,
    "tensorflow.runner": _STRATEGIES,
    "tensorflow.xla": _STRATEGIES,
    "mxnet.runner": DistributedSupport(
        "runners.mxnet.distributed", VARIABLE_UPDATES, VARIABLE_UPDATES
    ),
    "jax.runner": DistributedSupport("runners.jax.distributed", has_heartbeats=True),
}


@dataclass(frozen=True)
class RunnerSpec:
    framework: Framework
    plugin: str
    distributed: DistributedSupport = NOT_DISTRIBUTED


@dataclass(frozen=True)
class Backend:
    """A converter, and a runner for each mode. Plug-ins are as `load_plugin` takes them."""

    converter: str
    runners: dict[str, RunnerSpec]
    only_on: str | None = None
    """One kind of device, where the framework has more."""

    def devices(self, mode: str) -> list[str]:
        kinds = self.runners[mode].framework.recipes
        return [kind for kind in kinds if self.only_on in (None, kind)]

    def modes_by_framework(self) -> list[tuple[Framework, list[str]]]:
        grouped: dict[str, tuple[Framework, list[str]]] = {}
        for mode, engine in self.runners.items():
            grouped.setdefault(engine.framework.name, (engine.framework, []))[1].append(mode)
        return list(grouped.values())


def _training(
    framework: Framework, converter: str, runner: str, only_on: str | None = None
) -> Backend:
    engine = RunnerSpec(framework, f"runners.{runner}", _BY_RUNNER.get(runner, NOT_DISTRIBUTED))
    return Backend(f"converters.{converter}", {"infer": engine, "train": engine}, only_on)


def _inferring(
    framework: Framework, converter: str, runner: str, only_on: str | None = None
) -> Backend:
    engine = RunnerSpec(framework, f"runners.{runner}")
    return Backend(f"converters.{converter}", {"infer": engine}, only_on)


BACKENDS = {
    "pytorch": _training(recipes.PYTORCH, "pytorch", "pytorch.runner"),
    "pytorch+graph": _training(recipes.PYTORCH, "pytorch.from_graph", "pytorch.runner"),
    "pytorch+compile": _training(recipes.PYTORCH, "pytorch", "pytorch.compile"),
    "pytorch+cudagraphs": _training(recipes.PYTORCH, "pytorch", "pytorch.cudagraphs", "cuda"),
    "pytorch+onnx2torch": _training(recipes.ONNX2TORCH, "onnx2torch", "pytorch.runner"),
    "tensorflow": _training(recipes.TENSORFLOW, "tensorflow", "tensorflow.runner"),
    "tensorflow+xla": _training(recipes.TENSORFLOW, "tensorflow.for_xla", "tensorflow.xla"),
    "tensorflow+onnx-tf": _inferring(recipes.ONNX_TF, "onnx_tf", "tensorflow.runner"),
    "mxnet": _training(recipes.MXNET, "mxnet", "mxnet.runner"),
    "mxnet+cudagraphs": _inferring(recipes.MXNET, "mxnet", "mxnet.cudagraphs", "cuda"),
    "onnxruntime": Backend(
        "converters.onnxruntime",
        {
            "infer": RunnerSpec(recipes.ONNXRUNTIME, "runners.onnxruntime.runner"),
            "train": RunnerSpec(recipes.ONNXRUNTIME_TRAINING, "runners.onnxruntime.training"),
        },
    ),
    "onnxruntime+cudagraphs": _inferring(
        recipes.ONNXRUNTIME, "onnxruntime", "onnxruntime.cudagraphs", "cuda"
    ),
    "onnxruntime+tensorrt": _inferring(
        recipes.TENSORRT, "onnxruntime.for_tensorrt", "onnxruntime.tensorrt"
    ),
    "openvino": _inferring(recipes.OPENVINO, "openvino", "openvino.runner"),
    "jax": _training(recipes.JAX, "jax", "jax.runner"),
    "keras+tensorflow": _training(recipes.KERAS_TENSORFLOW, "keras", "keras.runner"),
    "keras+jax": _training(recipes.KERAS_JAX, "keras", "keras.runner"),
    "keras+torch": _training(recipes.KERAS_TORCH, "keras", "keras.runner"),
    "caffe": _training(recipes.CAFFE, "caffe", "caffe.runner"),
    "cntk": _training(recipes.CNTK, "cntk", "cntk.runner"),
    "dl4j": _training(recipes.DL4J, "dl4j", "dl4j.runner"),
}
ALL = ("pytorch", "tensorflow", "mxnet", "onnxruntime")
