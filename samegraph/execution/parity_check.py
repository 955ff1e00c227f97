"""Puts one backend's worker through the gate."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from samegraph.config.precisions import is_narrow
from samegraph.config.run_config import Choice
from samegraph.execution.context import Setting, start_backend
from samegraph.execution.rows import settle
from samegraph.execution.verdict_cache import remember
from samegraph.ipc.process import Worker
from samegraph.parity.reference_data import Evidence
from samegraph.results.records import Parity, Row


class Check:
    def __init__(self, setting: Setting, choice: Choice, row: Row, verdict_file: Path) -> None:
        self._setting, self._choice, self._row = setting, choice, row
        self._verdict_file, self._evidence = verdict_file, setting.evidence(row.mode)
        self._subject = setting.subject.for_mode(row.mode)
        self._fp32_worker: Worker | None = None

    @property
    def needs_fp32(self) -> bool:
        """A narrow precision's bounds would let small faults of the converter through."""
        graph = self._subject.graph
        has_no_graph = graph.opaque and not graph.training
        return is_narrow(self._setting.plan.target.precision) and not has_no_graph

    def run(self, worker: Worker) -> None:
        """Settles the row. It may run in another thread."""
        self._settle(self._ask(worker), worker, self._row.precision)

    def _settle(self, parity: Parity, worker: Worker, precision: str) -> None:
        settle(self._row, parity)
        remember(self._verdict_file, parity)
        if parity.verdict == "fail":
            from samegraph.execution.diagnosis import Diagnosis  # slow to import

            Diagnosis(self._setting, self._row, worker, Evidence(self._evidence, precision)).run()

    def abandon(self) -> None:
        if self._fp32_worker:
            self._fp32_worker.kill()

    def _ask(self, worker: Worker) -> Parity:
        seconds = self._subject.tracing_seconds
        return Parity(**worker.call("check", seconds, evidence=str(self._evidence)))

    def passes_in_fp32(self, data_format: str) -> bool:
        """Check the same backend in fp32, in a worker of its own. A failure settles the row."""
        setting, plan, mode = self._setting, self._setting.plan, self._row.mode
        subject = self._subject
        if plan.device.kind != "cpu":  # the timed batch may fit only in the narrow precision
            path, handle = subject.for_reference
            subject = replace(subject, path=path, handle=handle)
        settings = mode, plan.device, replace(plan.target, precision="fp32"), plan.timeout
        self._fp32_worker = start_backend(setting.launcher, self._choice, *settings).worker
        with closing(self._fp32_worker) as worker:
            subject.load_into(worker, mode, data_format)
            parity = self._ask(worker)
            if parity.verdict == "fail":
                self._settle(replace(parity, detail=f"in fp32, {parity.detail}"), worker, "fp32")
        return parity.verdict != "fail"
