"""The frameworks, and the tested pins that install them."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class CudaSupport:
    """The drivers and the GPUs that a build runs on."""

    version: int
    """The major release of CUDA that the driver must support."""
    compiled_for: tuple[tuple[int, int], ...] = ()
    """Compute capabilities that it and its cuDNN have machine code for. Empty if not known."""
    from_ptx: tuple[tuple[int, int], ...] = ()
    """Those for which the driver compiles its kernels on first use."""

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Machine code also runs on the later minor versions of its capability."""
        known = self.compiled_for + self.from_ptx
        return not known or any(x[0] == capability[0] and x <= capability for x in known)


@dataclass(frozen=True)
class Recipe:
    """An environment that samegraph can make."""

    name: str
    packages: tuple[str, ...]
    newest_python: int
    """The minor version. The oldest is always samegraph's own, 3.11."""
    system_libraries: tuple[str, ...] = ()
    """What its wheels expect of Linux. Where one is missing, conda-forge's is used."""
    cuda: CudaSupport | None = None
    stubs: tuple[str, ...] = ()
    """Its packages that the index has only as a script, which fetches the maker's wheel."""
    conda: tuple[str, ...] = ()
    """From conda-forge. If they include a Python, the packages go into that one."""
    conda_alone: tuple[str, ...] = ()
    """Builds to add without their dependencies, which no longer solve."""
    links: tuple[tuple[str, str], ...] = ()
    """The name by which a wheel asks for a library, and conda-forge's file that serves."""
    jars: tuple[str, ...] = ()
    """From Maven, with their dependencies."""
    platforms: tuple[str, ...] = ()
    """The only ones that it is built for, as `sys.platform` and `platform.machine()`."""

    @property
    def title(self) -> str:
        """The framework's own pin."""
        first = (*self.jars, *self.conda_alone, *self.packages)[0]
        return first.partition(";")[0].partition(" ")[0]

    @property
    def has_own_python(self) -> bool:
        return any(spec.startswith("python==") for spec in self.conda)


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
    is_apart: bool = False
    """Whether the current Python is never taken for it."""
    has_legacy_python: bool = False
    """Whether its Python is too old for a worker, and runs as the child of one."""
    release: str | None = None
    """How its version must begin, if the user has named one."""
    older_cuda: Recipe | None = None
    """For the drivers and GPUs that the usual CUDA recipe does not run on."""

    def recipes_on(self, kind: str) -> list[Recipe]:
        """Those for a kind of device, the newest first."""
        usual = [self.recipes[kind]] if kind in self.recipes else []
        return [*usual, self.older_cuda] if kind == "cuda" and self.older_cuda else usual

    @property
    def all_recipes(self) -> list[Recipe]:
        return [*dict.fromkeys(x for kind in self.recipes for x in self.recipes_on(kind))]


_CUDA_11 = (
    "nvidia-cublas-cu11==11.11.3.6",
    "nvidia-cuda-nvrtc-cu11==11.8.89",
    "nvidia-cuda-runtime-cu11==11.8.89",
    "nvidia-cudnn-cu11==8.9.6.50",
    "nvidia-cufft-cu11==10.9.0.58",
    "nvidia-curand-cu11==10.3.0.86",
)
# On one machine all frameworks get the cuDNN that PyTorch is pinned to. 9.10 is the last for Volta.
_NEWER_CUDNN, _OLDER_CUDNN = "9.28.1.4", "9.10.2.21"
_CUDA_13 = (f"nvidia-cudnn-cu13=={_NEWER_CUDNN}", "nvidia-cublas==13.4.3.11")
_CUBLAS_12 = "nvidia-cublas-cu12==12.9.3.13"
_CUDA_12 = (f"nvidia-cudnn-cu12=={_OLDER_CUDNN}", _CUBLAS_12)
_MAXWELL, _PASCAL, _VOLTA, _TURING = (5, 0), (6, 0), (7, 0), (7, 5)
_AMPERE, _HOPPER, _BLACKWELL, _BLACKWELL_RTX = (8, 0), (9, 0), (10, 0), (12, 0)
_FROM_AMPERE = (_AMPERE, _HOPPER, _BLACKWELL, _BLACKWELL_RTX)
ANY_CUDA_13_GPU = CudaSupport(13, (_TURING, *_FROM_AMPERE))
_X86_LINUX = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_NOT_X86_LINUX = "sys_platform != 'linux' or platform_machine != 'x86_64'"
_ONLY_X86_LINUX = ("linux x86_64",)
_LINUX = (*_ONLY_X86_LINUX, "linux aarch64")
_APPLE_SILICON = ("darwin arm64",)
_LINUX_AND_APPLE_SILICON = (*_LINUX, *_APPLE_SILICON)
_KERAS = "keras==3.16.0"
_MXNET_LIBRARIES = ("libgomp.so.1", "libquadmath.so.0")
ONNX = "onnx==1.24.0"
MODEL_SOURCES = ("timm==1.0.32", "transformers==5.27.1", "cloudpickle==3.1.3")
TENSORFLOW_METAL = "tensorflow-metal==1.2.0"


def tensorflow_on_cpu(version: str) -> tuple[str, ...]:
    return (f"tensorflow-cpu{version}; {_X86_LINUX}", f"tensorflow{version}; {_NOT_X86_LINUX}")


_BESIDE_TORCH = (*MODEL_SOURCES, "onnxruntime==1.32.0", "onnx2torch==1.5.15", _KERAS)
_TORCH = Recipe(
    "pytorch",
    (
        *("torch==2.16.0", ONNX, "onnx-ir==1.2.0", "onnxscript==0.7.2"),
        # For the places that models come from, and for a second opinion on a file.
        *("torchvision==0.29.2", *_BESIDE_TORCH),
    ),
    newest_python=14,
    cuda=ANY_CUDA_13_GPU,
    platforms=_LINUX_AND_APPLE_SILICON,
)
PYTORCH = Framework(
    "pytorch",
    ("torch",),
    {"cpu": _TORCH, "cuda": _TORCH, "mps": _TORCH},
    older_cuda=Recipe(
        "pytorch-cuda12",
        ("torch==2.10.0", ONNX, "torchvision==0.25.0", *_BESIDE_TORCH),
        newest_python=14,
        cuda=CudaSupport(12, (_VOLTA, *_FROM_AMPERE)),
        platforms=_ONLY_X86_LINUX,
    ),
)
REFERENCE = Framework(
    "reference", (*PYTORCH.modules, "onnx_ir", "onnxscript"), {"cpu": _TORCH}, sibling="pytorch"
)
LOADER = Framework("loader", ("torch", "PIL", "onnx"), {"cpu": _TORCH}, sibling="pytorch")
_TENSORFLOW_GPU = ("tensorflow[and-cuda]==2.22.0", _KERAS)
TENSORFLOW = Framework(
    "tensorflow",
    ("tensorflow",),
    {
        "cpu": Recipe(
            "tensorflow",
            (*tensorflow_on_cpu("==2.22.0"), _KERAS),
            newest_python=13,
            platforms=_LINUX_AND_APPLE_SILICON,
        ),
        # It has only a CUDA 12 build. This is that with the cuDNN of the others' CUDA 13 builds.
        "cuda": Recipe(
            "tensorflow-cuda",
            (*_TENSORFLOW_GPU, f"nvidia-cudnn-cu12=={_NEWER_CUDNN}", _CUBLAS_12),
            newest_python=13,
            # Blackwell's drivers refuse its PTX.
            cuda=CudaSupport(13, (_TURING, _AMPERE), (_HOPPER,)),
            platforms=_ONLY_X86_LINUX,
        ),
        # Apple's plug-in does not load into the later releases.
        "mps": Recipe(
            "tensorflow-metal",
            ("tensorflow==2.18.1", TENSORFLOW_METAL, _KERAS),
            newest_python=12,
            platforms=_APPLE_SILICON,
        ),
    },
    # By itself TensorFlow turns oneDNN on only for some processors.
    {"TF_ENABLE_ONEDNN_OPTS": "1"},
    older_cuda=Recipe(
        "tensorflow-cuda12",
        (*_TENSORFLOW_GPU, *_CUDA_12),
        newest_python=13,
        cuda=CudaSupport(12, (_PASCAL, _VOLTA, _AMPERE), (_HOPPER,)),
        platforms=_ONLY_X86_LINUX,
    ),
)
MXNET = Framework(
    "mxnet",
    ("mxnet",),
    {
        "cpu": Recipe(
            "mxnet",
            ("mxnet==1.9.1", "numpy==1.23.5"),
            newest_python=11,
            system_libraries=_MXNET_LIBRARIES,
            # Its wheel for Arm Linux needs Arm's own libraries, and does not load without them.
            platforms=_ONLY_X86_LINUX,
        ),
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
            cuda=CudaSupport(11, (_MAXWELL, _PASCAL, _VOLTA, _AMPERE)),
            platforms=_ONLY_X86_LINUX,
        ),
    },
    # cuDNN's fastest algorithm, as in the others. In 1.9.1 it is 2 that limits the workspace.
    {"MXNET_CUDNN_AUTOTUNE_DEFAULT": "1"},
)
_ONNXRUNTIME = Recipe(
    "onnxruntime",
    ("onnxruntime==1.32.0", ONNX),
    newest_python=14,
    platforms=_LINUX_AND_APPLE_SILICON,
)
_ONNXRUNTIME_CUDA = Recipe(
    "onnxruntime-cuda",
    ("onnxruntime-gpu[cuda,cudnn]==1.32.0", ONNX, *_CUDA_13),
    newest_python=14,
    cuda=CudaSupport(13, (_TURING, _AMPERE, _HOPPER, _BLACKWELL_RTX)),
    platforms=_LINUX,
)
_ONNXRUNTIME_CUDA_12 = Recipe(
    "onnxruntime-cuda12",
    ("onnxruntime-gpu[cuda,cudnn]==1.26.0", ONNX, *_CUDA_12),
    newest_python=14,
    cuda=CudaSupport(12, (_PASCAL, _VOLTA, _AMPERE, _HOPPER), (_BLACKWELL, _BLACKWELL_RTX)),
    platforms=_ONLY_X86_LINUX,
)
ONNXRUNTIME = Framework(
    "onnxruntime",
    ("onnxruntime", "onnx"),
    {"cpu": _ONNXRUNTIME, "cuda": _ONNXRUNTIME_CUDA, "mps": _ONNXRUNTIME},
    older_cuda=_ONNXRUNTIME_CUDA_12,
)


def _with_tensorrt(recipe: Recipe) -> Recipe:
    """The provider is linked to version 10, which begins at Turing."""
    assert recipe.cuda is not None
    stubs = (f"tensorrt-cu{recipe.cuda.version}-libs==10.16.1.11",)
    newer = [x for x in recipe.cuda.compiled_for if x > _TURING]
    return replace(
        recipe,
        name=recipe.name.replace("cuda", "tensorrt"),
        packages=recipe.packages + stubs,
        stubs=stubs,
        cuda=replace(recipe.cuda, compiled_for=(_TURING, *newer)),
    )


TENSORRT = Framework(
    "onnxruntime-tensorrt",
    (*ONNXRUNTIME.modules, "tensorrt_libs"),
    {"cuda": _with_tensorrt(_ONNXRUNTIME_CUDA)},
    sibling="onnxruntime",
    older_cuda=_with_tensorrt(_ONNXRUNTIME_CUDA_12),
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
            platforms=(*_ONLY_X86_LINUX, *_APPLE_SILICON),
        ),
        "cuda": Recipe(
            "onnxruntime-training-cuda",
            ("onnxruntime-training==1.19.2", *_BESIDE_TRAINING, *_CUDA_11),
            newest_python=11,
            # Its cuDNN 8 ends at Hopper.
            cuda=CudaSupport(11, (_PASCAL, _VOLTA, _AMPERE), (_HOPPER,)),
            platforms=_ONLY_X86_LINUX,
        ),
    },
    sibling="onnxruntime",
)
_OPENVINO = Recipe(
    "openvino", ("openvino==2026.5.0", ONNX), newest_python=14, platforms=_LINUX_AND_APPLE_SILICON
)
OPENVINO = Framework("openvino", ("openvino", "onnx"), {"cpu": _OPENVINO})
_BESIDE_JAX = ("optax==0.2.9", _KERAS)
JAX = Framework(
    "jax",
    ("jax", "optax"),
    {
        "cpu": Recipe(
            "jax",
            ("jax==0.10.2", *_BESIDE_JAX),
            newest_python=14,
            platforms=_LINUX_AND_APPLE_SILICON,
        ),
        "cuda": Recipe(
            "jax-cuda",
            ("jax[cuda13]==0.10.2", *_BESIDE_JAX, *_CUDA_13),
            newest_python=14,
            cuda=ANY_CUDA_13_GPU,
            platforms=_LINUX,
        ),
    },
    {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    older_cuda=Recipe(
        "jax-cuda12",
        ("jax[cuda12]==0.10.2", *_BESIDE_JAX, *_CUDA_12),
        newest_python=14,
        cuda=CudaSupport(12, (_PASCAL, _VOLTA, *_FROM_AMPERE)),
        platforms=_LINUX,
    ),
)


def _under_keras(framework: Framework, name: str) -> Framework:
    """It shares that framework's environments. `name` is Keras's for it."""
    return replace(
        framework,
        name=f"keras-{name}",
        modules=(*framework.modules, "keras"),
        variables=framework.variables | {"KERAS_BACKEND": name},
        sibling=framework.name,
    )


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
            platforms=_ONLY_X86_LINUX,
        )
    },
    TENSORFLOW.variables,
)
_CAFFE = Recipe(
    "caffe",
    (),
    newest_python=8,
    conda=(
        *("python==3.8.15", "numpy==1.23.5", "protobuf==3.12.4", "libprotobuf==3.12.4"),
        *("libopencv==4.3.0", "boost==1.72.0", "glog==0.4.0", "gflags==2.2.2", "hdf5==1.10.6"),
        *("leveldb==1.23", "lmdb==0.9.35", "snappy==1.1.10", "six==1.16.0"),
        *("libblas * *openblas", "libopenblas==0.3.34"),
    ),
    conda_alone=("caffe==1.0 py38h651ffd7_210",),
    platforms=_ONLY_X86_LINUX,
)
CAFFE = Framework(
    "caffe",
    ("caffe",),
    {"cpu": _CAFFE},
    {"GLOG_minloglevel": "1"},
    is_apart=True,
    has_legacy_python=True,
)
_CNTK = Recipe(
    "cntk",
    ("cntk==2.7.post2", "numpy==1.19.5", "scipy==1.5.4"),
    newest_python=6,
    conda=("python==3.6.15", "pip==21.3.1", "openmpi==3.1.4"),
    links=(
        ("libmpi.so.12", "libmpi.so.40"),
        ("libmpi_cxx.so.1", "libmpi_cxx.so.40"),
        ("libpython3.6m.so.1.0", "libpython3.6m.so.1.0"),
    ),
    platforms=_ONLY_X86_LINUX,
)
CNTK = Framework("cntk", ("cntk",), {"cpu": _CNTK}, is_apart=True, has_legacy_python=True)
_DL4J = Recipe(
    "dl4j",
    ("jpype1==1.7.1", "numpy==2.3.5"),
    newest_python=14,
    conda=("openjdk==17.0.18", "maven==3.9.16"),
    jars=(
        "org.deeplearning4j:deeplearning4j-nn:1.0.0-M2.1",
        "org.nd4j:nd4j-native:1.0.0-M2.1",
        "org.nd4j:nd4j-native:1.0.0-M2.1:linux-x86_64-onednn-avx2",
    ),
    platforms=_ONLY_X86_LINUX,
)
DL4J = Framework(
    "dl4j",
    ("jpype",),
    {"cpu": _DL4J},
    # OpenBLAS's idle threads would spin on the cores that oneDNN's need, and stall whole steps.
    {"OPENBLAS_THREAD_TIMEOUT": "4"},
    is_apart=True,
)
