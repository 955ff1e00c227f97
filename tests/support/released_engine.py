"""Another package's backend, whose engine has releases in a folder of wheels.

The engine computes only a matrix product. A release may be wrong or slower, or may crash on that
product or on import.
"""

import zipfile
from pathlib import Path

_ENGINE = """
import os
import time

__version__ = {version!r}
if not {imports}:
    os._exit(139)


def product(a, b):
    if {crashes} and b.shape == (8, 8):
        os._exit(139)
    began = time.perf_counter()
    result = a @ b * {scale}
    end = began + (time.perf_counter() - began) * {slowdown}
    while time.perf_counter() < end:
        pass
    return result
"""
_WORKER = """
import samegraph_test_engine

from samegraph.extending import OperatorTable, Program, Runner

OPERATORS = OperatorTable("samegraph_test_engine")


@OPERATORS.register("Gemm")
def gemm(x, weight, bias=0, *, transpose_b):
    return samegraph_test_engine.product(x, weight.T if transpose_b else weight) + bias


@OPERATORS.register("Relu")
def relu(x):
    return x.clip(0)


def configure(target):
    return {"version": samegraph_test_engine.__version__, "blas": "NumPy's own"}


def convert(graph, target, source):
    graph = OPERATORS.lower(graph)
    return Program(graph, lambda inputs: OPERATORS.evaluate(graph, graph.weights | inputs), {})


class create(Runner):
    def feed(self, inputs):
        self.inputs = inputs

    def inference(self):
        self.results = self.program.native(self.inputs)

    def synchronize(self):
        pass

    def outputs(self):
        return dict(zip(self.graph.outputs, self.results))
"""
_DECLARATION = """
from pathlib import Path

from samegraph.extending import backend

WORKER = Path(__file__).with_name("tiny_worker.py")
PACKAGES = {"cpu": ["samegraph_test_engine==1.0"]}
BACKEND = backend(WORKER, framework="samegraph_test_engine", packages=PACKAGES)
"""


def write_backend(folder: Path) -> None:
    """Make the folder offer the backend `tiny`, once it is on Python's path."""
    (folder / "tiny_worker.py").write_text(_WORKER)
    (folder / "tiny_backend.py").write_text(_DECLARATION)
    (about := folder / "tiny_backend-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: tiny-backend\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[samegraph.backends]\ntiny = tiny_backend:BACKEND\n")


def write_release(
    folder: Path,
    version: str,
    scale: float = 1,
    slowdown: float = 1,
    imports: bool = True,
    crashes: bool = False,
) -> None:
    """Write one release's wheel into the folder."""
    about = f"samegraph_test_engine-{version}.dist-info"
    code = _ENGINE.format(
        version=version, scale=scale, slowdown=slowdown, imports=imports, crashes=crashes
    )
    with zipfile.ZipFile(
        folder / f"samegraph_test_engine-{version}-py3-none-any.whl", "w"
    ) as wheel:
        wheel.writestr("samegraph_test_engine.py", code)
        wheel.writestr(
            f"{about}/METADATA",
            f"Metadata-Version: 2.1\nName: samegraph_test_engine\nVersion: {version}",
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{about}/RECORD", "")
