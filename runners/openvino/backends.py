"""OpenVINO's backends, and the tested pins that install it."""

from samegraph.backends.engine_options import EngineOption
from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_inference
from ..common.pins import LINUX_AND_APPLE_SILICON, ML_DTYPES, ONNX

_OPENVINO = Recipe(
    "openvino",
    ("openvino==2026.5.0", ONNX, ML_DTYPES),
    newest_python=14,
    platforms=LINUX_AND_APPLE_SILICON,
)
OPENVINO = Framework("openvino", ("openvino", "onnx"), {"cpu": _OPENVINO})
HINT = EngineOption("hint", ("latency", "throughput"), concurrent=("throughput",))
BACKENDS = {
    "openvino": for_inference(
        OPENVINO, "openvino", "openvino.runner", options=(HINT,), generates=True
    )
}
