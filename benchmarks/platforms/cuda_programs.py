"""The zoo at its default GPU batches, in the frameworks' real CUDA builds, without a GPU.

Shows the operators that each would leave to the CPU, and the memory that its tensors would take.
"""

import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from samegraph.config.model_spec import ModelSpec
from samegraph.config.settings import Target
from samegraph.errors import Failure
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.model_ref import ModelRef
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.zoo_cache import ZooCache
from samegraph.plugins import load_plugin
from samegraph.progress import Progress
from tests.support.fake_gpu import GIB, Gpu
from tests.support.fake_gpu.builds import CudaBuilds, load

_NETWORKS = load_plugin("zoo.catalogue").NETWORKS
_GPU = Gpu(gib=100)
_MAX_GIB = 6
"""Of an 8 GB GPU, the rest is for the context, the libraries and cuDNN's workspace."""
_RUN = {
    "ONNX Runtime, inference": ("onnxruntime", "infer", False),
    "The same for CUDA 12": ("onnxruntime", "infer", True),
    "ONNX Runtime, training": ("onnxruntime", "train", False),
    "MXNet, training": ("mxnet", "train", False),
}
_TRACED = ("PyTorch, training", "TensorFlow, training")

Finding = tuple[float | None, list[str]]
"""The GiB that it takes, and what is wrong."""


def _run(builds: Any, graph: Path, backend: str, mode: str, is_older: bool) -> Finding:
    with builds.worker(backend, mode, is_older, _GPU) as worker:
        built = load(worker, graph, mode).rpc().build()
        return _GPU.gib * max(worker.rpc().used_shares(steps=2)), built.cpu_operators


def _findings(builds: Any, tracers: list[Any], spec: ModelSpec, graph: Path) -> list[Finding]:
    findings = []
    for settings in _RUN.values():
        try:
            findings.append(_run(builds, graph, *settings))
        except Failure as error:
            findings.append((None, [f"{error.status}: {error}"]))
    pytorch, tensorflow = tracers
    size = load(pytorch, graph, "train", ModelRef(spec)).rpc().pytorch_training_bytes()
    lacking = load(tensorflow, graph, "train").rpc().tensorflow_without_gpu_kernel()
    for tracer in tracers:
        tracer.rpc().unload()
    return [*findings, (size / GIB, []), (None, lacking)]


def main() -> int:
    print(f"| Network | Batch | {' | '.join([*_RUN, *_TRACED])} |")
    is_sound = True
    with scratch_folder() as scratch, ExitStack() as running:
        builds = CudaBuilds(scratch)
        tracers = [running.enter_context(builds.tracer(x)) for x in ("pytorch", "tensorflow")]
        launcher = Launcher({}, True, 1, new_log_folder(), Progress())
        reference = running.enter_context(closing(ReferenceClient(Target(), launcher, Progress())))
        for name in sys.argv[1:] or _NETWORKS:
            spec, batch = ModelSpec("zoo", name, name), _NETWORKS[name].gpu_batch
            findings = _findings(builds, tracers, spec, ZooCache(spec, reference).graph(batch))
            cells = [
                ", ".join(faults) or ("all on the GPU" if gib is None else f"{gib:.2f} GiB")
                for gib, faults in findings
            ]
            print(f"| `{name}` | {batch} | {' | '.join(cells)} |", flush=True)
            # An operator on the CPU is shown, and is no fault: that row is not ranked.
            is_sound &= all((gib or 0) <= _MAX_GIB for gib, _ in findings)
            is_sound &= all(gib is not None for gib, _ in findings[: len(_RUN)])
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
