"""The frameworks, and the tested pins that install them."""

from dataclasses import dataclass, field, replace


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
    stubs: tuple[str, ...] = ()
    """Its packages that the index has only as a script, which fetches the maker's wheel."""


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
_KERAS = "keras==3.16.0"
_MXNET_LIBRARIES = ("libgomp.so.1", "libquadmath.so.0")

_TORCH = Recipe(
    "pytorch",
    (
        *("torch==2.16.0", "onnx==1.24.0", "onnx-ir==1.2.0", "onnxscript==0.7.2"),
        # For the places that models come from, and for a second opinion on a file.
        *("torchvision==0.29.2", "timm==1.0.32", "transformers==5.27.1", "cloudpickle==3.1.3"),
        *("onnxruntime==1.32.0", "onnx2torch==1.5.15", _KERAS),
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
LOADER = Framework("loader", ("torch", "PIL", "onnx"), {"cpu": _TORCH}, sibling="pytorch")
TENSORFLOW = Framework(
    "tensorflow",
    ("tensorflow",),
    {
        "cpu": Recipe(
            "tensorflow",
            (
                f"tensorflow-cpu==2.22.0; {_X86_LINUX}",
                f"tensorflow==2.22.0; {_NOT_X86_LINUX}",
                _KERAS,
            ),
            newest_python=13,
        ),
        "cuda": Recipe("tensorflow-cuda", ("tensorflow[and-cuda]==2.22.0", _KERAS), 13),
        # Apple's plug-in does not load into the later releases.
        "mps": Recipe(
            "tensorflow-metal", ("tensorflow==2.18.1", "tensorflow-metal==1.2.0", _KERAS), 12
        ),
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
    # cuDNN's fastest algorithm, as in the others. By itself MXNet limits the workspace.
    {"MXNET_CUDNN_AUTOTUNE_DEFAULT": "2"},
)
_ONNXRUNTIME = Recipe("onnxruntime", ("onnxruntime==1.32.0", "onnx==1.24.0"), newest_python=14)
_ONNXRUNTIME_GPU = ("onnxruntime-gpu[cuda,cudnn]==1.32.0", "onnx==1.24.0")
ONNXRUNTIME = Framework(
    "onnxruntime",
    ("onnxruntime", "onnx"),
    {
        "cpu": _ONNXRUNTIME,
        "cuda": Recipe("onnxruntime-cuda", _ONNXRUNTIME_GPU, newest_python=14),
        "mps": _ONNXRUNTIME,
    },
)
_TENSORRT = ("tensorrt-cu13-libs==10.16.1.11",)  # the provider is linked to version 10
TENSORRT = Framework(
    "onnxruntime-tensorrt",
    (*ONNXRUNTIME.modules, "tensorrt_libs"),
    {"cuda": Recipe("onnxruntime-tensorrt", _ONNXRUNTIME_GPU + _TENSORRT, 14, stubs=_TENSORRT)},
    sibling="onnxruntime",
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
_BESIDE_JAX = ("optax==0.2.9", _KERAS)
JAX = Framework(
    "jax",
    ("jax", "optax"),
    {
        "cpu": Recipe("jax", ("jax==0.10.2", *_BESIDE_JAX), newest_python=14),
        "cuda": Recipe("jax-cuda", ("jax[cuda13]==0.10.2", *_BESIDE_JAX), newest_python=14),
    },
    {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
)


def _under_keras(framework: Framework, name: str) -> Framework:
    """It shares that framework's environments. `name` is Keras's for it."""
    variables = framework.variables | {"KERAS_BACKEND": name}
    modules = (*framework.modules, "keras")
    return Framework(f"keras-{name}", modules, framework.recipes, variables, framework.name)


KERAS_TENSORFLOW = _under_keras(TENSORFLOW, "tensorflow")
KERAS_JAX = _under_keras(JAX, "jax")
KERAS_TORCH = _under_keras(PYTORCH, "torch")
ONNX2TORCH = replace(
    PYTORCH, name="onnx2torch", modules=("torch", "onnx", "onnx2torch"), sibling="pytorch"
)
ONNX_TF = Framework(
    "onnx-tf",
    ("tensorflow", "onnx", "onnx_tf"),
    {
        "cpu": Recipe(
            "onnx-tf",
            (
                *("onnx-tf==1.10.0", "tensorflow-cpu==2.14.1", "onnx==1.14.1", "numpy==1.26.4"),
                *("tensorflow-probability==0.22.1", "setuptools==84.2.1"),
            ),
            newest_python=11,
        )
    },
    TENSORFLOW.variables,
)
