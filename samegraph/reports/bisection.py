"""Formats what `bisect` found, for a terminal and for a bug report."""

from samegraph.names import printable
from samegraph.reports.text import table_lines, wrapped
from samegraph.results.bisection import Bisection, Outcome, Trial
from samegraph.results.records import RunResults
from samegraph.tables.table import Line, Table

_SCRIPT = """\
reproduce.py      Runs them without samegraph on inputs.npz, and exits with 1 if the results
                  differ from expected.npz, which was computed in float64.
"""
_WITHOUT_PASSES = {Outcome.WRONG: "is right", Outcome.SLOWER: "is faster", Outcome.BROKEN: "runs"}


def as_text(results: RunResults) -> str:
    """The releases that were tried, and then the conclusion."""
    found = results.bisect
    assert found is not None
    trials = sorted(found.trials, key=lambda trial: found.releases.index(trial.release))
    title = (
        f"{found.model} on {found.backend}: {len(trials)} of {len(found.releases)} releases tried"
    )
    notes = [f"{x.release}: {x.detail}" for x in trials if x.outcome == Outcome.SKIPPED]
    notes += [
        f"{x.release}: {x.detail}" for x in trials if x.release == found.first_bad and x.detail
    ]
    notes += [f"Warning: {warning}" for warning in results.warnings]
    paragraphs = [
        wrapped(title),
        table_lines(_table(found, trials)),
        *(
            [line for text in texts for line in wrapped(text)]
            for texts in (notes, _conclusions(found))
        ),
        _folder(found),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in paragraphs if lines)


def readme(found: Bisection, about_the_nodes: str, has_script: bool) -> str:
    """A bug report's README. `about_the_nodes` is that of the reproducer, which lists its files."""
    findings = "\n".join(line for text in _conclusions(found) for line in wrapped(text, ""))
    if has_script:
        about_the_nodes = about_the_nodes.replace(
            "\ntest_data_set_0/", f"\n{_SCRIPT}test_data_set_0/"
        )
    return f"{findings}\n\n{about_the_nodes}"


def _table(found: Bisection, trials: list[Trial]) -> Table:
    if found.threshold is None:
        return Table("", ("Release", "Outcome"), "<<", [(x.release, x.outcome) for x in trials])
    lines: list[Line] = []
    for trial in trials:
        ratio = "" if trial.ratio is None else f"{trial.ratio:.2f}"
        interval = " to ".join(f"{end:.2f}" for end in trial.ratio_ci or ())
        lines.append((trial.release, trial.outcome, ratio, interval))
    legend = f"Ratio is time relative to {found.baseline}." if found.baseline else ""
    return Table("", ("Release", "Outcome", "Ratio", "95% interval"), "<<><", lines, legend)


def _conclusions(found: Bisection) -> list[str]:
    outcomes = found.outcomes
    undecided = [release for release in outcomes if outcomes[release] == Outcome.UNDECIDED]
    advice = (
        [f"Undecided: {', '.join(undecided)}. Raise --time-limit, and add --resume."]
        if undecided
        else []
    )
    if not found.first_bad:
        if not found.last_good:
            return ["No release could run the model."]
        fault = "wrong" if found.threshold is None else "wrong or clearly slower than the threshold"
        return [f"No release was {fault}.", *advice]
    return [_first_bad(found), *_fix(found), *_cause(found), *advice]


def _first_bad(found: Bisection) -> str:
    percent = 100 * (found.threshold or 0)
    fault = {
        Outcome.WRONG: "is wrong",
        Outcome.SLOWER: f"is more than {percent:g}% slower than {found.baseline}",
        Outcome.BROKEN: "no longer runs the model",
    }[found.outcomes[str(found.first_bad)]]
    text = f"{found.backend} {found.first_bad} is the first release that {fault}."
    if found.last_good:
        text += f" The last good one is {found.last_good}."
    else:
        text += " No earlier one in the range is good, so the fault may be older."
    if unknown := found.between(found.last_good, found.first_bad):
        text += f" It may have begun in {', '.join(unknown)}, for which there is no answer."
    return text


def _fix(found: Bisection) -> list[str]:
    outcomes, last_bad = found.outcomes, found.last_bad
    text = f"It is fixed in {found.fixed_in}." if found.fixed_in else f"{last_bad} is still bad."
    if unknown := found.between(last_bad, found.fixed_in):
        text += f" There is no answer for {', '.join(unknown)}."
    later = [x for x in found.between(last_bad, None) if x in outcomes and outcomes[x].is_bad]
    return [text, *([f"{later[0]} is bad again."] if later else [])]


def _cause(found: Bisection) -> list[str]:
    texts = []
    if found.nodes:
        texts.append(f"Nodes at fault: {', '.join(found.nodes)}.")
    if found.passes:
        state = _WITHOUT_PASSES[found.outcomes[str(found.first_bad)]]
        texts.append(f"It {state} with these optimiser passes off: {', '.join(found.passes)}.")
    if found.script_shows_fault:
        good = found.last_good or found.fixed_in
        on_good = f", and passes on {good}" if good else ""
        texts.append(f"reproduce.py fails on {found.first_bad}{on_good}.")
    elif found.script_shows_fault is not None:
        texts.append("reproduce.py was NOT seen to fail on that release and pass on a good one.")
    return texts


def _folder(found: Bisection) -> list[str]:
    return [f"Bug report: {found.reproducer}"] if found.reproducer else []
