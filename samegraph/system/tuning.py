"""Finds the environment variables and CPU features that affect a framework's choice of kernels."""

import os
import re
from functools import cache
from pathlib import Path

from samegraph.privacy import is_secret

# List TensorFlow's prefixes one by one, since Terraform's variables also start with TF_.
_TUNING = re.compile(
    r"(XLA|JAX|ONEDNN|DNNL|MKL|MKLDNN|MXNET|OMP|KMP|GOMP|OPENBLAS|ATEN|TORCH|TORCHINDUCTOR|PYTORCH"
    r"|ORT|OV|CUDNN|CUBLAS|MALLOC|ND4J)_|LD_PRELOAD$|CUDA_LAUNCH_BLOCKING$"
    r"|TF_(XLA|ENABLE|DISABLE|NUM|CUDNN|GPU|USE|DETERMINISTIC|ONEDNN|FORCE|AUTO|SET|MKL)"
)
# Left out: paths and addresses, which do not affect speed, and what --threads overrides.
_IRRELEVANT = re.compile(r"_(DIR|HOME|PATH|URL|URI|ADDR|ADDRESS|HOST|PORT|NUM_THREADS)$")
_VECTOR_INSTRUCTIONS = re.compile(r"sse4|avx|amx|fma|f16c|asimd|sve|sme|bf16|i8mm")


def tuning_variables() -> dict[str, str]:
    """The user's environment variables that frameworks and their libraries read."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _TUNING.match(name) and not _IRRELEVANT.search(name) and not is_secret(name)
    }


@cache
def instruction_sets() -> str:
    """The CPU's vector extensions, where Linux lists them. A virtual machine may hide some."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.M)
    return " ".join(sorted(filter(_VECTOR_INSTRUCTIONS.match, listed[1].split()))) if listed else ""
