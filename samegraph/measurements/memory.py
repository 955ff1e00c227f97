"""Peak memory, and the largest batch that fits."""

from typing import TYPE_CHECKING, Any

from samegraph.config.flag_values import given_bytes
from samegraph.config.option_groups import OptionGroup, Options, option, switch
from samegraph.config.options import SweepOptions
from samegraph.enums import Status
from samegraph.errors import UsageError
from samegraph.measurements.measurement import Measurement, Stage
from samegraph.results.measures import BatchSearch, Memory
from samegraph.results.records import Row
from samegraph.run_config import RunConfig
from samegraph.system.limits import available_memory
from samegraph.tables.formatting import figure
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row

if TYPE_CHECKING:
    from samegraph.execution.memory_probe import MemoryProbe
    from samegraph.execution.session import BackendSession


_DEFAULT_LIMIT = 0.5  # of the free memory


class MemoryOptions(OptionGroup):
    """The options of the memory measurement. Each of them turns it on."""

    title = "other measurements"
    memory: bool = switch("measure peak memory, in separate processes")
    max_batch: bool = switch("search for the largest batch that fits in memory")
    memory_limit: str | None = option(
        "cap each backend's RAM, such as 4GB (default: none; half the free RAM with --max-batch)",
        "SIZE",
    )

    @property
    def limit_bytes(self) -> int | None:
        """`--memory-limit` as a number."""
        typed = self.memory_limit
        return None if typed is None else given_bytes("--memory-limit", typed)

    def resume_key(self) -> dict[str, Any]:
        """The values that must match for `--resume` to reuse a result."""
        limit = self.limit_bytes
        is_on = self.memory or self.max_batch or limit is not None
        return {"--memory": is_on, "--max-batch": self.max_batch, "--memory-limit": limit}


class PeakMemory(Measurement):
    """Measures peak memory before the timing, so that a backend over the limit is never timed."""

    name = "memory"
    stage = Stage.BEFORE_START
    commands = (*Measurement.commands, "generate")
    option_groups = (MemoryOptions,)

    def is_requested(self, options: Options) -> bool:
        return any(options[MemoryOptions].resume_key().values())

    def check(self, config: RunConfig) -> None:
        options = config.options[MemoryOptions]
        if options.max_batch and (config.inputs or config.expect):
            raise UsageError("--inputs and --expect set the batch size, so drop --max-batch")
        if options.max_batch and len(config.options[SweepOptions].batch_size) > 1:
            raise UsageError("--max-batch takes a single --batch-size, not a list")
        if (options.limit_bytes or options.max_batch) and config.replication:
            flag = "--max-batch" if options.max_batch else "--memory-limit"
            raise UsageError(f"{flag} cannot be used with several replicas")

    def collect(self, session: "BackendSession") -> None:
        row = session.row
        if row.replicas > 1:  # `PeakMemoryAfterBuild` measures replicas
            return
        probe = _probe(session)
        with session.recording_failure():
            row.memory = probe.measure(session.context.prepared)
        may_search = row.status in (Status.OK, Status.OUT_OF_MEMORY)
        if may_search and session.config.options[MemoryOptions].max_batch:
            row.max_batch = probe.search(row.memory)

    def tables(self, groups: list[Group]) -> list[Table]:
        def cells_of(row: Row) -> list[str]:
            memory = row.memory or Memory()
            sizes = (memory.host_bytes, memory.host_loading_bytes)
            # The GPU's peak as the framework counts it, and as NVML reports it for the process.
            on_gpu = (memory.allocator_bytes, memory.card_bytes)
            return [*(figure(size, 1e6) for size in sizes + on_gpu), _largest(row.max_batch)]

        # "Host" is the peak RAM while running, and "While loading" from conversion to first call.
        header = ("Host", "While loading", "GPU tensors", "GPU process", "Max batch")
        return [table_by_row("Memory, MB", header, groups, cells_of)]

    def columns(self, row: Row) -> dict[str, Any]:
        return vars(row.memory or Memory()) | {"max_batch": row.max_batch and row.max_batch.largest}


class PeakMemoryAfterBuild(Measurement):
    """Measures what `PeakMemory` runs too early for: replicas, and a layout that `auto` chose."""

    name = "memory"
    stage = Stage.AFTER_BUILD

    def is_requested(self, options: Options) -> bool:
        return PeakMemory().is_requested(options)

    def collect(self, session: "BackendSession") -> None:
        from samegraph.distributed.replicated_session import ReplicatedSession

        if isinstance(session, ReplicatedSession):
            session.measure_memory()
        # `PeakMemory` measured the backend's default layout, but timing chose the other one.
        elif session.layout != session.usual_layout:
            session.row.memory = _probe(session).measure(session.context.prepared, session.layout)


def _probe(session: "BackendSession") -> "MemoryProbe":
    from samegraph.execution.memory_probe import MemoryProbe

    options = session.config.options[MemoryOptions]
    limit = options.limit_bytes
    if options.max_batch and not limit:
        limit = int(_DEFAULT_LIMIT * available_memory())
    return MemoryProbe(session, limit)


def _largest(search: BatchSearch | None) -> str:
    """The largest batch that fit, with "≥" if the search never ran out of memory."""
    if search is None or not search.largest:
        return "none" if search else ""
    return f"{search.largest:,}" if search.too_large else f"≥{search.largest:,}"
