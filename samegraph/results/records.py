"""The results of a run. docs/reference/results.md describes each field as it is stored."""

from dataclasses import dataclass, field
from typing import Any

from samegraph.enums import Mode, Precision, Status, Verdict
from samegraph.results import measures
from samegraph.results.bisection import Bisection
from samegraph.results.comparison import Comparison

FORMAT = 1


@dataclass(kw_only=True)
class Parity:
    """The parity gate's verdict on one backend, and where the fault is if it failed."""

    verdict: Verdict = Verdict.SKIPPED
    first_bad_node: str | None = None
    """The node at fault, by its name in the user's file or module; None if it is not known."""
    bad_nodes: list[str] = field(default_factory=list)
    """All the nodes at fault, as in a fusion."""
    cause: str | None = None
    """The kind of fault, if known: kernel, optimizer, exporter, overflow, weights or structure."""
    passes: list[str] = field(default_factory=list)
    """The passes of the framework's graph optimiser without which those nodes are right."""
    part: str | None = None
    """The check that did not pass: source, expect, load, nodes, dropout, optimizer, program,
    rescaled, segments, left-out, whole, power (sensitivity), exchange (all-reduce), replicas,
    against, or in generation own-cache, prefill, cache or steps.

    docs/reference/parity.md describes each check.
    """
    direction: str | None = None
    """What is wrong: forward, backward or update."""
    detail: str | None = None
    error: float | None = None
    """The relative error of the first tensor that was wrong; None also if it is not finite."""
    absolute_error: float | None = None
    """That tensor's largest difference from the reference."""
    allowed: float | None = None
    """The bound that `error` exceeded."""
    node: dict[str, Any] | None = None
    """The bad node's `op` and `attributes`, and its `inputs` and `outputs` as name, type, shape."""
    reproducer: str | None = None
    """The folder of an ONNX file that holds only the nodes at fault."""
    margins: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each check that passed, the error that came closest to its bound, and that bound."""
    node_shares: dict[str, float] = field(default_factory=dict)
    """For each node checked alone, its worst error as a share of the error allowed."""
    by_size_alone: list[str] = field(default_factory=list)
    """The checks in which low-precision rounding left only tensors' magnitudes to compare."""
    caveat: str | None = None
    """What a pass in generation does not show, if anything."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The nodes that have no float64 reference, by name, each with how it was checked instead."""
    left_out_reasons: dict[str, str] = field(default_factory=dict)
    """For each of those nodes, its operator and why it has no reference."""
    uncompared_outputs: list[str] = field(default_factory=list)
    """With such nodes, the outputs that are random or too sensitive to compare in a whole run."""
    cached: bool = False
    """Whether the verdict came from the cache."""


@dataclass(kw_only=True)
class Phase:
    """The times of one phase: inference, forward, backward, iteration, prefill or decode."""

    median_ms: float
    ci_ms: list[float] | None
    """The median's 95% interval, which takes six rounds or more."""
    baseline: str | None = None
    """The backend that `ratio` refers to: the row's baseline, unless that lacks this phase."""
    ratio: float | None = None
    """This backend's time over the baseline's."""
    ratio_ci: list[float] | None = None
    rank: int | None = None
    """One more than the number of backends that are detectably faster."""
    worst_rank: int | None = None
    """The number of ranked backends, less those that are detectably slower. Older files lack it."""
    tied: bool = False
    samples_per_second: float
    """The total over all replicas, as is `flops_per_second`."""
    batches_per_second: float | None = None
    tokens_per_second: float | None = None
    """In generation, the total over the batch: of the prompt in prefill, and new ones in decode."""
    flops_per_second: float | None = None
    percentiles: dict[str, measures.Percentile | None] | None = None
    """The `latency` command's percentiles. A percentile with too few timed calls is None."""
    derived: bool = False
    """Whether the time is the difference of two others. No current backend needs this."""
    samples_ms: list[list[float]]
    """The time of every call, in one list per round."""


@dataclass(kw_only=True)
class Row:
    """The settings and results of one backend in one mode."""

    model: str
    revision: str | None = None
    """The commit of its repository on the Hugging Face Hub, or of its git revision."""
    graph: str
    """The SHA-256 of the graph's structure and weights at this batch size."""
    parameters: int
    layers: int | None = None
    """The number of layers with weights."""
    flops: dict[str, int] = field(default_factory=dict)
    """The FLOPs of one batch, by phase."""
    backend: str
    variant: str | None = None
    """What follows the `+` in a backend such as `pytorch+compile`."""
    engine_options: dict[str, str] = field(default_factory=dict)
    """The value of each of the backend's options, defaults included. Older files lack it."""
    version: str | None = None
    label: str = ""
    """The backend as the table shows it, numbered if it was given more than once."""
    framework: str | None = None
    """Its key in the environment's `frameworks`."""
    mode: Mode
    device: str
    batch_size: int
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    """In generation, the number of decode steps. The phase `decode` has the time of one."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Each input's shape. Empty for a zoo model at its default input size."""
    input_values: dict[str, list[float]] = field(default_factory=dict)
    """The values of small inputs, given or inferred. A single value fills the whole tensor."""
    recorded_inputs: str | None = None
    """The file that `--inputs` named."""
    precision: Precision
    stored_precision: str | None = None
    """The precision of a file's weights, if they are quantised or not float32."""
    data_format: str | None = None
    """The image layout, nchw or nhwc."""
    data_format_ms: dict[str, float] = field(default_factory=dict)
    """The time of a step in each layout, in the trial that chose between them."""
    threads: int
    """The threads per replica. `batch_size` is per replica too."""
    replicas: int = 1
    variable_update: str | None = None
    """How replicas share gradients: replicated (all-reduce), parameter_server or independent."""
    bucket_mb: float | None = None
    """The bucket size that was requested. `scaling` shows whether the engine has buckets."""
    hosts: list[str] = field(default_factory=list)
    """The nodes of a cluster that it ran on."""
    optimizer: str | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    loss: str | None = None
    classes: int | None = None
    """The number of classes, if it is not the model's default."""
    pretrained: bool = False
    dataset: str | None = None
    seed: int = 0
    transfers: bool = False
    """Whether copies from and to the host are included in the times."""
    latency_bound_ms: float | None = None
    """The p99 latency that it had to meet to be recommended."""
    latency_task: str | None = None
    """The `--shape` and `--input` that it was given. Only rows with the same ones compete."""
    cell: str | None = None
    """Identifies the cell, one model with one set of options, whose rows are compared."""
    baseline: str | None = None
    """The label of the cell's first ranked backend, which ratios are relative to."""
    named: bool = True
    """Whether the user named this backend, rather than selecting it by `all` or `installed`."""
    status: Status = Status.OK
    reason: str | None = None
    """Why the status is not ok."""
    parity: Parity = field(default_factory=Parity)
    startup_seconds: dict[str, float] = field(default_factory=dict)
    """The time of `import`, `conversion` and `first_call`, and of any `compilation` within that."""
    started_alone: bool = True
    """Whether nothing else ran during `startup_seconds`. Only then are they a cold start."""
    missing_phases: dict[str, str] = field(default_factory=dict)
    """Why a phase or a measurement, such as the profile, is missing, by its name."""
    phases: dict[str, Phase] | None = None
    """The times of each phase. None if the command times nothing."""
    undecided: bool = False
    """Whether the time ran out before it reached `--resolution`, or had the p99 for a bound."""
    yardstick_ms: list[float] = field(default_factory=list)
    """For each round, the time of the drift probe: fixed work that uses no framework."""
    throttled_periods: int = 0
    """How often a CPU quota paused the run during its rounds."""
    throttled_by: list[str] = field(default_factory=list)
    """Why the GPU lowered its clocks during the rounds."""
    cpu_operators: list[str] = field(default_factory=list)
    """The operators that the framework ran on the CPU, though the device is a GPU."""
    matmul_flops_per_second: float | None = None
    """The device's peak rate, as measured on one large matrix product."""
    generation: measures.Generation | None = None
    scaling: measures.Scaling | None = None
    memory: measures.Memory | None = None
    max_batch: measures.BatchSearch | None = None
    energy: measures.Energy | None = None
    scenario: measures.Scenario | None = None
    profile: measures.Profile | None = None
    test_accuracy: float | None = None
    """Top-1, from 0 to 1, once `train` or `evaluate` has finished."""
    test: measures.Score | None = None
    training: measures.Training | None = None

    @property
    def is_ranked(self) -> bool:
        """Whether its times may be compared: it succeeded, and nothing fell back to the CPU."""
        return self.status == Status.OK and not self.cpu_operators

    @property
    def problem(self) -> str | None:
        """Why the row does not count as a success, or None if it does."""
        if self.status != Status.OK:
            return f"{self.status}: {self.reason}"
        # A row with no timed phases, as from `verify`, succeeds only by passing the gate.
        if self.phases is None and self.parity.verdict != Verdict.PASS:
            return f"unverified: {self.parity.detail}"
        return None


@dataclass(kw_only=True, repr=False)
class RunHeader:
    """What a results file holds of a run beside its rows, in the order of the file's keys."""

    environment: dict[str, Any]
    interrupted: bool = False
    is_sweep: bool = False
    """Whether the run has several models or sets of settings. Out of memory is then no failure."""
    runs: int = 1
    """How many commands have added cells to the results, by `--resume`."""
    cells: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each row's `cell`, the options and the hashes of the files that it was run with."""
    finished_cells: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """For each cell of a sweep that has no rows, the reason."""
    recommendation: measures.Recommendation | None = None
    """What `latency --latency-bound` recommends. None if no configuration meets the bound."""
    comparison: Comparison | None = None
    """What `compare` found. The files of other commands lack it."""
    bisect: Bisection | None = None
    """What `bisect` found. The files of other commands lack it."""


@dataclass(kw_only=True, repr=False)
class RunResults(RunHeader):
    """The rows of one run, and the machine that they come from. Its truth value is `ok`."""

    rows: list[Row] = field(default_factory=list)
    host_names: list[str] = field(default_factory=list)
    """A cluster's nodes. They are never written to a file."""

    @property
    def ok(self) -> bool:
        """Whether the command would exit with 0."""
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        """The command's exit code: 0, 1 for a failure, or 3 if the time ran out first."""
        if self.comparison:
            return self.comparison.exit_code
        if self.bisect:
            return self.bisect.exit_code
        counted = self.counted_rows()
        is_complete = bool(counted) and not self.interrupted and not self.errors
        if not is_complete or any(row.problem for row in counted):
            return 1
        return 3 if any(row.undecided for row in counted) else 0

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        """Summarise in one line, which is as much as pytest shows."""
        if self.comparison:
            return f"<Results: a comparison with exit code {self.exit_code}>"
        if self.bisect:
            return f"<Results: a bisection with exit code {self.exit_code}>"
        for row in self.counted_rows() or self.rows:
            if row.problem:
                return f"<Results: {row.label} ({row.mode}) {row.problem}>"
        if self.errors:
            return f"<Results: {self.errors[0]}>"
        state = {0: "ok", 1: "not finished", 3: "undecided"}[self.exit_code]
        return f"<Results: {len(self.rows)} rows, {state}>"

    def warn(self, warning: str) -> None:
        """Add a warning, unless it is already there."""
        if warning not in self.warnings:
            self.warnings.append(warning)

    def counted_rows(self) -> list[Row]:
        """The rows that decide `ok`.

        Left out are unsupported backends that the user did not name, and a sweep's out-of-memory
        rows.
        """
        return [
            row
            for row in self.rows
            if (row.named or row.status != Status.UNSUPPORTED)
            and not (self.is_sweep and row.status == Status.OUT_OF_MEMORY)
        ]
