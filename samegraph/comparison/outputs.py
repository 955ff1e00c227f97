"""Measures how far two models' outputs agree, with intervals over the samples."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samegraph.comparison.inputs import paired_names
from samegraph.graph.model import Array, Arrays
from samegraph.graph.shapes import format_shape
from samegraph.results.comparison import OutputChange
from samegraph.stats.agreement import log_softmax
from samegraph.stats.intervals import wilson_interval
from samegraph.stats.samples import jackknife_interval

_NAME_OF_LOGITS = re.compile(r"logit|prob|softmax", re.I)
_NAME_OF_FEATURES = re.compile(r"embed|hidden|feat|pool|state|box", re.I)
_SMALLEST_PROBABILITY = 1e-30

_Sums = dict[str, Array]
"""Sums over the elements of an output, by name: one for each sample, or their totals."""


@dataclass(frozen=True)
class OutputPair:
    """Both models' outputs on one batch."""

    old: Arrays
    new: Arrays
    size: int
    """The batch size."""
    count: int
    """How many of the samples are real. The rest only fill the batch."""
    mask: Array | None = None
    """The `attention_mask`, if the models have one. Outputs at padding are not compared."""


def compare_outputs(batches: list[OutputPair]) -> tuple[dict[str, OutputChange], list[str]]:
    """Return each output's change by its new name, and notes on those that do not match."""
    old, new = batches[0].old, batches[0].new
    pairs = paired_names(old, new)
    changes, notes = {}, []
    for before, after in pairs.items():
        if before != after:
            notes.append(f"The old model's output {before} is paired with the new one's {after}.")
        shapes = ((x.old[before].shape, x.new[after].shape) for x in batches)
        if differing := next((pair for pair in shapes if pair[0] != pair[1]), None):
            text = " to ".join(map(format_shape, differing))
            notes.append(f"The output {after} is not compared: its shape went from {text}.")
            continue
        is_logits = all(_is_logits(f"{before} {after}", x) for x in (old[before], new[after]))
        samples = [pair for batch in batches for pair in _samples(batch, before, after)]
        rows = [_sums_of(*pair, is_logits) for pair in samples]
        sums = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        if all(np.isfinite(values).all() for values in sums.values()):
            changes[after] = _output_change(sums)
        else:
            changes[after] = OutputChange(cosine=None, relative_error=None)
            notes.append(f"The output {after} is not finite on some samples.")
    if removed := [name for name in old if name not in pairs]:
        notes.append(f"Outputs that only the old model has: {', '.join(removed)}.")
    if added := [name for name in new if name not in pairs.values()]:
        notes.append(f"Outputs that only the new model has: {', '.join(added)}.")
    return changes, notes


def _samples(batch: OutputPair, before: str, after: str) -> list[tuple[Array, Array]]:
    """Split one output of both models by sample. One without a batch axis counts as one sample."""
    old, new, mask = batch.old[before], batch.new[after], batch.mask
    if old.shape[:1] != (batch.size,):
        return [(old, new)]
    if mask is not None and old.ndim > 2 and old.shape[:2] == mask.shape:
        return [(old[n][mask[n] != 0], new[n][mask[n] != 0]) for n in range(batch.count)]
    return [(old[n], new[n]) for n in range(batch.count)]


def _sums_of(old: Array, new: Array, is_logits: bool) -> dict[str, float]:
    """The sums, in float64, that one sample adds to an output's figures."""
    old, new = np.asarray(old, np.float64), np.asarray(new, np.float64)
    with np.errstate(all="ignore"):
        sums = {"old": np.vdot(old, old), "new": np.vdot(new, new), "product": np.vdot(old, new)}
        sums["difference"] = np.vdot(new - old, new - old)
        if is_logits:
            sums["predictions"] = old.size // old.shape[-1]
            sums["agreeing"] = np.sum(old.argmax(-1) == new.argmax(-1))
            before, after = _log_probabilities(old), _log_probabilities(new)
            sums["kl"] = np.sum(np.exp(before) * (before - after))
    return {name: float(value) for name, value in sums.items()}


def _cosine_distance(sums: _Sums) -> Array:
    return np.asarray((1 - sums["product"] / np.sqrt(sums["old"] * sums["new"])).clip(0, 2))


def _relative_error(sums: _Sums) -> Array:
    return np.asarray(np.sqrt(sums["difference"] / sums["old"]))


def _divergence(sums: _Sums) -> Array:
    return np.asarray(np.maximum(sums["kl"] / sums["predictions"], 0))


def _output_change(sums: _Sums) -> OutputChange:
    """An output's figures, from each sample's sums."""
    totals = {name: np.asarray(values.sum()) for name, values in sums.items()}
    count = len(sums["old"])
    intervals = {}

    def figure(name: str, function: Callable[[_Sums], Array]) -> float | None:
        if not totals["difference"]:
            return 0.0
        with np.errstate(all="ignore"):
            value = float(function(totals))
            left_out = function({key: totals[key] - values for key, values in sums.items()})
        if interval := jackknife_interval(value, left_out):
            intervals[name] = interval
        return value if math.isfinite(value) else None

    distance = figure("cosine", _cosine_distance)
    change = OutputChange(
        cosine=None if distance is None else 1 - distance,
        relative_error=figure("relative_error", _relative_error),
        intervals=intervals,
    )
    if "cosine" in intervals:
        intervals["cosine"] = [max(1 - end, -1) for end in reversed(intervals["cosine"])]
    if totals.get("predictions"):
        change.kl = figure("kl", _divergence)
        change.top1_agreement = float(totals["agreeing"] / totals["predictions"])
        if totals["difference"]:
            intervals["top1_agreement"] = wilson_interval(change.top1_agreement, count)
    return change


def _is_logits(name: str, output: Array) -> bool:
    """Whether an output's last axis is taken to hold class scores, by its name and shape."""
    if output.dtype.kind != "f" or not output.size or output.ndim == 0 or output.shape[-1] < 2:
        return False
    if _NAME_OF_LOGITS.search(name):
        return True
    return output.ndim == 2 and not _NAME_OF_FEATURES.search(name)


def _log_probabilities(scores: Array) -> Array:
    """The log-softmax along the last axis, or the plain log if the scores are probabilities."""
    if scores.min(initial=0) >= 0 and np.allclose(scores.sum(-1), 1, atol=1e-3):
        scores = np.log(np.maximum(scores, _SMALLEST_PROBABILITY))
    return log_softmax(scores)
