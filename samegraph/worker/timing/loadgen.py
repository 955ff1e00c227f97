"""One trial of an MLPerf scenario, in a worker. LoadGen sends the queries and judges the result."""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any

from samegraph.config.mlperf import MULTI_STREAM_SAMPLES, LoadGenTrial

# The size of LoadGen's query sample library. It holds no data: every step runs the same batch.
_LIBRARY_SIZE = 1024
# LoadGen's log has JSON after this prefix. `_RESULTS` are the starts of the lines to return.
_PREFIX = ":::MLLOG "
_RESULTS = (_PREFIX + '{"key": "result_', _PREFIX + '{"key": "early_stopping_l')


def run_trial(
    step: Callable[[], None], batch_size: int, folder: Path, trial: LoadGenTrial
) -> dict[str, Any]:
    """Let LoadGen call `step` for its queries. Returns its log, by key."""
    import mlperf_loadgen as loadgen

    logs = loadgen.LogSettings()
    logs.enable_trace = False
    logs.log_output.outdir = str(folder)
    folder.mkdir(parents=True, exist_ok=True)
    system = _SystemUnderTest(loadgen, step, batch_size)
    receive = system.enqueue if trial.scenario == "server" else system.answer
    sut = loadgen.ConstructSUT(receive, lambda: None)
    library = loadgen.ConstructQSL(_LIBRARY_SIZE, _LIBRARY_SIZE, lambda _: None, lambda _: None)
    settings = _settings(loadgen, trial, batch_size)

    def run() -> None:
        try:
            # Name an empty audit file, or LoadGen would obey any audit.config in the cwd.
            loadgen.StartTestWithLogSettings(sut, library, settings, logs, os.devnull)
        finally:
            system.waiting.put(None)  # tells `serve` that the trial is over

    if trial.scenario == "server":
        sender = Thread(target=run)
        sender.start()
        system.serve()
        sender.join()
    else:
        run()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(sut)
    if system.error:
        raise system.error
    lines = (folder / "mlperf_log_detail.txt").read_text(errors="replace").splitlines()
    entries = (json.loads(line[len(_PREFIX) :]) for line in lines if line.startswith(_RESULTS))
    return {entry["key"]: entry["value"] for entry in entries}


def _settings(loadgen: Any, trial: LoadGenTrial, batch: int) -> Any:
    rate, bound_ms = trial.rate, trial.bound_ms
    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, trial.scenario.title().replace("-", ""))
    settings.min_query_count = trial.queries
    settings.mode = loadgen.TestMode.PerformanceOnly
    settings.min_duration_ms = math.ceil(1000 * trial.seconds)
    settings.single_stream_expected_latency_ns = 1e9 / rate
    settings.multi_stream_samples_per_query = MULTI_STREAM_SAMPLES
    settings.multi_stream_expected_latency_ns = 1e9 * MULTI_STREAM_SAMPLES / rate
    settings.offline_expected_qps = settings.server_target_qps = rate
    if bound_ms is not None:
        settings.server_target_latency_ns = math.ceil(1e6 * bound_ms)
        # Abort the trial once the queue is 20 times what the bound allows: it has failed by then.
        settings.server_max_async_queries = math.ceil(20 * rate * bound_ms / 1000) + 20 * batch
    return settings


class _SystemUnderTest:
    """Answers LoadGen's queries in batches. Shapes are fixed, so a partial batch costs no less."""

    def __init__(self, loadgen: Any, step: Callable[[], None], batch_size: int) -> None:
        self._loadgen, self._step, self._batch_size = loadgen, step, batch_size
        self.waiting: SimpleQueue[Any] = SimpleQueue()
        self.error: Exception | None = None

    def answer(self, samples: Sequence[Any]) -> None:
        for start in range(0, len(samples), self._batch_size):
            try:
                if self.error is None:
                    self._step()
            except Exception as error:
                # Save the error for later and keep answering, or LoadGen would wait for ever.
                self.error = error
            batch = samples[start : start + self._batch_size]
            answers = [self._loadgen.QuerySampleResponse(sample.id, 0, 0) for sample in batch]
            self._loadgen.QuerySamplesComplete(answers)

    def enqueue(self, samples: Sequence[Any]) -> None:
        for sample in samples:
            self.waiting.put(sample)

    def serve(self) -> None:
        """Answer queued samples until the trial ends, without waiting for a batch to fill."""
        is_over = False
        while not is_over:
            batch = [self.waiting.get()]
            while len(batch) < self._batch_size and not self.waiting.empty():
                batch.append(self.waiting.get())
            is_over = batch[-1] is None
            self.answer([sample for sample in batch if sample is not None])
