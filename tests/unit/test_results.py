"""Stored results and the public API, both of which later releases must keep."""

import inspect
import json
from dataclasses import fields
from pathlib import Path

import pytest

import samegraph
from samegraph.api import Results
from samegraph.reports.text import render
from samegraph.results.files import write_json
from tests.support.rows import row

SAMPLE = Path(__file__).parent.parent / "samples" / "results-format-1.json"


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize(
    "kind", ["", "-latency", "-profile", "-training", "-trained", "-scaling", "-sweep"]
)
def test_format_1_opens_whole(tmp_path, kind):
    sample = SAMPLE.with_stem(SAMPLE.stem + kind)
    write_json(samegraph.load_results(sample), tmp_path / "again.json")
    assert contains(*(json.loads(path.read_text()) for path in (tmp_path / "again.json", sample)))


def test_the_table_of_the_sample():
    table = render(samegraph.load_results(SAMPLE))
    assert table + "\n" == SAMPLE.with_suffix(".txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_another_program(tmp_path, encoding):
    plain = json.loads(SAMPLE.read_text())
    (tmp_path / "r.json").write_text(json.dumps(plain, indent=2), encoding, newline="\r\n")
    assert samegraph.load_results(tmp_path / "r.json") == samegraph.load_results(SAMPLE)


def shouted(plain):
    if isinstance(plain, list):
        return [*map(shouted, plain)]
    if not isinstance(plain, dict):
        return plain
    ours = ("mode", "status", "verdict", "backend", "device")
    return {k.upper(): x.upper() if k in ours else shouted(x) for k, x in plain.items()}


def test_letter_case_changes_nothing_that_is_shown(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(shouted(json.loads(SAMPLE.read_text()))))
    assert str(samegraph.load_results(tmp_path / "r.json")) == str(samegraph.load_results(SAMPLE))


def test_a_key_of_a_later_release_is_named_and_passed_over(tmp_path):
    plain = json.loads(SAMPLE.read_text())
    plain["results"][0]["added_later"] = 1
    (tmp_path / "r.json").write_text(json.dumps(plain))
    results = samegraph.load_results(tmp_path / "r.json")
    assert results.rows == samegraph.load_results(SAMPLE).rows
    assert "'added_later'" in results.warnings[-1]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"median_ms"', '"medain_ms"', "missing required field `median_ms`"),
        ('"batch_size": 64', '"batch_size": 6.4', r"got `float` - at `results\[0\].batch_size`"),
        ('"batch_size": 64', '"batch_size": 0', "batch_size must be above zero"),
        ('"samples_ms": [[', '"samples_ms": [[NaN, ', "holds NaN"),
        ('"samples_ms": [[', '"samples_ms": [["nan", ', r"samples_ms\[0\]\[0\]"),
        ('"ci_ms": [', '"ci_ms": [1, ', "a broken interval"),
        ('"mode": "infer"', '"mode": "both"', r"'both' - at `results\[0\].mode`"),
    ],
)
def test_a_wrong_value_is_named(tmp_path, old, new, cause):
    text = json.dumps(json.loads(SAMPLE.read_text()))
    (tmp_path / "r.json").write_text(text.replace(old, new, 1))
    with pytest.raises(ValueError, match=cause):
        samegraph.load_results(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not JSON"),
        ("[]", "no 'format'"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "environment": {}}', "missing required field `results`"),
        ('{"format": 1, "environment": {}, "results": [{"model": "m"}]}', "`graph`"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        samegraph.load_results(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("statuses", "named", "is_ok"),
    [
        (["ok", "unsupported"], False, True),
        (["ok", "unavailable"], False, False),
        (["ok", "unsupported"], True, False),
        (["unavailable"], False, False),
        (["ok", "inconclusive"], False, False),
        (["ok", "out_of_memory"], False, False),
    ],
)
def test_when_a_run_is_ok(statuses, named, is_ok):
    rows = [row("b", status=status, named=named, phases={}) for status in statuses]
    assert Results(environment={}, rows=rows).ok == is_ok


def test_the_public_api():
    types = {"Parity", "Phase", "Results", "Row"}
    functions = {"benchmark", "verify", "train", "evaluate"}
    others = {"bisect", "compare", "generate", "load_results"}
    assert set(samegraph.__all__) == types | functions | others
    for name in functions:
        parameters = inspect.signature(getattr(samegraph, name)).parameters
        assert list(parameters) == ["model", "example_inputs", "options"]
    names = {field.name for field in fields(samegraph.Results)}
    assert names >= {"environment", "rows", "warnings", "interrupted"}
