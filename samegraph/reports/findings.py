"""States a model's results in a sentence or two for each mode.

A backend is called faster than another only if the ranks and the interval of their ratio agree.
"""

import math
from collections.abc import Iterable, Sequence

from samegraph.enums import PHASES, Mode, Status, Verdict
from samegraph.results.records import Row
from samegraph.tables.formatting import figure, plus_minus
from samegraph.tables.grouping import Group, grouped, varying
from samegraph.tables.ranks import RankedTime, ranked_times
from samegraph.workloads.recommendation import recommendation_sentences
from samegraph.workloads.training_tables import sampling_error
from samegraph.workloads.workload import is_verify_only

_MODE_NAMES = {Mode.INFER: "Inference", Mode.TRAIN: "Training", Mode.GENERATE: "Decoding"}
# With more backends or settings than this, a sentence counts them instead of naming them.
_MAX_NAMED = 4
# Throughputs are comparable across these settings, since they leave the samples the same.
_THROUGHPUT_SETTINGS = {"batch_size", "threads", "replicas", "update", "precision"}


def findings(groups: list[Group]) -> list[str]:
    """The results of one model's cells in words: a short paragraph for each mode."""
    paragraphs = []
    for mode, name in _MODE_NAMES.items():
        cells = [group for group in groups if group.mode == mode]
        if not cells:
            continue
        if is_verify_only(cells):
            paragraphs.append(f"{name}: {_verdicts(cells)}")
            continue
        advice = recommendation_sentences(_rows(cells))
        sentences = (
            advice or [*_speeds(cells), *_accuracies(cells)] or ["there is no valid result."]
        )
        sentences += _left_out(cells)
        caveat = " (unverified)" if _has_unverified(cells) else ""
        paragraphs.append(f"{name}{caveat}: {' '.join(sentences)}")
    return paragraphs


def _rows(cells: list[Group]) -> list[Row]:
    return [row for cell in cells for row in cell.rows]


def _joined(words: Iterable[str], conjunction: str = "and") -> str:
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _at(cell: Group) -> str:
    return f" at {cell.label}" if cell.label else ""


def _has_unverified(cells: list[Group]) -> bool:
    return any(row.is_ranked and row.parity.verdict == Verdict.SKIPPED for row in _rows(cells))


def _step_times(cell: Group) -> list[RankedTime]:
    """The ranked times of a whole step: an inference, or a training iteration."""
    return ranked_times(cell, PHASES[cell.mode][-1])


def _speeds(cells: list[Group]) -> list[str]:
    timed = [cell for cell in cells if _step_times(cell)]
    if not timed:
        return []
    if len(timed) > 1:
        return _sweep(timed)
    times = _step_times(timed[0])
    where = _at(timed[0]) if len(cells) > 1 else ""
    sentences = [f"{_fastest(times)}{where}."]
    if difference := _difference(times):
        sentences.append(difference)
    return sentences


def _fastest(times: list[RankedTime]) -> str:
    """Which backend is fastest, or which of them may be."""
    first = times[0]
    if len(times) == 1:
        return _only_time(first)
    if any(each.phase.ci_ms is None for each in times) and first.worst_rank > 1:
        return f"{_with_time(first)} has the lowest time, but there are too few rounds to rank it"
    if first.worst_rank == 1:
        return f"{first.row.label} is fastest ({figure(first.phase.median_ms)} ms)"
    tied = [each for each in times if each.best_rank == 1]
    if len(tied) == 1:
        return f"{_with_time(first)} has the lowest time, but is not clearly faster than all others"
    if len(tied) > _MAX_NAMED:
        span = f"{figure(first.phase.median_ms)} to {figure(tied[-1].phase.median_ms)} ms"
        which = "the" if len(tied) == len(times) else "the fastest"
        return f"{which} {len(tied)} backends ({span}) cannot be told apart"
    if len(tied) == len(times):
        return f"{_joined(map(_with_time, tied))} cannot be told apart"
    return f"the fastest is {_joined(map(_with_time, tied), 'or')}, which cannot be told apart"


def _with_time(time: RankedTime) -> str:
    return f"{time.row.label} ({figure(time.phase.median_ms)} ms)"


def _only_time(time: RankedTime) -> str:
    phase = time.phase
    interval = ""
    if phase.ci_ms:
        interval = f" (95% interval: {figure(phase.ci_ms[0])} to {figure(phase.ci_ms[1])} ms)"
    return f"{time.row.label} takes {figure(phase.median_ms)} ms per {_step(time.row)}{interval}"


def _step(row: Row) -> str:
    """What the time of a whole step is of."""
    return "step" if row.mode == Mode.GENERATE else "batch"


def _difference(times: list[RankedTime]) -> str | None:
    """The fastest backend's gain over the baseline, or else the next backend's loss to it.

    Only ratios to the baseline have stored intervals, so one side is always the baseline.
    """
    baseline = next((each for each in times if each.is_baseline), None)
    if baseline is None:
        return None
    for each in times:
        if each.ratio is None or each.ratio_ci is None:
            continue
        low, high = each.ratio_ci
        is_faster = high < 1 and each is times[0] and baseline.best_rank > 1
        is_slower = low > 1 and each.best_rank > 1 and baseline.best_rank == 1
        if is_faster or is_slower:
            words, interval = _ratio_in_words(each.ratio, low, high)
            subject = "It" if each.worst_rank == 1 else each.row.label
            return f"{subject} {words} {baseline.row.label} (95% interval: {interval})."
    return None


def _ratio_in_words(ratio: float, low: float, high: float) -> tuple[str, str]:
    """A ratio of times whose interval excludes 1, and that interval, rounded outwards."""
    if low < 0.1 or ratio < 0.5:
        return f"is {1 / ratio:,.2f} times as fast as", _ends(1 / high, 1 / low, 2)
    if ratio >= 2 or high >= 3:
        return f"takes {ratio:,.2f} times as long as", _ends(low, high, 2)
    least, most = sorted(100 * abs(end - 1) for end in (low, high))
    decimals = 1 if least < 1 else 0
    direction = "less" if ratio < 1 else "more"
    words = f"takes {100 * abs(ratio - 1):.{decimals}f}% {direction} time than"
    return words, _ends(least, most, decimals, "%")


def _ends(low: float, high: float, decimals: int, unit: str = "") -> str:
    scale = 10**decimals
    # The inner `round` keeps floating-point error from moving an end by a whole step.
    ends = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return " to ".join(f"{end / scale:,.{decimals}f}{unit}" for end in ends)


def _sweep(cells: list[Group]) -> list[str]:
    """Which backend is fastest at which settings, and the highest throughput of any."""
    contested = [cell for cell in cells if len(_step_times(cell)) > 1]
    sentences = [_winners(contested, len(cells))] if contested else []
    if set(varying(_rows(cells))) <= _THROUGHPUT_SETTINGS:
        sentences.append(f"{'The' if sentences else 'the'} {_highest_throughput(cells)}.")
    if not sentences:
        medians = [each.phase.median_ms for cell in cells for each in _step_times(cell)]
        span = f"{figure(min(medians))} to {figure(max(medians))} ms"
        sentences.append(
            f"a {_step(cells[0].rows[0])} takes {span} over the {len(cells)} settings."
        )
    return sentences


def _highest_throughput(cells: list[Group]) -> str:
    times = [(cell, each) for cell in cells for each in _step_times(cell)]
    times.sort(key=lambda pair: -pair[1].phase.samples_per_second)
    (cell, best), *others = times
    rate, interval = best.phase.samples_per_second, _throughput_ci(best)
    who = f"by {best.row.label}{_at(cell)}"
    unit = "tokens" if cell.mode == Mode.GENERATE else "samples"
    text = f"highest throughput measured is {figure(rate)} {unit}/s"
    if interval is None:
        return f"{text}, {who}"
    text += f" ({plus_minus(rate, interval)}), {who}"
    ends = (_throughput_ci(each) for _, each in others)
    if overlapping := sum(1 for each in ends if each and each[1] >= interval[0]):
        results = "result" if overlapping == 1 else "results"
        text += f", but its interval overlaps {overlapping} other {results}"
    return text


def _throughput_ci(time: RankedTime) -> list[float] | None:
    phase = time.phase
    ends = reversed(phase.ci_ms or [])
    return [phase.samples_per_second * phase.median_ms / ms for ms in ends] or None


def _winners(cells: list[Group], total: int) -> str:
    won: dict[str, list[Group]] = {}
    undecided = []
    for cell in cells:
        first = _step_times(cell)[0]
        if first.worst_rank == 1:
            won.setdefault(first.row.label, []).append(cell)
        else:
            undecided.append(cell)
    by_count = sorted(won.items(), key=lambda pair: -len(pair[1]))
    clauses = [f"{label} is fastest {_where(own, total)}" for label, own in by_count]
    if undecided:
        clauses.append(f"the fastest backends cannot be told apart {_where(undecided, total)}")
    return f"{'; '.join(clauses)}."


def _where(cells: Sequence[Group], total: int) -> str:
    """Some of a sweep's cells: by name if that is short, or else by their number."""
    if len(cells) == total:
        return "at both settings" if total == 2 else f"at all {total} settings"
    labels = [cell.label for cell in cells]
    # A list of labels that have commas of their own would be ambiguous.
    is_listable = len(labels) <= _MAX_NAMED and not any("," in label for label in labels)
    if all(labels) and (len(labels) == 1 or is_listable):
        return f"at {_joined(labels)}"
    return f"at {len(cells)} of {total} settings"


def _accuracies(cells: list[Group]) -> list[str]:
    """The range of test accuracies, or else of training losses. One run of each ranks nothing."""
    valid = [
        (row.label + (_at(cell) if len(cells) > 1 else ""), row)
        for cell in cells
        for row in cell.rows
        if row.status == Status.OK
    ]
    if tests := [(name, row.test) for name, row in valid if row.test]:
        span = _span([(test.top1, f"{test.top1:.2%}", name) for name, test in tests])
        error = math.ceil(1000 * max(sampling_error(test) for _, test in tests)) / 10
        return [f"top-1 test accuracy is {span}, with a sampling error of ±{error} points."]
    trainings = [(name, row.training) for name, row in valid if row.training]
    if losses := [(name, x.milestones[-1].train.loss) for name, x in trainings if x.milestones]:
        return [f"the final training loss is {_span([(x, figure(x), n) for n, x in losses])}."]
    return []


def _span(values: list[tuple[float, str, str]]) -> str:
    """The lowest and highest of some (value, text, name) triples."""
    (_, low, low_name), (_, high, high_name) = min(values), max(values)
    if len(values) == 1:
        return f"{low} ({low_name})"
    if low == high:
        return f"{low} in every run"
    return f"between {low} ({low_name}) and {high} ({high_name})"


def _left_out(cells: list[Group]) -> list[str]:
    """The backends that the other sentences do not cover, each with its reason."""
    reasons = []
    for label, rows in grouped(_rows(cells), lambda row: row.label).items():
        if own := [reason for row in rows if (reason := _why_left_out(row))]:
            share = f" at {len(own)} of {len(rows)} settings" if len(own) < len(rows) else ""
            reasons.append(f"{label} ({', '.join(dict.fromkeys(own))}{share})")
    return [f"Not counted: {', '.join(reasons)}."] if reasons else []


def _why_left_out(row: Row) -> str | None:
    if row.status != Status.OK:
        return _status_in_words(row)
    if row.training or row.test:
        return None
    if row.cpu_operators:
        return "partly on the CPU"
    return None if PHASES[row.mode][-1] in (row.phases or {}) else "not timed"


def _status_in_words(row: Row) -> str:
    return "wrong results" if row.status == Status.MISMATCH else row.status.replace("_", " ")


def _verdicts(cells: list[Group]) -> str:
    """Which backends pass the parity gate in every cell, and what became of the others."""
    passed, others = [], []
    for label, rows in grouped(_rows(cells), lambda row: row.label).items():
        failed = [row for row in rows if row.problem]
        if not failed:
            passed.append(label)
            continue
        reasons = ("unverified" if x.status == Status.OK else _status_in_words(x) for x in failed)
        share = f" at {len(failed)} of {len(rows)} settings" if len(failed) < len(rows) else ""
        others.append(f"{label} ({', '.join(dict.fromkeys(reasons))}{share})")
    clauses = []
    if passed:
        who = f"{len(passed)} backends" if len(passed) > _MAX_NAMED else _joined(passed)
        clauses.append(f"{who} passed the parity gate")
    if others:
        clauses.append(f"{_joined(others)} did not{'' if passed else ' pass the parity gate'}")
    return f"{'; '.join(clauses)}."
