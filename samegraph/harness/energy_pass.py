"""Power and energy, from a run of its own: blocks are too short for the meters, which poll."""

from samegraph.harness.contender import Contender
from samegraph.harness.setting import Setting
from samegraph.measures import Energy
from samegraph.measuring.cards import opened_card
from samegraph.measuring.power import Meter, Trace, find_rapl, sampling

_RAMP_SECONDS = 1.0  # NVML's power is a mean over the last second
_NO_METER = (
    "No power could be read: that takes an NVIDIA GPU with nvidia-ml-py, or read access to"
    " /sys/class/powercap/intel-rapl:*/energy_uj."
)


def measure_energy(setting: Setting, member: Contender, seconds: float) -> None:
    phases = list(member.step_ms)[-1]
    with opened_card(setting.plan.device) as card:
        meters: dict[str, Meter | None] = {"gpu": card, "cpu": find_rapl()}
        if not any(meters.values()):
            setting.warn(_NO_METER)
            return
        member.say("measuring power")
        member.call("sustain", phases=phases, seconds=min(seconds, _RAMP_SECONDS))
        traces = {name: Trace(meter) for name, meter in meters.items() if meter}

        def sample() -> None:
            for trace in traces.values():
                trace.sample()

        with sampling(sample):
            steps, elapsed = member.call("sustain", seconds, phases=phases, seconds=seconds)
    samples = steps * member.row.batch_size
    powers = {name: trace.power(samples / elapsed) for name, trace in traces.items()}
    member.row.energy = Energy(
        phase=" and ".join(phases), seconds=elapsed, samples=samples, **powers
    )
    if not any(power.watts for power in powers.values()):
        setting.warn(_NO_METER)
    if "gpu" in powers and (reasons := powers["gpu"].throttled_by):
        setting.warn(f"The card was throttled under {member.row.label}: {', '.join(reasons)}.")


def warn_of_strangers(setting: Setting) -> None:
    """Before any worker of ours is on the card, since in a container their ids tell nothing."""
    with opened_card(setting.plan.device) as card:
        if card and (others := card.processes()):
            listed = ", ".join(map(str, sorted(others)))
            setting.warn(f"Other processes are using the card ({listed}), which distorts results.")
