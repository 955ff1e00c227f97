"""The groups of options that several commands share."""

import math

from samegraph.config.optimizers import OPTIMIZERS
from samegraph.config.option_groups import (
    OptionGroup,
    one_of,
    option,
    positive,
    switch,
    whole_number,
)
from samegraph.config.replication import VARIABLE_UPDATES
from samegraph.enums import Mode, Precision
from samegraph.errors import UsageError

DEFAULT_TIMEOUT = 600.0
OUTPUTS = ("json", "csv", "csv_file", "html", "trace", "svg")
"""The options that name a file of results."""
MODEL_FORMS = (
    "a name from `list models`, FILE.onnx, FILE.py:FACTORY, torchvision:NAME, timm:NAME,"
    " hf:REPO[@REVISION] or hf:REPO[@REVISION]/FILE.onnx"
)
ALL_BACKENDS = "all, which is pytorch, tensorflow, mxnet and onnxruntime"
DEVICES = "cpu, cuda:N, mps, or cuda:0,cuda:1 for replicas (default: cuda:0 if present, else cpu)"
valid_size = whole_number(1, 2**24)
_valid_count = whole_number(1, 1024)
_UPDATES = (*VARIABLE_UPDATES, "distributed_replicated")


class SweepOptions(OptionGroup):
    """The options whose lists make a sweep: one cell for each combination."""

    title = "model"
    model: tuple[str, ...] = option(
        f"the model: {MODEL_FORMS}. A list, `all` or a family such as `cnn` makes a sweep",
        "MODEL",
        (),
    )
    batch_size: tuple[int, ...] = option(
        "samples in a batch (default: the model's own, else 2; 1 for latency)", "N", (), valid_size
    )
    precision: tuple[str, ...] = option(
        f"the precision to compute in: {', '.join(Precision)} (default: fp32)", "NAME", ("fp32",)
    )


class ModelOptions(OptionGroup):
    """Adjustments to the model that `--model` names."""

    title = "model"
    shape: tuple[str, ...] = option(
        "set the shape of an input, or the size of a free dimension", "NAME=1x128", ()
    )
    input_size: str | None = option(
        "the size of one sample, such as 64, 64x48 or 1x64x64 (default: the model's own)", "SIZE"
    )
    num_classes: int | None = option(
        "the number of classes (default: the data set's, else the model's)", "N", check=valid_size
    )
    pretrained: bool = switch("load the trained weights of torchvision or timm")
    seed: int = option(
        "seed weights, inputs and round order (default: 0)", "N", 0, whole_number(0, 2**31 - 2)
    )


class InputOptions(OptionGroup):
    """Values that replace the random inputs."""

    title = "inputs and data"
    inputs: str | None = option("read inputs from an npz, npy or ONNX test_data_set", "PATH")
    input: tuple[str, ...] = option(
        "set a small input, such as sr=16000 or scales=0.667,1,0.8", "NAME=VALUE", ()
    )
    expect: str | None = option("read the outputs that --inputs must give, by name", "PATH")


class DataOptions(OptionGroup):
    """A data set that replaces the random inputs."""

    title = "inputs and data"
    dataset: str | None = option(
        "the data set: mnist, fashion-mnist, cifar10, cifar100, imagenet, folder, npz, or a path",
        "NAME",
    )
    data_dir: str | None = option("the data set's folder (default: download it if public)", "PATH")
    augment: bool = switch("crop and flip the training images at random")
    loader_processes: int | None = option(
        "the number of data loader processes (default: one per core if images must be decoded)",
        "N",
        check=whole_number(0, 1024),
    )


class BackendOptions(OptionGroup):
    """Which backends run, and on what."""

    title = "backends and device"
    backends: tuple[str, ...] = option(
        "the backends to run, as NAME[@VERSION][+VARIANT] with commas, or `installed`; the first"
        f" that passes is the baseline (default: {ALL_BACKENDS})",
        "NAME",
        ("all",),
    )
    device: str | None = option(f"the device: {DEVICES}", "DEVICE")
    threads: tuple[int, ...] = option(
        "CPU threads per replica (default: all physical cores)", "N", (), whole_number(1, 4096)
    )
    data_format: str = option(
        "the image layout: nchw, nhwc, or auto for the faster one (default: auto)",
        "NAME",
        "auto",
        one_of("data format", ("auto", "nchw", "nhwc")),
    )
    xla: bool = switch("run tensorflow as tensorflow+xla")
    timeout: float = option(
        "fail a backend whose step takes longer than this (default: 600)",
        "SECONDS",
        DEFAULT_TIMEOUT,
        positive(1e6),
    )


class InterpreterOptions(OptionGroup):
    """Which Python each framework runs in."""

    title = "backends and device"
    python: tuple[str, ...] = option("run a framework in this Python", "NAME=PATH", ())
    no_install: bool = switch("never install a missing framework")


class ModeOptions(OptionGroup):
    """For the commands that run both inference and training."""

    title = "training step"
    mode: str | None = option("run only infer or only train", "MODE", check=one_of("mode", Mode))


class OptimizerOptions(OptionGroup):
    """The weight update of a training step."""

    title = "training step"
    optimizer: str = option(
        f"the optimiser: {', '.join(OPTIMIZERS)} (default: sgd)",
        "NAME",
        "sgd",
        one_of("optimizer", OPTIMIZERS),
    )
    weight_decay: float = option("weight decay: decoupled for adam, else L2 (default: 0)", "X", 0.0)
    clip_norm: float | None = option("clip the global gradient norm", "X", check=positive(1e12))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.weight_decay < math.inf:
            raise UsageError(f"--weight-decay must be zero or more, not {self.weight_decay}")


class GateOptions(OptionGroup):
    """For the commands in which the parity gate comes before other work."""

    title = "parity gate"
    no_verify: bool = switch("skip the parity gate, and mark the results as unverified")
    reverify: bool = switch("run the parity gate even if a pass is cached")


class AgainstOptions(OptionGroup):
    """For comparing two models instead of backends."""

    title = "parity gate"
    against: str | None = option("compare the model with its export, or another ONNX file", "PATH")


class WarmUpOptions(OptionGroup):
    """The calls before the clock starts."""

    title = "timing"
    num_warmup_batches: int | None = option(
        "make at least this many untimed calls first", "N", check=whole_number(0, 10**6)
    )


class TimingOptions(OptionGroup):
    """How long the backends are timed."""

    title = "timing"
    rounds: int | None = option(
        "the number of rounds, in each of which every backend is timed (default: 9 to 24)",
        "N",
        check=whole_number(1, 100_000),
        in_resume_key=True,
    )
    repeats: int = option(
        "repeat the rounds in fresh processes (default: 1)", "N", 1, whole_number(1, 1000), True
    )
    num_batches: int | None = option(
        "time at least this many calls of each phase", "N", check=whole_number(1, 10**7)
    )
    duration: float = option(
        "the length of a power reading, and the minimum of an MLPerf scenario (default: 10)",
        "SECONDS",
        10.0,
        positive(86_400),
        in_resume_key=True,
    )


class LatencyOptions(OptionGroup):
    """Which single calls are timed."""

    title = "timing"
    samples: int | None = option(
        "time at least this many calls; p99 needs 368", "N", None, whole_number(1, 10**7), True
    )
    transfers: bool = switch("include the copies from and to the host", in_resume_key=True)


class ReplicaOptions(OptionGroup):
    """Data parallelism."""

    title = "data parallelism"
    replicas: tuple[int, ...] = option(
        "the number of data-parallel replicas, on the CPU by default", "N", (), _valid_count
    )
    num_gpus: tuple[int, ...] = option(
        "the number of GPUs, with one replica on each", "N", (), _valid_count
    )
    hosts: int | None = option(
        "spread the replicas over this many nodes of --cluster", "N", check=_valid_count
    )
    variable_update: str = option(
        f"how replicas share gradients: {', '.join(VARIABLE_UPDATES)} (default: replicated)",
        "NAME",
        "replicated",
        one_of("variable update", _UPDATES),
    )
    bucket_mb: float | None = option("all-reduce bucket size in MiB", "X", check=positive(1e6))
    local_parameter_device: str = option(
        "where a parameter server on one host keeps the weights: cpu or gpu (default: gpu)",
        "NAME",
        "gpu",
        one_of("parameter device", ("cpu", "gpu")),
    )


class StudyOptions(OptionGroup):
    """How the cells of a sweep are run."""

    title = "sweeps and clusters"
    study: str | None = option("read these options from a TOML file, with its sweeps", "PATH")
    dry_run: bool = switch("list the cells (one model, batch size and mode each), and run none")
    resume: bool = switch("keep the finished cells of the --json file, and run the rest")
    cluster: str | None = option("run on a Ray cluster: local, auto or HOST:PORT", "ADDRESS")


class OutputOptions(OptionGroup):
    """The files that a run writes."""

    title = "output"
    json: str | None = option("write the results as JSON, with every sample", "PATH")
    csv: str | None = option("write the results as CSV, one line per backend and phase", "PATH")
    csv_file: str | None = option("append the results to a CSV file that runs share", "PATH")
    html: str | None = option("write the results as one HTML page, with plots", "PATH")
    reproducers: str | None = option(
        "save failing nodes as ONNX files in this folder (default: with the logs)", "PATH"
    )
