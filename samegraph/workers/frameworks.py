"""The backends, the frameworks they run on, and the tested pins that install those."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    """An environment that samegraph can make."""

    name: str
    packages: tuple[str, ...]
    newest_python: int
    """The minor version. The oldest is always samegraph's own, 3.11."""
    system_libraries: tuple[str, ...] = ()
    """What its wheels expect of Linux. Where one is missing, conda-forge's is used."""
    newest_gpu: int | None = None
    """The major compute capability beyond which its wheels hold no code."""


@dataclass(frozen=True)
class Framework:
    name: str
    modules: tuple[str, ...]
    """What a Python must have to serve as it is."""
    recipes: dict[str, Recipe]
    """By kind of device."""
    variables: dict[str, str] = field(default_factory=dict)
    """Defaults for its workers' environment; the user's own settings win."""
    sibling: str | None = None
    """A framework whose `--python` serves this one too, if it has the modules."""


@dataclass(frozen=True)
class Engine:
    framework: Framework
    runner: str


@dataclass(frozen=True)
class Backend:
    """A converter, and a runner for each mode. Plug-ins are as `load_plugin` takes them."""

    converter: str
    engines: dict[str, Engine]

    def modes_by_framework(self) -> list[tuple[Framework, list[str]]]:
        grouped: dict[str, tuple[Framework, list[str]]] = {}
        for mode, engine in self.engines.items():
            grouped.setdefault(engine.framework.name, (engine.framework, []))[1].append(mode)
        return list(grouped.values())


_CUDA_11 = (
    "nvidia-cublas-cu11==11.11.3.6",
    "nvidia-cuda-nvrtc-cu11==11.8.89",
    "nvidia-cuda-runtime-cu11==11.8.89",
    "nvidia-cudnn-cu11==8.9.6.50",
    "nvidia-cufft-cu11==10.9.0.58",
    "nvidia-curand-cu11==10.3.0.86",
)
_X86_LINUX = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_NOT_X86_LINUX = "sys_platform != 'linux' or platform_machine != 'x86_64'"
_MXNET_LIBRARIES = ("libgomp.so.1", "libquadmath.so.0")

_TORCH = Recipe(
    "pytorch",
    (
        *("torch==2.16.0", "onnx==1.24.0", "onnx-ir==1.2.0", "onnxscript==0.7.2"),
        # For the places that models come from, and for a second opinion on a file.
        *("torchvision==0.29.2", "timm==1.0.32", "transformers==5.27.1", "cloudpickle==3.1.3"),
        "onnxruntime==1.32.0",
    ),
    newest_python=14,
)
PYTORCH = Framework(
    "pytorch",
    ("torch",),
    {"cpu": _TORCH, "cuda": _TORCH, "mps": _TORCH},
)
REFERENCE = Framework(
    "reference", (*PYTORCH.modules, "onnx_ir", "onnxscript"), {"cpu": _TORCH}, sibling="pytorch"
)
TENSORFLOW = Framework(
    "tensorflow",
    ("tensorflow",),
    {
        "cpu": Recipe(
            "tensorflow",
            (f"tensorflow-cpu==2.22.0; {_X86_LINUX}", f"tensorflow==2.22.0; {_NOT_X86_LINUX}"),
            newest_python=13,
        ),
        "cuda": Recipe("tensorflow-cuda", ("tensorflow[and-cuda]==2.22.0",), newest_python=13),
    },
    # By itself TensorFlow turns oneDNN on only for some processors.
    {"TF_ENABLE_ONEDNN_OPTS": "1"},
)
MXNET = Framework(
    "mxnet",
    ("mxnet",),
    {
        "cpu": Recipe("mxnet", ("mxnet==1.9.1", "numpy==1.23.5"), 11, _MXNET_LIBRARIES),
        "cuda": Recipe(
            "mxnet-cuda",
            (
                "mxnet-cu117==1.9.1",
                "numpy==1.23.5",
                *_CUDA_11,
                "nvidia-cusolver-cu11==11.4.1.48",
                "nvidia-cusparse-cu11==11.7.5.86",
                "nvidia-nccl-cu11==2.21.5",
                "nvidia-nvtx-cu11==11.8.86",
            ),
            newest_python=11,
            system_libraries=_MXNET_LIBRARIES,
            newest_gpu=8,
        ),
    },
    {"MXNET_CUDA_ALLOW_TENSOR_CORE": "0"},
)
ONNXRUNTIME = Framework(
    "onnxruntime",
    ("onnxruntime", "onnx"),
    {
        "cpu": Recipe("onnxruntime", ("onnxruntime==1.32.0", "onnx==1.24.0"), newest_python=14),
        "cuda": Recipe(
            "onnxruntime-cuda",
            ("onnxruntime-gpu[cuda,cudnn]==1.32.0", "onnx==1.24.0"),
            newest_python=14,
        ),
    },
)
_BESIDE_TRAINING = ("onnx==1.16.2", "numpy==1.26.4")
ONNXRUNTIME_TRAINING = Framework(
    "onnxruntime-training",
    ("onnxruntime.training", "onnx"),
    {
        "cpu": Recipe(
            "onnxruntime-training",
            ("onnxruntime-training-cpu==1.19.2", *_BESIDE_TRAINING),
            newest_python=12,
        ),
        "cuda": Recipe(
            "onnxruntime-training-cuda",
            ("onnxruntime-training==1.19.2", *_BESIDE_TRAINING, *_CUDA_11),
            newest_python=11,
        ),
    },
    sibling="onnxruntime",
)
OPENVINO = Framework(
    "openvino",
    ("openvino", "onnx"),
    {"cpu": Recipe("openvino", ("openvino==2026.5.0", "onnx==1.24.0"), newest_python=14)},
)


def _both_modes(framework: Framework) -> Backend:
    engine = Engine(framework, f"runners.{framework.name}")
    return Backend(f"converters.{framework.name}", {"infer": engine, "train": engine})


BACKENDS = {
    "pytorch": _both_modes(PYTORCH),
    "tensorflow": _both_modes(TENSORFLOW),
    "mxnet": _both_modes(MXNET),
    "onnxruntime": Backend(
        "converters.onnxruntime",
        {
            "infer": Engine(ONNXRUNTIME, "runners.onnxruntime"),
            "train": Engine(ONNXRUNTIME_TRAINING, "runners.onnxruntime_training"),
        },
    ),
    "openvino": Backend("converters.openvino", {"infer": Engine(OPENVINO, "runners.openvino")}),
}
ALL = ("pytorch", "tensorflow", "mxnet", "onnxruntime")


def framework_names() -> list[str]:
    engines = (engine for backend in BACKENDS.values() for engine in backend.engines.values())
    return [*dict.fromkeys(engine.framework.name for engine in engines), REFERENCE.name]
