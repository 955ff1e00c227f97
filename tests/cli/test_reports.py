"""The `report` command. The page is tested in a real browser."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from samegraph.cli.main import main
from samegraph.reports.merging import merged
from samegraph.results.files import write_json
from tests.support.rows import cell, results

HOSTILE = '=1+1;@x|[a](b)</title></svg><img src=x onerror="a"><script>b</script>\x1b[2J'
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
INSPECTOR = """<iframe src="page.html" width="{width}" height="900"></iframe><pre></pre><script>
onload = () => {{
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  all("details").forEach(fold => fold.open = true);
  const sticksOut = text => {{
    const own = text.getBoundingClientRect(), chart = text.closest("svg").getBoundingClientRect();
    return own.left < chart.left - 1 || own.right > chart.right + 1;
  }};
  document.querySelector("pre").textContent = JSON.stringify({{
    active: all("script, img, link, iframe, [onerror], [src]").length,
    models: all("h3").map(heading => heading.textContent),
    folds: all("summary").map(summary => summary.textContent),
    findings: all(".findings p").map(paragraph => paragraph.textContent),
    bars: all(".bar").map(bar => bar.getBoundingClientRect().width),
    clipped: all("svg text").filter(sticksOut).map(text => text.textContent),
    scrollsSideways: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  }});
}};
</script>"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(model="toy", batches=(1, 4, 16), **fields):
    times = [(batch, {"first": 2.0 + batch, "second": 1.0 + 2 * batch}) for batch in batches]
    rows = [row for batch, ms in times for row in cell(ms, model=model, batch_size=batch)]
    return results(rows, **fields)


def saved(tmp_path, *runs):
    paths = [tmp_path / f"{number}.json" for number in range(len(runs))]
    for run, path in zip(runs, paths, strict=True):
        write_json(run, path)
    return [*map(str, paths)]


@pytest.mark.skipif(not (BROWSER or os.environ.get("CI")), reason="Chromium is not installed")
@pytest.mark.parametrize("width", [400, 1200])
def test_the_page_in_a_browser(tmp_path, width):
    hostile = sweep(HOSTILE, cpu=HOSTILE, warnings=[HOSTILE])
    hostile.rows[0].parity.node_shares[HOSTILE] = 3.0
    assert main(["report", *saved(tmp_path, sweep(), hostile), "--html", "page.html"]) == 0
    (tmp_path / "inspector.html").write_text(INSPECTOR.format(width=width))
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync"
        " --disable-background-networking --disable-component-update"
        " --allow-file-access-from-files --dump-dom"
    )
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'browser'}"]
    address = (tmp_path / "inspector.html").as_uri()
    shown = subprocess.run([*command, address], capture_output=True, text=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown, re.S)[1]))
    assert found["models"] == ["toy", HOSTILE.replace("\x1b", "\\x1b")]
    assert (found["active"], found["clipped"], found["scrollsSideways"]) == (0, [], False)
    wanted = ("Times", "Plot of the times", "Memory", "Latency distributions", "Parity by node")
    assert {*wanted, "Notes", "Environment"} <= set(found["folds"])
    assert found["findings"][0].startswith("Inference: first is fastest at batch 4 and batch 16;")
    # Both backends take 3 ms at batch 1, and 18 and 33 ms at batch 16.
    lengths = found["bars"][:6]
    assert [33 * x / lengths[-1] for x in lengths] == pytest.approx([3, 3, 6, 9, 18, 33], rel=0.03)


def test_names_stay_text_in_every_other_format(tmp_path, capsys):
    files = saved(tmp_path, sweep(HOSTILE, cpu=HOSTILE))
    assert main(["report", *files, "--csv", "r.csv", "--markdown", "r.md", "--svg", "r.svg"]) == 0
    assert main(["report", *files]) == main(["compare", *files, *files]) == 0
    assert "\x1b" not in capsys.readouterr().out
    for separator in ",;":
        with (tmp_path / "r.csv").open(newline="") as file:
            cells = [text for line in csv.reader(file, delimiter=separator) for text in line]
        assert not [text for text in cells if text.startswith(tuple("=+-@"))]
    assert not re.search(r"(?<!\\)[<\[]|x\|", (tmp_path / "r.md").read_text())
    tags = {x.tag.partition("}")[2] for x in ElementTree.parse(tmp_path / "r.svg").iter()}
    assert "polyline" in tags
    assert not tags & {"img", "script"}


@pytest.mark.parametrize(
    ("other", "sizes"),
    [
        (sweep(batches=(32,)), [8]),
        (sweep(batches=(16, 32)), [6, 4]),
        (sweep(batches=(32,), cpu="Another CPU"), [6, 2]),
    ],
)
def test_only_other_cells_of_the_same_machine_are_merged(other, sizes):
    assert [len(part.rows) for part in merged([sweep(), other])] == sizes


def test_a_failed_backend_is_in_no_plot_of_times(tmp_path):
    run = sweep()
    for row in run.rows[1::2]:
        row.status, row.reason = "mismatch", "it is wrong"
    assert main(["report", *saved(tmp_path, run), "--svg", "r.svg"]) == 0
    assert ">second" not in (tmp_path / "r.svg").read_text()


def test_a_report_never_replaces_its_input(tmp_path):
    (file,) = saved(tmp_path, sweep())
    assert main(["report", file, "--csv", file]) == 2
