"""Deeplearning4j's backends, and the tested pins that install it."""

from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_both_modes
from ..common.pins import ONLY_X86_LINUX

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
    platforms=ONLY_X86_LINUX,
)
DL4J = Framework(
    "dl4j",
    ("jpype",),
    {"cpu": _DL4J},
    # OpenBLAS's idle threads would spin on the cores that oneDNN's need, and stall whole steps.
    {"OPENBLAS_THREAD_TIMEOUT": "4"},
    is_apart=True,
)
BACKENDS = {"dl4j": for_both_modes(DL4J, "dl4j", "dl4j.runner")}
