"""The names, parameters and flags that the docs show. A release may add to them, but drop none."""

import inspect
import re
from dataclasses import fields, is_dataclass

import pytest

import samegraph
from samegraph import extending
from samegraph.cli.main import main
from tests.golden.expected_files import EXPECTED, expected_json

COMMANDS = (
    *("run", "verify", "latency", "profile", "train", "evaluate"),
    *("report", "compare", "export", "list", "doctor", "install"),
)


def members(value):
    """A class's public attributes, or a function's parameters with their position and default."""
    if inspect.isclass(value):
        names = [field.name for field in fields(value)] if is_dataclass(value) else []
        inherited = dir(RuntimeError)
        return sorted({*names, *(x for x in dir(value) if x[0] != "_" and x not in inherited)})
    parameters = inspect.signature(value).parameters.values()
    return [
        f"{position} {parameter.replace(annotation=parameter.empty)}"
        for position, parameter in enumerate(parameters)
    ]


@pytest.mark.parametrize("module", [samegraph, extending], ids=lambda module: module.__name__)
def test_every_documented_name_is_kept(module):
    actual = {name: members(getattr(module, name)) for name in module.__all__}
    for name, expected in expected_json(f"api-{module.__name__}.json", actual).items():
        assert set(actual[name]) >= set(expected), name


def test_every_command_keeps_its_flags(capsys):
    actual = {}
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        actual[command] = sorted(re.findall(r"^  (--[a-z0-9-]+)", capsys.readouterr().out, re.M))
    for command, expected in expected_json("flags.json", actual).items():
        assert set(actual[command]) >= set(expected), command


def test_results_compare_and_print_as_plain_text():
    results = samegraph.load_results(EXPECTED.parent.parent / "samples" / "results-format-1.json")
    row = results.rows[0]
    assert isinstance(results, samegraph.Results)
    assert isinstance(row, samegraph.Row)
    words = [row.mode, row.status, row.parity.verdict, row.precision, *row.phases]
    assert repr(words) == "['infer', 'ok', 'pass', 'fp32', 'inference']"
    assert f"{row.mode} {row.status}" == "infer ok"
    assert row.label in str(results)
