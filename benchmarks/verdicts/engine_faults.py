"""Runs the scripts in benchmarks/faults, on an affected release or on all that can be installed."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from samegraph.backends.catalogue import BACKENDS
from samegraph.bisection.environments import temporary_installs
from samegraph.bisection.release_range import parse_range
from samegraph.enums import Mode
from samegraph.environments.addons import addon_folder
from samegraph.environments.cached import Environment
from samegraph.files.cache import new_log_folder
from samegraph.progress import Progress
from samegraph.run_config import BackendSpec
from samegraph.study.backend_selection import choose_backends

_ROOT = Path(__file__).resolve().parents[2]
FAULTS = {
    "pad_before_average_pool": ["onnxruntime@1.20"],
    "average_pool_ceil_mode": ["onnxruntime@1.23"],
    "nearest_resize_tie": ["onnxruntime@1.23", "openvino"],
    "int8_saturation": ["onnxruntime"],
    "max_pool_ceil_mode": ["openvino"],
    "resize_antialias": ["openvino"],
    "resize_exclude_outside": ["openvino"],
    "large_integers": ["openvino"],
    "maximum_as_leaky_relu": ["tensorflow"],
    "argmin_after_relu": ["tensorflow@2.13"],
    "prelu_axis": ["opencv"],
    "log_softmax_underflow": ["opencv"],
    "infinite_constant": ["litert"],
    "softmax_after_convolution": ["executorch"],
    "pool_divisor_export": ["pytorch"],
    "scatter_mean_export": ["pytorch"],
    "large_loss": ["caffe"],
    "lrn_gradient": ["dl4j"],
}
"""For each script, a release of each backend that has its fault."""
_RANGES = ("onnxruntime@1.18..1.32", "openvino@2025.0..2026.5", "tensorflow@2.13..2.22")
_LAST_LINES = {"The engine is right.": "right", "The engine is WRONG.": "wrong"}


def run_script(name: str, backend: BackendSpec) -> tuple[str, str]:
    """Run a script in the backend's Python. Returns right, wrong or failed, and what it printed."""
    environment = Environment(backend.definition.runners[Mode.INFER].framework.recipes["cpu"])
    if not environment.is_ready():
        environment.install(Progress(), new_log_folder() / "install.log")
    command = [str(environment.python), "-B", "-m", f"benchmarks.faults.{name}"]
    command.append(backend.name.partition("@")[0])
    variables = environment.variables(dict(os.environ))
    if name == "average_pool_ceil_mode":  # whose second source is OpenCV
        opencv = BACKENDS["opencv"].runners[Mode.INFER].framework.recipes["cpu"].title
        addon = addon_folder(opencv, str(environment.python), "abi3", True, Progress())
        variables["PYTHONPATH"] = str(addon)
    ran = subprocess.run(command, cwd=_ROOT, env=variables, capture_output=True, text=True)
    outcome = _LAST_LINES.get(ran.stdout.strip().rpartition("\n")[2])
    return (
        (outcome, "".join(ran.stdout.splitlines(True)[-4:]))
        if outcome
        else ("failed", ran.stdout + ran.stderr[-1000:])
    )


def _on_all_releases(names: list[str]) -> Iterator[str]:
    for text in _RANGES:
        releases = parse_range((text,))
        own = [x for x in names if any(each.startswith(releases.name) for each in FAULTS[x])]
        for release in releases.published("cpu") if own else []:
            backend = releases.at(release)
            with temporary_installs() as installs, installs.environment(backend):
                outcomes = (f"{name} {run_script(name, backend)[0]}" for name in own)
                yield f"{backend.name}: {', '.join(outcomes)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAULTS), help=", ".join(FAULTS))
    parser.add_argument("--all-releases", action="store_true", help=", ".join(_RANGES))
    options = parser.parse_args()
    if unknown := set(options.names) - set(FAULTS):
        parser.error(f"there is no script {min(unknown)}")
    if options.all_releases:
        for line in _on_all_releases(options.names):
            print(line, flush=True)
        return 0
    outcomes = []
    for name in options.names:
        for backend in choose_backends(tuple(FAULTS[name])):
            outcome, printed = run_script(name, backend)
            print(f"{name} on {backend.name}\n{printed}", flush=True)
            outcomes.append(outcome)
    print(f"{outcomes.count('wrong')} of {len(outcomes)} faults are confirmed.")
    return 0 if set(outcomes) == {"wrong"} else 1


if __name__ == "__main__":
    sys.exit(main())
