"""What a row may hold beside its times. What could not be read is None, never zero."""

from dataclasses import dataclass, field
from typing import Self


@dataclass(kw_only=True)
class Percentile:
    ms: float
    ci_ms: list[float | None]
    """The upper end is None where the rounds disagree too much to give one."""


@dataclass(kw_only=True)
class Memory:
    host_bytes: int | None = None
    """The peak while the program runs, above the worker with only its framework imported."""
    host_loading_bytes: int | None = None
    """The same, from the conversion through the first call."""
    idle_bytes: int | None = None
    allocator_bytes: int | None = None
    """The peak on the GPU, as the framework counts it."""
    card_bytes: int | None = None
    """The most that NVML saw the process hold."""

    @classmethod
    def merge(cls, replies: list[Self]) -> Self:
        """The memory of several replicas' processes together."""
        columns = {name: [vars(reply)[name] for reply in replies] for name in vars(replies[0])}
        return cls(**{name: None if None in x else sum(x) for name, x in columns.items()})


@dataclass(kw_only=True)
class BatchSearch:
    largest: int | None
    """That fits; None if not even one sample does."""
    too_large: int | None
    """The smallest that was seen not to fit; None if something else ended the search."""
    limit_bytes: int | None
    reason: str | None = None
    """What ended the search, if memory did not."""
    probes: dict[str, Memory] = field(default_factory=dict)
    """By batch size, for those that fit."""


@dataclass(kw_only=True)
class Power:
    """Of one device, as a whole, while a backend ran without pause."""

    watts: float | None = None
    joules_per_sample: float | None = None
    utilisation: float | None = None
    """From 0 to 1."""
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    celsius: float | None = None
    """The highest."""
    throttled_by: list[str] | None = None
    trace: dict[str, list[float | None]] = field(default_factory=dict)
    """Columns of readings, the first of them `seconds`."""


@dataclass(kw_only=True)
class Energy:
    phase: str
    seconds: float
    samples: int
    gpu: Power | None = None
    cpu: Power | None = None


@dataclass(kw_only=True)
class ReplicaInfo:
    """Where one replica ran, and what its card took."""

    host: str | None = None
    device: str
    allocator_bytes: int | None = None
    card_bytes: int | None = None
    power: Power | None = None


@dataclass(kw_only=True)
class Scaling:
    global_batch_size: int
    engine: str | None = None
    bucket_mb: float | None = None
    parameter_device: str | None = None
    samples_per_second_per_replica: float | None = None
    one_replica_ms: float | None = None
    efficiency: float | None = None
    """The time of one replica alone over that of all, each with the same batch and threads."""
    efficiency_ci: list[float] | None = None
    independent_ms: float | None = None
    """An iteration of the same replicas that exchanges nothing."""
    communication_ms: float | None = None
    """What the exchange adds to that."""
    communication_ci_ms: list[float] | None = None
    seats: list[ReplicaInfo] = field(default_factory=list)


@dataclass(kw_only=True)
class Trial:
    rate: float
    """Samples per second: a server's load, or else what LoadGen was told to expect."""
    valid: bool
    p99_ms: float | None


@dataclass(kw_only=True)
class Scenario:
    """One of MLPerf's, as LoadGen judged it."""

    name: str
    metric: str
    value: float | None
    """None if a server met its bound at no rate that was tried."""
    unit: str
    valid: bool
    latency_bound_ms: float | None = None
    trials: list[Trial] = field(default_factory=list)
    logs: str | None = None


@dataclass(kw_only=True)
class Kernel:
    """One operator that a framework ran."""

    name: str
    """The framework's own."""
    nodes: list[str]
    """The graph's nodes that it computes, the main one first; none for the framework's own work."""
    op: str | None
    """The main node's operator."""
    part: str
    """forward, backward or update."""
    ms: float
    """In one step: the median of the steps that were profiled."""
    start_ms: float
    """From the start of the step."""


@dataclass(kw_only=True)
class Profile:
    phase: str
    steps: int
    step_ms: float
    """Under the profiler, which slows it down."""
    kernels: list[Kernel]
    note: str | None = None


@dataclass(kw_only=True)
class Score:
    """Of one pass over some samples. Accuracies run from 0 to 1."""

    samples: int
    loss: float
    top1: float
    top5: float | None
    """None with five classes or fewer."""
    compute_seconds: float
    data_seconds: float
    """Spent waiting for the loader."""

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.data_seconds


@dataclass(kw_only=True)
class EvalPoint:
    step: int
    train: Score
    """Of the batches since the milestone before, as they were trained on."""
    test: Score | None = None


@dataclass(kw_only=True)
class Training:
    """It covers the whole run, however often that was resumed."""

    steps_per_epoch: int
    learning_rate: float
    schedule: str
    warmup_steps: int = 0
    augment: bool = False
    has_dropout: bool = False
    """Each framework draws its own masks, so the losses of single steps then differ."""
    target_accuracy: float | None = None
    seconds_to_target: float | None = None
    compute_seconds: float = 0
    data_seconds: float = 0
    samples_per_second: float | None = None
    batches_crc: int = 0
    """Of all batches in their order, as the backend received them."""
    losses: list[float] = field(default_factory=list)
    """One for each step."""
    milestones: list[EvalPoint] = field(default_factory=list)
    resumed_at: list[int] = field(default_factory=list)
    checkpoint: str | None = None
