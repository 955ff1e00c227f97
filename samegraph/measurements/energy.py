"""Power and energy, from a run of its own: blocks are too short for the meters, which poll."""

import math
import time

from samegraph.distributed.replicated_session import ReplicatedSession
from samegraph.execution.context import RunContext
from samegraph.execution.session import BackendSession
from samegraph.monitoring.energy_meter import energy_of_replicas
from samegraph.monitoring.nvml import open_gpu
from samegraph.monitoring.power import Meter, Trace, find_rapl, sampling
from samegraph.results.measures import Energy, Power

_RAMP_SECONDS = 1.0  # NVML's power is a mean over the last second
_NO_METER = (
    "No power could be read: that takes an NVIDIA GPU with nvidia-ml-py, or read access to"
    " /sys/class/powercap/intel-rapl:*/energy_uj."
)


def measure_energy(context: RunContext, session: BackendSession, seconds: float) -> None:
    if isinstance(session, ReplicatedSession):
        _measure_replicas(context, session, seconds)
        return
    phases = list(session.step_ms)[-1]
    with open_gpu(context.config.device) as gpu:
        meters: dict[str, Meter | None] = {"gpu": gpu, "cpu": find_rapl()}
        if not any(meters.values()):
            context.warn(_NO_METER)
            return
        session.say("measuring power")
        session.call("sustain", phases=phases, seconds=min(seconds, _RAMP_SECONDS))
        traces = {name: Trace(meter) for name, meter in meters.items() if meter}

        def sample() -> None:
            for trace in traces.values():
                trace.sample()

        with sampling(sample):
            steps, elapsed = session.call("sustain", seconds, phases=phases, seconds=seconds)
    samples = steps * session.row.batch_size
    powers = {name: trace.power(samples / elapsed) for name, trace in traces.items()}
    session.row.energy = Energy(
        phase=" and ".join(phases), seconds=elapsed, samples=samples, **powers
    )
    if not any(power.watts for power in powers.values()):
        context.warn(_NO_METER)
    warn_of_throttling(context, session, _throttle_reasons([powers.get("gpu")]))


def _measure_replicas(context: RunContext, session: ReplicatedSession, seconds: float) -> None:
    ((phases, step_ms),) = session.step_ms.items()

    def run_for(length: float) -> int:
        calls = math.ceil(1000 * length / step_ms)
        session.call("sustain_calls", length, phase=phases[0], calls=calls)
        return calls * session.row.batch_size

    session.say("measuring power")
    run_for(min(seconds, _RAMP_SECONDS))
    hosts, samples = session.group.hosts, 0
    has_meters = any([host.start_metering() for host in hosts])  # noqa: C419 (on every host)
    began = time.perf_counter()
    try:
        samples = run_for(seconds) if has_meters else 0
    finally:
        elapsed, powers = (
            time.perf_counter() - began,
            [x.stop_metering(samples or 1) for x in hosts],
        )
    seats = session.scaling.seats
    energy = session.row.energy = energy_of_replicas(seats, powers, phases[0], elapsed, samples)
    if not (energy and (energy.gpu or energy.cpu)):
        context.warn(_NO_METER)
    warn_of_throttling(context, session, _throttle_reasons([seat.power for seat in seats]))


def _throttle_reasons(gpus: list[Power | None]) -> list[str]:
    return [*dict.fromkeys(x for gpu in gpus if gpu for x in gpu.throttled_by or ())]


def warn_of_throttling(context: RunContext, session: BackendSession, reasons: list[str]) -> None:
    if reasons:
        context.warn(f"The card was throttled under {session.row.label}: {', '.join(reasons)}.")


def warn_of_other_gpu_processes(context: RunContext) -> None:
    """Before any worker of ours is on the card, since in a container their ids tell nothing."""
    for device in context.config.devices:
        with open_gpu(device) as gpu:
            if gpu and (others := gpu.processes()):
                listed = ", ".join(map(str, sorted(others)))
                context.warn(
                    f"Other processes are using the card ({listed}), which distorts results."
                )
