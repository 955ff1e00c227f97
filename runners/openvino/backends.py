"""OpenVINO's backends, and the tested pins that install it."""

from samegraph.backends.definition import ReleaseSeries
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
_RUNS_ONNX_FILE = """
sys.modules["openvino.tools.ovc"] = None  # importing this tool would send telemetry
import openvino

settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
model = openvino.Core().compile_model("model.onnx", "CPU", settings)
outputs = list(map(model(inputs).get, OUTPUT_NAMES))
"""


def _release_packages(_: str, version: str) -> tuple[str, ...]:
    return (f"openvino{version}", ONNX)


RELEASES = ReleaseSeries(OPENVINO, "2025.0", _release_packages, runs_onnx_file=_RUNS_ONNX_FILE)
