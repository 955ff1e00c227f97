"""The `compare` command."""

import pytest

from samegraph.cli.main import main
from samegraph.results.files import write_json
from samegraph.stats.drift import ratio_across_runs
from tests.support.rows import cell, results


def saved(tmp_path, *runs):
    paths = [tmp_path / f"{name}.json" for name in ("old", "new")]
    for run, path in zip(runs, paths, strict=True):
        write_json(run, path)
    return [*map(str, paths)]


@pytest.mark.parametrize(
    ("ms", "yardstick", "flags", "verdict", "code"),
    [
        (10, 10, [], "no detectable change", 0),
        (13, 10, [], "SLOWER", 1),
        (13, 10, ["--threshold", "40%"], "slower", 0),
        (10.7, 10, [], "slower", 0),
        (7, 10, [], "faster", 0),
        (13, 13, [], "no detectable change", 0),  # the whole machine slowed down
        (20, 13, [], "SLOWER", 1),
        (10, 7, [], "no detectable change", 0),
        (11.2, None, [], "no detectable change", 0),
        (14, None, [], "SLOWER", 1),
    ],
)
def test_compare(tmp_path, capsys, ms, yardstick, flags, verdict, code):
    runs = results(cell({"b": 10})), results(cell({"b": ms}, yardstick=yardstick, seed=1))
    assert main(["compare", *saved(tmp_path, *runs), *flags]) == code
    assert capsys.readouterr().out.splitlines()[2].endswith(f"  {verdict}")


@pytest.mark.parametrize(
    ("new", "words", "code"),
    [
        (results(cell({"b": 10}, graph="sha256:1")), "The graphs of toy differ", 0),
        (results(cell({"b": 10}), cpu="Another"), "The machines differ: CPU A CPU, not Another", 0),
        (results(cell({"b": 10, "c": 5})), "Only in the new run: toy", 0),
        (results(cell({"b": 10}, status="mismatch", reason="why")), "is now mismatch: why", 1),
        (results(cell({"b": 10}), interrupted=True), "did not finish", 1),
        (results(cell({"b": 10}, batch_size=8)), "Nothing could be compared", 1),
        (results(cell({"b": 99}, rounds=5)), "too few rounds", 1),
    ],
)
def test_compare_says_what_else_differs(tmp_path, capsys, new, words, code):
    assert main(["compare", *saved(tmp_path, results(cell({"b": 10})), new)]) == code
    assert words in " ".join(capsys.readouterr().out.split())


def test_a_slow_spell_that_spares_one_round_is_no_slowdown():
    steady = [10.0] * 12
    ratio = ratio_across_runs([[14.0]] * 11 + [[10.0]], [[10.0]] * 12, (steady, steady))
    assert ratio.interval == pytest.approx([1 / 1.02, 1.4 * 1.02])


def test_the_hosts_drift_probe_does_not_vouch_for_a_gpu(tmp_path):
    runs = [results(cell({"b": ms}, device="cuda:0")) for ms in (10, 12)]
    assert main(["compare", *saved(tmp_path, *runs)]) == 0
