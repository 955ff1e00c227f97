"""The groups of options that several commands share."""

import math

from samegraph.config.flag_values import given_percent, one_of, positive, valid_size, whole_number
from samegraph.config.optimizers import OPTIMIZERS
from samegraph.config.option_groups import OptionGroup, choice, option, switch
from samegraph.config.replication import VARIABLE_UPDATES
from samegraph.enums import INFER_AND_TRAIN, Precision
from samegraph.errors import UsageError

DEFAULT_TIMEOUT = 600.0
OUTPUTS = ("json", "csv", "csv_file", "html", "trace", "svg")
"""The options that name a file of results."""
MODEL_FORMS = (
    "a name from `list models`, FILE.onnx, FILE.py:FACTORY, torchvision:NAME, timm:NAME,"
    " hf:REPO[@REVISION] or hf:REPO[@REVISION]/FILE.onnx"
)
ALL_BACKENDS = "all, which is pytorch, tensorflow, mxnet and onnxruntime"
DETAILS_HELP = "also print each backend's layout, GFLOP/s and, with --cold-start, compile time"
_valid_count = whole_number(1, 1024)
_valid_threads = whole_number(1, 4096)
_DATA_FORMATS = ("auto", "nchw", "nhwc")
# `distributed_replicated` is accepted as another name for `replicated`.
_UPDATES = (*VARIABLE_UPDATES, "distributed_replicated")


def _valid_resolution(flag: str, typed: str) -> str:
    if not (share := given_percent(flag, typed)):
        raise UsageError(f"{flag} must be above 0%")
    return f"{100 * share:g}%"


class SweepOptions(OptionGroup):
    """The options whose lists make a sweep: one cell for each combination."""

    title = "model"
    model: tuple[str, ...] = option(
        f"the model: {MODEL_FORMS}. Give several, `all` or a family such as `cnn` to run each",
        "MODEL",
        (),
    )
    batch_size: tuple[int, ...] = option(
        "samples per replica; a list runs each (default: the model's own, else 2;"
        " `latency` and `generate`: 1)",
        "N",
        (),
        valid_size,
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
    pretrained: bool = switch("load pretrained weights from torchvision or timm")
    seed: int = option(
        "seed the weights, inputs and timing order (default: 0)", "N", 0, whole_number(0, 2**31 - 2)
    )


class InputOptions(OptionGroup):
    """Values that replace the random inputs."""

    title = "inputs and data"
    inputs: str | None = option(
        "read inputs from .npz, .npy, an ONNX test_data_set, or .txt with a text on each line",
        "PATH",
    )
    input: tuple[str, ...] = option(
        "set the value of a small input, such as sr=16000 or scales=0.667,1,0.8", "NAME=VALUE", ()
    )
    expect: str | None = option("compare the outputs for --inputs with those in PATH", "PATH")


class DataOptions(OptionGroup):
    """A data set that replaces the random inputs."""

    title = "inputs and data"
    dataset: str | None = option(
        "the data set: mnist, fashion-mnist, cifar10, cifar100, imdb, reuters, imagenet, folder,"
        " npz, or a path",
        "NAME",
    )
    data_dir: str | None = option("the data set's folder (default: download a public set)", "PATH")
    augment: bool = switch("crop and flip the training images at random")
    loader_processes: int | None = option(
        "data loader processes (default: one per core to decode or upscale images, else 0)",
        "N",
        check=whole_number(0, 1024),
    )


class BackendOptions(OptionGroup):
    """Which backends run, and on what."""

    title = "backends and device"
    backends: tuple[str, ...] = option(
        "the backends to run: NAME[@VERSION][+VARIANT][:OPTION=VALUE] separated by commas, or"
        " `installed`. `list backends` shows the options. Ratios"
        f" are relative to the first listed one that is verified (default: {ALL_BACKENDS})",
        "NAME",
        ("all",),
    )
    device: str | None = option(
        "cpu, cuda:N or mps; cuda:0,cuda:1 for replicas (default: cuda:0 if it exists, else cpu)",
        "NAME",
    )
    threads: tuple[int, ...] = option(
        "CPU threads per replica; a list runs each (default: physical cores / replicas)",
        "N",
        (),
        _valid_threads,
    )
    data_format: str = choice(
        "the image layout, where auto picks the faster", "data format", _DATA_FORMATS, "auto"
    )
    xla: bool = switch("compile TensorFlow with XLA, as the backend tensorflow+xla does")
    timeout: float = option(
        "the longest that a backend may take for one task, such as converting (default: 600)",
        "SECONDS",
        DEFAULT_TIMEOUT,
        positive(1e6),
    )


class OneDeviceOptions(BackendOptions):
    """The same, for a command that has no replicas and no sweep."""

    device: str | None = option(
        "cpu, cuda:N or mps (default: cuda:0 if it exists, else cpu)", "NAME"
    )
    threads: tuple[int, ...] = option(
        "CPU threads (default: the physical cores)", "N", (), whole_number(1, 4096)
    )


class InterpreterOptions(OptionGroup):
    """Which Python each framework runs in."""

    title = "backends and device"
    python: tuple[str, ...] = option("run framework NAME in the Python at PATH", "NAME=PATH", ())
    no_install: bool = switch("never install a missing framework")


class ModeOptions(OptionGroup):
    """For the commands that run both inference and training."""

    title = "training step"
    mode: str | None = option(
        "run only one mode: infer or train (default: both)",
        "MODE",
        None,
        one_of("mode", INFER_AND_TRAIN),
    )


class OptimizerOptions(OptionGroup):
    """The weight update of a training step."""

    title = "training step"
    optimizer: str = choice(
        "the optimiser, where none skips the update", "optimizer", OPTIMIZERS, "sgd"
    )
    weight_decay: float = option("L2 weight decay, but decoupled for adam (default: 0)", "X", 0.0)
    clip_norm: float | None = option("clip the global gradient norm", "X", check=positive(1e12))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.weight_decay < math.inf:
            raise UsageError(f"--weight-decay must be zero or more, not {self.weight_decay}")


class GateOptions(OptionGroup):
    """For the commands in which the parity gate comes before other work."""

    title = "parity gate"
    no_verify: bool = switch("skip the correctness check, and mark the results as unverified")
    reverify: bool = switch("run the parity gate even if an earlier pass is cached")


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
        "time N rounds that interleave the backends (default: 24, down to 9 for slow models)",
        "N",
        check=whole_number(1, 100_000),
        in_resume_key=True,
    )
    resolution: str | None = option(
        "go on until every ratio is known to within this, such as 2%; else exit with 3",
        "PERCENT",
        check=_valid_resolution,
        in_resume_key=True,
    )
    time_limit: float | None = option(
        "the most time for all the rounds (default with --resolution: 300 per model and mode)",
        "SECONDS",
        check=positive(1e7),
        in_resume_key=True,
    )
    cold_start: bool = switch(
        "start the backends one at a time, to measure import, load and first call", True
    )
    repeats: int = option(
        "run the rounds N times, in new processes (default: 1)", "N", 1, whole_number(1, 1000), True
    )
    num_batches: int | None = option(
        "time at least N calls of each phase (such as forward), across the rounds",
        "N",
        check=whole_number(1, 10**7),
    )
    duration: float = option(
        "how long --energy measures, and the minimum length of an MLPerf scenario (default: 10)",
        "SECONDS",
        10.0,
        positive(86_400),
        in_resume_key=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resolution and self.rounds:
            raise UsageError("--resolution chooses the number of rounds, so drop --rounds")

    @property
    def resolution_share(self) -> float | None:
        """`resolution` as a number: 0.02 for 2%."""
        return given_percent("--resolution", self.resolution) if self.resolution else None


class LatencyOptions(OptionGroup):
    """Which single calls are timed."""

    title = "timing"
    samples: int | None = option(
        "time at least N calls per backend; p99 needs 368", "N", None, whole_number(1, 10**7), True
    )
    latency_bound: float | None = option(
        "recommend the backend, batch size and threads with the highest throughput whose p99 is"
        " within this; with --scenario server, the p99 that it must meet",
        "MS",
        check=positive(1e7),
        in_resume_key=True,
    )
    transfers: bool = switch("also time the copies from and to the host", in_resume_key=True)


class ReplicaOptions(OptionGroup):
    """Data parallelism."""

    title = "data parallelism"
    replicas: tuple[int, ...] = option(
        "data-parallel replicas, on the CPU unless --device lists GPUs", "N", (), _valid_count
    )
    num_gpus: tuple[int, ...] = option(
        "the number of GPUs for data parallelism, one replica on each", "N", (), _valid_count
    )
    hosts: int | None = option(
        "the number of --cluster nodes to run the replicas on", "N", check=_valid_count
    )
    variable_update: str = option(
        "share gradients by all-reduce (replicated, the default), by parameter_server, or not at"
        " all (independent)",
        "NAME",
        "replicated",
        one_of("variable update", _UPDATES),
    )
    bucket_mb: float | None = option("the all-reduce bucket size in MiB", "X", None, positive(1e6))
    local_parameter_device: str = choice(
        "the device of a single-host parameter server", "parameter device", ("cpu", "gpu"), "gpu"
    )


class StudyOptions(OptionGroup):
    """How the cells of a sweep are run."""

    title = "sweeps and clusters"
    study: str | None = option("read options and sweeps from a TOML file", "PATH")
    dry_run: bool = switch("list each combination of model, batch size and mode without running")
    resume: bool = switch("keep the finished results in the --json file, and run the rest")
    cluster: str | None = option(
        "use Ray: local (start it), auto (join it) or HOST:PORT", "ADDRESS"
    )


class OutputOptions(OptionGroup):
    """What a run prints, and the files that it writes."""

    title = "output"
    json: str | None = option("write the results as JSON, with every timing", "PATH")
    csv: str | None = option("write CSV, one line per backend and phase, such as forward", "PATH")
    csv_file: str | None = option("append the results to a CSV file shared by runs", "PATH")
    html: str | None = option("write the results as one HTML page, with plots", "PATH")
    details: bool = switch(DETAILS_HELP)
    reproducers: str | None = option(
        "save failing operators as ONNX files in this folder (default: in the cache's logs)", "PATH"
    )
