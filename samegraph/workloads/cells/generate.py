"""The cell of `generate`."""

from pathlib import Path
from typing import cast

from samegraph.enums import Mode
from samegraph.execution.program_cache import has_cached_verdicts
from samegraph.execution.session import BackendSession
from samegraph.generation.decoder import LOGITS
from samegraph.graph.model import Array
from samegraph.graph.store import load_arrays
from samegraph.ipc.protocol import GenerationService
from samegraph.measurements.measurement import Stage
from samegraph.results.measures import Generation
from samegraph.results.records import Row
from samegraph.run_config import BackendSpec
from samegraph.stats.agreement import agreement
from samegraph.workloads.cells.cell import PreparedRun
from samegraph.workloads.cells.timing import TimingCell

# A step that reads less than this may be served from the processor's caches, not from memory.
_BEYOND_CACHES = 100_000_000


class GenerateCell(TimingCell):
    """Times prefill and decode, and compares the backends' logits with each other."""

    def __init__(self, run: PreparedRun, mode: Mode) -> None:
        assert run.context.prepared.decoder_facts is not None
        self._facts = run.context.prepared.decoder_facts
        self._logits: dict[str, Array] = {}
        """By a backend's label, its logits after prefill and after each step."""
        self._peak: float | None = None
        """The highest memory bandwidth that any backend has reached, in bytes per second."""
        super().__init__(run, mode)

    def run(self) -> None:
        context = self._run.context
        is_cached = has_cached_verdicts(Path(str(context.prepared.ref.file)))
        # Evaluate the reference before any backend holds the weights, if it is sure to be needed.
        if not (is_cached or self._config.settings.no_verify):
            context.reference_data(self._mode)
        super().run()

    def rows(self) -> list[Row]:
        rows = super().rows()
        for row in rows:
            tokens = {"prefill": self._facts.prompt_tokens, "decode": 1}
            for name, phase in (row.phases or {}).items():
                phase.tokens_per_second = tokens[name] * phase.samples_per_second
            row.generation = Generation(
                bytes_per_step=self._facts.bytes_per_step, peak_bytes_per_second=self._peak
            )
            baseline = row.baseline or ""
            if row.label != baseline and self._logits.keys() >= {row.label, baseline}:
                logits = self._logits[baseline], self._logits[row.label]
                row.generation.agreement = agreement(baseline, *logits)
        return rows

    def _new_session(self, backend: BackendSpec) -> BackendSession:
        session = super()._new_session(backend)
        decoder, row = self._run.context.prepared.ref.decoder, session.row
        assert decoder is not None
        row.parameters, row.prompt_tokens = self._facts.parameters, self._facts.prompt_tokens
        row.new_tokens = decoder.new_tokens
        return session

    def _measure(self, stage: Stage, session: BackendSession) -> None:
        super()._measure(stage, session)
        if stage == Stage.AFTER_ROUNDS:
            self._after_rounds(session, "logits", self._store_logits)
            if self._facts.bytes_per_step > _BEYOND_CACHES:
                self._after_rounds(session, "bandwidth", self._measure_bandwidth)

    def _store_logits(self, session: BackendSession) -> None:
        ref = session.context.prepared.ref
        index = session.rpc().store_outputs(ref.inputs, ref.folder)
        self._logits[session.row.label] = load_arrays(index, Path(ref.folder))[LOGITS]

    def _measure_bandwidth(self, session: BackendSession) -> None:
        rate = cast(GenerationService, session.rpc()).read_bandwidth()
        self._peak = max(rate, self._peak or 0)
