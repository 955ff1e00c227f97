"""`export --to`, which writes a model in a framework's own format."""

import sys
from dataclasses import replace
from pathlib import Path

from samegraph.cli.commands import ExportOptions
from samegraph.cli.display import shown_progress
from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.config.option_groups import Options
from samegraph.config.options import InputOptions
from samegraph.enums import Mode
from samegraph.errors import UsageError
from samegraph.files.new_folder import new_folder_path
from samegraph.names import printable
from samegraph.run_config import RunConfig
from samegraph.study.export_run import export_model
from samegraph.study.model_selection import select_models
from samegraph.study.planning import make_configs
from samegraph.training.checkpoints import Checkpoint
from samegraph.workloads.registry import WORKLOADS

_CHECKED = {Mode.INFER: "Outputs in inference", Mode.TRAIN: "Outputs and gradients in training"}


def run(given: Options, saved: Checkpoint | None) -> int:
    """Carry out the command, and return its exit code."""
    options = given[ExportOptions]
    to = str(options.to)
    if saved and given[InputOptions].expect:
        raise UsageError("--expect is for the model's own weights, and not for a --checkpoint")
    output = new_folder_path("--output", str(options.output))
    config = _verify_config(given, saved)
    with shown_progress() as progress:
        exported = export_model(config, to, saved, output, progress)
    for warning in exported.warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)
    title, size = EXPORT_FORMATS[to].title, _size(output) / 1e6
    print(printable(f"Wrote {config.model.name} for {title} to {output} ({size:,.1f} MB)"))
    for mode, parity in exported.verdicts.items():
        margin = parity.margins["program"]
        errors = f"relative error {margin['error']:.1e}, where {margin['allowed']:.1e} is allowed"
        print(f"{_CHECKED[mode]}, after loading it back: {errors}")
    return 0


def _verify_config(given: Options, saved: Checkpoint | None) -> RunConfig:
    """The config with which `verify` would check this model on the framework, on the CPU."""
    options = given[ExportOptions]
    values = given.values | {
        "model": (saved.model() if saved and options.model is None else options.model,),
        "batch_size": (options.batch_size,) if options.batch_size else (),
        "backends": (EXPORT_FORMATS[str(options.to)].backend,),
        "device": "cpu",
        "mode": Mode.INFER.value if options.inference_only else None,
    }
    verify = Options(WORKLOADS["verify"].all_groups, values)
    config, *others = make_configs("verify", verify)
    if others:
        raise UsageError("export takes one model, and one shape for each input")
    # A checkpoint supplies the classes and the input size, unless the options set them.
    ((spec, _),) = select_models(verify, saved.path if saved else None, is_module=False).models
    return replace(config, model=spec, reverify=False)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
