"""The `list` command."""

from samegraph.devices import all_devices
from samegraph.names import choose
from samegraph.options import ListOptions
from samegraph.plugins import load_plugin
from samegraph.reports.figures import figure
from samegraph.reports.grid import Line
from samegraph.reports.text import columns, wrapped
from samegraph.workers.registry import broken_backends, sound_backends


def run(options: ListOptions) -> int:
    lists = {"models": _models, "backends": _backends, "devices": _devices}
    chosen = lists if options.what is None else [choose("list", options.what, lists)]
    print("\n\n".join("\n".join(lists[name]()) for name in chosen))
    return 0


def _models() -> list[str]:
    lines: list[Line] = [("Model", "Family", "Input", "Parameters", "MFLOPs", "Batch")]
    for name, network in load_plugin("zoo.catalogue").NETWORKS.items():
        shape = "x".join(map(str, network.input_shape))
        sizes = f"{network.parameters:,}", figure(network.flops, 1e6)
        batches = f"{network.cpu_batch}, {network.gpu_batch}"
        lines.append((name, network.family, shape, *sizes, batches))
    legend = "MFLOPs are of one sample's forward pass. Batch is the default on a CPU, and on a GPU."
    return [*columns(lines, "<<<>>>"), *wrapped(legend)]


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
