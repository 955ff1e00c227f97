"""PyTorch's backends, and the tested pins that install it."""

from dataclasses import replace

from samegraph.backends.definition import DistributedSupport, ReleaseSeries
from samegraph.backends.engine_options import EngineOption
from samegraph.environments.recipes import ANY_CUDA_13_GPU, CudaSupport, Framework, Recipe

from ..common.definitions import for_both_modes
from ..common.pins import (
    FROM_AMPERE,
    KERAS,
    LINUX_AND_APPLE_SILICON,
    ML_DTYPES,
    ONLY_X86_LINUX,
    ONNX,
    VOLTA,
)

MODEL_SOURCES = ("timm==1.0.32", "transformers==5.27.1", "cloudpickle==3.1.3")
_BESIDE_TORCH = (*MODEL_SOURCES, "onnxruntime==1.32.0", "onnx2torch==1.5.15", KERAS, ML_DTYPES)
_TORCH = Recipe(
    "pytorch",
    (
        *("torch==2.16.0", ONNX, "onnx-ir==1.2.0", "onnxscript==0.7.2"),
        # For loading models from their sources, and for cross-checking an ONNX file.
        *("torchvision==0.29.2", *_BESIDE_TORCH),
    ),
    newest_python=14,
    cuda=ANY_CUDA_13_GPU,
    platforms=LINUX_AND_APPLE_SILICON,
)
PYTORCH = Framework(
    "pytorch",
    ("torch",),
    {"cpu": _TORCH, "cuda": _TORCH, "mps": _TORCH},
    older_cuda=Recipe(
        "pytorch-cuda12",
        ("torch==2.10.0", ONNX, "torchvision==0.25.0", *_BESIDE_TORCH),
        newest_python=14,
        cuda=CudaSupport(12, (VOLTA, *FROM_AMPERE)),
        platforms=ONLY_X86_LINUX,
    ),
)
REFERENCE = Framework(
    "reference", (*PYTORCH.modules, "onnx_ir", "onnxscript"), {"cpu": _TORCH}, sibling="pytorch"
)
LOADER = Framework("loader", ("torch", "PIL", "onnx"), {"cpu": _TORCH}, sibling="pytorch")
ONNX2TORCH = replace(
    PYTORCH, name="onnx2torch", modules=("torch", "onnx", "onnx2torch"), sibling="pytorch"
)
_DDP = DistributedSupport("runners.pytorch.distributed", one_process_per_replica=True)
COMPILE_MODE = EngineOption(
    "mode",
    ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    only_on={"reduce-overhead": "cuda"},  # it only turns CUDA graphs on
    autotuning=("max-autotune", "max-autotune-no-cudagraphs"),
)
BACKENDS = {
    "pytorch": for_both_modes(PYTORCH, "pytorch", "pytorch.runner", _DDP, generates=True),
    "pytorch+graph": for_both_modes(PYTORCH, "pytorch.from_graph", "pytorch.runner", _DDP),
    "pytorch+compile": for_both_modes(
        PYTORCH, "pytorch", "pytorch.compile", _DDP, options=(COMPILE_MODE,), generates=True
    ),
    "pytorch+cudagraphs": for_both_modes(PYTORCH, "pytorch", "pytorch.cudagraphs", only_on="cuda"),
    "pytorch+onnx2torch": for_both_modes(ONNX2TORCH, "onnx2torch", "pytorch.runner", _DDP),
}


def _release_packages(_: str, version: str) -> tuple[str, ...]:
    # Inductor imports setuptools, which older releases do not ask for.
    return (f"torch{version}", "torchvision", "setuptools", *MODEL_SOURCES)


_DIFFERENTIATES = """
import torch
from model import load

tensors = [torch.from_numpy(array) for array in inputs]
wanted = [tensors[position].requires_grad_() for position in WITH_RESPECT_TO]
outputs = torch.autograd.grad(load()(*tensors), wanted, materialize_grads=True)
"""
RELEASES = ReleaseSeries(
    PYTORCH, "2.4", _release_packages, cuda_13_from="2.11", differentiates_export=_DIFFERENTIATES
)
