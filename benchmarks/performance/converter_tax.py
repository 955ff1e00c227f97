"""The time of each converted program over that of a control, in the same shuffled rounds."""

import argparse
import random
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samegraph.backends.registry import known_frameworks
from samegraph.enums import Mode
from samegraph.environments.cached import Environment
from samegraph.environments.recipes import Recipe
from samegraph.execution.context import start_backend
from samegraph.execution.rows import new_row
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import ServiceModule
from samegraph.models.preparation import prepare
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.progress import Progress
from samegraph.run_config import RunConfig
from samegraph.stats.intervals import paired_ratio, time_of
from samegraph.stats.ranking import TimingRecord
from samegraph.stats.rounds import ROUND_MS, Samples, run_round
from samegraph.study.backend_selection import choose_backends
from samegraph.system.limits import available_memory
from tests.support.configs import configs_of

_FOLDER = Path(__file__).with_name("controls")
_WITH_FLAX = Recipe(
    "jax-flax",
    (*known_frameworks()["jax"].recipes["cpu"].packages, "flax==0.12.8"),
    newest_python=14,
)
_MODELS = {name: name for name in ("googlenet", "resnet50", "mobilenet_v2", "rnn_small")} | {
    "transformer": f"{_FOLDER / 'networks.py'}:transformer"
}


@dataclass(frozen=True)
class _Pair:
    ours: str
    other: str
    """A backend, or with `is_control` a module in `controls`."""
    is_control: bool = True
    models: tuple[str, ...] = tuple(_MODELS)
    modes: tuple[Mode, ...] = (Mode.INFER, Mode.TRAIN)
    in_others_python: bool = False


_IMPORTER = _Pair(
    "tensorflow", "tensorflow+onnx-tf", False, ("googlenet", "resnet50"), (Mode.INFER,)
)
_PAIRS = {
    "tensorflow": _Pair("tensorflow", "in_tensorflow"),
    "mxnet": _Pair("mxnet", "in_gluon"),
    "jax": _Pair("jax", "in_jax"),
    **{name: _Pair(name, "in_keras") for name in ("keras+tensorflow", "keras+jax", "keras+torch")},
    "pytorch+graph": _Pair("pytorch+graph", "pytorch", is_control=False),
    "onnx-tf": _IMPORTER,
    "onnx-tf-same-version": replace(_IMPORTER, in_others_python=True),
}


@dataclass
class _Side:
    record: TimingRecord
    worker: Worker[Any]
    step_ms: dict[tuple[str, ...], float] = field(default_factory=dict)
    block_ms: float = ROUND_MS

    def block(self, phases: tuple[str, ...]) -> Samples:
        return dict(self.worker.rpc().block(phases, self.step_ms[phases], self.block_ms).samples)

    def build(self, formats: list[str]) -> None:
        built = self.worker.rpc().build(layouts=formats, free_bytes=available_memory())
        self.record.row.data_format = built.data_format
        self.step_ms = self.worker.rpc().warm_up().step_ms

    def build_control(self, module: str, model: str) -> None:
        facts, row = self.worker.rpc().build_control(module=module, model=model), self.record.row
        ours = row.parameters, row.flops.get("inference") or row.flops["forward"]
        if (theirs := (facts["parameters"], facts["flops"])) != ours:
            sys.exit(f"{module}'s {model} has {theirs} parameters and FLOPs, and ours {ours}")
        self.step_ms = {tuple(phases): step for phases, step in facts["steps"]}


def _launcher(config: RunConfig, pythons: dict[str, str]) -> Launcher:
    threads, packages = config.target.threads, config.model.packages()
    return Launcher(pythons, True, threads, new_log_folder(), Progress(), packages)


def _installed(recipe: Recipe) -> str:
    environment = Environment(recipe)
    environment.install(Progress(), new_log_folder() / "install.log")
    return str(environment.python)


def _compare(
    pair: _Pair, model: str, config: RunConfig, prepared: PreparedModel, mode: Mode, rounds: int
) -> str:
    with ExitStack() as running:

        def start(backend: str, pythons: dict[str, str]) -> tuple[_Side, list[str]]:
            settings = (
                mode,
                config.device,
                config.target,
                config.timeout,
                ServiceModule[Any](str(_FOLDER / "worker.py")),
            )
            (choice,) = choose_backends((backend,))
            worker = start_backend(_launcher(config, pythons), choice, *settings).worker
            running.callback(worker.close)
            row = new_row(config, prepared, backend, backend, mode)
            return _Side(TimingRecord(row), worker), prepared.load_into(worker.rpc(), mode)

        flax = {"jax": _installed(_WITH_FLAX)} if pair.ours == "jax" else {}
        other, formats = start(pair.ours if pair.is_control else pair.other, flax)
        if pair.is_control:
            other.build_control(pair.other, model)
        else:
            other.build(formats)
        old = (
            {pair.ours: _installed(known_frameworks()["onnx-tf"].recipes["cpu"])}
            if pair.in_others_python
            else {}
        )
        ours, formats = start(pair.ours, old)
        ours.build(formats)
        shuffler = random.Random(0)
        for _ in range(rounds):
            run_round([ours, other], shuffler)
        ours.worker.rpc().check_finite()
        if pair.is_control:
            other.worker.rpc().finish_control()
        else:
            other.worker.rpc().check_finite()
    ((phase, mine),), (theirs,) = ours.record.rounds.items(), other.record.rounds.values()
    ratio = paired_ratio(mine, theirs)
    interval = " to ".join(f"{end:.2f}" for end in ratio.interval or ())
    times = f"{time_of(mine).value:.1f} | {time_of(theirs).value:.1f}"
    return f"{phase} | {ours.record.row.data_format} | {times} | {ratio.value:.2f} | {interval}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", nargs="+", choices=_PAIRS, default=list(_PAIRS))
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--mode", choices=("infer", "train"))
    parser.add_argument("--rounds", type=int, default=24)
    options = parser.parse_args()
    print("| Pair | Network | Phase | Layout | Ours, ms | Control, ms | Ratio | 95% interval |")
    for model in options.models:
        (config,) = configs_of("run", model=(_MODELS[model],), device="cpu")
        with scratch_folder() as scratch:
            with closing(
                ReferenceClient(config.target, _launcher(config, {}), Progress())
            ) as exporter:
                prepared = prepare(config, exporter, scratch)
            for name in options.pairs:
                pair = _PAIRS[name]
                for mode in pair.modes if model in pair.models else ():
                    if options.mode in (None, mode):
                        line = _compare(pair, model, config, prepared, mode, options.rounds)
                        print(f"| {name} | {model} | {line} |", flush=True)


if __name__ == "__main__":
    main()
