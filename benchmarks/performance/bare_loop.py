"""Whether suspending and interleaving the workers changes the times that they report.

Each backend's program is timed both ways within the same rounds, as a machine's speed drifts by
more between two runs than the difference that is looked for.
"""

import argparse
import random
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samegraph.backends.catalogue import ALL
from samegraph.enums import Mode
from samegraph.execution.context import start_backend
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import ServiceModule
from samegraph.models.preparation import prepare
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from samegraph.run_config import BackendSpec, RunConfig
from samegraph.stats.intervals import paired_ratio, time_of
from samegraph.stats.rounds import SHORT_BLOCK_MS, Samples, blocks_per_round
from tests.support.configs import configs_of

_SERVICE = ServiceModule[Any](str(Path(__file__).with_name("bare_loop_worker.py")))
_METHODS = ("block", "bare_loop")


@dataclass
class _Backend:
    name: str
    worker: Worker[Any]
    steps: dict[tuple[str, ...], float]


def _prepare(
    launcher: Launcher, config: RunConfig, choice: BackendSpec, mode: Mode, model: PreparedModel
) -> _Backend:
    settings = config.device, config.target, config.timeout, _SERVICE
    worker = start_backend(launcher, choice, mode, *settings).worker
    model.load_into(worker.rpc(), mode)
    worker.rpc().build()
    return _Backend(choice.name, worker, worker.rpc().warm_up().step_ms)


def _time_round(
    backend: _Backend, other: _Backend, phases: tuple[str, ...], method: str
) -> Samples:
    """One round's calls. As in a real round, another backend runs before each block."""
    step_ms = backend.steps[phases]
    blocks = blocks_per_round(step_ms, SHORT_BLOCK_MS) if method == "block" else 1
    samples: Samples = {}
    for _ in range(blocks):
        other.worker.rpc().once()
        block = getattr(backend.worker.rpc(), method)(phases, step_ms, SHORT_BLOCK_MS)
        for phase, durations in block.samples.items():
            samples.setdefault(phase, []).extend(durations)
    return samples


def _compare(backends: list[_Backend], rounds: int) -> None:
    taken: dict[tuple[str, str], dict[str, list[list[float]]]] = {}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for backend in backends:
            for phases in backend.steps:
                for method in shuffler.sample(_METHODS, 2):
                    other = shuffler.choice([each for each in backends if each is not backend])
                    for phase, samples in _time_round(backend, other, phases, method).items():
                        both = taken.setdefault((backend.name, phase), {})
                        both.setdefault(method, []).append(samples)
    for (name, phase), both in taken.items():
        reported, bare = (both[method] for method in _METHODS)
        ratio = paired_ratio(reported, bare)
        times = f"{time_of(reported).value:.2f} | {time_of(bare).value:.2f}"
        interval = " to ".join(f"{end:.3f}" for end in ratio.interval or ())
        print(f"| {name} | {phase} | {times} | {ratio.value:.3f} | {interval} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="lenet", help="one of the zoo's")
    parser.add_argument("--mode")
    parser.add_argument("--rounds", type=int, default=120)
    options = parser.parse_args()
    (config,) = configs_of("run", model=(options.model,), mode=options.mode, backends=ALL)
    launcher = Launcher({}, True, config.target.threads, new_log_folder(), Progress())
    reference = ReferenceClient(config.target, launcher, Progress())
    with scratch_folder() as scratch, closing(reference):
        model = prepare(config, reference, scratch)
    print("| Backend | Phase | Reported, ms | Bare loop, ms | Paired ratio | 95% interval |")
    for mode in config.modes:
        with ExitStack() as running:
            backends = [
                _prepare(launcher, config, choice, mode, model) for choice in config.backends
            ]
            for backend in backends:
                running.callback(backend.worker.close)
            _compare(backends, options.rounds)


if __name__ == "__main__":
    main()
