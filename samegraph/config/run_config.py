"""What is to be run, once the options have been checked and their defaults resolved."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from samegraph.backends.catalogue import Backend
from samegraph.backends.contracts import Target
from samegraph.config.model_spec import ModelSpec
from samegraph.config.replication import Replication
from samegraph.config.training import Course
from samegraph.system.devices import Device
from samegraph.training.feeding import DataSource

if TYPE_CHECKING:
    from samegraph.study.cluster.connection import Cluster

MODES = ("infer", "train")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class BackendSpec:
    """A backend as the user asked for it."""

    name: str
    label: str
    definition: Backend
    named: bool


@dataclass(frozen=True)
class Latency:
    samples: int | None
    transfers: bool
    scenario: str | None
    bound_ms: float | None


@dataclass(frozen=True)
class Timing:
    rounds: int | None
    repeats: int
    seconds: float
    """Of a power reading or a scenario's trial."""
    latency: Latency | None = None
    memory: bool = False
    max_batch: bool = False
    memory_limit: int | None = None
    energy: bool = False
    profile: bool = False


@dataclass(frozen=True)
class RunConfig:
    """One model at one size. With each of its modes, it makes a cell."""

    model: ModelSpec
    payload: bytes | None
    """The module that the Python API was given."""
    batch_size: int | None
    shapes: Shapes
    inputs: Path | None
    expect: Path | None
    against: Path | None
    modes: tuple[str, ...]
    backends: list[BackendSpec]
    device: Device
    target: Target
    gate: str
    """afresh, cached or off."""
    timing: Timing | None
    pythons: dict[str, str]
    may_install: bool
    timeout: float
    reproducers: Path | None
    input_values: dict[str, list[float]] = field(default_factory=dict)
    """From `--input`."""
    keeps_classes: bool = False
    """Whether they were given, so that a data set must not change them."""
    data: DataSource | None = None
    course: Course | None = None
    least_calls: int | None = None
    warm_up_calls: int | None = None
    replication: Replication | None = None
    gpus: tuple[Device, ...] = ()
    """The GPUs of the replicas on each host. The first is `device`."""
    host_names: tuple[str, ...] = ()
    """On a cluster, once it has been given its nodes."""

    @property
    def replicas(self) -> int:
        return self.replication.count if self.replication else 1

    @property
    def devices(self) -> list[Device]:
        """All that it uses on this host."""
        return list(self.gpus) or [self.device]

    def backends_for(self, mode: str) -> list[BackendSpec]:
        """One that lacks the mode gets a row only if it was named for that mode alone."""
        is_only = len(self.modes) == 1
        return [x for x in self.backends if mode in x.definition.runners or (x.named and is_only)]

    def __str__(self) -> str:
        batch = [f"batch {self.batch_size}"] if self.batch_size else []
        shapes = [f"{k}={'x'.join(map(str, x))}".lstrip("=") for k, x in self.shapes.items()]
        how = [self.target.precision, f"threads {self.target.threads}"]
        how += [f"{self.replicas} replicas"] * (self.replicas > 1)
        return ", ".join([self.model.name, *batch, *shapes, *how])


@dataclass(frozen=True)
class Study:
    configs: list[RunConfig]
    outputs: dict[str, Path] = field(default_factory=dict)
    """By the option that names them."""
    resume: bool = False
    cluster: "Cluster | None" = None
    warnings: list[str] = field(default_factory=list)
