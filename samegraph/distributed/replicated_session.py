"""A backend that runs as several replicas, and the companions that it is compared with.

A companion is an extra session without a row of its own: one replica alone, which gives the
scaling efficiency, or the replicas without the all-reduce, which gives the cost of communication.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

from samegraph.config.identity import Identity
from samegraph.config.replication import INDEPENDENT, PARAMETER_SERVER, Replication
from samegraph.distributed.host import Host
from samegraph.distributed.replica_check import check_replica_group
from samegraph.distributed.replica_group import ReplicaGroup, why_update_unsupported
from samegraph.enums import Mode, Status, Verdict
from samegraph.execution.context import RunContext
from samegraph.execution.program_cache import cache_verdict
from samegraph.execution.rows import apply_verdict
from samegraph.execution.session import BackendSession
from samegraph.ipc.protocol import BACKEND_SERVICE, TRAINING_SERVICE
from samegraph.ipc.replies import TrainReply
from samegraph.results.measures import Memory, ReplicaInfo, Scaling
from samegraph.run_config import BackendSpec
from samegraph.stats.scaling import fill_scaling
from samegraph.system.limits import usable_cores

# The intended length of one call of `ReplicatedSession.train`.
_SECONDS_PER_CALL = 1.0
_NO_BUCKETS = "{} has no buckets here, so --bucket-mb does not apply to it."


def new_session(
    context: RunContext, backend: BackendSpec, mode: Mode, hosts: Sequence[Host] = ()
) -> BackendSession:
    """A session with as many replicas as the config asks for, on these hosts or this one."""
    config = context.config
    if (replication := config.replication) is None:
        service = TRAINING_SERVICE if config.streams_data else BACKEND_SERVICE
        return BackendSession(context, backend, mode, service)
    threads = replication.per_host * config.settings.threads
    if config.is_timed and threads > (cores := usable_cores()):
        warning = f"The replicas' {threads} threads share {cores} cores, which limits scaling."
        context.results.warn(warning)
    single = _SingleReplica(context, backend, mode)
    independent = replace(replication, update=INDEPENDENT)
    # Inference has no gradients to all-reduce.
    if mode == Mode.INFER:
        return ReplicatedSession(single, independent, hosts)
    session = ReplicatedSession(single, replication, hosts)
    # `train`, which streams data, does not measure the cost of communication.
    if config.is_timed and not config.streams_data and replication.all_reduces:
        session.independent = ReplicatedSession(single, independent, hosts)
    return session


class _SingleReplica(BackendSession):
    """The companion with one replica.

    It verifies the converter, chooses the layout, and is the baseline of the scaling efficiency.
    """

    @property
    def title(self) -> str:
        return f"{super().title}, one replica"

    def warm_up(self) -> None:
        super().warm_up()
        self.step_ms = dict(list(self.step_ms.items())[-1:])  # time only whole steps


class ReplicatedSession(BackendSession):
    """A session whose worker is a `ReplicaGroup`."""

    def __init__(
        self, single: BackendSession, replication: Replication, hosts: Sequence[Host]
    ) -> None:
        super().__init__(single.context, single.backend, single.row.mode)
        self._single, self._replication, self._hosts = single, replication, hosts
        self.independent: ReplicatedSession | None = None
        """The companion whose replicas skip the all-reduce, to show what the all-reduce costs."""
        self._steps_per_call = 1
        row, config = self.row, self.config
        row.replicas = replication.count
        if row.mode == Mode.TRAIN:
            row.variable_update = replication.update
            row.bucket_mb = replication.bucket_mb if replication.all_reduces else None
        if reason := why_update_unsupported(self.backend, row.mode, replication):
            row.status, row.reason = Status.UNSUPPORTED, reason
        self.has_failed = self._is_unsupported = bool(reason)
        has_server = row.variable_update == PARAMETER_SERVER
        self.scaling = row.scaling = Scaling(
            global_batch_size=replication.count * row.batch_size,
            parameter_device=replication.parameter_device if has_server else None,
            # One entry for each replica, which says where it runs.
            seats=[
                ReplicaInfo(host=host, device=str(device))
                for host in config.host_names or [None]
                for device in config.gpus or [config.device] * replication.per_host
            ],
        )

    @property
    def title(self) -> str:
        kind = "independent replicas" if self.row.variable_update == INDEPENDENT else "replicas"
        return f"{super().title}, {self.row.replicas} {kind}"

    @property
    def with_companions(self) -> list[BackendSession]:
        if self._is_unsupported:
            return []
        return [self._single, self, self.independent] if self.independent else [self._single, self]

    @property
    def group(self) -> ReplicaGroup:
        """The running workers."""
        assert isinstance(self._worker, ReplicaGroup)
        return self._worker

    def start(self) -> None:
        # Run the gate before any step. A faulty replica that skips the all-reduce would leave the
        # others waiting in that step.
        single, row = self._single, self.row
        if check := single.pending_check():
            check()
        if single.has_failed and not self.is_checked:
            self.has_failed = True
            row.status, row.reason = single.row.status, single.row.reason
            row.parity, row.version = single.row.parity, single.row.version
        else:
            super().start()

    def pending_check(self) -> None:
        return None  # `start` has run it

    def warm_up(self) -> None:
        super().warm_up()
        # Warm up with one whole block too, now that a step's length is known.
        for phases in self.step_ms:
            self.block(phases)

    def train(self, count: int, crc: int) -> TrainReply:
        # Ask for about a second's worth of steps. It is a count and not a deadline, since all
        # replicas must take the same number of steps.
        count = min(count, self._steps_per_call)
        began = time.monotonic()
        reply = super().train(count, crc)
        self._steps_per_call = max(1, int(count * _SECONDS_PER_CALL / (time.monotonic() - began)))
        return reply

    def measure_memory(self) -> None:
        """Measure each replica's peak memory in fresh workers, once the layout has been chosen."""
        self.show_progress("measuring memory")
        with closing(self._new_group()) as group:
            group.start(self._layouts[0])
            self._record_memory(group, group.rpc().measure_memory())

    def record_training_memory(self) -> None:
        self._record_memory(self.group, self.group.rpc().peak_memory())

    def release(self) -> None:
        self.close()

    def finish_row(self) -> None:
        companions = {"efficiency": self._single, "communication": self.independent}
        for figure, other in companions.items():
            if self.row.status == Status.OK and other and other.row.status != Status.OK:
                self.row.missing_phases[figure] = f"{other.title}: {other.row.problem}"
        independent = self.independent.record if self.independent else None
        fill_scaling(self.record, self._single.record, independent)

    def _new_group(self) -> ReplicaGroup:
        return ReplicaGroup(self, self._replication, self._hosts)

    def _start_worker(self) -> None:
        row = self.row
        self._layouts = self._single._layouts[:1]
        self.show_progress("starting")
        group = self._worker = self._new_group()
        self._each_details = group.start(self._layouts[0])
        seconds = max(details.pop("import_seconds") for details in self._each_details)
        self._details = self._each_details[0]
        row.version, row.framework = self._details["version"], self._runner.framework.name
        if not (self.config.settings.no_verify or self.is_checked):
            self._check_replicas()
        if self.config.is_timed:
            row.startup_seconds["import"] = seconds

    def _program_identity(self) -> Identity:
        return super()._program_identity() | {
            "replication": asdict(self._replication),
            "hosts": self.config.host_names,
            "GPUs": [*map(asdict, self.config.gpus)],
            "each replica's framework": self._each_details,
        }

    def _check_replicas(self) -> None:
        """Verify the replicas together, and merge that verdict with the single replica's."""
        alone = self._single.row.parity
        if alone.verdict != Verdict.PASS:
            apply_verdict(self.row, alone)
            return
        file, together = self._cached_verdict(self._layouts[0])
        if together is None:
            self.show_progress("checking parity")
            together = check_replica_group(self.group, self._replication.all_reduces)
            cache_verdict(file, together)
        together.margins = alone.margins | together.margins
        # Only the single replica is checked node by node, so take its errors for each node.
        together.node_shares = alone.node_shares
        # These are the checks in which rounding left only the tensors' magnitudes to compare.
        together.by_size_alone = alone.by_size_alone + together.by_size_alone
        together.cached = alone.cached and together.cached
        apply_verdict(self.row, together)

    def _build(self) -> None:
        super()._build()
        row, replication = self.row, self._replication
        row.startup_seconds = {"import": row.startup_seconds["import"]}
        row.data_format_ms = self._single.row.data_format_ms
        row.cpu_operators = self._single.row.cpu_operators
        self.scaling.engine, self.scaling.bucket_mb = self.group.rpc().engine()
        if replication.all_reduces and replication.bucket_mb and not self.scaling.bucket_mb:
            self.context.results.warn(_NO_BUCKETS.format(row.label))

    def _record_memory(self, group: ReplicaGroup, memory: Memory) -> None:
        replicas = self.scaling.seats
        peaks = [peak for own in group.each(lambda x: x.allocator_peaks()) for peak in own]
        # `peaks` is the framework's own count. `held` is NVML's, and is stored as `card_bytes`.
        held = group.gpu_bytes() or [None] * len(replicas)
        for replica, peak, on_gpu in zip(replicas, peaks, held, strict=True):
            replica.allocator_bytes, replica.card_bytes = peak, on_gpu
        memory.allocator_bytes = max(filter(None, peaks), default=None)
        memory.card_bytes = max(filter(None, held), default=None)
        self.row.memory = memory
