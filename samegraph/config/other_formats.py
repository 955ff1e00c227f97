"""Recognises the model files of TensorFlow and Keras, and says how to convert them to ONNX."""

import os
import shlex
from pathlib import Path

from samegraph.errors import UsageError

_TF2ONNX = "pip install tf2onnx; python -m tf2onnx.convert {} {} --output model.onnx"
_KERAS = 'keras.saving.load_model({!r}).export("model.onnx", format="onnx")'


def check_is_not_tensorflow(path: Path, typed: str) -> None:
    """Raise `UsageError` if the path is a SavedModel, a Keras file or a TFLite file."""
    head = b""
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            head = file.read(8)
    if path.name in ("saved_model.pb", "saved_model.pbtxt"):
        path, typed = path.parent, str(Path(typed).parent)
    if path.is_dir() and any(path.glob("saved_model.pb*")):
        what, how = "a TensorFlow SavedModel", _TF2ONNX.format("--saved-model", shlex.quote(typed))
    elif head[4:] == b"TFL3":
        what, how = "a TFLite model", _TF2ONNX.format("--tflite", shlex.quote(typed))
    elif head.startswith(b"\x89HDF") or path.suffix.lower() == ".keras":
        what, how = "a Keras file", _KERAS.format(typed)
    else:
        return
    raise UsageError(f"{typed} is {what}, and samegraph reads ONNX. To convert it, run: {how}")
