"""What a cell was asked for, and which of the user's files it reads."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from samegraph.config.identity import Identity, content_hash, files_hash, key_of, of_target
from samegraph.config.run_config import RunConfig, Study, Timing
from samegraph.config.training import Course
from samegraph.privacy import without_home


def cells_of(study: Study) -> dict[str, tuple[RunConfig, str]]:
    """Each plan and mode by its key, so that one which is asked for twice runs once."""
    cells: dict[str, tuple[RunConfig, str]] = {}
    for config in study.configs:
        for mode in config.modes:
            identity = cell_identity(config, mode, reads_files="json" in study.outputs)
            cells.setdefault(key_of(identity), (config, mode))
    return cells


def cell_identity(config: RunConfig, mode: str, reads_files: bool = True) -> Identity:
    """All that is known before the model is loaded. Within one run, paths can stand for files."""
    spec, replication = config.model, config.replication
    backends = config.backends_for(mode)
    identity: Identity = {
        "command": command_of(config),
        "--model": without_home(spec.name),
        "--mode": mode,
        "--backends": [backend.label for backend in backends if backend.named],
        "backends from a group": [backend.label for backend in backends if not backend.named],
        "--python": {name: without_home(path) for name, path in config.pythons.items()} or None,
        "--batch-size": config.batch_size,
        "--shape": [f"{name}={'x'.join(map(str, x))}" for name, x in sorted(config.shapes.items())],
        "--input": config.input_values or None,
        "--num-classes": spec.classes,
        "--input-size": list(spec.size),
        "--pretrained": spec.pretrained,
        "--no-verify": config.gate == "off",
        "--num-batches": config.least_calls,
        "--num-warmup-batches": config.warm_up_calls,
        "--dataset": config.data and (config.data.name or "a folder or file"),
        "--augment": bool(config.data and config.data.augment),
        "--loader-processes": config.data and config.data.processes,
        "--replicas": config.replicas,
        **of_target(config.target, config.device, mode == "train"),
    }
    if config.data and config.data.path:  # it tells two sets in one study apart
        identity["--data-dir"] = without_home(str(config.data.path))
    if replication:
        identity["--hosts"] = replication.hosts
        identity["--variable-update"] = replication.update
        identity["--bucket-mb"] = replication.bucket_mb
        identity["--local-parameter-device"] = replication.parameter_device
        identity["GPUs"] = [str(gpu) for gpu in config.gpus]
    if config.course:
        identity |= _of_course(config.course)
    elif config.timing:
        identity |= _of_timing(config.timing)
    for name, files in files_read(config, with_external_data=reads_files).items():
        if files:
            identity[name] = files_hash(files) if reads_files else content_hash(*map(str, files))
        else:
            identity[name] = None
    return identity


def command_of(config: RunConfig) -> str:
    if config.course:
        return "train" if config.course.hyperparameters else "evaluate"
    if config.timing is None:
        return "verify"
    if config.timing.latency:
        return "latency"
    return "profile" if config.timing.profile else "run"


def _of_timing(timing: Timing) -> Identity:
    identity: Identity = {
        "--rounds": timing.rounds,
        "--repeats": timing.repeats,
        "--duration": timing.seconds,
        "--memory": timing.memory,
        "--max-batch": timing.max_batch,
        "--memory-limit": timing.memory_limit,
        "--energy": timing.energy,
    }
    if latency := timing.latency:
        identity["--samples"] = latency.samples
        identity["--transfers"] = latency.transfers
        identity["--scenario"] = latency.scenario
        identity["--latency-bound"] = latency.bound_ms
    return identity


def _of_course(course: Course) -> Identity:
    identity: Identity = {"--eval-samples": course.eval_samples}
    if hyperparameters := course.hyperparameters:
        identity["--epochs"] = hyperparameters.epochs
        identity["--steps"] = hyperparameters.steps
        identity["--target-accuracy"] = hyperparameters.target_accuracy
        identity["--eval-every"] = hyperparameters.eval_every
        identity["--learning-rate"] = hyperparameters.learning_rate
        identity["--lr-schedule"] = hyperparameters.schedule
        identity["--warmup-steps"] = hyperparameters.warmup_steps
    return identity


def files_read(config: RunConfig, with_external_data: bool = True) -> dict[str, list[Path]]:
    """The user's files that the options name, by what they are to the run."""
    model = Path(config.model.location) if config.model.kind in ("onnx", "python") else None
    checkpoint = config.course and config.course.checkpoint
    files = {
        "the model's file": [model] if model else [],
        "--against": [config.against] if config.against else [],
        "--inputs": _recording(config.inputs),
        "--expect": _recording(config.expect),
        "--checkpoint": [checkpoint] if checkpoint else [],
    }
    if with_external_data:
        if model and config.model.kind == "onnx":
            files["the model's file"] += external_data(model)
        if config.against:
            files["--against"] += external_data(config.against)
    return files


def _recording(path: Path | None) -> list[Path]:
    if path and path.is_dir():
        folders = [path, *sorted(path.glob("test_data_set_*"))]
        return [file for folder in folders for file in sorted(folder.glob("*put_*.pb"))] or [path]
    return [path] if path else []


def external_data(model: Path) -> list[Path]:
    """The files of an ONNX model's weights. None for a model that cannot be read."""
    with suppress(OSError, ValueError):
        return [model.parent / name for name in _external_names(model, files_hash([model]))]
    return []


@cache
def _external_names(model: Path, contents: str) -> list[str]:
    from samegraph.onnx_io.file import external_locations  # slow to import

    return external_locations(model) if model.is_file() else []
