"""OpenCV's backend, and the tested pins that install it."""

from samegraph.environments.recipes import Framework, Recipe

from ..common.definitions import for_inference
from ..common.pins import LINUX_AND_APPLE_SILICON, ML_DTYPES, ONNX

_RECIPE = Recipe(
    "opencv",
    ("opencv-python-headless==5.1.0.95", ONNX, ML_DTYPES),
    newest_python=14,
    platforms=LINUX_AND_APPLE_SILICON,
)
# The user's Python is not tried: many have a `cv2` for reading images, from before this engine.
OPENCV = Framework("opencv", ("cv2", "onnx"), {"cpu": _RECIPE}, is_apart=True)
BACKENDS = {"opencv": for_inference(OPENCV, "opencv", "opencv.runner")}
