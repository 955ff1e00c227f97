"""The intervals of `compare`'s output figures, and the error budget that is judged by them."""

import numpy as np
import pytest

from samegraph.comparison.budget import check_budget, parse_budget
from samegraph.comparison.outputs import OutputPair, compare_outputs
from samegraph.results.comparison import Comparison, OutputChange


def change_on(count, seed):
    """Logits with an error whose size varies from sample to sample."""
    random = np.random.default_rng(seed)
    old = random.normal(0, 2, (count, 10))
    new = old + random.normal(0, 0.3, old.shape) * random.lognormal(0, 0.4, (count, 1))
    batch = OutputPair({"logits": old}, {"logits": new}, count, count)
    return compare_outputs([batch])[0]["logits"]


def test_the_intervals_cover_the_true_figures():
    true, trials = change_on(30_000, 0), [change_on(64, seed) for seed in range(1, 201)]
    for figure in ("cosine", "relative_error", "top1_agreement", "kl"):
        ends = np.array([change.intervals[figure] for change in trials])
        is_covered = (ends[:, 0] <= getattr(true, figure)) & (getattr(true, figure) <= ends[:, 1])
        assert 0.9 <= is_covered.mean() < 0.995, figure


def test_few_samples_get_an_interval_only_for_the_top_1_agreement():
    assert list(change_on(7, 0).intervals) == ["top1_agreement"]


def test_padding_and_repeated_samples_are_left_out():
    old = np.ones((3, 4, 2))
    new, mask = old.copy(), np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]])
    new[1, 2:] = new[2] = 9
    changes, _ = compare_outputs([OutputPair({"y": old}, {"y": new}, 3, 2, mask)])
    assert changes["y"].relative_error == 0


@pytest.mark.parametrize(
    ("typed", "code"),
    [
        ("5%", 0),
        ("error=0.02", 3),
        ("0.5%", 1),
        ("Cosine = 0.98, error=5%", 0),
        ("cosine=0.99", 3),
        ("cosine=99.9%", 1),
        ("top1=50%", 1),  # no output has logits
    ],
)
def test_the_budget_sets_the_exit_code(typed, code):
    intervals = {"relative_error": [0.01, 0.03], "cosine": [0.985, 0.995]}
    outputs = {"y": OutputChange(cosine=0.99, relative_error=0.02, intervals=intervals)}
    comparison = Comparison(kind="models", old="a", new="b", threshold=0.1, outputs=outputs)
    check_budget(parse_budget(typed), comparison)
    assert comparison.exit_code == code


def test_an_output_that_is_not_finite_is_over_any_budget():
    outputs = {"y": OutputChange(cosine=None, relative_error=None)}
    comparison = Comparison(kind="models", old="a", new="b", threshold=0.1, outputs=outputs)
    check_budget(parse_budget("kl=9"), comparison)
    assert comparison.exit_code == 1


def test_a_lost_output_is_over_any_budget():
    outputs = {"y": OutputChange(cosine=1, relative_error=0)}
    comparison = Comparison(
        kind="models", old="a", new="b", threshold=0.1, outputs=outputs, unmatched_outputs=["z"]
    )
    check_budget(parse_budget("5%"), comparison)
    assert comparison.failures == ["--error-budget: the new model has no output like z."]
