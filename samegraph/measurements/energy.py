"""Measures power and energy, in a separate run since the timed calls are too brief to meter."""

from typing import TYPE_CHECKING, Any, cast

from samegraph.config.option_groups import OptionGroup, Options, switch
from samegraph.config.options import TimingOptions
from samegraph.enums import Mode
from samegraph.execution.gpu_warnings import warn_of_throttling
from samegraph.measurements.measurement import Measurement
from samegraph.monitoring.energy_meter import energy_of_replicas, metered
from samegraph.results.measures import Energy, Power
from samegraph.results.records import Row
from samegraph.tables.formatting import figure, percent
from samegraph.tables.grouping import Group
from samegraph.tables.table import Table, table_by_row

if TYPE_CHECKING:
    from samegraph.distributed.replicated_session import ReplicatedSession
    from samegraph.execution.session import BackendSession


# Run for this long before metering, since NVML reports the mean power of the last second.
_RAMP_SECONDS = 1.0
_NO_METER = (
    "No power could be read: that takes an NVIDIA GPU with nvidia-ml-py, or read access to"
    " /sys/class/powercap/intel-rapl:*/energy_uj."
)


class EnergyOptions(OptionGroup):
    """The option of the energy measurement, which lasts for `--duration`."""

    title = "other measurements"
    energy: bool = switch("measure power and energy, where they can be read", in_resume_key=True)


class EnergyUse(Measurement):
    """The GPU's and the CPU's power while a backend runs whole steps without pause."""

    name = "energy"
    commands = (*Measurement.commands, "generate")
    option_groups = (EnergyOptions,)

    def is_requested(self, options: Options) -> bool:
        return options[EnergyOptions].energy

    def collect(self, session: "BackendSession") -> None:
        row, results = session.row, session.context.results
        seconds = session.config.options[TimingOptions].duration
        session.show_progress("measuring power")
        # Only a row with replicas has `scaling`, whose `seats` has an entry for each replica.
        if row.scaling:
            row.energy = _of_replicas(cast("ReplicatedSession", session), seconds)
            gpus = [replica.power for replica in row.scaling.seats]
        else:
            row.energy = _of_one_worker(session, seconds)
            gpus = [row.energy.gpu if row.energy else None]
        if not any(power.watts for power in _powers(row).values()):
            results.warn(_NO_METER)
        reasons = [reason for gpu in gpus if gpu for reason in gpu.throttled_by or ()]
        warn_of_throttling(results, row.label, reasons)

    def tables(self, groups: list[Group]) -> list[Table]:
        def cells_of(row: Row) -> list[str]:
            gpu, cpu = _powers(row).values()
            joules = (gpu.joules_per_sample or 0) + (cpu.joules_per_sample or 0)
            state = percent(gpu.utilisation), figure(gpu.clock_mhz), figure(gpu.celsius)
            return [figure(gpu.watts), figure(cpu.watts), figure(joules or None), *state]

        unit = "token" if all(group.mode == Mode.GENERATE for group in groups) else "sample"
        header = ("GPU W", "CPU W", f"J/{unit}", "Busy", "MHz", "°C")
        return [table_by_row("Power", header, groups, cells_of)]

    def columns(self, row: Row) -> dict[str, Any]:
        powers, names = _powers(row), ("watts", "joules_per_sample")
        return {f"{device}_{x}": getattr(powers[device], x) for device in powers for x in names}


def _powers(row: Row) -> dict[str, Power]:
    return {device: getattr(row.energy, device, None) or Power() for device in ("gpu", "cpu")}


def _run_for(session: "BackendSession", seconds: float) -> tuple[str, int, float]:
    """Run whole steps for about this long. Returns (phase names, samples per replica, seconds)."""
    # The last sequence of phases is the whole step.
    phases, step_ms = list(session.step_ms.items())[-1]
    steps, elapsed = session.rpc(seconds).run_for(phases, seconds, step_ms)
    # In generation a sample is one new token, which bears its share of the prefill.
    samples = steps * session.row.batch_size * (session.row.new_tokens or 1)
    return " and ".join(phases), samples, elapsed


def _of_one_worker(session: "BackendSession", seconds: float) -> Energy | None:
    with metered(session.config.device) as meter:
        if not meter.has_meters:
            return None
        _run_for(session, min(seconds, _RAMP_SECONDS))
        with meter.counting(is_brief=True):
            phase, samples, _ = _run_for(session, seconds)
        return meter.energy(phase, samples)


def _of_replicas(session: "ReplicatedSession", seconds: float) -> Energy | None:
    _run_for(session, min(seconds, _RAMP_SECONDS))
    hosts = session.group.hosts
    has_meters = [host.start_metering() for host in hosts]
    phase, samples, elapsed = "", 0, 0.0
    try:
        if any(has_meters):
            phase, samples, elapsed = _run_for(session, seconds)
    finally:
        powers = [host.stop_metering(samples or 1) for host in hosts]
    return energy_of_replicas(session.scaling.seats, powers, phase, elapsed, samples)
