"""The settings of one cell, and where each of them is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Any

from samegraph.config.optimizers import Optimizer
from samegraph.config.option_groups import flag_of
from samegraph.enums import Mode, Precision


class Use(Flag):
    """Where a setting is recorded. The three keys decide whether two runs are the same."""

    RESUME_KEY = auto()
    """It must be unchanged for `--resume` to keep a finished cell."""
    VERDICT_KEY = auto()
    """It must be unchanged for a cached parity verdict to be reused."""
    CHECKPOINT_KEY = auto()
    """It must be unchanged for training to resume from a checkpoint."""
    CSV = auto()
    """It has a column in CSV files."""
    ALL = RESUME_KEY | VERDICT_KEY | CHECKPOINT_KEY | CSV


def _setting(default: Any, uses: Use, label: str = "", only_in: Mode | None = None) -> Any:
    """Declare a setting. `label` formats its value in headings; reports match rows by labels."""
    metadata = {"uses": uses, "label": label, "only_in": only_in}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Target:
    """Where and how a program runs: the settings that converters and runners see."""

    device: str = "cpu"
    """One of cpu, cuda or mps, with no number, since a worker sees its own GPU as the first."""
    threads: int = 1
    precision: Precision = Precision.FP32
    seed: int = 0
    optimizer: Optimizer = field(default_factory=Optimizer)
    data_format: str = "auto"
    """The image layout. `auto` has become nchw or nhwc by the time a converter sees it."""
    engine_options: dict[str, str] = field(default_factory=dict, hash=False)
    """The value of each option that the backend declares, by name."""


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The value of each setting in one cell.

    A setting takes its value from the option of the same name, and passes it on to the fields of
    that name in `Target` and in the result's `Row`.
    """

    device: str = _setting("cpu", Use.ALL)
    batch_size: int | None = _setting(None, Use.RESUME_KEY | Use.CSV, "batch {}")
    prompt_tokens: int | None = _setting(None, Use.ALL, "{:,} prompt tokens", only_in=Mode.GENERATE)
    new_tokens: int | None = _setting(None, Use.ALL, "{:,} new tokens", only_in=Mode.GENERATE)
    pretrained: bool = _setting(False, Use.RESUME_KEY | Use.CHECKPOINT_KEY | Use.CSV, "pretrained")
    precision: Precision = _setting(Precision.FP32, Use.ALL, "{}")
    data_format: str = _setting("auto", Use.ALL)
    threads: int = _setting(1, Use.ALL, "threads {}")
    transfers: bool = _setting(False, Use.CSV, "with host transfers")
    optimizer: str = _setting("sgd", Use.ALL, "optimiser {}", only_in=Mode.TRAIN)
    weight_decay: float = _setting(0.0, Use.ALL, "weight decay {:g}", only_in=Mode.TRAIN)
    clip_norm: float = _setting(0.0, Use.ALL, "gradients clipped to {:g}", only_in=Mode.TRAIN)
    seed: int = _setting(0, Use.ALL, "seed {}")
    replicas: int = _setting(1, Use.RESUME_KEY | Use.CSV)
    no_verify: bool = _setting(False, Use.RESUME_KEY)
    num_batches: int | None = _setting(None, Use.RESUME_KEY)
    num_warmup_batches: int | None = _setting(None, Use.RESUME_KEY)
    augment: bool = _setting(False, Use.RESUME_KEY | Use.CHECKPOINT_KEY)
    loader_processes: int | None = _setting(None, Use.RESUME_KEY)

    @property
    def target(self) -> Target:
        """The settings that a worker gets."""
        values = values_for(Target, vars(self))
        values["device"] = self.device.partition(":")[0]
        if self.precision == Precision.INT8:
            values["precision"] = Precision.FP32
        values["optimizer"] = Optimizer(self.optimizer, self.weight_decay, self.clip_norm)
        return Target(**values)

    def in_mode(self, mode: Mode) -> dict[str, Any]:
        """The values by name, without those that only another mode has."""
        own = (x.name for x in fields(self) if x.metadata["only_in"] in (None, mode))
        return {name: getattr(self, name) for name in own}

    def key(self, use: Use, mode: Mode) -> dict[str, Any]:
        """The values that enter one of the keys, by flag."""
        names = settings_in(use)
        return {flag_of(name): x for name, x in self.in_mode(mode).items() if name in names}


TRAINING_ONLY = [
    each.name for each in fields(RunSettings) if each.metadata["only_in"] == Mode.TRAIN
]
LABELS = {x.name: x.metadata["label"] for x in fields(RunSettings) if x.metadata["label"]}


def settings_in(use: Use) -> list[str]:
    """The names of the settings that have this use."""
    return [each.name for each in fields(RunSettings) if use in each.metadata["uses"]]


def values_for(record: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that are not None and that this dataclass has a field for."""
    names = [each.name for each in fields(record)]
    return {name: value for name, value in values.items() if name in names and value is not None}
