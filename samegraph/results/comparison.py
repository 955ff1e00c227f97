"""What `compare` found. docs/reference/compare.md describes each field as it is stored."""

from dataclasses import dataclass, field
from typing import Literal

from samegraph.enums import SpeedVerdict


@dataclass(kw_only=True)
class SpeedChange:
    """How the time of one phase on one backend changed."""

    backend: str
    phase: str
    settings: str = ""
    """The model and settings that set it apart, if result files have several of them."""
    old_ms: float
    new_ms: float
    ratio: float
    """The new time over the old."""
    ratio_ci: list[float] | None
    """The ratio's 95% interval, or None with too few rounds."""
    verdict: SpeedVerdict
    detectable_slowdown: float | None
    """The smallest slowdown, as a fraction, that an interval this wide would call `slower`."""


@dataclass(kw_only=True)
class OutputChange:
    """How one output differs between two models, on the same inputs."""

    cosine: float | None
    """The cosine similarity of the two tensors. None if only one of them is all zeros."""
    relative_error: float | None
    """The L2 norm of the difference over that of the old output. None if only that is all zeros."""
    top1_agreement: float | None = None
    """For logits, the fraction of predictions whose top class is the same."""
    kl: float | None = None
    """For logits, the mean KL divergence of a prediction, KL(old || new), in nats."""
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """The 95% interval of each figure above, by its name, if there are enough samples."""


@dataclass(kw_only=True)
class LayerError:
    """The error that one layer of a quantised or half-precision model adds."""

    node: str
    """The layer's main node, by its name in the old model."""
    output: str
    error: float
    """The relative error of its output, against the old layer's on the same inputs."""
    sqnr_db: float
    """That error as a signal-to-quantisation-noise ratio. Lower is worse."""
    cumulative_sqnr_db: float | None
    """The ratio against the old model's own tensor, which includes the earlier layers' errors."""


@dataclass(kw_only=True)
class BudgetCheck:
    """Whether one figure of one output keeps to `--error-budget`."""

    output: str
    figure: str
    """The name of a field of `OutputChange`."""
    limit: float
    verdict: Literal["within", "exceeded", "undecided"]


@dataclass(kw_only=True)
class SizeChange:
    """A count in the old model and in the new one."""

    old: int
    new: int


@dataclass(kw_only=True)
class Comparison:
    """The differences between two models, or between two result files."""

    kind: Literal["models", "files"]
    old: str
    new: str
    threshold: float
    """The largest slowdown that is accepted, as a fraction."""
    speed: list[SpeedChange] = field(default_factory=list)
    flops: SizeChange | None = None
    """The FLOPs of one inference or training step."""
    parameters: SizeChange | None = None
    file_bytes: SizeChange | None = None
    """The sizes of the files. A PyTorch module counts as its float32 parameters."""
    memory_bytes: dict[str, SizeChange] = field(default_factory=dict)
    """The peak memory while the model runs, by backend."""
    outputs: dict[str, OutputChange] = field(default_factory=dict)
    """By the output's name in the new model."""
    unmatched_outputs: list[str] = field(default_factory=list)
    """The old model's outputs that the new one lacks, or gives another shape."""
    samples: int | None = None
    """The number of samples that the outputs were compared on."""
    sample_source: str | None = None
    """The file or data set that they came from. None if they were random."""
    worst_layers: list[LayerError] = field(default_factory=list)
    """For a new model of a lower precision, the layers that add an error, the worst first."""
    budget: list[BudgetCheck] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """What failed, other than by being slower."""
    notes: list[str] = field(default_factory=list)
    other_candidates: list["Comparison"] = field(default_factory=list)
    """If there are several new models, the comparisons of the old one with each after the first."""

    @property
    def candidates(self) -> list["Comparison"]:
        """This comparison, and those of any further new models."""
        return [self, *self.other_candidates]

    def budget_with(self, verdict: str) -> list[BudgetCheck]:
        """The entries of `budget` that have this verdict."""
        return [check for check in self.budget if check.verdict == verdict]

    def with_verdict(self, verdict: SpeedVerdict) -> list[SpeedChange]:
        """The entries of `speed` that have this verdict."""
        return [change for change in self.speed if change.verdict == verdict]

    @property
    def unresolved(self) -> list[SpeedChange]:
        """The undecided times that keep the comparison from passing.

        Separate runs seldom rule a slowdown out, so an undecided time from result files counts
        only if its estimate is past the threshold, or it has no interval.
        """
        undecided = self.with_verdict(SpeedVerdict.UNDECIDED)
        if self.kind == "models":
            return undecided
        return [x for x in undecided if x.ratio > 1 + self.threshold or x.ratio_ci is None]

    @property
    def exit_code(self) -> int:
        """1 if any new model is slower, fails or is over budget; else 3 if undecided; else 0."""
        every = self.candidates
        if any(x.failures or x.budget_with("exceeded") for x in every):
            return 1
        if any(x.with_verdict(SpeedVerdict.SLOWER) for x in every):
            return 1
        return 3 if any(x.unresolved or x.budget_with("undecided") for x in every) else 0
