"""Chooses the configuration with the highest throughput whose p99 latency meets a bound.

A candidate is one row of `latency --latency-bound`: a backend at one batch size, number of threads
and precision. Candidates compete only if they ran the same model on samples of the same shape.
"""

from collections.abc import Hashable

from samegraph.enums import Verdict
from samegraph.results.measures import Candidate, Recommendation
from samegraph.results.records import Phase, Row
from samegraph.run_config import RunConfig
from samegraph.stats.drift import ratio_across_runs
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import grouped, varying


def describe_task(config: RunConfig, batch_size: int) -> str:
    """The user's `--shape` and `--input`, with N for a leading batch size."""
    words = []
    for name, shape in config.shapes.items():
        sizes = [str(size) for size in shape]
        if len(shape) > 1 and shape[0] == batch_size:
            sizes[0] = "N"
        words.append(f"{name}={'x'.join(sizes)}".lstrip("="))
    for name, values in config.input_values.items():
        words.append(f"{name}={','.join(f'{value:g}' for value in values)}")
    return " ".join(words)


def task_of(row: Row) -> Hashable:
    """What candidates must share to compete."""
    return row.model, row.latency_task, row.latency_bound_ms


def inference_of(row: Row) -> Phase:
    """The times of a row that `latency` has timed."""
    assert row.phases
    return row.phases["inference"]


def p99_of(row: Row) -> float | None:
    """The row's p99 in ms, if it made enough calls for one."""
    p99 = (inference_of(row).percentiles or {}).get("p99") if row.phases else None
    return p99.ms if p99 else None


def meeting_bound(rows: list[Row]) -> list[Row]:
    """The verified rows whose p99 meets their bound, from the highest throughput down."""
    meeting = []
    for row in rows:
        p99, bound = p99_of(row), row.latency_bound_ms
        if p99 and bound and p99 <= bound and row.is_ranked and row.parity.verdict == Verdict.PASS:
            meeting.append(row)
    return sorted(meeting, key=lambda row: -inference_of(row).samples_per_second)


def is_outdone(row: Row, rounds: list[list[float]], best: Row) -> bool:
    """Whether these rounds of `row` have a detectably lower throughput than another cell's `best`.

    The two were timed at different moments, so this allows for the machine's drift.
    """
    theirs = inference_of(best).samples_ms
    # The drift probe's work depends on the threads, and says nothing about a GPU.
    has_probes = row.threads == best.threads and row.device == "cpu"
    has_probes &= (len(row.yardstick_ms), len(best.yardstick_ms)) == (len(rounds), len(theirs))
    probes = (row.yardstick_ms, best.yardstick_ms) if has_probes else None
    interval = ratio_across_runs(rounds, theirs, probes).interval
    return interval is not None and interval[0] > row.batch_size / best.batch_size


def _ties(row: Row, best: Row) -> bool:
    own, theirs = inference_of(row), inference_of(best)
    if row.cell != best.cell:
        return not is_outdone(row, own.samples_ms, best)
    # A worse best rank means that `best`, or a backend as fast, is detectably faster.
    return own.rank == theirs.rank


def _candidate(row: Row) -> Candidate:
    phase = inference_of(row)
    p99 = (phase.percentiles or {})["p99"]
    assert p99 is not None
    return Candidate(
        backend=row.label,
        batch_size=row.batch_size,
        threads=row.threads,
        precision=row.stored_precision or row.precision,
        samples_per_second=phase.samples_per_second,
        p99_ms=p99.ms,
        p99_ci_ms=p99.ci_ms,
    )


def recommendation(rows: list[Row]) -> Recommendation | None:
    """The best of all these rows, or None if none meets its bound."""
    if not (meeting := meeting_bound(rows)):
        return None
    best, *others = meeting
    tied = [_candidate(x) for x in others if task_of(x) == task_of(best) and _ties(x, best)]
    fields = vars(_candidate(best))
    return Recommendation(**fields, model=best.model, shapes=best.shapes, tied_with=tied)


def recommendation_sentences(rows: list[Row]) -> list[str]:
    """The recommendation in words for one model's rows, once for each shape of its samples.

    The first sentence starts in lower case, as it follows a heading and a colon.
    """
    candidates = [row for row in rows if row.latency_bound_ms]
    differing = varying(candidates) if candidates else []
    sentences: list[str] = []
    for same in grouped(candidates, task_of).values():
        task = same[0].latency_task
        bound = f"a p99 within {same[0].latency_bound_ms:g} ms{f' ({task})' if task else ''}"
        if best := recommendation(same):
            text = f"for {bound}, {_advice(best, same[0], 'precision' in differing)}"
        else:
            text = f"no configuration was found with {bound}. {_why_none(same)}"
        sentences.append(text[0].upper() + text[1:] if sentences else text)
    return sentences


def _name(each: Candidate | Row, with_precision: bool = False) -> str:
    backend = each.label if isinstance(each, Row) else each.backend
    precision = f" in {each.precision}" if with_precision else ""
    threads = f"{each.threads} thread{'s' if each.threads > 1 else ''}"
    return f"{backend}{precision} at batch {each.batch_size} on {threads}"


def _advice(best: Recommendation, row: Row, with_precision: bool) -> str:
    text = f"use {_name(best, with_precision)}: {figure(best.samples_per_second)} samples/s,"
    text += f" p99 {figure(best.p99_ms)} ms."
    upper = best.p99_ci_ms[1]
    if upper is None or upper > (row.latency_bound_ms or 0):
        text += " That p99's 95% interval reaches past the bound; --samples narrows it."
    if best.tied_with:
        text += f" It ties with {'; '.join(_name(x, with_precision) for x in best.tied_with)}."
    return text


def _why_none(rows: list[Row]) -> str:
    timed = [row for row in rows if row.phases and row.is_ranked]
    verified = [row for row in timed if row.parity.verdict == Verdict.PASS]
    if not verified:
        return "None was both verified and timed."
    fastest = min(verified, key=lambda row: inference_of(row).median_ms)
    p99 = f", and a p99 of {figure(p99_of(fastest))} ms" if p99_of(fastest) else ""
    median = figure(inference_of(fastest).median_ms)
    return f"The fastest, {_name(fastest)}, has a median of {median} ms{p99}."
