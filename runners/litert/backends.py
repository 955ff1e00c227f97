"""LiteRT's backend, and the tested pins that install it."""

from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_inference
from ..common.pins import ML_DTYPES, ONLY_X86_LINUX

_RECIPE = Recipe(
    "litert",
    (
        "ai-edge-litert==2.3.0",
        "litert-torch==0.10.0",
        "torch==2.14.1",
        "torchao==0.18.0",
        "jax==0.10.2",
        ML_DTYPES,
    ),
    newest_python=13,
    platforms=ONLY_X86_LINUX,
)
LITERT = Framework("litert", ("ai_edge_litert", "litert_torch"), {"cpu": _RECIPE})
BACKENDS = {"litert": for_inference(LITERT, "pytorch.for_litert", "litert.runner")}
