"""Adds to a reproducer a script that shows its fault without samegraph, and tries that script."""

import re
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from samegraph.backends.definition import ReleaseSeries
from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.enums import Mode
from samegraph.environments.addons import SAFETENSORS
from samegraph.execution.context import RunContext, start_configured
from samegraph.files.cache import scratch_folder
from samegraph.graph.model import Arrays
from samegraph.graph.store import save_graph
from samegraph.ipc.protocol import EXPORT_SERVICE, ExportService
from samegraph.onnx_io.file import open_onnx
from samegraph.onnx_io.from_onnx import read_for_batch
from samegraph.run_config import BackendSpec

SCRIPT = "reproduce.py"
_SCRIPT = '''"""Runs the model beside this file, and exits with 1 if an output is wrong."""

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


def write_script(
    context: RunContext, backend: BackendSpec, series: ReleaseSeries, folder: Path, allowed: float
) -> bool:
    """Write the script and its arrays into a reproducer's folder. False if it can have none."""
    inputs, expected = (_arrays(folder, kind) for kind in ("input", "output"))
    code = series.runs_onnx_file
    if code is None and series.framework.name in EXPORT_FORMATS:
        code = _export(context, backend, series.framework.name, folder, inputs)
    if code is None or not expected:
        return False
    np.savez(folder / "inputs.npz", *inputs.values())
    np.savez(folder / "expected.npz", *expected.values())
    text = _SCRIPT.format(
        device=context.config.device.kind,
        inputs=list(inputs),
        outputs=list(expected),
        allowed=allowed,
        runs_the_model=code.strip(),
    )
    (folder / SCRIPT).write_text(text, encoding="utf-8")
    return True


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


def _arrays(folder: Path, kind: str) -> Arrays:
    """The inputs or the outputs of a reproducer, in order."""
    paths = (folder / "test_data_set_0").glob(f"{kind}_*.pb")
    ordered = sorted(paths, key=lambda path: int(path.stem.removeprefix(f"{kind}_")))
    tensors = [onnx.load_tensor(path) for path in ordered]
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def _export(
    context: RunContext, backend: BackendSpec, framework: str, folder: Path, inputs: Arrays
) -> str | None:
    """Write the reproducer's model in the framework's own form. Returns the code that runs it."""
    graph = read_for_batch(open_onnx(folder / "model.onnx"), inputs)
    if graph.unsupported_reason:
        return None
    launcher, config = context.launcher, context.config
    started = start_configured(launcher, config, backend, Mode.INFER, EXPORT_SERVICE)
    with closing(started.worker) as worker, scratch_folder() as scratch:
        save_graph(graph, scratch / "graph.json")
        if EXPORT_FORMATS[framework].uses_safetensors:
            launcher.provide(SAFETENSORS, worker)
        service: ExportService = worker.rpc()
        _, instructions = service.write(framework, str(scratch / "graph.json"), str(folder))
    return str(re.findall(r"```python\n(.*?)```", instructions, re.S)[0])
