"""The `list` command."""

from samegraph.backends.catalogue import SERIES
from samegraph.backends.engine_options import EngineOption
from samegraph.backends.registry import broken_backends, working_backends
from samegraph.cli.commands import ListOptions
from samegraph.config.option_groups import Options
from samegraph.enums import Mode
from samegraph.names import choose
from samegraph.plugins import load_plugin
from samegraph.reports.text import columns, wrapped
from samegraph.system.devices import all_devices
from samegraph.tables.formatting import figure
from samegraph.tables.table import Line


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    options = given[ListOptions]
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
    for name, backend in working_backends():
        for framework, modes in backend.modes_by_framework():
            devices = backend.devices(modes[0])
            title = framework.recipes[devices[0]].title
            # Show the package without its version, so that the lines fit. `doctor` shows versions.
            package = title.split(":")[1] if ":" in title else title.partition("=")[0]
            lines.append((name, ", ".join(modes), ", ".join(devices), package))
    broken = (line for problem in broken_backends() for line in wrapped(f"Warning: {problem}"))
    oldest = ", ".join(f"{name}@{series.oldest}" for name, series in SERIES.items())
    notes = wrapped(f"NAME@VERSION runs another release. The oldest are {oldest}.")
    generating = [name for name, backend in working_backends() if backend.runner(Mode.GENERATE)]
    notes += wrapped(f"`generate` runs on {', '.join(generating)}.")
    return [*columns(lines, "<<<<"), *notes, "", *_engine_options(), *broken]


def _engine_options() -> list[str]:
    lines = wrapped("NAME:OPTION=VALUE sets an option. The default is the first value listed.")
    for name, backend in working_backends():
        if backend.options:
            lines.append(name)
        for option in backend.options:
            modes = list(backend.limited_to([option.name]).runners)
            title = option.name
            if len(modes) < len(backend.runners):
                title += f" ({', '.join(modes)})"
            for values in _values_by_device(option, backend.devices(modes[0])):
                lines += wrapped(f"  {title:<17} {values}", " " * 22)
                title = ""
    return lines


def _values_by_device(option: EngineOption, devices: list[str]) -> list[str]:
    """An option's values, as one line for each group of devices that have the same ones."""
    groups: dict[str, list[str]] = {}
    for device in devices:
        groups.setdefault(", ".join(option.values_on(device)), []).append(device)
    if len(groups) == 1:
        return list(groups)
    return [f"on {' and '.join(kinds)}: {values}" for values, kinds in groups.items()]


def _devices() -> list[str]:
    return columns([("Device", "Name"), *((str(d), d.name) for d in all_devices())], "<<")
