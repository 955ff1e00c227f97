"""IREE's backend, and the tested pins that install it."""

from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_inference
from ..common.pins import LINUX_AND_APPLE_SILICON, ML_DTYPES, ONNX

_RECIPE = Recipe(
    "iree",
    ("iree-base-compiler==3.14.0", "iree-base-runtime==3.14.0", ONNX, ML_DTYPES),
    newest_python=13,
    platforms=LINUX_AND_APPLE_SILICON,
)
IREE = Framework("iree", ("iree", "onnx"), {"cpu": _RECIPE})
BACKENDS = {"iree": for_inference(IREE, "iree", "iree.runner")}
