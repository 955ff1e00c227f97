"""The public API for adding a backend from another package. See docs/guide/extending.md."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from samegraph.backends.contracts import Program, Runner, Source
from samegraph.backends.definition import Backend, ReleaseSeries, RunnerSpec
from samegraph.backends.engine_options import EngineOption
from samegraph.config.settings import Target
from samegraph.enums import INFER_AND_TRAIN, Mode
from samegraph.environments.recipes import Framework, Recipe
from samegraph.errors import Unavailable, Unsupported
from samegraph.graph.model import Graph, Node
from samegraph.graph.operators import OperatorTable
from samegraph.graph.passes.layout import channels_last
from samegraph.graph.passes.precision import mixed
from samegraph.plugins import load_plugin

__all__ = [
    "Graph",
    "Node",
    "OperatorTable",
    "Program",
    "Runner",
    "Source",
    "Target",
    "Unavailable",
    "Unsupported",
    "backend",
    "channels_last",
    "mixed",
    "to_onnx",
]


def backend(
    worker: str | os.PathLike[str],
    *,
    framework: str,
    packages: Mapping[str, Sequence[str]],
    trains: bool = False,
    newest_python: int = 14,
    options: Mapping[str, Sequence[str]] | None = None,
) -> Backend:
    """Define a backend, for an entry point of the group `samegraph.backends` to name.

    `worker` is the Python file, or package's folder, with `configure`, `convert` and `create`.
    A Python that can import the module `framework` is used as it is. `packages` has the pins
    that install it otherwise, for each kind of device that it runs on: cpu, cuda or mps.
    If the first pin is exact, as in `engine==1.4.0`, `NAME@VERSION` installs other releases of it.

    `trains` says whether it has the `train` mode. `newest_python` is the newest minor version of
    Python 3 that the pins can be installed on.

    `options` has the allowed values of each option that may follow the backend's name in
    `--backends`, the default first. The worker finds the chosen ones in `target.engine_options`.
    """
    path = Path(worker).absolute()
    path = path / "__init__.py" if path.is_dir() else path
    if path.suffix != ".py" or not path.is_file():
        raise ValueError(f"{path} is not a Python file")
    if not all(part.isidentifier() for part in framework.split(".")):
        raise ValueError(f"`framework` is the name of a module, which {framework!r} is not")
    if not packages or not {"cpu", "cuda", "mps"}.issuperset(packages):
        raise ValueError("`packages` must have cpu, cuda or mps as its keys")
    if any(isinstance(pins, str) or not pins for pins in packages.values()):
        raise ValueError("`packages` must have a list of pins for each device")
    options = options or {}
    if any(isinstance(values, str) for values in options.values()):
        raise ValueError("`options` must have a list of values for each option")
    declared = tuple(EngineOption(name, tuple(values)) for name, values in options.items())
    recipes = {
        kind: Recipe(f"{framework.lower()}-{kind}", (*pins, "numpy"), newest_python)
        for kind, pins in packages.items()
    }
    installed = Framework(framework.lower(), (framework, "numpy"), recipes)
    runner = RunnerSpec(installed, str(path), options=declared)
    modes = list(INFER_AND_TRAIN) if trains else [Mode.INFER]
    return Backend(str(path), dict.fromkeys(modes, runner), releases=_releases(installed))


def _releases(framework: Framework) -> ReleaseSeries | None:
    """The releases of the first package, if that has an exact pin for each kind of device."""
    recipes = framework.recipes
    if not all(re.fullmatch(r".+==[\d.]*\d", recipe.title) for recipe in recipes.values()):
        return None

    def packages(device: str, version: str) -> tuple[str, ...]:
        recipe = recipes[device]
        return (recipe.title.partition("==")[0] + version, *recipe.packages[1:])

    return ReleaseSeries(framework, "0.0", packages)


def to_onnx(graph: Graph) -> bytes:
    """Serialise an inference graph as an ONNX model, with the same input and output names.

    It needs the `onnx` package, and raises `Unsupported` for a graph that ONNX cannot hold.
    """
    if graph.training:
        raise Unsupported("to_onnx takes only an inference graph")
    model: bytes = load_plugin("converters.onnxruntime").convert(graph, Target(), None).native
    return model
