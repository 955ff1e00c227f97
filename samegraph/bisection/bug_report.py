"""Adds to a reproducer a script that shows its fault without samegraph, and tries that script."""

import ast
import re
import subprocess
import textwrap
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from samegraph.backends.definition import ReleaseSeries
from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.enums import Mode
from samegraph.environments.addons import SAFETENSORS
from samegraph.execution.context import RunContext, start_configured
from samegraph.files.cache import scratch_folder
from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.passes.modes import pruned
from samegraph.graph.store import save_graph
from samegraph.ipc.protocol import EXPORT_SERVICE, ExportService
from samegraph.onnx_io.file import open_onnx
from samegraph.onnx_io.from_onnx import read_for_batch
from samegraph.onnx_io.recorded import has_outputs, read_recording
from samegraph.parity.distance import MIN_BOUND
from samegraph.parity.isolation import cotangent_name, with_cotangents
from samegraph.run_config import BackendSpec

SCRIPT = "reproduce.py"
_SCRIPT = '''"""Runs the model beside this file, and exits with 1 if a result is wrong."""

import os
import sys

import numpy as np

DEVICE = {device!r}
INPUT_NAMES = {inputs!r}
OUTPUT_NAMES = {outputs!r}
ALLOWED = {allowed:.1e}  # the relative error that rounding can explain

os.chdir(os.path.dirname(os.path.abspath(__file__)))
inputs = list(np.load("inputs.npz").values())
expected = list(np.load("expected.npz").values())

{runs_the_model}

is_wrong = False
outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
for name, output, right in zip(OUTPUT_NAMES, outputs, expected):
    output, right = np.asarray(output).astype(np.float64), right.astype(np.float64)
    if output.shape != right.shape:
        print(f"{{name}}: the shape is {{output.shape}}, and should be {{right.shape}}")
        is_wrong = True
        continue
    gaps = np.where(output == right, 0, np.abs(output - right))
    error = np.linalg.norm(gaps) / max(np.linalg.norm(right[np.isfinite(right)]), 1e-30)
    print(f"{{name}}: relative error {{error:.1e}}, where {{ALLOWED:.1e}} is allowed")
    if not error <= ALLOWED:
        worst = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
        print(f"  at {{worst}} it is {{output[worst]:.7g}}, and should be {{right[worst]:.7g}}")
        is_wrong = True
sys.exit(int(is_wrong))
'''
_TIMING = """

def run():
{step}
    return [np.asarray(x) for x in (outputs if isinstance(outputs, (list, tuple)) else [outputs])]


times = timeit.repeat(run, number=1, repeat=100)
print(f"A call takes {{1000 * np.median(times):.3g}} ms. Compare that between two releases.")
"""


@dataclass(frozen=True)
class ScriptWriter:
    """Writes the script and its arrays into a reproducer's folder.

    Each method returns False if the reproducer can have no script.
    """

    context: RunContext
    backend: BackendSpec
    series: ReleaseSeries
    folder: Path
    allowed: float = MIN_BOUND
    """The relative error at which the script fails."""

    def for_outputs(self, is_timed: bool = False) -> bool:
        """Write a script that checks the outputs, and with `is_timed` also times a call."""
        if not has_outputs(self.folder):
            return False
        inputs = self._recorded("input")
        code = self.series.runs_onnx_file
        if code is None and (graph := self._exportable_graph(inputs)):
            code = self._export(graph)
        if code is None:
            return False
        if is_timed:  # the code's last statement is the one that runs the model
            step = textwrap.indent(ast.unparse(ast.parse(code).body[-1]), "    ")
            code = f"import timeit\n{code.strip()}\n{_TIMING.format(step=step)}"
        self._write(code, inputs, self._recorded("output"))
        return True

    def for_gradients(self) -> bool:
        """Write a script that checks the gradients in `training.npz`."""
        code, inputs = self.series.differentiates_export, self._recorded("input")
        # The file has no outputs if it differs from the nodes in training, as with batch norm.
        if not (code and has_outputs(self.folder) and (graph := self._exportable_graph(inputs))):
            return False
        with np.load(self.folder / "training.npz") as stored:
            gradients, cotangents = (_with_prefix(stored, x) for x in ("gradient", "cotangent"))
        # A group's inputs are named as in `parity.reproducer.with_inputs`.
        for name in [name for name in gradients if f"{name}:input" in inputs]:
            gradients[f"{name}:input"] = gradients.pop(name)
        graph = with_cotangents(replace(graph, parameters=tuple(gradients)))
        # Feed the weights too, since an export may store them in another layout.
        inputs |= {name: graph.weights[name] for name in gradients if name in graph.weights}
        inputs |= {cotangent_name(name): x for name, x in cotangents.items()}
        weights = {name: x for name, x in graph.weights.items() if name not in inputs}
        loss = Graph(graph.nodes, graph.types, tuple(inputs), (str(graph.loss),), weights)
        self._export(pruned(loss))
        positions = [list(inputs).index(name) for name in gradients]
        expected = {f"the gradient of {name}": x for name, x in gradients.items()}
        self._write(f"WITH_RESPECT_TO = {positions}\n{code}", inputs, expected)
        return True

    def _recorded(self, kind: str) -> Arrays:
        return {x.name: x.array for x in read_recording("--output", self.folder, kind)}

    def _exportable_graph(self, inputs: Arrays) -> Graph | None:
        if self.series.framework.name not in EXPORT_FORMATS:
            return None
        graph = read_for_batch(open_onnx(self.folder / "model.onnx"), inputs)
        return None if graph.unsupported_reason else graph

    def _export(self, graph: Graph) -> str:
        """Write the graph in the framework's own form, and return the code that runs it."""
        launcher, config = self.context.launcher, self.context.config
        framework = self.series.framework.name
        started = start_configured(launcher, config, self.backend, Mode.INFER, EXPORT_SERVICE)
        with closing(started.worker) as worker, scratch_folder() as scratch:
            save_graph(graph, path := scratch / "graph.json")
            if EXPORT_FORMATS[framework].uses_safetensors:
                launcher.provide(SAFETENSORS, worker)
            service: ExportService = worker.rpc()
            _, instructions = service.write(framework, str(path), str(self.folder))
        return str(re.findall(r"```python\n(.*?)```", instructions, re.S)[0])

    def _write(self, code: str, inputs: Arrays, expected: Arrays) -> None:
        np.savez(self.folder / "inputs.npz", *inputs.values())
        np.savez(self.folder / "expected.npz", *expected.values())
        text = _SCRIPT.format(
            device=self.context.config.device.kind,
            inputs=list(inputs),
            outputs=list(expected),
            allowed=self.allowed,
            runs_the_model=code.strip(),
        )
        (self.folder / SCRIPT).write_text(text, encoding="utf-8")


def _with_prefix(stored: Mapping[str, Array], kind: str) -> Arrays:
    """The gradients or the cotangents of `training.npz`, by their tensors' names."""
    prefix = f"{kind}_of_"
    return {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}


def script_passes(context: RunContext, backend: BackendSpec, folder: Path) -> bool:
    """Run the script in a release's Python, which does not have samegraph."""
    started = start_configured(context.launcher, context.config, backend, Mode.INFER)
    variables = dict(started.variables)
    with closing(started.worker) as worker:
        needs_safetensors = any(folder.glob("*.safetensors"))
        if needs_safetensors and (addon := context.launcher.provide(SAFETENSORS, worker)):
            variables["PYTHONPATH"] = str(addon)
    command = [worker.python, "-B", str(folder / SCRIPT)]
    log = context.launcher.logs / f"{backend.name}-{SCRIPT}.log"
    with log.open("w", encoding="utf-8") as file:
        return subprocess.call(command, env=variables, stdout=file, stderr=file) == 0
