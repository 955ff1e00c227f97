"""Formats a comparison as text for a terminal, or as Markdown for a pull request."""

import math
from collections.abc import Callable

from samegraph.enums import SpeedVerdict
from samegraph.names import printable
from samegraph.reports import markdown
from samegraph.reports.comparison_tables import (
    FIGURE_NAMES,
    candidate_names,
    percent_change,
    tables,
)
from samegraph.reports.sections import hardware
from samegraph.reports.text import table_lines, wrapped
from samegraph.results.comparison import Comparison, SpeedChange
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.tables.grouping import describe_settings, grouped

_MAX_NAMED = 3


def as_text(results: RunResults) -> str:
    """The comparison in `results` as plain text, with the conclusion last."""
    comparison = _comparison_of(results)
    paragraphs = [
        _wrapped(facts(results)),
        *map(table_lines, tables(comparison)),
        _wrapped(notes(results)),
        _wrapped([*failures(comparison), *conclusions(comparison)]),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def as_markdown(results: RunResults) -> str:
    """The comparison in `results` as Markdown, with the conclusion first and no private paths."""
    results = shareable(results)
    comparison = _comparison_of(results)
    blocks = ["# samegraph comparison"]
    blocks += [f"**{markdown.escaped(text)}**" for text in conclusions(comparison)]
    blocks += [_bullets(failures(comparison) + facts(results))]
    blocks += map(markdown.table, tables(comparison))
    blocks.append(_bullets(notes(results)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def conclusions(comparison: Comparison) -> list[str]:
    """The answer for each new model, in a few sentences."""
    return _for_each(comparison, lambda candidate: [_conclusion(candidate)])


def failures(comparison: Comparison) -> list[str]:
    """What failed, for all the new models."""
    return _for_each(comparison, lambda candidate: candidate.failures)


def _for_each(comparison: Comparison, texts_of: Callable[[Comparison], list[str]]) -> list[str]:
    """Each new model's texts. If there are several, a text that not all have names its model."""
    every = [texts_of(candidate) for candidate in comparison.candidates]
    shared = [text for text in every[0] if all(text in texts for texts in every)]
    named = zip(candidate_names(comparison), every, strict=True)
    return [f"{name}: {x}" for name, texts in named for x in texts if x not in shared] + shared


def _conclusion(comparison: Comparison) -> str:
    sentences = [_answer(comparison), *_budget_answer(comparison)]
    if any("UNVERIFIED" in note for note in comparison.notes):
        sentences.append("Not every result is verified: see the notes.")
    return " ".join(sentences)


def _budget_answer(comparison: Comparison) -> list[str]:
    def named(verdict: str) -> str:
        checks = comparison.budget_with(verdict)
        return ", ".join(f"the {FIGURE_NAMES[x.figure]} of {x.output}" for x in checks[:_MAX_NAMED])

    if over := named("exceeded"):
        return [f"Over the error budget: {over}."]
    if unclear := named("undecided"):
        advice = "give more samples, and raise --eval-samples to use over 512"
        return [f"There are too few samples to hold {unclear} to the error budget: {advice}."]
    return ["The outputs are within the error budget."] if comparison.budget else []


def _answer(comparison: Comparison) -> str:
    limit = f"the {100 * comparison.threshold:g}% threshold"
    if slower := comparison.with_verdict(SpeedVerdict.SLOWER):
        return f"Slower: {_named(slower)}, beyond {limit}."
    if comparison.failures:
        count = len(comparison.failures)
        return f"Failed: {count} {'problem' if count == 1 else 'problems'} other than speed."
    if unresolved := comparison.unresolved:
        advice = "Raise --time-limit or --threshold, or use a quieter machine."
        if comparison.kind == "files":
            advice = "Compare the two models themselves, which times them in the same rounds."
        return f"Undecided: {_named(unresolved)} may or may not be beyond {limit}. {advice}"
    if comparison.with_verdict(SpeedVerdict.UNDECIDED):
        return f"No slowdown found: no estimate is beyond {limit}, though an interval reaches it."
    if faster := comparison.with_verdict(SpeedVerdict.FASTER):
        return f"Faster: {_named(faster)}. Nothing is slower by more than {limit}."
    return f"Within: nothing is slower by more than {limit}."


def _comparison_of(results: RunResults) -> Comparison:
    assert results.comparison is not None
    return results.comparison


def _wrapped(sentences: list[str]) -> list[str]:
    return [line for sentence in sentences for line in wrapped(sentence)]


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {markdown.escaped(item)}" for item in items)


def _named(changes: list[SpeedChange]) -> str:
    """Name the changes with their estimates, the largest first."""
    names = []
    for change in sorted(changes, key=lambda x: -abs(math.log(x.ratio)))[:_MAX_NAMED]:
        details = ", ".join(filter(None, (change.settings, percent_change(change.ratio))))
        names.append(f"{change.backend} {change.phase} ({details})")
    more = f" and {len(changes) - _MAX_NAMED} more" if len(changes) > _MAX_NAMED else ""
    return ", ".join(names) + more


def facts(results: RunResults) -> list[str]:
    """The lines that say what was compared, and for models, how."""
    comparison = _comparison_of(results)
    names = [comparison.old, *(candidate.new for candidate in comparison.candidates)]
    titles = ["Old", *(x if x.startswith("New ") else "New" for x in candidate_names(comparison))]
    if comparison.kind == "files":
        return [f"{title}: {name}" for title, name in zip(titles, names, strict=True)]
    rows = [same[0] for same in grouped(results.rows, lambda row: row.cell).values()]
    precisions = [describe_settings(row, ["precision"]) for row in rows]
    is_shared = len(set(precisions)) == 1
    lines = []
    for title, name, row, precision in zip(titles, names, rows, precisions, strict=True):
        remarks = ["" if is_shared else precision, row.revision and f"commit {row.revision[:12]}"]
        remark = ", ".join(filter(None, remarks))
        lines.append(f"{title}: {name} ({remark})" if remark else f"{title}: {name}")
    row = results.rows[-1]
    words = [describe_settings(row, ("batch_size", "threads")), precisions[0] if is_shared else ""]
    words.append(f"{row.device} ({hardware(results.environment)})")
    phases = [phase for each in results.rows for phase in (each.phases or {}).values()]
    if phases:
        words.append(f"{max(len(phase.samples_ms) for phase in phases)} rounds")
    return [*lines, f"Run with {', '.join(filter(None, words))}"]


def notes(results: RunResults) -> list[str]:
    """The remarks under the tables."""
    comparison = _comparison_of(results)
    texts = _for_each(comparison, lambda candidate: _on_samples(candidate) + candidate.notes)
    if comparison.kind == "models":
        return texts + [f"Warning: {warning}" for warning in results.warnings]
    sizes = [x.detectable_slowdown for x in comparison.speed if x.detectable_slowdown is not None]
    if sizes:
        ends = (f"{math.ceil(100 * size)}%" for size in (min(sizes), max(sizes)))
        smallest = " to ".join(dict.fromkeys(ends))
        texts.append(f"The smallest slowdown that these runs could have proved is {smallest}.")
    return texts


def _on_samples(comparison: Comparison) -> list[str]:
    """Say what the outputs were compared on."""
    if not (count := comparison.samples):
        return []
    noun = "sample" if count == 1 else "samples"
    if comparison.sample_source:
        return [f"The outputs were compared on {count:,} {noun} of {comparison.sample_source}."]
    return [
        f"The outputs were compared on {count:,} random {noun}, which says little about accuracy."
        " Give real ones with --inputs or --dataset."
    ]
