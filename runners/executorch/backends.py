"""ExecuTorch's backend, and the tested pins that install it."""

from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_inference
from ..common.pins import LINUX_AND_APPLE_SILICON

_RECIPE = Recipe(
    "executorch",
    ("executorch==1.6.0", "torch==2.15.0", "torchao==0.18.0"),
    newest_python=13,
    platforms=LINUX_AND_APPLE_SILICON,
)
EXECUTORCH = Framework("executorch", ("executorch", "torch"), {"cpu": _RECIPE})
BACKENDS = {"executorch": for_inference(EXECUTORCH, "pytorch.for_executorch", "executorch.runner")}
