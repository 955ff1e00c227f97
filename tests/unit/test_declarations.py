"""Lists that are kept by hand agree with the code that they describe."""

import shlex
import tomllib
from dataclasses import fields
from importlib import import_module

import pytest

from samegraph.cli.commands import COMMANDS
from samegraph.cli.main import main
from samegraph.cli.parsing import parse
from samegraph.config.option_groups import Options, declared_options
from samegraph.config.settings import LABELS, RunSettings, Use, settings_in
from samegraph.results.records import Row
from tests.support.commands import ROOT


def test_the_wheel_has_every_package():
    folders = ("samegraph", "converters", "data", "runners", "zoo")
    found = {
        ".".join(file.parent.relative_to(ROOT).parts).removeprefix("samegraph.")
        for folder in folders
        for file in (ROOT / folder).rglob("__init__.py")
    }
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {name.removeprefix("samegraph.") for name in listed} == found


def test_every_benchmark_that_make_runs_can_be_imported():
    scripts = [x for x in ROOT.glob("benchmarks/*/*.py") if "__main__" in x.read_text()]
    assert scripts
    for script in scripts:
        import_module(".".join(script.relative_to(ROOT).with_suffix("").parts))


def test_every_setting_has_an_option_and_a_field_in_the_row_if_it_is_shown():
    options = {name for command in COMMANDS.values() for name in declared_options(command.groups)}
    assert {each.name for each in fields(RunSettings)} <= options
    assert {*LABELS, *settings_in(Use.CSV)} <= {each.name for each in fields(Row)}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    text = capsys.readouterr().out
    assert text.index("examples:") < text.index("--help")
    for example in COMMANDS[name].examples:
        words = shlex.split(example.removeprefix(name))
        assert Options(COMMANDS[name].groups, parse(name, words, True)).values
