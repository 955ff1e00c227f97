"""The table of times, the findings and the page say what the numbers support, and no more."""

import re
from pathlib import Path

import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.reports.findings import findings
from samegraph.reports.markdown import write_markdown
from samegraph.reports.page import write_page
from samegraph.reports.text import render
from samegraph.results.files import write_json
from samegraph.results.measures import Percentile, Score
from samegraph.results.records import Parity, Phase
from samegraph.tables.formatting import plus_minus, ratio_figure
from samegraph.tables.grouping import groups_of
from samegraph.tables.ranks import ranked_times
from tests.support.rows import results, row

SAMPLES = Path(__file__).parent.parent / "samples"


def timed(*backends, batch_size=4, rounds=9, **fields):
    """A cell of (label, ms, best rank, worst rank), all within 4%. The first is the baseline."""
    baseline, baseline_ms, *_ = backends[0]
    rows = []
    for label, ms, best, worst in backends:
        ratio = ms / baseline_ms
        phase = Phase(
            median_ms=ms,
            ci_ms=[0.96 * ms, 1.04 * ms] if rounds >= 6 else None,
            baseline=baseline,
            ratio=ratio,
            ratio_ci=[0.96 * ratio, 1.04 * ratio] if rounds >= 6 else None,
            rank=best,
            worst_rank=worst,
            samples_per_second=1000 * batch_size / ms,
            samples_ms=[[ms, ms]] * rounds,
        )
        own = {"parity": Parity(verdict="pass"), "phases": {"inference": phase}}
        rows.append(row(label, batch_size=batch_size, **own | fields))
    return rows


def said(rows):
    return " ".join(findings(groups_of(rows)))


def ranks(rows):
    return [(x.row.label, x.rank) for x in ranked_times(groups_of(rows)[0], "inference")]


@pytest.mark.parametrize(
    ("interval", "text"),
    [
        (None, ""),
        ([9.8, 10.25], "±3%"),
        ([9.9, 12.5], "±25%"),
        ([7, 14], "±40%"),
        ([9.5, 14], "9.50-14.0"),
        ([4, 16], "4.00-16.0"),
        ([8, 55.4], "8.00-55.4"),
    ],
)
def test_a_wide_or_lopsided_interval_is_shown_by_its_ends(interval, text):
    assert plus_minus(10, interval) == text


def test_a_small_ratio_keeps_two_digits():
    assert [*map(ratio_figure, (12.345, 0.5, 0.034, 0.0012))] == [
        "12.35",
        "0.50",
        "0.034",
        "0.0012",
    ]


def test_rows_are_sorted_by_time_with_ranges_for_ties():
    rows = timed(("d", 13, 3, 4), ("b", 10.5, 1, 3), ("a", 10, 1, 2), ("c", 11, 2, 4))
    shown = [line.split()[:2] for line in render(results(rows)).splitlines() if "pass" in line]
    assert shown == [["1-2", "a"], ["1-3", "b"], ["2-4", "c"], ["3-4", "d"]]


def test_a_file_without_worst_ranks_gets_the_same_ranges():
    rows = timed(("d", 13, 3, None), ("b", 10.5, 1, None), ("a", 10, 1, None), ("c", 11, 2, None))
    assert ranks(rows) == [("a", "1-2"), ("b", "1-3"), ("c", "2-4"), ("d", "3-4")]


def test_a_stored_ratio_or_rank_never_contradicts_the_times():
    rows = timed(("a", 10, 2, None), ("b", 10.2, 1, None))
    stored = rows[1].phases["inference"]
    stored.ratio, stored.ratio_ci = 0.95, [0.92, 0.99]
    slower = ranked_times(groups_of(rows)[0], "inference")[1]
    assert [slower.ratio, *slower.ratio_ci] == pytest.approx([1.02, 0.92, 1.02])
    assert ranks(rows) == [("a", "1-2"), ("b", "1-2")]
    assert said(rows) == "Inference: a (10.0 ms) and b (10.2 ms) cannot be told apart."


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (timed(("a", 10, 1, 1)), "a takes 10.0 ms per batch (95% interval: 9.60 to 10.4 ms)."),
        (timed(("a", 10, 1, 1), rounds=1), "a takes 10.0 ms per batch."),
        (
            timed(("a", 10, 2, 2), ("b", 8, 1, 1)),
            "b is fastest (8.00 ms). It takes 20% less time than a (95% interval: 16% to 24%).",
        ),
        (
            timed(("a", 10, 1, 1), ("b", 30, 3, 3), ("c", 12.5, 2, 2)),
            "a is fastest (10.0 ms). c takes 25% more time than a (95% interval: 20% to 30%).",
        ),
        (
            timed(("a", 10, 1, 1), ("b", 30, 2, 2)),
            "a is fastest (10.0 ms). b takes 3.00 times as long as a (95% interval: 2.88 to 3.12).",
        ),
        (
            timed(("a", 10, 2, 2), ("b", 2, 1, 1)),
            "b is fastest (2.00 ms). It is 5.00 times as fast as a (95% interval: 4.80 to 5.21).",
        ),
        (
            timed(("a", 10, 3, 3), ("b", 8, 1, 2), ("c", 8.1, 1, 2)),
            "the fastest is b (8.00 ms) or c (8.10 ms), which cannot be told apart."
            " b takes 20% less time than a (95% interval: 16% to 24%).",
        ),
        # The ratio's interval excludes 1, but the ranks allow for all pairs, and call it a tie.
        (
            timed(("a", 10, 1, 2), ("b", 10.5, 1, 2)),
            "a (10.0 ms) and b (10.5 ms) cannot be told apart.",
        ),
        (
            timed(*((name, 10 + n / 10, 1, 6) for n, name in enumerate("abcdef"))),
            "the 6 backends (10.0 to 10.5 ms) cannot be told apart.",
        ),
        (
            timed(("a", 10, 1, 2), ("b", 90, 1, 2), rounds=2),
            "a (10.0 ms) has the lowest time, but there are too few rounds to rank it.",
        ),
    ],
)
def test_the_findings_of_one_cell(rows, words):
    assert said(rows) == f"Inference: {words}"


def test_failures_and_unranked_rows_are_named():
    rows = timed(("a", 10, 1, 1), ("wrong", 1, None, None), ("hybrid", 2, None, None), rounds=1)
    rows[1].status, rows[2].cpu_operators = "mismatch", ["Conv"]
    rows.append(row("big", status="out_of_memory", phases={}))
    assert said(rows) == (
        "Inference: a takes 10.0 ms per batch. Not counted: wrong (wrong results),"
        " hybrid (partly on the CPU), big (out of memory)."
    )
    assert said(rows[3:]) == (
        "Inference: there is no valid result. Not counted: big (out of memory)."
    )


def test_unverified_times_are_marked():
    assert said(timed(("a", 10, 1, 1), parity=Parity())).startswith("Inference (unverified): a")


def test_the_findings_of_a_sweep():
    rows = timed(("a", 1, 1, 1), ("b", 2, 2, 2), batch_size=1)
    rows += timed(("a", 3, 2, 2), ("b", 2.5, 1, 1), batch_size=4)
    rows += timed(("a", 8, 1, 2), ("b", 8.2, 1, 2), batch_size=16)
    assert said(rows) == (
        "Inference: a is fastest at batch 1; b is fastest at batch 4; the fastest backends cannot"
        " be told apart at batch 16. The highest throughput measured is 2,000 samples/s (±5%),"
        " by a at batch 16, but its interval overlaps 1 other result."
    )


def test_throughputs_of_different_inputs_are_not_compared():
    rows = [x for n in (8, 64) for x in timed(("a", n, 1, 1), shapes={"x": [4, n]})]
    assert said(rows) == "Inference: a batch takes 8.00 to 64.0 ms over the 2 settings."


def test_the_findings_of_verify():
    rows = [row(name, parity=Parity(verdict="pass")) for name in "ab"]
    assert said(rows) == "Inference: a and b passed the parity gate."
    rows += [row("c", status="mismatch"), row("d")]
    assert said(rows) == (
        "Inference: a and b passed the parity gate; c (wrong results) and d (unverified) did not."
    )


def test_the_findings_of_a_test_set_name_no_winner():
    fixed = {"samples": 10_000, "loss": 0.1, "top5": None, "compute_seconds": 1, "data_seconds": 0}
    rows = [
        row(name, parity=Parity(verdict="pass"), phases={}, test=Score(top1=top1, **fixed))
        for name, top1 in (("a", 0.984), ("b", 0.981))
    ]
    assert said(rows) == (
        "Inference: top-1 test accuracy is between 98.10% (b) and 98.40% (a), with a sampling"
        " error of ±0.3 points."
    )


def test_the_legend_gives_the_range_of_rounds():
    rows = timed(("a", 10, 1, 1), ("b", 20, 2, 2))
    rows[1].phases["inference"].samples_ms = [[20]] * 1200
    text = render(results(rows))
    assert "Times are medians of 9 to 1,200 rounds, with 95% confidence intervals." in text
    assert "is a tie" not in text


def test_secondary_tables_wait_for_details(capsys):
    sample = str(SAMPLES / "results-format-1-latency.json")
    secondary = ("GFLOP/s", "% of peak", "Peak is measured")
    assert main(["report", sample]) == 0
    out = capsys.readouterr().out
    assert [word for word in secondary if word in out] == []
    assert all(word in out for word in ("Latency, ms", "Memory, MB", "MLPerf"))
    assert main(["report", sample, "--details"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in secondary)
    assert samegraph.load_results(sample).text(details=True) in out


def test_the_api_says_how_to_get_the_details():
    with pytest.raises(ValueError, match=r"results\.text\(details=True\)"):
        samegraph.benchmark("lenet", details=True)


@pytest.mark.parametrize("started_alone", [True, False])
def test_a_compile_time_is_shown_only_from_a_cold_start(tmp_path, capsys, started_alone):
    startup = {"startup_seconds": {"compilation": 7.77}, "started_alone": started_alone}
    write_json(results(timed(("a", 10, 1, 1), **startup)), tmp_path / "r.json")
    assert main(["report", str(tmp_path / "r.json"), "--details"]) == 0
    out = capsys.readouterr().out
    assert ("7.77" in out, "only with --cold-start" in out) == (started_alone, not started_alone)


@pytest.mark.parametrize("write", [write_markdown, write_page])
def test_a_report_has_its_findings_first_and_every_table(tmp_path, write):
    write([samegraph.load_results(SAMPLES / "results-format-1-latency.json")], tmp_path / "report")
    text = (tmp_path / "report").read_text()
    words = ("onnxruntime takes 56.5 ms per batch", "Samples/s", "% of peak", "Peak is measured")
    places = [*map(text.index, words)]
    assert places == sorted(places)


def main_plots(tmp_path, rows):
    """The part of the page that comes before anything folded."""
    write_page([results(rows)], tmp_path / "r.html")
    return (tmp_path / "r.html").read_text().partition("<body>")[2].partition("<details")[0]


def batch_sweep(threads):
    backends = ("a", 5, 1, 1), ("b", 9, 2, 2)
    cells = [timed(*backends, batch_size=n, threads=x) for x in threads for n in (1, 8)]
    return [each for cell in cells for each in cell]


def test_a_sweep_opens_with_one_plot_of_every_backend_and_setting(tmp_path):
    rows = batch_sweep(threads=(1, 2))
    shown = main_plots(tmp_path, rows)
    assert (shown.count("<svg"), shown.count("<polyline")) == (1, 4)
    assert "median ms per batch" in shown
    for each in rows:
        each.phases["inference"].percentiles = {"p99": Percentile(ms=20, ci_ms=[19, 22])}
    assert "p99 ms per batch" in main_plots(tmp_path, rows)


def test_points_that_coincide_are_labelled_once(tmp_path):
    shown = main_plots(tmp_path, batch_sweep(threads=(1, 2)))
    assert re.findall(r'font-size="10"[^>]*>([^<]*)', shown) == ["1", "8", "1", "8"]


def test_plots_of_many_settings_share_their_axes(tmp_path):
    rows = batch_sweep(threads=range(1, 7))
    rows[-1].phases["inference"].samples_per_second = 9000
    first, second = main_plots(tmp_path, rows).split("<svg")[1:]
    ticks = [re.findall(r'text-anchor="end">([^<]*)', plot) for plot in (first, second)]
    assert ticks[0] == ticks[1] == ["0", "2,000", "4,000", "6,000", "8,000"]


def test_very_different_times_get_a_logarithmic_axis(tmp_path):
    shown = main_plots(tmp_path, timed(("a", 1, 1, 1), ("b", 10, 2, 2), ("c", 100, 3, 3)))
    low, middle, high = map(float, re.findall(r'class="dot" style="left: ([\d.]+)%', shown))
    assert middle - low == pytest.approx(high - middle, abs=0.02)
