"""JAX's backends, and the tested pins that install it."""

from samegraph.backends.definition import DistributedSupport, ReleaseSeries
from samegraph.environments.recipes import ANY_CUDA_13_GPU, CudaSupport, Framework, Recipe

from ..common.definitions import for_both_modes
from ..common.pins import (
    CUDA_12,
    CUDA_13,
    FROM_AMPERE,
    KERAS,
    LINUX,
    LINUX_AND_APPLE_SILICON,
    ML_DTYPES,
    PASCAL,
    VOLTA,
)

_BESIDE_JAX = ("optax==0.2.9", KERAS, ML_DTYPES)
JAX = Framework(
    "jax",
    ("jax", "optax"),
    {
        "cpu": Recipe(
            "jax",
            ("jax==0.10.2", *_BESIDE_JAX),
            newest_python=14,
            platforms=LINUX_AND_APPLE_SILICON,
        ),
        "cuda": Recipe(
            "jax-cuda",
            ("jax[cuda13]==0.10.2", *_BESIDE_JAX, *CUDA_13),
            newest_python=14,
            cuda=ANY_CUDA_13_GPU,
            platforms=LINUX,
        ),
    },
    {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    older_cuda=Recipe(
        "jax-cuda12",
        ("jax[cuda12]==0.10.2", *_BESIDE_JAX, *CUDA_12),
        newest_python=14,
        cuda=CudaSupport(12, (PASCAL, VOLTA, *FROM_AMPERE)),
        platforms=LINUX,
    ),
)


_SHARDING = DistributedSupport("runners.jax.distributed", has_heartbeats=True)
BACKENDS = {"jax": for_both_modes(JAX, "jax", "jax.runner", _SHARDING, generates=True)}


def _release_packages(device: str, version: str) -> tuple[str, ...]:
    # Every release has this extra, where only recent ones have cuda13.
    package = "jax[cuda12]" if device == "cuda" else "jax"
    return (f"{package}{version}", "optax")


_DIFFERENTIATES = """
import jax
from model import apply, load

params, state = load()
gradients_of = jax.grad(lambda *arrays: apply(params, state, *arrays)[0], tuple(WITH_RESPECT_TO))
outputs = jax.jit(gradients_of)(*inputs)
"""
RELEASES = ReleaseSeries(JAX, "0.4.33", _release_packages, differentiates_export=_DIFFERENTIATES)
