"""Runs the parity gate on one backend, and records the verdict in its row."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from samegraph.config.precisions import is_narrow
from samegraph.enums import Mode, Precision, Verdict
from samegraph.execution.context import RunContext, start_backend
from samegraph.execution.program_cache import cache_verdict
from samegraph.execution.rows import apply_verdict
from samegraph.ipc.process import Worker
from samegraph.ipc.protocol import BackendService
from samegraph.parity.reference_data import ReferenceData
from samegraph.results.records import Parity, Row
from samegraph.run_config import BackendSpec


class ParityCheck:
    """One run of the gate. A pass is cached in `verdict_file`, and a failure is diagnosed."""

    def __init__(
        self, context: RunContext, backend: BackendSpec, row: Row, verdict_file: Path
    ) -> None:
        self._context, self._backend, self._row = context, backend, row
        self._verdict_file = verdict_file
        self._precision = context.config.target.precision
        self._reference_data = context.reference_data(row.mode)
        self._prepared = context.prepared.for_mode(row.mode)
        self._fp32_worker: Worker[BackendService] | None = None

    @property
    def needs_fp32(self) -> bool:
        """Whether to check in fp32 first, as a narrow precision's wide bounds hide small faults."""
        graph = self._prepared.graph
        # `unsupported_reason` says why the model has no canonical graph.
        runs_as_it_is = graph.stored_dtypes or (graph.unsupported_reason and not graph.training)
        return is_narrow(self._precision) and not runs_as_it_is

    def run(self, worker: Worker[BackendService]) -> None:
        """Check the backend in this worker. It may be called in another thread."""
        self._record(self._check(worker), worker, self._precision)

    def passes_in_fp32(self, layout: str) -> bool:
        """Check the same backend in fp32, in a worker of its own. Only a failure is recorded."""
        config, mode, prepared = self._context.config, self._row.mode, self._prepared
        if config.on_gpu:
            # Use the graph that the reference evaluated, whose batch may be smaller. The timed
            # batch may fit on the GPU only in the narrow precision.
            path, ref = prepared.for_reference
            prepared = replace(prepared, path=path, ref=ref)
        target = replace(config.target, precision=Precision.FP32)
        self._fp32_worker = start_backend(
            self._context.launcher, self._backend, mode, config.device, target, config.timeout
        ).worker
        with closing(self._fp32_worker) as worker:
            prepared.load_into(worker.rpc(), mode, layout)
            parity = self._check(worker)
            if parity.verdict == Verdict.FAIL:
                parity.detail = f"in fp32, {parity.detail}"
                self._record(parity, worker, Precision.FP32)
        return parity.verdict != Verdict.FAIL

    def cancel(self) -> None:
        """Kill the worker of the fp32 check, if there is one."""
        if self._fp32_worker:
            self._fp32_worker.kill()

    def _check(self, worker: Worker[BackendService]) -> Parity:
        return worker.rpc(self._prepared.tracing_seconds).check(str(self._reference_data))

    def _record(self, parity: Parity, worker: Worker[BackendService], precision: Precision) -> None:
        apply_verdict(self._row, parity)
        cache_verdict(self._verdict_file, parity)
        # A decoder has several graphs, and its check already names a node that fails alone.
        diagnoses = self._context.config.diagnoses and self._row.mode != Mode.GENERATE
        if parity.verdict == Verdict.FAIL and diagnoses:
            from samegraph.execution.diagnosis import Diagnosis  # slow to import

            reference_data = ReferenceData(self._reference_data, precision)
            Diagnosis(self._context, self._row, worker, reference_data).run()
