"""The records that a row may hold beside its times. An unavailable reading is None, never zero."""

from dataclasses import dataclass, field
from typing import Self


@dataclass(kw_only=True)
class Percentile:
    """One percentile of per-call latency."""

    ms: float
    ci_ms: list[float | None]
    """The 95% interval. Its upper end is None if the rounds vary too much to give one."""


@dataclass(kw_only=True)
class Candidate:
    """One configuration for serving a model, and what `latency` measured for it."""

    backend: str
    """The row's label."""
    batch_size: int
    threads: int
    precision: str
    samples_per_second: float
    p99_ms: float
    p99_ci_ms: list[float | None]


@dataclass(kw_only=True)
class Recommendation(Candidate):
    """The verified configuration with the highest throughput whose p99 meets a latency bound."""

    model: str
    shapes: dict[str, list[int]]
    tied_with: list[Candidate]
    """The others that meet the bound, and whose throughput is not detectably lower."""


@dataclass(kw_only=True)
class Agreement:
    """How a backend's logits compare with another's, on the same tokens."""

    baseline: str
    """The other backend's label."""
    tokens: int
    """The number of predictions that were compared."""
    top1: float
    """The share of them in which both chose the same next token."""
    top1_ci: list[float]
    kl: float
    """The mean KL divergence from the baseline's distribution, in nats."""
    kl_ci: list[float] | None


@dataclass(kw_only=True)
class Generation:
    """What `generate` measures beside the times."""

    bytes_per_step: int
    """The size of the weights and of the cache that one decode step reads."""
    peak_bytes_per_second: float | None = None
    """The device's memory bandwidth. It is not measured if a step may fit in the caches."""
    agreement: Agreement | None = None


@dataclass(kw_only=True)
class Memory:
    """A backend's memory use on the host and the GPU."""

    host_bytes: int | None = None
    """The peak while the program runs, above the worker with only its framework imported."""
    host_loading_bytes: int | None = None
    """The peak above the idle worker, from the conversion through the first call."""
    idle_bytes: int | None = None
    """The idle worker's memory, with only its framework imported."""
    allocator_bytes: int | None = None
    """The peak on the GPU, as the framework counts it."""
    card_bytes: int | None = None
    """The process's peak GPU memory, as NVML reports it."""

    @classmethod
    def merge(cls, replies: list[Self]) -> Self:
        """The memory of several replicas' processes together."""
        columns = {name: [vars(reply)[name] for reply in replies] for name in vars(replies[0])}
        return cls(**{name: None if None in x else sum(x) for name, x in columns.items()})


@dataclass(kw_only=True)
class BatchSearch:
    """The result of the search for the largest batch size that fits in memory."""

    largest: int | None
    """The largest batch size that fits; None if not even one sample does."""
    too_large: int | None
    """The smallest batch size that did not fit; None if something else ended the search."""
    limit_bytes: int | None
    """The memory that a batch had to fit in, if known."""
    reason: str | None = None
    """What ended the search, if memory did not."""
    probes: dict[str, Memory] = field(default_factory=dict)
    """The memory used at each batch size that fit. The keys are the sizes as text, as in JSON."""


@dataclass(kw_only=True)
class Power:
    """The power, clocks and temperature of a whole device while a backend ran without pause."""

    watts: float | None = None
    joules_per_sample: float | None = None
    utilisation: float | None = None
    """From 0 to 1."""
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    celsius: float | None = None
    """The highest temperature."""
    throttled_by: list[str] | None = None
    """Why the GPU lowered its clocks."""
    trace: dict[str, list[float | None]] = field(default_factory=dict)
    """Columns of readings, the first of them `seconds`."""


@dataclass(kw_only=True)
class Energy:
    """The GPU's and the CPU's power while one phase ran repeatedly."""

    phase: str
    seconds: float
    samples: int
    gpu: Power | None = None
    cpu: Power | None = None


@dataclass(kw_only=True)
class ReplicaInfo:
    """Where one replica ran, and its GPU's memory and power."""

    host: str | None = None
    device: str
    allocator_bytes: int | None = None
    """The peak on the GPU, as the framework counts it."""
    card_bytes: int | None = None
    """The process's GPU memory, as NVML reports it."""
    power: Power | None = None


@dataclass(kw_only=True)
class Scaling:
    """The throughput and efficiency of a data-parallel run."""

    global_batch_size: int
    engine: str | None = None
    """The framework's mechanism for data parallelism, such as DistributedDataParallel on gloo."""
    bucket_mb: float | None = None
    """The all-reduce bucket size that took effect, in MiB."""
    parameter_device: str | None = None
    """Where a parameter server on one host kept the weights: cpu or gpu."""
    samples_per_second_per_replica: float | None = None
    one_replica_ms: float | None = None
    """The step time of one replica that runs alone."""
    efficiency: float | None = None
    """`one_replica_ms` over the replicas' step time, at the same batch and threads for each."""
    efficiency_ci: list[float] | None = None
    independent_ms: float | None = None
    """The time of an iteration of the same replicas without all-reduce."""
    communication_ms: float | None = None
    """The time that all-reduce adds to `independent_ms`."""
    communication_ci_ms: list[float] | None = None
    seats: list[ReplicaInfo] = field(default_factory=list)
    """Where each replica ran."""


@dataclass(kw_only=True)
class Trial:
    """One LoadGen run at one rate."""

    rate: float
    """Samples per second: a server's load, or else LoadGen's expected rate."""
    valid: bool
    p99_ms: float | None


@dataclass(kw_only=True)
class Scenario:
    """The result of an MLPerf scenario, as LoadGen reported it."""

    name: str
    metric: str
    value: float | None
    """The metric's value. None if a server missed its latency bound at every rate tried."""
    unit: str
    valid: bool
    latency_bound_ms: float | None = None
    trials: list[Trial] = field(default_factory=list)
    logs: str | None = None
    """The folder of LoadGen's logs."""


@dataclass(kw_only=True)
class Kernel:
    """One operator that a framework ran."""

    name: str
    """The framework's name for it."""
    nodes: list[str]
    """The graph's nodes that it computes, the main one first; none for the framework's own work."""
    op: str | None
    """The main node's operator."""
    part: str
    """The part of the step that it belongs to: forward, backward or update."""
    ms: float
    """Its time in one step: the median over the profiled steps."""
    start_ms: float
    """Its start, relative to that of the step."""


@dataclass(kw_only=True)
class Profile:
    """The kernels of one step, from the framework's profiler."""

    phase: str
    steps: int
    """The number of steps that were profiled."""
    step_ms: float
    """The time of a step, including the profiler's overhead."""
    kernels: list[Kernel]
    note: str | None = None
    """A caveat to print under the profile's table."""


@dataclass(kw_only=True)
class Score:
    """The loss and accuracy on some samples of a data set. Accuracies run from 0 to 1."""

    samples: int
    loss: float
    top1: float
    top5: float | None
    """The top-5 accuracy. None with five classes or fewer."""
    compute_seconds: float
    data_seconds: float
    """The time spent waiting for the data loader."""

    @property
    def seconds(self) -> float:
        """The total time: computing and waiting for data."""
        return self.compute_seconds + self.data_seconds


@dataclass(kw_only=True)
class EvalPoint:
    """The training and test scores at one step of a training run."""

    step: int
    train: Score
    """The score on the batches since the previous eval point, as they were trained on."""
    test: Score | None = None


@dataclass(kw_only=True)
class Training:
    """The settings and history of a training run, across all the times that it was resumed."""

    steps_per_epoch: int
    learning_rate: float
    schedule: str
    warmup_steps: int = 0
    augment: bool = False
    has_dropout: bool = False
    """Whether the model has dropout. Frameworks draw different masks, so step losses differ."""
    target_accuracy: float | None = None
    seconds_to_target: float | None = None
    """The training time until `target_accuracy` was reached. None if it was not."""
    compute_seconds: float = 0
    data_seconds: float = 0
    samples_per_second: float | None = None
    batches_crc: int = 0
    """The checksum of all batches in order, as the backend received them."""
    losses: list[float] = field(default_factory=list)
    """The training loss at each step."""
    milestones: list[EvalPoint] = field(default_factory=list)
    """The scores at each evaluation during the training."""
    resumed_at: list[int] = field(default_factory=list)
    """The step at each time that the run was resumed."""
    checkpoint: str | None = None
    """The path of the saved weights."""
