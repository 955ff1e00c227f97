"""A signal stops the command, even if a library drops or replaces its `KeyboardInterrupt`."""

import signal
from contextlib import closing, suppress
from pathlib import Path
from threading import Thread

import numpy as np
import pytest

import samegraph
from samegraph.errors import WriteFailure
from samegraph.execution.worker_pool import WorkerPool
from samegraph.reports import page
from tests.support.projects import TIMED, command, save_with_external_data, succeeds, two_layers

SWEEP = f"--model net.onnx {TIMED} --batch-size 1,2,3 --json r.json --html r.html"
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@pytest.fixture(autouse=True)
def model(project):
    save_with_external_data(two_layers(), "net.onnx")


@pytest.fixture(autouse=True)
def default_handlers():
    """Undo what `nohup` or a shell's background job has ignored."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def drop_interrupt(number=signal.SIGTERM):
    with suppress(KeyboardInterrupt):
        signal.raise_signal(number)


def in_the_second_cell(monkeypatch, action):
    """Call `action` once, when the second cell reads the model's weights."""
    fromfile, pending = np.fromfile, [action]

    def read(*arguments, **options):
        if pending and Path("r.json").exists():
            pending.pop()()
        return fromfile(*arguments, **options)

    monkeypatch.setattr(np, "fromfile", read)


def assert_stopped_after_the_first_cell(done):
    assert done.code == 130, done.said
    results = samegraph.load_results("r.json")
    assert results.interrupted
    assert len(results.finished_cells) == 1
    assert [row.batch_size for row in results.rows if row.phases] == [1]
    assert "Interrupted" in done.out
    assert "Interrupted" in Path("r.html").read_text()


@pytest.mark.parametrize("number", SIGNALS)
def test_a_dropped_interrupt_stops_the_sweep_and_not_the_next_command(monkeypatch, number):
    in_the_second_cell(monkeypatch, lambda: drop_interrupt(number))
    assert_stopped_after_the_first_cell(command(SWEEP))
    succeeds(f"{SWEEP} --resume")
    assert [row.batch_size for row in samegraph.load_results("r.json").rows] == [1, 2, 3]


def test_a_replaced_interrupt_is_reported_as_an_interrupt(monkeypatch):
    def replace_interrupt():
        drop_interrupt()
        raise SystemError("returned a result with an exception set")

    in_the_second_cell(monkeypatch, replace_interrupt)
    assert_stopped_after_the_first_cell(command(SWEEP))


def test_an_interrupt_dropped_after_the_last_cell_sets_the_exit_code(monkeypatch):
    monkeypatch.setattr(page, "write_page", lambda *_: drop_interrupt())
    assert command(SWEEP).code == 130
    assert len(samegraph.load_results("r.json").finished_cells) == 3


def test_a_failure_to_save_after_an_interrupt_is_reported(monkeypatch):
    def fail(*_):
        raise WriteFailure("cannot write r.html")

    in_the_second_cell(monkeypatch, lambda: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(page, "write_page", fail)
    done = command(SWEEP)
    assert done.code == 1
    assert "cannot write r.html" in done.said


def test_an_ignored_signal_stays_ignored(monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_the_second_cell(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    succeeds(SWEEP)
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler


def test_an_interrupt_while_workers_are_started_ahead_is_not_replaced(monkeypatch):
    monkeypatch.setattr(Thread, "start", lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt), closing(WorkerPool()) as pool:
        pool.start_ahead({"onnxruntime": pytest.fail})
