"""ONNX Runtime's backends, and the tested pins that install it."""

from dataclasses import replace

from samegraph.backends.definition import Backend, ReleaseSeries, RunnerSpec
from samegraph.backends.engine_options import EngineOption
from samegraph.enums import Mode
from samegraph.environments.recipes import CudaSupport, Framework, Recipe

from ..common.definitions import for_inference
from ..common.pins import (
    AMPERE,
    APPLE_SILICON,
    BLACKWELL,
    BLACKWELL_RTX,
    CUDA_11,
    CUDA_12,
    CUDA_13,
    HOPPER,
    LINUX,
    LINUX_AND_APPLE_SILICON,
    ML_DTYPES,
    ONLY_X86_LINUX,
    ONNX,
    PASCAL,
    TURING,
    VOLTA,
)

_ONNXRUNTIME = Recipe(
    "onnxruntime",
    ("onnxruntime==1.32.0", ONNX, ML_DTYPES),
    newest_python=14,
    platforms=LINUX_AND_APPLE_SILICON,
)
_ONNXRUNTIME_CUDA = Recipe(
    "onnxruntime-cuda",
    ("onnxruntime-gpu[cuda,cudnn]==1.32.0", ONNX, ML_DTYPES, *CUDA_13),
    newest_python=14,
    cuda=CudaSupport(13, (TURING, AMPERE, HOPPER, BLACKWELL_RTX)),
    platforms=LINUX,
)
_ONNXRUNTIME_CUDA_12 = Recipe(
    "onnxruntime-cuda12",
    ("onnxruntime-gpu[cuda,cudnn]==1.26.0", ONNX, ML_DTYPES, *CUDA_12),
    newest_python=14,
    cuda=CudaSupport(12, (PASCAL, VOLTA, AMPERE, HOPPER), (BLACKWELL, BLACKWELL_RTX)),
    platforms=ONLY_X86_LINUX,
)
ONNXRUNTIME = Framework(
    "onnxruntime",
    ("onnxruntime", "onnx"),
    {"cpu": _ONNXRUNTIME, "cuda": _ONNXRUNTIME_CUDA, "mps": _ONNXRUNTIME},
    older_cuda=_ONNXRUNTIME_CUDA_12,
)


def _with_tensorrt(recipe: Recipe) -> Recipe:
    """The recipe with TensorRT 10, which the provider links to. It needs Turing or later."""
    assert recipe.cuda is not None
    stubs = (f"tensorrt-cu{recipe.cuda.version}-libs==10.16.1.11",)
    newer = [x for x in recipe.cuda.compiled_for if x > TURING]
    return replace(
        recipe,
        name=recipe.name.replace("cuda", "tensorrt"),
        packages=recipe.packages + stubs,
        stubs=stubs,
        cuda=replace(recipe.cuda, compiled_for=(TURING, *newer)),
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
            platforms=(*ONLY_X86_LINUX, *APPLE_SILICON),
        ),
        "cuda": Recipe(
            "onnxruntime-training-cuda",
            ("onnxruntime-training==1.19.2", *_BESIDE_TRAINING, *CUDA_11),
            newest_python=11,
            # Its cuDNN 8 ends at Hopper.
            cuda=CudaSupport(11, (PASCAL, VOLTA, AMPERE), (HOPPER,)),
            platforms=ONLY_X86_LINUX,
        ),
    },
    sibling="onnxruntime",
)
OPTIMIZATION = EngineOption("optimization", ("all", "extended", "basic", "off"))
SPINNING = EngineOption("spinning", ("on", "off"))
X64_QUANT_PRECISION = EngineOption("x64quantprecision", ("off", "on"))
_PROVIDER_DEVICES = {
    "cpu": "cpu",
    "openvino": "cpu",
    "dnnl": "cpu",
    "xnnpack": "cpu",
    "cuda": "cuda",
    "coreml": "mps",
}
PROVIDER = EngineOption("provider", tuple(_PROVIDER_DEVICES), only_on=_PROVIDER_DEVICES)
_SESSION_OPTIONS = (OPTIMIZATION, SPINNING)
BACKENDS = {
    "onnxruntime": Backend(
        "converters.onnxruntime",
        {
            Mode.INFER: RunnerSpec(
                ONNXRUNTIME,
                "runners.onnxruntime.runner",
                options=(*_SESSION_OPTIONS, PROVIDER, X64_QUANT_PRECISION),
                generates=True,
            ),
            Mode.TRAIN: RunnerSpec(
                ONNXRUNTIME_TRAINING, "runners.onnxruntime.training", options=_SESSION_OPTIONS
            ),
        },
    ),
    "onnxruntime+cudagraphs": for_inference(
        ONNXRUNTIME, "onnxruntime", "onnxruntime.cudagraphs", "cuda", _SESSION_OPTIONS
    ),
    "onnxruntime+tensorrt": for_inference(
        TENSORRT, "onnxruntime.for_tensorrt", "onnxruntime.tensorrt", options=_SESSION_OPTIONS
    ),
}


def _release_packages(device: str, version: str) -> tuple[str, ...]:
    package = "onnxruntime-gpu[cuda,cudnn]" if device == "cuda" else "onnxruntime"
    return (f"{package}{version}", ONNX)


_RUNS_ONNX_FILE = """
import onnxruntime

onnxruntime.disable_telemetry_events()
providers = {"cuda": [("CUDAExecutionProvider", {"use_tf32": "0"})]}.get(DEVICE)
session = onnxruntime.InferenceSession("model.onnx", providers=providers)
outputs = session.run(OUTPUT_NAMES, dict(zip(INPUT_NAMES, inputs)))
"""
RELEASES = ReleaseSeries(
    ONNXRUNTIME,
    "1.18",
    _release_packages,
    "1.19",
    cuda_13_from="1.27",
    runs_onnx_file=_RUNS_ONNX_FILE,
)
