"""The order in which `bisect` tries releases, and what it concludes."""

import math

import pytest

from samegraph.bisection.search import next_release, update_changes
from samegraph.reports.bisection import as_text
from samegraph.results.bisection import Bisection, Outcome, Trial
from samegraph.results.records import RunResults

OUTCOMES = {".": Outcome.GOOD, "x": Outcome.WRONG, "-": Outcome.SKIPPED, "?": Outcome.UNDECIDED}


def searched(history, releases=None):
    """Search releases 1.0, 1.1 and so on, whose outcomes are the characters of `history`."""
    releases = releases or [f"1.{minor}" for minor in range(len(history))]
    found = Bisection(model="net.onnx", backend="engine", releases=releases)
    while release := next_release(found):
        assert release not in found.outcomes
        outcome = OUTCOMES[history[releases.index(release)]]
        found.trials.append(Trial(release=release, outcome=outcome))
        update_changes(found)
    return found


def text_of(found):
    return " ".join(as_text(RunResults(environment={}, bisect=found)).split())


def test_every_span_of_bad_releases_is_found():
    count = 12
    for start in range(1, count):
        for end in range(start + 1, count + 1):
            found = searched("." * start + "x" * (end - start) + "." * (count - end))
            fixed_in = f"1.{end}" if end < count else None
            changes = found.last_good, found.first_bad, found.fixed_in, found.exit_code
            assert changes == (f"1.{start - 1}", f"1.{start}", fixed_in, 0)


def test_a_lasting_fault_takes_a_logarithmic_number_of_trials():
    for start in range(1, 64):
        assert len(searched("." * start + "x" * (64 - start)).trials) <= 2 + math.log2(64)


def test_a_fault_in_one_patch_release_is_found_after_the_last_patches():
    releases = ["1.0.0", "1.1.0", "1.1.1", "1.2.0", "1.2.1", "1.3.0"]
    found = searched("...x..", releases)
    assert (found.last_good, found.first_bad, found.fixed_in) == ("1.1.1", "1.2.0", "1.2.1")
    assert [trial.release for trial in found.trials][-1] == "1.2.0"


@pytest.mark.parametrize(
    ("history", "changes", "code", "sentence"),
    [
        ("....", ("1.3", None, None), 1, "No release was wrong."),
        ("----", (None, None, None), 1, "No release could run the model."),
        ("xxxx", (None, "1.0", None), 1, "so the fault may be older. 1.3 is still bad."),
        ("xx..", (None, "1.0", "1.2"), 0, "It is fixed in 1.2."),
        ("x..x", (None, "1.0", "1.1"), 0, "1.3 is bad again."),
        ("-.--x", ("1.1", "1.4", None), 0, "It may have begun in 1.2, 1.3,"),
        (".x-.", ("1.0", "1.1", "1.3"), 0, "There is no answer for 1.2."),
        (".?xx", ("1.0", "1.2", None), 3, "Undecided: 1.1."),
        ("..?.", ("1.3", None, None), 3, "Undecided: 1.2."),
    ],
)
def test_conclusions(history, changes, code, sentence):
    found = searched(history)
    assert (found.last_good, found.first_bad, found.fixed_in) == changes
    assert found.exit_code == code
    assert sentence in text_of(found)


def test_a_threshold_is_reported_as_it_was_given():
    found = searched("..x")
    found.threshold, found.baseline, found.trials[1].outcome = 0.025, "1.0", Outcome.SLOWER
    assert "1.2 is the first release that is more than 2.5% slower than 1.0" in text_of(found)
