"""What is to be run, once the options have been checked and their defaults resolved."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from samegraph.cache import file_digest, fingerprint
from samegraph.contracts import Target
from samegraph.devices import Device
from samegraph.origins import Origin
from samegraph.replication import Replication
from samegraph.training.course import Course
from samegraph.training.feeding import DataSource
from samegraph.workers.backends import Backend

if TYPE_CHECKING:
    from samegraph.cluster.connection import Cluster

MODES = ("infer", "train")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Choice:
    """A backend as the user asked for it."""

    name: str
    label: str
    backend: Backend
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
class Plan:
    """One model at one size. With each of its modes, it makes a cell."""

    origin: Origin
    payload: bytes | None
    """The module that the Python API was given."""
    batch_size: int | None
    shapes: Shapes
    inputs: Path | None
    expect: Path | None
    against: Path | None
    modes: tuple[str, ...]
    choices: list[Choice]
    device: Device
    target: Target
    gate: str
    """afresh, cached or off."""
    timing: Timing | None
    pythons: dict[str, str]
    may_install: bool
    timeout: float
    reproducers: Path | None
    keeps_classes: bool = False
    """Whether they were given, so that a data set must not change them."""
    data: DataSource | None = None
    course: Course | None = None
    least_calls: int | None = None
    warm_up_calls: int | None = None
    replication: Replication | None = None
    cards: tuple[Device, ...] = ()
    """The GPUs of the replicas on each host. The first is `device`."""
    host_names: tuple[str, ...] = ()
    """On a cluster, once it has been given its nodes."""

    @property
    def replicas(self) -> int:
        return self.replication.count if self.replication else 1

    @property
    def files(self) -> list[Path]:
        """The user's own, which the run reads."""
        own = Path(self.origin.location) if self.origin.kind in ("onnx", "python") else None
        start, data = self.course and self.course.checkpoint, self.data and self.data.path
        return [path for path in (own, self.inputs, self.expect, self.against, start, data) if path]

    def choices_for(self, mode: str) -> list[Choice]:
        """One that lacks the mode gets a row only if it was named for that mode alone."""
        is_only = len(self.modes) == 1
        return [x for x in self.choices if mode in x.backend.engines or (x.named and is_only)]

    def cell(self, mode: str, is_stored: bool = True) -> str:
        """Changes with whatever would make the cell another measurement.

        Files are read only for a key that `is_stored`: within one run, their paths tell as much.
        """
        named = [choice.label for choice in self.choices if choice.named]
        backends = named, len(named) < len(self.choices), self.pythons
        contents = [*map(_contents if is_stored else str, self.files)]
        if is_stored and self.origin.kind == "onnx":
            contents += _external_data(Path(self.origin.location), contents[0])
        sizes = self.batch_size, self.shapes
        target, timing = asdict(self.target), self.timing and asdict(self.timing)
        # Stored keys must stay valid, so a setting that is seldom used counts only when it is.
        seldom = [target["optimizer"].pop("clip_norm"), self.origin.changes, self.least_calls]
        seldom += [self.warm_up_calls, *(x and repr(x) for x in (self.data, self.course))]
        how = str(self.device), target, self.gate == "off", *(seldom if any(seldom) else ())
        if self.replication:
            how = *how, asdict(self.replication), [*map(str, self.cards)]
        return fingerprint(self.origin.name, contents, sizes, mode, backends, how, timing)

    def __str__(self) -> str:
        batch = [f"batch {self.batch_size}"] if self.batch_size else []
        shapes = [f"{k}={'x'.join(map(str, x))}".lstrip("=") for k, x in self.shapes.items()]
        how = [self.target.precision, f"threads {self.target.threads}"]
        how += [f"{self.replicas} replicas"] * (self.replicas > 1)
        return ", ".join([self.origin.name, *batch, *shapes, *how])


def _contents(path: Path) -> str:
    with suppress(OSError):  # whoever reads the file will say what is wrong with it
        if path.is_file():
            return _digest(path, path.stat().st_mtime_ns)
    return str(path)


@cache
def _digest(path: Path, modified: int) -> str:
    return file_digest(path)


def _external_data(path: Path, digest: str) -> list[str]:
    """By size and time, since such weights can be many gigabytes."""
    with suppress(OSError, ValueError):
        states = [(path.parent / name).stat() for name in _external_names(path, digest)]
        return [f"{state.st_size} {state.st_mtime_ns}" for state in states]
    return []


@cache
def _external_names(path: Path, digest: str) -> list[str]:
    from samegraph.reading.file import external_locations  # slow to import

    return sorted(external_locations(path)) if path.is_file() else []


@dataclass(frozen=True)
class Study:
    plans: list[Plan]
    outputs: dict[str, Path] = field(default_factory=dict)
    """By the option that names them."""
    resume: bool = False
    cluster: "Cluster | None" = None

    def cells(self) -> dict[str, tuple[Plan, str]]:
        """By their keys, so that one which is asked for twice runs once."""
        cells: dict[str, tuple[Plan, str]] = {}
        for plan in self.plans:
            for mode in plan.modes:
                cells.setdefault(plan.cell(mode, "json" in self.outputs), (plan, mode))
        return cells
