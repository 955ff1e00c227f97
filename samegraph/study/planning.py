"""Checks the options and lays out the sweep, before anything is installed or started."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

from samegraph.backends.contracts import Target
from samegraph.config import flag_values
from samegraph.config.model_spec import ModelSpec, adjusted, parse_model, parse_models
from samegraph.config.optimizers import OPTIMIZERS, Optimizer
from samegraph.config.options import (
    DATA_FORMATS,
    OUTPUTS,
    SCENARIOS,
    DataOptions,
    EvaluateOptions,
    GateOptions,
    LatencyOptions,
    OptimizerOptions,
    ProfileOptions,
    TimingOptions,
    TrainingOptions,
    VerifyOptions,
)
from samegraph.config.precisions import BITS
from samegraph.config.run_config import MODES, Latency, RunConfig, Shapes, Study, Timing
from samegraph.distributed.placement import placements_of
from samegraph.distributed.resources import ClusterResources
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.ipc.launcher import installed_backends
from samegraph.names import choose
from samegraph.study.backend_selection import (
    check_releases,
    choose_backends,
    given_pythons,
    with_xla,
)
from samegraph.study.cell_identity import files_read
from samegraph.study.output_paths import output_folder, output_paths
from samegraph.system.cuda_driver import driver_failure
from samegraph.system.limits import usable_cores
from samegraph.training.feeding import DataSource
from samegraph.workloads.training_options import course_of, data_source

_MOST_PLANS = 100_000


@contextmanager
def planned(sweeps: Sequence[GateOptions], payload: bytes | None = None) -> Iterator[Study]:
    """It keeps its cluster, if it has one, until the block ends."""
    if (options := sweeps[0]).cluster is None:
        yield make_study(sweeps, payload)
        return
    from samegraph.study.cluster.connection import Cluster

    flag_values.check_positive("--timeout", options.timeout, 1e6)
    usual = "cpu" if getattr(options, "replicas", ()) else "cuda"
    prefers_gpus = (options.device or usual).strip().lower() != "cpu"
    with closing(Cluster(options.cluster, prefers_gpus, options.timeout)) as cluster:
        yield replace(make_study(sweeps, payload, cluster.site), cluster=cluster)


def make_study(
    sweeps: Sequence[GateOptions],
    payload: bytes | None = None,
    site: ClusterResources | None = None,
) -> Study:
    """The sweeps agree on the files to write."""
    configs = [config for options in sweeps for config in make_plans(options, payload, site)]
    if len({config.device.kind for config in configs}) > 1:
        raise UsageError("a study runs on one kind of device; give it a `device`")
    options = sweeps[0]
    typed = {name: getattr(options, name, None) for name in OUTPUTS}
    folders = [x.course.checkpoint_dir for x in configs if x.course and x.course.checkpoint_dir]
    if len(set(folders)) < len(folders):
        raise UsageError("--checkpoint-dir holds one model at one size, and this is a sweep")
    if options.resume and options.json is None and not folders:
        raise UsageError("--resume needs --json, the file that holds the finished cells")
    read = {expanded(options.study).absolute()} if options.study else set()
    for config in configs if any(typed.values()) else []:
        read.update(*files_read(config).values())
    outputs = output_paths(typed, read, options.resume)
    warnings = []
    is_default_cpu = options.device is None and site is None and configs[0].device.kind == "cpu"
    if is_default_cpu and (failure := driver_failure()):
        warnings.append(f"This ran on the CPU: {failure}.")
    return Study(configs, outputs, options.resume and "json" in outputs, warnings=warnings)


def make_plans(
    options: GateOptions, payload: bytes | None = None, site: ClusterResources | None = None
) -> list[RunConfig]:
    spreads = placements_of(options, site)
    device, cores = spreads[0].device, site.cores if site else usable_cores()
    course = course_of(options) if isinstance(options, EvaluateOptions) else None
    saved = flag_values.opened_checkpoint(getattr(options, "checkpoint", None))
    models = options.model or ((saved.model(),) if saved else ())
    specs = [ModelSpec("object", models[0], "")] if payload else parse_models(models)
    if options.study:
        specs = [_named_from(expanded(options.study).absolute().parent, x) for x in specs]
    specs, options = _module_first(specs, options)
    specs = [flag_values.adjusted_as_asked(spec, options, saved) for spec in specs]
    inputs, expect, against = _compared_files(options)
    data = _data(options) if isinstance(options, DataOptions) else None
    for batch_size in options.batch_size:
        flag_values.check_batch_size(batch_size)
    for threads in options.threads:
        flag_values.check_whole("--threads", threads, 1, 4096)
    flag_values.check_seed(options.seed)
    flag_values.check_positive("--timeout", options.timeout, 1e6)
    typed_precisions = flag_values.listed(options.precision) or [""]
    precisions = [choose("precision", word, BITS) for word in typed_precisions]
    data_format = choose("data format", options.data_format, DATA_FORMATS)
    if against and (precisions != ["fp32"] or data_format != "auto"):
        raise UsageError("--against runs two models as they are, with no --precision or layout")
    modes, optimizer = _training(options)
    pythons = given_pythons(options.python)
    backends = choose_backends(options.backends, installed_backends(device, pythons))
    backends = with_xla(backends) if options.xla else backends
    if not options.no_install:
        check_releases(backends, device.kind, pythons)
    if len(modes) > 1:
        modes = tuple(
            x for x in modes if any(x in backend.definition.runners for backend in backends)
        )
    gate, timing = "afresh", None
    if isinstance(options, DataOptions):
        if options.no_verify and options.reverify:
            raise UsageError("--no-verify and --reverify contradict each other")
        gate = "off" if options.no_verify else "afresh" if options.reverify else "cached"
        timing = _timing(options) if isinstance(options, TimingOptions) else Timing(None, 1, 0)
    reproducers = output_folder("--reproducers", options.reproducers)
    shape_sets, thread_counts = flag_values.given_shapes(options.shape), options.threads
    # The same for every number of replicas, or their times would not show how it scales.
    usual_threads = max(1, cores // max(spread.per_host for spread in spreads))
    axes = specs, shape_sets, precisions, thread_counts or [usual_threads], spreads
    if math.prod(map(len, axes)) * max(1, len(options.batch_size)) > _MOST_PLANS:
        raise UsageError(f"the lists make more than {_MOST_PLANS:,} cells")
    named = {word.lower() for word in flag_values.listed(models)}
    of_a_family = {x.name for x in specs if x.kind == "zoo" and x.name not in named}
    for shapes in shape_sets:
        if all(x.name in of_a_family and not _takes(x, shapes) for x in specs):
            raise UsageError("--shape suits none of these networks; `list models` has their inputs")
    return [
        RunConfig(
            model=_resized_by(shapes, spec),
            payload=payload,
            batch_size=batch_size,
            shapes=shapes,
            inputs=inputs,
            expect=expect,
            against=against,
            modes=("infer",) if against else modes,
            backends=backends,
            device=device,
            target=Target(device.kind, threads, precision, options.seed, optimizer, data_format),
            gate=gate,
            timing=timing,
            pythons=pythons,
            may_install=not options.no_install,
            timeout=options.timeout,
            reproducers=reproducers,
            input_values=flag_values.given_values(options.input),
            keeps_classes=bool(
                options.num_classes or (saved and saved.notes and saved.notes.model == spec.name)
            ),
            data=data,
            course=course,
            least_calls=getattr(options, "num_batches", None),
            warm_up_calls=getattr(options, "num_warmup_batches", None),
            replication=spread.replication,
            gpus=spread.gpus,
        )
        for spec, shapes, precision, threads, spread in product(*axes)
        if spec.name not in of_a_family or _takes(spec, shapes)
        for batch_size in options.batch_size or [None]
    ]


def _takes(spec: ModelSpec, shapes: Shapes) -> bool:
    """A family grows, and a shape that was given for it need not suit its new members."""
    network = spec.network
    ranks = {name: 1 + len(own or network.input_shape) for name, own in network.inputs.items()}
    ranks[""] = next(iter(ranks.values()))
    return all(len(shape) == ranks.get(name, 1) for name, shape in shapes.items())


def _resized_by(shapes: Shapes, spec: ModelSpec) -> ModelSpec:
    """For one of the zoo's, `--shape` says what `--input-size` does, and the batch size too."""
    if spec.kind == "zoo" and not spec.size:
        network = spec.network
        shape = shapes.get("") or shapes.get(next(iter(network.inputs)), ())
        if len(shape) == 1 + len(network.input_shape):
            return adjusted(spec, spec.classes, shape[1:], spec.pretrained)
    return spec


def _data(options: DataOptions) -> DataSource | None:
    flag_values.check_whole("--num-warmup-batches", options.num_warmup_batches, 0, 1_000_000)
    data = data_source(options)
    if data and (options.inputs or options.expect or options.input):
        raise UsageError("a data set takes the place of --inputs and --expect; give one of them")
    return data


def _named_from(folder: Path, spec: ModelSpec) -> ModelSpec:
    """So that a study's results have the same names wherever it lies, and is run from."""
    if spec.kind not in ("onnx", "python"):
        return spec
    name = os.path.relpath(spec.location, folder)
    return replace(spec, name=f"{name}:{spec.member}" if spec.member else name)


def _training(options: GateOptions) -> tuple[tuple[str, ...], Optimizer]:
    if not isinstance(options, OptimizerOptions):
        return ("infer",), Optimizer()
    if not 0 <= options.weight_decay < math.inf:
        raise UsageError(f"--weight-decay must be zero or more, not {options.weight_decay}")
    flag_values.check_positive("--clip-norm", options.clip_norm, 1e12)
    name = choose("optimizer", options.optimizer, OPTIMIZERS)
    mode = options.mode if isinstance(options, TrainingOptions) else "train"
    modes = MODES if mode is None else (choose("mode", mode, MODES),)
    return modes, Optimizer(name, float(options.weight_decay), options.clip_norm or 0.0)


def _timing(options: TimingOptions) -> Timing:
    flag_values.check_whole("--rounds", options.rounds, 1, 100_000)
    flag_values.check_whole("--repeats", options.repeats, 1, 1000)
    flag_values.check_positive("--duration", options.duration, 86_400)
    flag_values.check_whole("--num-batches", options.num_batches, 1, 10_000_000)
    if options.max_batch and (options.inputs or options.expect):
        raise UsageError("--max-batch varies the batch, which --inputs and --expect fix")
    if options.max_batch and len(options.batch_size) > 1:
        raise UsageError("--max-batch starts from one --batch-size")
    if isinstance(options, ProfileOptions):
        flag_values.check_whole("--top", options.top, 0, 1_000_000)
    limit = options.memory_limit
    return Timing(
        options.rounds,
        options.repeats,
        float(options.duration),
        _latency(options) if isinstance(options, LatencyOptions) else None,
        memory=options.memory or options.max_batch or limit is not None,
        max_batch=options.max_batch,
        memory_limit=None if limit is None else flag_values.given_bytes("--memory-limit", limit),
        energy=options.energy,
        profile=isinstance(options, ProfileOptions),
    )


def _latency(options: LatencyOptions) -> Latency:
    flag_values.check_whole("--samples", options.samples, 1, 10_000_000)
    flag_values.check_positive("--latency-bound", options.latency_bound, 1e7)
    typed = options.scenario
    scenario = None if typed is None else choose("scenario", typed.replace("_", "-"), SCENARIOS)
    if (scenario == "server") != (options.latency_bound is not None):
        raise UsageError("--scenario server and --latency-bound MS need each other")
    if scenario == "single-stream" and set(options.batch_size) - {1}:
        raise UsageError("--scenario single-stream sends one sample at a time: drop --batch-size")
    return Latency(options.samples, options.transfers, scenario, options.latency_bound)


def _module_first(
    specs: list[ModelSpec], options: GateOptions
) -> tuple[list[ModelSpec], GateOptions]:
    """A module and its export may be given in either order. The module becomes the model."""
    if not isinstance(options, VerifyOptions) or options.against is None:
        return specs, options
    try:
        other = parse_model(options.against)
    except UsageError as error:
        raise UsageError(f"--against: {error}") from error
    if other.kind == "onnx":
        return specs, options
    if [spec.kind for spec in specs] != ["onnx"]:
        raise UsageError(
            "with --against, one of the two models must be an ONNX file on this machine"
        )
    return [other], replace(options, against=specs[0].location)


def _compared_files(options: GateOptions) -> tuple[Path | None, Path | None, Path | None]:
    other = options.against if isinstance(options, VerifyOptions) else None
    inputs, expect, against = (
        None if typed is None else expanded(typed).absolute()
        for typed in (options.inputs, options.expect, other)
    )
    for flag, path in (("--inputs", inputs), ("--expect", expect), ("--against", against)):
        if path and not os.path.exists(path):  # noqa: PTH110 (it does not raise for a long name)
            raise UsageError(f"{flag}: there is no file {path}")
    trains = getattr(options, "mode", None) not in (None, "infer")
    if against and (expect or options.backends != ("all",) or trains):
        raise UsageError(
            "--against compares two models in inference, with no --backends or --expect"
        )
    if expect and isinstance(options, TimingOptions) and options.no_verify:
        raise UsageError("--no-verify and --expect contradict each other")
    return inputs or (expect if expect and expect.is_dir() else None), expect, against
