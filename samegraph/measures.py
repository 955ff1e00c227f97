"""What a row may hold beside its times. What could not be read is None, never zero."""

from dataclasses import dataclass, field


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
