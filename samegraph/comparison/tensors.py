"""Gives two models the same inputs, and compares their outputs."""

import re
from collections.abc import Iterable

import numpy as np

from samegraph.graph.model import Array, Arrays, Graph
from samegraph.graph.shapes import format_shape
from samegraph.results.comparison import OutputChange

_NAME_OF_LOGITS = re.compile(r"logit|prob|softmax", re.I)
_NAME_OF_FEATURES = re.compile(r"embed|hidden|feat|pool|state|box", re.I)
_SMALLEST_PROBABILITY = 1e-30


def paired_names(old: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Map the old model's names to the new model's.

    Equal names are paired. The rest are paired in order, if both models have equally many.
    """
    old, new = list(old), list(new)
    pairs = {name: name for name in old if name in new}
    rest = [[name for name in names if name not in pairs] for names in (old, new)]
    if len(rest[0]) == len(rest[1]):
        pairs.update(zip(*rest, strict=True))
    return pairs


def input_mismatch(old: Graph, new: Graph) -> str | None:
    """Say how two models' inputs differ, if they cannot be given the same values."""
    pairs = paired_names(old.model_inputs, new.model_inputs)
    kinds = [(old.types[before], new.types[after]) for before, after in pairs.items()]
    are_alike = all(a.shape == b.shape and a.is_float == b.is_float for a, b in kinds)
    if are_alike and len(old.model_inputs) == len(pairs) == len(new.model_inputs):
        return None
    return f"the old model takes {_described(old)}, and the new one {_described(new)}"


def _described(graph: Graph) -> str:
    kinds = {name: graph.types[name] for name in graph.model_inputs}
    return ", ".join(f"{name} ({x.dtype} {format_shape(x.shape)})" for name, x in kinds.items())


def shared_inputs(batch: Arrays, old: Graph, new: Graph) -> tuple[Arrays, Arrays]:
    """Turn the old model's batch into equal batches for both, each under its own names and types.

    The models must have no `input_mismatch`.
    """
    for_old, for_new = {}, {}
    for before, after in paired_names(old.model_inputs, new.model_inputs).items():
        values = batch[before]
        # Keep indices, such as token ids, within a table that has shrunk.
        if (count := new.ranges.get(after)) and values.max(initial=0) >= count:
            values = np.asarray(values % count)
        for_old[before] = values
        for_new[after] = values.astype(new.types[after].dtype)
    return for_old, for_new


def compare_outputs(old: Arrays, new: Arrays) -> tuple[dict[str, OutputChange], list[str]]:
    """Return each output's change by its new name, and notes on those that do not match."""
    pairs = paired_names(old, new)
    changes, notes = {}, []
    for before, after in pairs.items():
        if before != after:
            notes.append(f"The old model's output {before} is paired with the new one's {after}.")
        if old[before].shape != new[after].shape:
            shapes = " to ".join(format_shape(x.shape) for x in (old[before], new[after]))
            notes.append(f"The output {after} is not compared: its shape went from {shapes}.")
        else:
            changes[after] = _output_change(f"{before} {after}", old[before], new[after])
    if removed := [name for name in old if name not in pairs]:
        notes.append(f"Outputs that only the old model has: {', '.join(removed)}.")
    if added := [name for name in new if name not in pairs.values()]:
        notes.append(f"Outputs that only the new model has: {', '.join(added)}.")
    return changes, notes


def _output_change(name: str, old: Array, new: Array) -> OutputChange:
    """Measure the difference between two finite tensors of one shape, in float64."""
    is_logits = _is_logits(name, old) and _is_logits(name, new)
    old, new = old.astype(np.float64), new.astype(np.float64)
    old_norm, new_norm, distance = (float(np.linalg.norm(x.ravel())) for x in (old, new, new - old))
    change = OutputChange(cosine=1.0, relative_error=0.0)
    if distance:
        change.relative_error = distance / old_norm if old_norm else None
        change.cosine = None
        if old_norm and new_norm:
            change.cosine = float(np.clip(np.vdot(old, new) / (old_norm * new_norm), -1, 1))
    if is_logits:
        change.top1_agreement = float(np.mean(old.argmax(-1) == new.argmax(-1)))
        before, after = _log_probabilities(old), _log_probabilities(new)
        change.kl = max(0.0, float(np.mean(np.sum(np.exp(before) * (before - after), axis=-1))))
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
    if scores.min() >= 0 and np.allclose(scores.sum(-1), 1, atol=1e-3):
        scores = np.log(np.maximum(scores, _SMALLEST_PROBABILITY))
    shifted = scores - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
