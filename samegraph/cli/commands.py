"""The commands, and the options of those that run no backend."""

from dataclasses import MISSING, dataclass

from samegraph.bisection import options as bisection
from samegraph.comparison import options as comparison
from samegraph.config import options
from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.config.flag_values import one_of, valid_size
from samegraph.config.option_groups import OptionGroup, OptionGroups, option, switch
from samegraph.workloads.registry import WORKLOADS


class ReportOptions(OptionGroup):
    """The result files to read and the reports to write. With no output, tables are printed."""

    title = "files"
    files: tuple[str, ...] = option("result files that --json wrote", "FILE", MISSING)
    html: str | None = option("write one HTML page, with plots", "PATH")
    markdown: str | None = option("write the tables as Markdown", "PATH")
    csv: str | None = option("write CSV, one line per backend and phase, such as forward", "PATH")
    svg: str | None = option("plot training, scaling and throughput in one SVG file", "PATH")
    details: bool = switch(options.DETAILS_HELP)


class ExportOptions(OptionGroup):
    """The model to export."""

    title = "model"
    model: str | None = option(f"the model: {options.MODEL_FORMS}", "MODEL")
    checkpoint: str | None = option("export the weights of this safetensors file", "PATH")
    batch_size: int | None = option(
        "samples in a batch (default: the model's own, else 2)", "N", check=valid_size
    )
    output: str | None = option("the ONNX file to write, or with --to a new folder", "PATH")
    to: str | None = option(
        f"write and check a trainable model for a framework: {', '.join(EXPORT_FORMATS)}",
        "NAME",
        check=one_of("framework", EXPORT_FORMATS),
    )
    inference_only: bool = switch("with --to, check the model in inference only")


class ListOptions(OptionGroup):
    """What to list."""

    title = "lists"
    what: str | None = option("models, backends or devices (default: all three)", "WHAT")


class DoctorOptions(OptionGroup):
    """What to examine, or to delete."""

    title = "backends and device"
    backends: tuple[str, ...] = option(
        "the backends to examine, with commas (default: all without a +VARIANT)", "NAME", ()
    )
    device: str | None = option(
        "cpu, cuda:N or mps (default: cuda:0 if present, else cpu)", "DEVICE"
    )
    remove: tuple[str, ...] = option(
        "delete these cached environments, `outdated` or `all`", "NAME", ()
    )


class InstallOptions(OptionGroup):
    """What to install, and for which machine."""

    title = "backends and device"
    backends: tuple[str, ...] = option(
        f"the backends to install, with commas (default: {options.ALL_BACKENDS})", "NAME", ("all",)
    )
    device: str = option(
        "cpu, cuda or mps, which need not be present (default: cpu)", "DEVICE", "cpu"
    )
    cuda_version: str | None = option(
        "the CUDA version of the target's driver, such as 12.4 (default: this machine's, or 13)",
        "VERSION",
    )
    compute_capability: str | None = option(
        "the target GPU's compute capability, such as 7.0 (default: this machine's, or 7.5 and up)",
        "VERSION",
    )


POSITIONAL = ("files", "old", "new", "what")
"""The options that are given without a flag."""


@dataclass(frozen=True)
class Command:
    """A command's help and options. `module` names the module here whose `run` carries it out."""

    module: str
    summary: str
    examples: tuple[str, ...]
    groups: OptionGroups


COMMANDS = {
    x.name: Command("benchmark", x.summary, x.examples, x.all_groups) for x in WORKLOADS.values()
}
COMMANDS["report"] = Command(
    "report",
    "turn result files into tables, an HTML page, Markdown or CSV",
    ("report monday.json tuesday.json --html report.html",),
    (ReportOptions,),
)
COMMANDS["compare"] = Command(
    "compare",
    "show what got slower or faster between two models or two result files",
    (
        "compare old.onnx new.onnx --threshold 5%",
        "compare model.onnx model_int8.onnx model_fp16.onnx --inputs samples.npz",
        "compare git:main:net.py:build net.py:build --markdown summary.md",
        "compare monday.json tuesday.json",
    ),
    comparison.ALL_GROUPS,
)
COMMANDS["bisect"] = Command(
    "bisect",
    "find the release, the optimiser pass and the nodes that made a model wrong or slow",
    (
        "bisect --model net.onnx --backends onnxruntime@1.18..1.32 --output report",
        "bisect --model resnet18 --backends pytorch@2.8..2.16 --threshold 10%",
    ),
    bisection.ALL_GROUPS,
)
COMMANDS["export"] = Command(
    "export",
    "write a model as an ONNX file, or in a framework's own format",
    (
        "export --model net.py:build --output net.onnx",
        "export --model net.onnx --to pytorch --output net",
    ),
    (ExportOptions, options.ModelOptions, options.InterpreterOptions, options.InputOptions),
)
COMMANDS["list"] = Command(
    "listing", "show the models, backends and devices", ("list models",), (ListOptions,)
)
COMMANDS["doctor"] = Command(
    "doctor",
    "check which backends can run here, and how to repair the others",
    ("doctor --device cuda:0",),
    (DoctorOptions, options.InterpreterOptions),
)
COMMANDS["install"] = Command(
    "install",
    "install the backends' environments ahead of their first use",
    ("install --backends pytorch,jax --device cuda",),
    (InstallOptions,),
)
