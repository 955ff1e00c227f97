"""Sorts rows into cells, and names each cell by the settings that set it apart.

A cell is one model with one set of options, run on several backends.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from samegraph.config.settings import LABELS, TRAINING_ONLY
from samegraph.enums import Mode
from samegraph.results.records import Phase, Row

_Key = TypeVar("_Key", bound=Hashable)
# The phases that are one whole step, of inference and of training.
STEP_PHASES = ("inference", "iteration")
_TRAINING_SETTINGS = (*TRAINING_ONLY, "update")


@dataclass(frozen=True)
class Group:
    """Rows that were measured together, and so may be compared."""

    label: str
    """The settings that set it apart from the model's other cells. Empty if there are none."""
    mode: Mode
    rows: list[Row]

    def heading(self, what: str) -> str:
        """A heading made of `what` and the group's label."""
        return ", ".join(filter(None, (what, self.label)))


def grouped(rows: Iterable[Row], key: Callable[[Row], _Key]) -> dict[_Key, list[Row]]:
    """Group rows by a key, in the order of first appearance."""
    groups: dict[_Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def settings(row: Row) -> dict[str, str]:
    """The row's settings in words. Shapes have N for the batch size, so as not to vary with it."""
    labels = {name: _label(text, getattr(row, name)) for name, text in LABELS.items()}
    return {
        "batch_size": labels["batch_size"],
        "replicas": _replicas(row),
        "update": _update(row),
        "shapes": format_shapes(row, "N"),
        "values": format_values(row),
        "inputs": _label("inputs {}", row.recorded_inputs),
        "classes": _label("{:,} classes", row.classes),
        "dataset": _label("on {}", row.dataset),
        **labels,
        "precision": row.stored_precision or row.precision,
    }


def _label(text: str, value: object) -> str:
    """A setting in words, or empty if it is off. An integer, such as seed 0, is never off."""
    return text.format(value) if value or type(value) is int else ""


def timed_rows(group: Group, name: str, is_ranked: bool = True) -> list[tuple[Row, Phase]]:
    """The ranked rows that have this phase, the fastest first.

    With `is_ranked` false, the unranked rows instead, in their given order.

    A row is ranked if its status is ok, and none of its operators fell back from a GPU to the CPU.
    """
    pairs = [
        (row, row.phases[name])
        for row in group.rows
        if row.phases and name in row.phases and row.is_ranked == is_ranked
    ]
    return sorted(pairs, key=lambda pair: pair[1].median_ms) if is_ranked else pairs


def format_values(row: Row) -> str:
    """The row's small input values, as `name=1,2`."""
    values = {name: ",".join(f"{x:g}" for x in each) for name, each in row.input_values.items()}
    return " ".join(f"{name}={text}" for name, text in values.items())


def _replicas(row: Row) -> str:
    hosts = f" on {len(row.hosts)} hosts" if len(row.hosts) > 1 else ""
    return f"{row.replicas} replicas{hosts}" if row.replicas > 1 else ""


def _update(row: Row) -> str:
    """How replicas update their weights. Empty for the default, all-reduce."""
    words = {"parameter_server": "parameter server", "independent": "independent"}
    device = row.scaling and row.scaling.parameter_device
    where = f" on the {device.upper()}" if device and row.device != "cpu" else ""
    bucket = f"buckets of {row.bucket_mb:g} MiB" if row.bucket_mb else ""
    return ", ".join(filter(None, (words.get(row.variable_update or "", "") + where, bucket)))


def format_shapes(row: Row, batch: str) -> str:
    """The row's input shapes, with `batch` in place of the batch size."""

    def format_shape(shape: list[int]) -> str:
        if shape[:1] == [row.batch_size]:
            return "x".join([batch, *map(str, shape[1:])])
        return "x".join(map(str, shape)) or "scalar"

    return ", ".join(f"{name} {format_shape(shape)}" for name, shape in row.shapes.items())


def varying(rows: list[Row]) -> list[str]:
    """The names of the settings that differ among a model's rows.

    A training setting, such as the optimiser, is compared only within a mode, since inference rows
    lack it.
    """
    modes = [[settings(row) for row in same] for same in grouped(rows, lambda x: x.mode).values()]
    every = [each for mode in modes for each in mode]

    def differs(name: str) -> bool:
        compared = modes if name in _TRAINING_SETTINGS else [every]
        return any(len({each[name] for each in among}) > 1 for among in compared)

    return [name for name in every[0] if differs(name)]


def describe_settings(row: Row, names: Iterable[str]) -> str:
    """These settings of the row in words, separated by commas."""
    words = settings(row)
    return ", ".join(words[name] for name in names if words[name])


def groups_of(rows: list[Row]) -> list[Group]:
    """Split one model's rows into cells. Cells with the same mode and settings are numbered."""
    names = varying(rows)
    seen = Counter[tuple[str, str]]()
    groups = []
    cells = grouped(rows, lambda row: (row.cell, row.mode, describe_settings(row, names)))
    for (_, mode, label), same in cells.items():
        seen[mode, label] += 1
        number = f"#{seen[mode, label]}" if seen[mode, label] > 1 else ""
        groups.append(Group(f"{label} {number}".strip(), mode, same))
    return groups
