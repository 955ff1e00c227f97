"""A backend that runs as several replicas, and those that it is measured against."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from samegraph.config.identity import Identity
from samegraph.config.replication import INDEPENDENT, PARAMETER_SERVER, Replication
from samegraph.config.run_config import BackendSpec
from samegraph.distributed.replica_check import check_replica_group
from samegraph.distributed.replica_group import ReplicaGroup, lacking_update
from samegraph.errors import Unsupported
from samegraph.execution.context import RunContext
from samegraph.execution.rows import apply_verdict
from samegraph.execution.session import BackendSession
from samegraph.execution.verdict_cache import remember
from samegraph.results.measures import Memory, ReplicaInfo, Scaling
from samegraph.results.records import Parity
from samegraph.stats.scaling import fill_scaling
from samegraph.system.limits import usable_cores

_SECONDS_PER_CALL = 1.0
_NO_BUCKETS = "{} has no buckets here, so --bucket-mb does not apply to it."


def new_session(
    context: RunContext, backend: BackendSpec, mode: str, **settings: Any
) -> BackendSession:
    if (replication := context.config.replication) is None:
        return BackendSession(context, backend, mode, **settings)
    wanted = replication.per_host * context.config.target.threads
    if context.config.timing and wanted > (cores := usable_cores()):
        context.warn(f"The replicas' {wanted} threads share {cores} cores, which limits scaling.")
    solo = _Solo(context, backend, mode)
    apart = replace(replication, update=INDEPENDENT)
    main = ReplicatedSession(context, solo, replication if mode == "train" else apart)
    is_timed = context.config.timing and not context.config.course
    if is_timed and mode == "train" and replication.exchanges:
        main.apart = ReplicatedSession(context, solo, apart)
    return main


class _Solo(BackendSession):
    """One replica by itself. It takes the converter through the gate, and chooses the layout."""

    @property
    def title(self) -> str:
        return f"{super().title}, one replica"

    def warm_up(self, is_needed: bool = True) -> None:
        super().warm_up(is_needed)
        self.step_ms = dict(list(self.step_ms.items())[-1:])


class ReplicatedSession(BackendSession):
    def __init__(self, context: RunContext, solo: BackendSession, replication: Replication) -> None:
        super().__init__(context, solo.backend, solo.row.mode)
        self._solo, self._replication = solo, replication
        self.apart: ReplicatedSession | None = None
        """The same replicas without their exchange."""
        self._wants_memory, self._stride = False, 1
        row, config, count = self.row, context.config, replication.count
        row.replicas = count
        if row.mode == "train":
            row.variable_update = replication.update
            row.bucket_mb = replication.bucket_mb if replication.exchanges else None
        if reason := lacking_update(self.backend, row.mode, replication):
            row.status, row.reason, self.has_failed = Unsupported.status, reason, True
        self._is_refused = self.has_failed
        is_served = row.variable_update == PARAMETER_SERVER
        self.scaling = row.scaling = Scaling(
            global_batch_size=count * row.batch_size,
            parameter_device=replication.parameter_device if is_served else None,
            seats=[
                ReplicaInfo(host=host, device=str(device))
                for host in config.host_names or [None]
                for device in config.gpus or [config.device] * replication.per_host
            ],
        )

    @property
    def title(self) -> str:
        is_apart = self.row.variable_update == INDEPENDENT
        return f"{super().title}, {self.row.replicas} {'independent ' * is_apart}replicas"

    @property
    def company(self) -> list[BackendSession]:
        return [] if self._is_refused else [self._solo, self, *filter(None, [self.apart])]

    @property
    def group(self) -> ReplicaGroup:
        assert isinstance(self._worker, ReplicaGroup)
        return self._worker

    def start(self) -> None:
        """The gate comes before the first step, in which a replica that skips the exchange would
        leave the others hanging.
        """
        solo = self._solo
        if check := solo.pending_check():
            check()
        if solo.has_failed and not self.is_checked:
            self.has_failed = True
            self.row.status, self.row.reason = solo.row.status, solo.row.reason
            self.row.parity, self.row.version = solo.row.parity, solo.row.version
        else:
            super().start()

    def pending_check(self) -> Callable[[], None] | None:
        return None

    def _new_team(self) -> ReplicaGroup:
        return ReplicaGroup(self._context, self.backend, self.row.mode, self._replication)

    def _start(self) -> dict[str, Any]:
        row, self._formats = self.row, [self._solo.data_format]
        if self._wants_memory and row.memory is None:
            self._measure_memory()
        self.say("starting")
        group = self._worker = self._new_team()
        self._each_details = group.start(self._formats[0])
        seconds = max(details.pop("import_seconds") for details in self._each_details)
        self._details = self._each_details[0]
        row.version, row.framework = self._details["version"], self._engine.framework.name
        if self._config.gate != "off" and not self.is_checked:
            self._check_replicas()
        if self._config.timing:
            row.startup_seconds["import"] = seconds
        return self._details

    def _program_identity(self) -> Identity:
        return super()._program_identity() | {
            "replication": asdict(self._replication),
            "hosts": self._config.host_names,
            "GPUs": [*map(asdict, self._config.gpus)],
            "each replica's framework": self._each_details,
        }

    def _check_replicas(self) -> None:
        alone = self._solo.row.parity
        file, parity = self._recalled()
        if alone.verdict != "pass":
            parity = alone
        elif parity is None:
            self.say("checking parity")
            parity = check_replica_group(self.group, self._replication.exchanges)
            remember(file, parity)
        if parity is not alone:
            parity = _with_findings_of(alone, parity)
        apply_verdict(self.row, parity)

    def _build(self) -> None:
        super()._build()
        self.row.startup_seconds = {"import": self.row.startup_seconds["import"]}
        self.row.data_format_ms = self._solo.row.data_format_ms
        self.row.cpu_operators = self._solo.row.cpu_operators
        self.scaling.engine, self.scaling.bucket_mb = self.call("engine")
        replication = self._replication
        if replication.exchanges and replication.bucket_mb and not self.scaling.bucket_mb:
            self._context.warn(_NO_BUCKETS.format(self.row.label))

    def warm_up(self, is_needed: bool = True) -> None:
        super().warm_up(is_needed)
        for phases in self.step_ms:  # now that a step's length is known
            self.block(phases)

    def learn(self, count: int, crc: int) -> Any:
        began, count = time.monotonic(), min(count, self._stride)
        made = super().learn(count, crc)
        self._stride = max(1, int(count * _SECONDS_PER_CALL / (time.monotonic() - began)))
        return made

    def measure_memory(self, searches: bool) -> None:
        """Once the layout is known."""
        self._wants_memory = True

    def _measure_memory(self) -> None:
        self.say("measuring memory")
        with closing(self._new_team()) as group:
            group.start(self._formats[0])
            self._note_memory(group, "measure")

    def note_peak_memory(self) -> None:
        self._note_memory(self.group, "peak_memory")

    def _note_memory(self, group: ReplicaGroup, method: str) -> None:
        memory, seats = Memory(**group.call(method)), self.scaling.seats
        peaks, held = group.call("allocator_peaks"), group.card_bytes() or [None] * len(seats)
        for seat, peak, on_card in zip(seats, peaks, held, strict=True):
            seat.allocator_bytes, seat.card_bytes = peak, on_card
        memory.allocator_bytes = max(filter(None, peaks), default=None)
        memory.card_bytes = max(filter(None, held), default=None)
        self.row.memory = memory

    def retire(self) -> None:
        self.close()

    def sum_up(self) -> None:
        others = {"efficiency": self._solo, "communication": self.apart}
        for what, other in others.items() if self.row.status == "ok" else ():
            if other and other.row.status != "ok":
                self.row.missing_phases[what] = f"{other.title}: {other.row.problem}"
        fill_scaling(self.record, self._solo.record, self.apart.record if self.apart else None)


def _with_findings_of(alone: Parity, together: Parity) -> Parity:
    return replace(
        together,
        margins=alone.margins | together.margins,
        node_shares=alone.node_shares,
        by_size_alone=alone.by_size_alone + together.by_size_alone,
        cached=alone.cached and together.cached,
    )
