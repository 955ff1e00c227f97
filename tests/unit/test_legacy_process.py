"""The channel to a legacy subprocess, whose Python here is the current one."""

import json
import os
import sys

import numpy as np
import pytest

from samegraph.errors import Failure
from samegraph.ipc.legacy_process import SETTINGS, LegacyProcess

SOURCE = """
import os, time

ticks = iter(range(10**6))
time.perf_counter = lambda: 0.5 * next(ticks)
alive = []

def configure():
    return {"alive": len(alive)}

class Program:
    def __init__(self):
        alive.append(1)

    def __del__(self):
        alive.pop()

    def echo(self, value):
        return value

    def fail(self):
        raise KeyError("planted")

    def leave(self):
        os._exit(3)
"""


class Owner:
    pass


@pytest.fixture
def legacy(tmp_path, monkeypatch):
    (tmp_path / "framework.py").write_text(SOURCE)
    monkeypatch.setenv(SETTINGS, json.dumps([sys.executable, dict(os.environ)]))
    made = LegacyProcess(tmp_path / "framework.py")
    made.call("configure")
    yield made
    with pytest.raises(Failure, match="exited with code 3"):
        made.create(made)("leave")


@pytest.mark.parametrize(
    "array",
    [np.ones((), np.float32), np.zeros((2, 0)), np.arange(10**6).reshape(1000, -1).T],
    ids=["scalar", "empty", "large and transposed"],
)
def test_arrays_arrive_whole(legacy, array):
    (echoed,) = legacy.create(legacy)("echo", value={"größe": [array]})["größe"]
    np.testing.assert_array_equal(echoed, array, strict=True)


def test_the_clock_is_the_legacy_processs_own_and_runs_only_inside_calls(legacy):
    call = legacy.create(legacy)
    before = legacy.busy_ns()
    call("echo", value=np.zeros(10**6))
    assert legacy.busy_ns() - before == 500_000_000


def test_an_error_is_told_and_the_legacy_process_goes_on(legacy):
    call = legacy.create(legacy)
    with pytest.raises(RuntimeError, match="KeyError: 'planted'"):
        call("fail")
    assert call("echo", value=1) == 1


def test_a_program_ends_with_its_owner(legacy):
    owner = Owner()
    legacy.create(owner)
    assert legacy.call("configure")["alive"] == 1
    del owner
    assert legacy.call("configure")["alive"] == 0
