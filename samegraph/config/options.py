"""The options of the commands and of the Python API, as dataclasses that argparse reads."""

from argparse import ArgumentTypeError
from dataclasses import MISSING, dataclass, field
from typing import Any

from samegraph.config.optimizers import OPTIMIZERS
from samegraph.config.precisions import BITS
from samegraph.config.replication import VARIABLE_UPDATES

DEFAULT_TIMEOUT = 600.0
DATA_FORMATS = ("auto", "nchw", "nhwc")
SCENARIOS = ("single-stream", "multi-stream", "server", "offline")
OUTPUTS = ("json", "csv", "csv_file", "html", "trace", "svg")


def _flag(help: str, default: Any = MISSING, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def _number(help: str, default: int | None = None) -> Any:
    return _flag(help, default, type=int, metavar="N")


def _path(help: str, default: Any = None) -> Any:
    return _flag(help, default, type=str, metavar="PATH")


def _whole_numbers(typed: str) -> tuple[int, ...]:
    try:
        return tuple(int(word) for word in typed.split(","))
    except ValueError:
        raise ArgumentTypeError(f"takes whole numbers such as 1,8,32, not {typed!r}") from None


def _numbers(help: str) -> Any:
    return _flag(help, (), type=_whole_numbers, metavar="N[,N]")


def _amount(help: str, metavar: str, default: float | None = None) -> Any:
    return _flag(help, default, type=float, metavar=metavar)


@dataclass(frozen=True, kw_only=True)
class InterpreterOptions:
    python: tuple[str, ...] = _flag(
        "run a framework in this Python; may be repeated", (), nargs="+", metavar="NAME=PATH"
    )
    no_install: bool = _flag("never install a missing framework", False)


@dataclass(frozen=True, kw_only=True)
class BackendOptions(InterpreterOptions):
    backends: tuple[str, ...] = _flag(
        "NAME[@VERSION][+VARIANT], all or installed, with commas; the first to pass is the"
        " baseline (default: all, which is pytorch, tensorflow, mxnet and onnxruntime)",
        ("all",),
        nargs="+",
        metavar="NAME",
    )
    device: str | None = _flag(
        "cpu, cuda:N, mps, or cuda:0,cuda:1 for replicas (default: cuda:0, else cpu)",
        None,
        type=str,
    )


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(BackendOptions):
    backends: tuple[str, ...] = _flag(
        "to examine, with commas (default: every one without a variant)",
        (),
        nargs="+",
        metavar="NAME",
    )
    remove: tuple[str, ...] = _flag(
        "delete these cached environments; or `outdated`, or `all`", (), nargs="+", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class InstallOptions:
    backends: tuple[str, ...] = _flag(
        "separated by commas (default: all, which is pytorch, tensorflow, mxnet and onnxruntime)",
        ("all",),
        nargs="+",
        metavar="NAME",
    )
    device: str = _flag("cpu, cuda or mps, which need not be present (default: cpu)", "cpu")
    cuda_version: str | None = _flag(
        "the CUDA release of the target's driver, such as 12.4 (default: this machine's, or 13)",
        None,
        type=str,
        metavar="VERSION",
    )
    compute_capability: str | None = _flag(
        "of the target's GPU, such as 7.0 (default: this machine's, or any from 7.5 on)",
        None,
        type=str,
        metavar="VERSION",
    )


_MODELS = (
    "a name from `list models`, FILE.onnx, FILE.py:FACTORY, torchvision:NAME, timm:NAME,"
    " hf:REPO[@REVISION] or hf:REPO[@REVISION]/FILE.onnx"
)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    shape: tuple[str, ...] = _flag(
        "of an input, or the size of a free dimension", (), nargs="+", metavar="NAME=1x128"
    )
    input_size: str | None = _flag(
        "of a sample, such as 64, 64x48 or 1x64x64 (default: the model's own)",
        None,
        type=str,
        metavar="SIZE",
    )
    num_classes: int | None = _number("(default: the data set's, else the model's own)")
    pretrained: bool = _flag("load the trained weights of torchvision or timm", False)
    seed: int = _number("for weights, inputs and the order of rounds (default: 0)", 0)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(InterpreterOptions, InputOptions):
    model: str | None = _flag(_MODELS, None, type=str, metavar="MODEL")
    checkpoint: str | None = _path("a safetensors file with the weights to write")
    batch_size: int | None = _number("(default: the model's own, else 2)")
    output: str = _path("the ONNX file to write", MISSING)


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    model: tuple[str, ...] = _flag(
        f"{_MODELS}; several, all, or a family such as cnn make a sweep",
        (),
        nargs="+",
        metavar="MODEL",
    )
    batch_size: tuple[int, ...] = _numbers("(default: the model's own, else 2; for latency, 1)")
    threads: tuple[int, ...] = _numbers(
        "for each replica (default: its share of the physical cores)"
    )
    precision: tuple[str, ...] = _flag(
        f"{', '.join(BITS)} (default: fp32)", ("fp32",), nargs="+", metavar="NAME"
    )
    data_format: str = _flag(
        "auto, nchw or nhwc (default: auto, the faster)", "auto", metavar="NAME"
    )
    study: str | None = _path("a TOML file with these options, for one sweep or several")
    dry_run: bool = _flag("list the cells, and run nothing", False)
    resume: bool = _flag("keep the finished cells of the --json file, and run the rest", False)


@dataclass(frozen=True, kw_only=True)
class GateOptions(BackendOptions, InputOptions, SweepOptions):
    inputs: str | None = _path("recorded inputs: npz, npy, or an ONNX test_data_set folder")
    input: tuple[str, ...] = _flag(
        "the value of a small input, such as sr=16000 or scales=0.667,1,0.8; may be repeated",
        (),
        nargs="+",
        metavar="NAME=VALUE",
    )
    expect: str | None = _path("the outputs that those inputs must give, by name")
    timeout: float = _amount(
        f"the longest that a worker may take over one step (default: {DEFAULT_TIMEOUT:g})",
        "SECONDS",
        DEFAULT_TIMEOUT,
    )
    json: str | None = _path("write the results, with every sample")
    csv: str | None = _path("write the results, one line per backend and phase")
    csv_file: str | None = _path("add those lines to a table that other runs share")
    html: str | None = _path("write the results as one page, with plots")
    xla: bool = _flag("run tensorflow as tensorflow+xla", False)
    reproducers: str | None = _path("the folder for failing nodes (default: with the logs)")
    cluster: str | None = _flag(
        "run on the nodes of Ray: local, auto, or its head's HOST:PORT",
        None,
        type=str,
        metavar="ADDRESS",
    )


@dataclass(frozen=True, kw_only=True)
class ReplicaOptions:
    replicas: tuple[int, ...] = _numbers("data-parallel, on the CPU unless --device says otherwise")
    num_gpus: tuple[int, ...] = _numbers("the same, on a card each")
    hosts: int | None = _number(
        "of --cluster, for the replicas (default: as few as have the cards)"
    )
    variable_update: str = _flag(
        f"{', '.join(VARIABLE_UPDATES)} (default: replicated)", "replicated", metavar="NAME"
    )
    bucket_mb: float | None = _amount("MiB of gradients to exchange at once", "X")
    local_parameter_device: str = _flag(
        "cpu or gpu, for a parameter server on one host (default: gpu)", "gpu", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    optimizer: str = _flag(f"{', '.join(OPTIMIZERS)} (default: sgd)", "sgd", metavar="NAME")
    weight_decay: float = _amount("decoupled for adam, else L2 (default: 0)", "X", 0.0)
    clip_norm: float | None = _amount("scale the gradients down to this length, together", "X")


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(OptimizerOptions):
    mode: str | None = _flag("infer or train (default: both)", None, type=str)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(ReplicaOptions, TrainingOptions, GateOptions):
    against: str | None = _path("compare the model with its export, or with another ONNX file")


@dataclass(frozen=True, kw_only=True)
class DataOptions(GateOptions):
    dataset: str | None = _flag(
        "mnist, fashion-mnist, cifar10, cifar100, imagenet, folder or npz; or a path",
        None,
        type=str,
        metavar="NAME",
    )
    data_dir: str | None = _path("where it lies (default: the first four are downloaded)")
    augment: bool = _flag("crop and flip the training images at random", False)
    loader_processes: int | None = _number(
        "(default: one for each core, if there are images to decode or enlarge)"
    )
    no_verify: bool = _flag("skip the parity gate; results are marked unverified", False)
    reverify: bool = _flag("run the parity gate even where a verdict is cached", False)
    num_warmup_batches: int | None = _number("the fewest untimed calls of each program")


@dataclass(frozen=True, kw_only=True)
class TimingOptions(DataOptions):
    rounds: int | None = _number("of timing (default: 24 for fast steps, down to 9 for slow ones)")
    repeats: int = _number("time this often, each in fresh workers (default: 1)", 1)
    num_batches: int | None = _number("the fewest timed calls of each phase")
    memory: bool = _flag("measure peak memory too, in workers of its own", False)
    max_batch: bool = _flag("find the largest batch that fits, too", False)
    memory_limit: str | None = _flag(
        "the most that a worker may hold, such as 4GB (for --max-batch: half of what is free)",
        None,
        type=str,
        metavar="SIZE",
    )
    energy: bool = _flag("measure power and energy too, where they can be read", False)
    duration: float = _amount(
        "of a power reading, and the least of a scenario (default: 10)", "SECONDS", 10.0
    )


@dataclass(frozen=True, kw_only=True)
class RunOptions(ReplicaOptions, TrainingOptions, TimingOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class LatencyOptions(TimingOptions):
    samples: int | None = _number("the fewest calls to time on each backend; p99 takes 368 or more")
    transfers: bool = _flag("time the copies of inputs from and outputs to the host too", False)
    scenario: str | None = _flag(f"MLPerf's {', '.join(SCENARIOS)}", None, type=str, metavar="NAME")
    latency_bound: float | None = _amount("that 99%% of a server's queries must meet", "MS")


@dataclass(frozen=True, kw_only=True)
class ProfileOptions(RunOptions):
    trace: str | None = _path("write the operators' timeline, for Perfetto")
    top: int = _number("how many of the slowest nodes to show (default: 15)", 15)


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(DataOptions):
    checkpoint: str | None = _path("a safetensors file with the weights to take")
    eval_samples: int | None = _number("test on this many only (default: all)")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ReplicaOptions, OptimizerOptions, EvaluateOptions):
    epochs: float | None = _amount("(default: 5, or up to 100 for --target-accuracy)", "N")
    steps: int | None = _number("instead of --epochs")
    target_accuracy: float | None = _amount("stop at the first test that reaches it", "0.88")
    eval_every: int | None = _number("steps between tests (default: an epoch)")
    learning_rate: float | None = _amount("at its peak (default: by optimiser, 0.05 for sgd)", "X")
    lr_schedule: str = _flag(
        "cosine, constant, linear or step (default: cosine)", "cosine", metavar="NAME"
    )
    warmup_steps: int | None = _number("over which the rate rises to its peak (default: 100)")
    checkpoint_dir: str | None = _path(
        "save each backend's state there, and resume from it; without it, only the weights are"
        " kept, under ./samegraph-checkpoints"
    )
    checkpoint_seconds: float = _amount(
        "between saves, beside those at each test (default: 60)", "SECONDS", 60.0
    )
    svg: str | None = _path("write the curves of loss and accuracy as one picture")


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    files: tuple[str, ...] = _flag("that --json wrote", args=["files"], nargs="+", metavar="FILE")
    html: str | None = _path("write one page, with plots")
    markdown: str | None = _path("write the tables as Markdown")
    csv: str | None = _path("write one line per backend and phase")
    svg: str | None = _path("write the plots of training, scaling and throughput as one picture")


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    old: str = _flag("results that --json wrote", args=["old"])
    new: str = _flag("the results to hold against those", args=["new"])
    threshold: str = _flag(
        "exit with 1 if a cell is surely slower by more (default: 10%%)", "10%", metavar="PERCENT"
    )


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    what: str | None = _flag(
        "models, backends or devices (default: all three)", None, args=["what"], nargs="?", type=str
    )
