"""Puts one backend's worker through the gate."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from samegraph.config.precisions import is_narrow
from samegraph.config.run_config import BackendSpec
from samegraph.execution.context import RunContext, start_backend
from samegraph.execution.rows import apply_verdict
from samegraph.execution.verdict_cache import remember
from samegraph.ipc.process import Worker
from samegraph.parity.reference_data import ReferenceData
from samegraph.results.records import Parity, Row


class ParityCheck:
    def __init__(
        self, context: RunContext, backend: BackendSpec, row: Row, verdict_file: Path
    ) -> None:
        self._context, self._backend, self._row = context, backend, row
        self._verdict_file, self._evidence = verdict_file, context.reference_data(row.mode)
        self._prepared = context.prepared.for_mode(row.mode)
        self._fp32_worker: Worker | None = None

    @property
    def needs_fp32(self) -> bool:
        """A narrow precision's bounds would let small faults of the converter through."""
        graph = self._prepared.graph
        has_no_graph = graph.unsupported_reason and not graph.training
        return is_narrow(self._context.config.target.precision) and not has_no_graph

    def run(self, worker: Worker) -> None:
        """Settles the row. It may run in another thread."""
        self._settle(self._ask(worker), worker, self._row.precision)

    def _settle(self, parity: Parity, worker: Worker, precision: str) -> None:
        apply_verdict(self._row, parity)
        remember(self._verdict_file, parity)
        if parity.verdict == "fail":
            from samegraph.execution.diagnosis import Diagnosis  # slow to import

            Diagnosis(
                self._context, self._row, worker, ReferenceData(self._evidence, precision)
            ).run()

    def abandon(self) -> None:
        if self._fp32_worker:
            self._fp32_worker.kill()

    def _ask(self, worker: Worker) -> Parity:
        seconds = self._prepared.tracing_seconds
        return Parity(**worker.call("check", seconds, reference_data=str(self._evidence)))

    def passes_in_fp32(self, data_format: str) -> bool:
        """Check the same backend in fp32, in a worker of its own. A failure settles the row."""
        context, config, mode = self._context, self._context.config, self._row.mode
        prepared = self._prepared
        if config.device.kind != "cpu":  # the timed batch may fit only in the narrow precision
            path, ref = prepared.for_reference
            prepared = replace(prepared, path=path, ref=ref)
        settings = mode, config.device, replace(config.target, precision="fp32"), config.timeout
        self._fp32_worker = start_backend(context.launcher, self._backend, *settings).worker
        with closing(self._fp32_worker) as worker:
            prepared.load_into(worker, mode, data_format)
            parity = self._ask(worker)
            if parity.verdict == "fail":
                self._settle(replace(parity, detail=f"in fp32, {parity.detail}"), worker, "fp32")
        return parity.verdict != "fail"
