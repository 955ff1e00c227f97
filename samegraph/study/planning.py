"""Turns checked options into a study, before anything is installed or started.

A study is all the cells of one command, from one or more sweeps. A sweep is a set of options whose
lists are run in every combination. Each combination is one `RunConfig`.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from samegraph.config import options as opts
from samegraph.config import training
from samegraph.config.flag_values import Shapes, given_values, listed
from samegraph.config.generation import GenerationOptions
from samegraph.config.model_spec import ModelSpec
from samegraph.config.option_groups import Options
from samegraph.config.settings import RunSettings, values_for
from samegraph.distributed.placement import Placement, placements_of
from samegraph.distributed.resources import ClusterResources
from samegraph.enums import Mode, Precision
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.files.paths import output_folder
from samegraph.ipc.launcher import installed_backends
from samegraph.models.files_read import files_read
from samegraph.names import choose
from samegraph.plugins import load_plugin
from samegraph.run_config import BackendSpec, DataSource, RunConfig
from samegraph.study import backend_selection
from samegraph.study.cluster.connection import Cluster
from samegraph.study.model_selection import ModelSelection, select_models
from samegraph.study.output_paths import output_paths
from samegraph.study.study import Study
from samegraph.system.cuda_driver import driver_failure
from samegraph.system.devices import Device
from samegraph.system.limits import usable_cores
from samegraph.training import checkpoint_manager
from samegraph.workloads.registry import WORKLOADS
from samegraph.workloads.workload import Workload

_MAX_CONFIGS = 100_000
_DATASET_SPELLINGS = {
    "fashionmnist": "fashion-mnist",
    "fashion": "fashion-mnist",
    "cifar-10": "cifar10",
    "cifar-100": "cifar100",
}


@contextmanager
def planned(
    command: str, sweeps: Sequence[Options], pickled_module: bytes | None = None
) -> Iterator[Study]:
    """Yield the study of these sweeps. Any cluster stays connected during the `with` block.

    `pickled_module` is the PyTorch module that the Python API was given, if any.
    """
    options = sweeps[0]
    if (address := options[opts.StudyOptions].cluster) is None:
        yield _study(command, sweeps, pickled_module, None)
        return
    asked = options[opts.BackendOptions]
    # This only tells the cluster whether to prefer its nodes with GPUs.
    device = asked.device or ("cpu" if options[opts.ReplicaOptions].replicas else "cuda")
    with closing(Cluster(address, device.strip().lower() != "cpu", asked.timeout)) as cluster:
        yield _study(command, sweeps, pickled_module, cluster)


def _study(
    command: str, sweeps: Sequence[Options], pickled_module: bytes | None, cluster: Cluster | None
) -> Study:
    resources = cluster.resources if cluster else None
    configs = [x for each in sweeps for x in make_configs(command, each, pickled_module, resources)]
    if len({config.device.kind for config in configs}) > 1:
        raise UsageError("a study runs on one kind of device; give it a `device`")
    cell_count = sum(len(config.modes) for config in configs)
    configs = [replace(config, cell_count=cell_count) for config in configs]
    folders = [config.checkpoint_dir for config in configs if config.checkpoint_dir]
    if len(set(folders)) < len(folders):
        raise UsageError("--checkpoint-dir holds one model at one size, and this is a sweep")
    options = sweeps[0]  # the sweeps agree on the files to write
    study = options[opts.StudyOptions]
    typed = {name: options.values.get(name) for name in opts.OUTPUTS}
    if study.resume and typed["json"] is None and not folders:
        raise UsageError("--resume needs --json, the file that holds the finished cells")
    read = {expanded(study.study).absolute()} if study.study else set()
    if any(typed.values()):
        read.update(file for x in configs for files in files_read(x).values() for file in files)
    outputs = output_paths(typed, read, study.resume)
    warnings = []
    is_default = options[opts.BackendOptions].device is None and not cluster
    if is_default and not configs[0].on_gpu and (failure := driver_failure()):
        warnings.append(f"This ran on the CPU: {failure}.")
    return Study(configs, outputs, study.resume and "json" in outputs, cluster, warnings)


def make_configs(
    command: str,
    options: Options,
    pickled_module: bytes | None = None,
    cluster: ClusterResources | None = None,
) -> list[RunConfig]:
    """One config for each combination of the lists in one sweep's options."""
    workload = WORKLOADS[command]
    placements = placements_of(options, cluster)
    device = placements[0].device
    _check_combinations(workload, options, any(each.replication for each in placements))
    checkpoint = _absolute(options[training.EvaluationOptions].checkpoint)
    selection = select_models(options, checkpoint, is_module=pickled_module is not None)
    inputs, expect = _recordings(options[opts.InputOptions])
    data = _data_source(options)
    pythons = backend_selection.given_pythons(options[opts.InterpreterOptions].python)
    backends = _backends(options, device, pythons)
    modes = _modes(workload, options, backends)
    hyperparameters = None
    if training.TrainOptions in options:
        optimizer = options[opts.OptimizerOptions].optimizer
        hyperparameters = training.hyperparameters_of(options[training.TrainOptions], optimizer)
    checkpoint_dir = options[training.CheckpointOptions].checkpoint_dir
    has_classes = bool(options[opts.ModelOptions].num_classes)
    shared: dict[str, Any] = {
        "command": command,
        "options": options,
        "pickled_module": pickled_module,
        "default_batch_size": workload.default_batch_size(options),
        "input_values": given_values(options[opts.InputOptions].input),
        "inputs": inputs,
        "expect": expect,
        "against": selection.against,
        "data": data,
        "modes": (Mode.INFER,) if selection.against else modes,
        "backends": backends,
        "device": device,
        "is_timed": workload.is_timed,
        # A command without the gate's options, which is `verify`, never uses cached verdicts.
        "reverify": options[opts.GateOptions].reverify or opts.GateOptions not in options,
        "pythons": pythons,
        "reproducers": output_folder("--reproducers", options[opts.OutputOptions].reproducers),
        "hyperparameters": hyperparameters,
        "checkpoint": checkpoint,
        "weights_home": checkpoint_manager.weights_home(),
        "checkpoint_dir": output_folder("--checkpoint-dir", checkpoint_dir),
    }
    cores = cluster.cores if cluster else usable_cores()
    configs = []
    for model, shapes, placement, settings in _combinations(options, selection, placements, cores):
        config = RunConfig(
            model=model,
            shapes=shapes,
            settings=settings if data else replace(settings, augment=False, loader_processes=None),
            # A data set must not change classes that the user or a checkpoint has fixed.
            keeps_classes=has_classes or model.name == selection.saved_model,
            replication=placement.replication,
            gpus=placement.gpus,
            **shared,
        )
        if settings.precision == Precision.INT8:
            config = _for_int8(config)
        workload.check(config)
        backend_selection.check_concurrent_options(config)
        configs.append(config)
    # The other precisions of the sweep must split `--inputs` into the same batches as int8 does.
    if any(config.takes_many_batches for config in configs):
        return [replace(config, takes_many_batches=True) for config in configs]
    return configs


def _for_int8(config: RunConfig) -> RunConfig:
    """Restrict a config to inference, or raise `UsageError` if it cannot be quantised."""
    if Mode.INFER not in config.modes or config.replication:
        raise UsageError("--precision int8 is for inference, on one device")
    if config.checkpoint:
        raise UsageError("--precision int8: `export` the checkpoint, and give that file as --model")
    if config.expect:
        raise UsageError("--precision int8 changes the outputs, so drop --expect; see `compare`")
    return replace(config, modes=(Mode.INFER,), takes_many_batches=True)


def _combinations(
    options: Options, selection: ModelSelection, placements: list[Placement], cores: int
) -> Iterator[tuple[ModelSpec, Shapes, Placement, RunSettings]]:
    typed_precisions = listed(options[opts.SweepOptions].precision) or [""]
    precisions = [choose("precision", word, Precision) for word in typed_precisions]
    # Use one default thread count for every number of replicas, so that their times show scaling.
    default_threads = max(1, cores // max(placement.per_host for placement in placements))
    thread_counts = options[opts.BackendOptions].threads or (default_threads,)
    batch_sizes = options[opts.SweepOptions].batch_size or (None,)
    lengths = options[GenerationOptions]
    tokens = list(product(lengths.prompt_tokens or (None,), lengths.new_tokens or (None,)))
    axes = selection.models, precisions, thread_counts, placements, batch_sizes, tokens
    if math.prod(map(len, axes)) > _MAX_CONFIGS:
        raise UsageError(f"the lists make more than {_MAX_CONFIGS:,} cells")
    values = values_for(RunSettings, options.values)
    for (model, shapes), precision, threads, placement, batch_size, counts in product(*axes):
        values |= {"precision": precision, "threads": threads, "batch_size": batch_size}
        values["prompt_tokens"], values["new_tokens"] = counts
        values["device"] = str(placement.device)
        values["replicas"] = placement.replication.count if placement.replication else 1
        yield model, shapes, placement, RunSettings(**values)


def _check_combinations(workload: Workload, options: Options, has_replicas: bool) -> None:
    gate = options[opts.GateOptions]
    if gate.no_verify and gate.reverify:
        raise UsageError("--no-verify and --reverify contradict each other")
    if gate.no_verify and options[opts.InputOptions].expect:
        raise UsageError("--no-verify and --expect contradict each other")
    if has_replicas and not workload.takes_replicas:
        raise UsageError("this command takes one device; replicas are for run, verify and train")
    if has_replicas and options[opts.OptimizerOptions].optimizer == "none":
        raise UsageError("replicas need an --optimizer: without a step, no all-reduce is verified")


def _backends(options: Options, device: Device, pythons: dict[str, str]) -> list[BackendSpec]:
    asked = options[opts.BackendOptions]
    installed = installed_backends(device, pythons)
    backends = backend_selection.choose_backends(asked.backends, installed)
    backend_selection.check_option_devices(backends, device.kind)
    if asked.xla:
        backends = backend_selection.with_xla(backends)
    if not options[opts.InterpreterOptions].no_install:
        backend_selection.check_releases(backends, device.kind, pythons)
    return backends


def _modes(workload: Workload, options: Options, backends: list[BackendSpec]) -> tuple[Mode, ...]:
    """The mode that was asked for, or else those of the workload that some backend has."""
    if asked := options[opts.ModeOptions].mode:
        return (Mode(asked),)
    offered = {mode for backend in backends for mode in backend.definition.modes}
    return tuple(mode for mode in workload.modes if mode in offered) or workload.modes


def _absolute(typed: str | None) -> Path | None:
    return None if typed is None else expanded(typed).absolute()


def _recordings(options: opts.InputOptions) -> tuple[Path | None, Path | None]:
    """The paths of `--inputs` and `--expect`. An ONNX test_data_set folder can supply both."""
    inputs, expect = _absolute(options.inputs), _absolute(options.expect)
    for flag, path in (("--inputs", inputs), ("--expect", expect)):
        if path and not os.path.exists(path):  # noqa: PTH110 (it does not raise for a long name)
            raise UsageError(f"{flag}: there is no file {path}")
    return inputs or (expect if expect and expect.is_dir() else None), expect


def _data_source(options: Options) -> DataSource | None:
    typed, folder = options[opts.DataOptions].dataset, options[opts.DataOptions].data_dir
    if typed is None and folder is None:
        return None
    if any(vars(options[opts.InputOptions]).values()):
        raise UsageError("a data set takes the place of --inputs and --expect; give one of them")
    name = None
    if typed is not None:
        known = load_plugin("data.finding").READERS
        word = typed.strip().lower().replace("_", "-")
        word = _DATASET_SPELLINGS.get(word, word)
        # `--dataset` may also be a path, unless it is a known name or `--data-dir` is given.
        is_path = "." in typed or "/" in typed or os.path.lexists(typed)
        if is_path and word not in known and folder is None:
            folder = typed
        else:
            name = choose("dataset", word, known)
    path = _absolute(folder)
    if path and not (folder and os.path.exists(path)):  # noqa: PTH110 (as above)
        raise UsageError(f"there is no data at {folder!r}")
    return DataSource(name, path and path.resolve())


def single_config(command: str, values: dict[str, object], lists: str) -> RunConfig:
    """The one config that `run` would make of these values, for a `command` without sweeps.

    `lists` names the options that must have one value, for the error message.
    """
    config, *others = make_configs("run", Options(WORKLOADS["run"].all_groups, values))
    if others:
        raise UsageError(f"{command} takes one {lists}")
    if config.replication:
        raise UsageError(f"{command} runs on one --device")
    return config
