"""Runs a `keras.Model` from a list of the graph's inputs to a list of its outputs.

`KERAS_BACKEND` names the framework underneath. Each has its steps in a module of its own.
"""

import os
import random
from importlib import import_module
from typing import Any

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.enums import Precision

# Keras reads its settings on import. This home holds no keras.json, and none can be written there.
os.environ["KERAS_HOME"] = os.devnull
for _name in ("KERAS_NNX_ENABLED", "KERAS_USE_BACKEND_AGNOSTIC_OPS", "KERAS_TORCH_DEVICE"):
    os.environ.pop(_name, None)
os.environ["KERAS_X64_MODE"] = "explicit_x64"  # or int64 and float64 would be narrowed

_BACKEND = os.environ["KERAS_BACKEND"]
# The framework's own runner comes first, since it may prepare the framework's import.
_FRAMEWORK = import_module(f"...{'pytorch' if _BACKEND == 'torch' else _BACKEND}.runner", __name__)
_STEPS = import_module(f"..on_{_BACKEND}", __name__)


def configure(target: Target) -> dict[str, Any]:
    import keras

    details: dict[str, Any] = _FRAMEWORK.configure(target)
    keras.config.set_floatx("float64" if target.precision == Precision.FP64 else "float32")
    random.seed(target.seed)  # from which Keras seeds its generators
    _STEPS.configure(target)
    return details | {"version": keras.__version__, _BACKEND: details["version"]}


def create(program: Program, target: Target) -> Runner:
    runner: Runner = _STEPS.Steps(program, target)
    return runner
