"""The `list` command."""

from samegraph.devices import all_devices
from samegraph.names import choose
from samegraph.options import ListOptions
from samegraph.plugins import load_plugin
from samegraph.reports.tables import Line
from samegraph.reports.text import columns, wrapped
from samegraph.workers.registry import broken_backends, sound_backends


def run(options: ListOptions) -> int:
    lists = {"models": _models, "backends": _backends, "devices": _devices}
    chosen = lists if options.what is None else [choose("list", options.what, lists)]
    print("\n\n".join("\n".join(lists[name]()) for name in chosen))
    return 0


def _models() -> list[str]:
    lines: list[Line] = [
        ("Model", "Family", "Input", "Parameters", "CPU batch", "GPU batch", "Source")
    ]
    for name, network in load_plugin("zoo.catalogue").NETWORKS.items():
        shape = "x".join(map(str, network.input_shape))
        counts = (network.parameters, network.cpu_batch, network.gpu_batch)
        figures = (f"{count:,}" for count in counts)
        lines.append((name, network.family, shape, *figures, network.source))
    return columns(lines, "<<<>>><")


def _backends() -> list[str]:
    lines: list[Line] = [("Backend", "Modes", "Devices", "Installs, if missing")]
    for name, backend in sound_backends():
        for framework, modes in backend.modes_by_framework():
            devices = backend.devices(modes[0])
            package = framework.recipes[devices[0]].packages[0].partition(";")[0]
            # The releases are left to `doctor`, so that the lines fit.
            lines.append((name, ", ".join(modes), ", ".join(devices), package.partition("=")[0]))
    broken = (line for problem in broken_backends() for line in wrapped(f"Warning: {problem}"))
    return [*columns(lines, "<<<<"), *broken]


def _devices() -> list[str]:
    return columns([("Device", "Name"), *((str(d), d.name) for d in all_devices())], "<<")
