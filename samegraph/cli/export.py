"""The `export` command."""

import filecmp
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

from samegraph.cli import export_to
from samegraph.cli.commands import ExportOptions
from samegraph.cli.display import shown_progress
from samegraph.config.flag_values import given_shapes
from samegraph.config.model_spec import adjusted_by_options, parse_model
from samegraph.config.option_groups import Options, flag_of
from samegraph.config.options import InputOptions, InterpreterOptions, ModelOptions
from samegraph.config.settings import Target
from samegraph.errors import UsageError
from samegraph.files.cache import expanded, new_log_folder, replacing, scratch_folder
from samegraph.files.paths import check_replaceable
from samegraph.ipc.launcher import Launcher
from samegraph.models.files_read import external_data
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.source import ModelSource
from samegraph.onnx_io.file import OnnxFile
from samegraph.onnx_io.from_onnx import read_onnx
from samegraph.onnx_io.inputs import Inputs, ShapeRequest, resolve
from samegraph.study.backend_selection import given_pythons
from samegraph.study.output_paths import output_paths
from samegraph.system.limits import usable_cores
from samegraph.training.checkpoints import Checkpoint
from samegraph.training.exporting import with_weights


def run(given: Options) -> int:
    """Carry out the command, and return its exit code."""
    options, model = given[ExportOptions], given[ModelOptions]
    interpreters = given[InterpreterOptions]
    saved = Checkpoint(expanded(options.checkpoint).absolute()) if options.checkpoint else None
    if options.output is None or not (options.model or saved):
        raise UsageError("export needs --output, and --model or --checkpoint")
    if options.to:
        return export_to.run(given, saved)
    for_checks = vars(given[InputOptions]) | {"inference_only": options.inference_only}
    if unused := [name for name, value in for_checks.items() if value]:
        raise UsageError(f"{flag_of(unused[0])} needs --to: an ONNX file is written unchecked")
    spec = parse_model(saved.model() if saved and options.model is None else str(options.model))
    # A checkpoint supplies the classes and the input size, unless the options set them.
    spec = adjusted_by_options(saved.as_trained(spec) if saved else spec, model)
    read = [saved.path] if saved else []
    if spec.kind in ("onnx", "python"):
        read += [Path(spec.location), *external_data(Path(spec.location))]
    output = output_paths({"output": options.output}, read)["output"]
    shapes, *extra_shapes = given_shapes(model.shape)
    if extra_shapes:
        raise UsageError("--shape: export takes one shape for each input, such as 2x3x224x224")
    request = ShapeRequest(options.batch_size, shapes)
    pythons = given_pythons(interpreters.python)
    target = Target(threads=usable_cores(), seed=model.seed)
    with shown_progress() as progress, scratch_folder() as scratch:
        may_install = not interpreters.no_install
        logs = new_log_folder()
        launcher = Launcher(pythons, may_install, target.threads, logs, progress, spec.packages())
        with closing(ReferenceClient(target, launcher, progress)) as reference:
            source = ModelSource(spec, reference, scratch)
            if not source.needs_export and request != ShapeRequest():
                raise UsageError(f"{spec.name} is written with the shapes that it declares")
            inputs = Inputs({}, 0, False)  # a placeholder: copying an ONNX file needs no shapes
            if source.needs_export or saved:
                inputs = resolve(source.declared(request, {}), request)
            (scratch / "export").mkdir()
            file, trained = source.onnx(inputs, f"export/{output.name}")
            if saved:
                graph = read_onnx(file, inputs, trained, spec.loss)
                saved.check_network(graph, spec, source.weight_names())
                file = with_weights(file, graph, saved, scratch / "trained" / output.name)
        size = _copy(file, output, read)
    print(f"Wrote {spec.name} to {output} ({size / 1e6:,.1f} MB)")
    return 0


def _copy(file: OnnxFile, output: Path, read: list[Path]) -> int:
    """Copy the model with its external data, and return their size in bytes."""
    copies = {file.path.parent / name: output.parent / name for name in file.external_files}
    changed = {}
    for data, copy in copies.items():
        if copy.exists() and filecmp.cmp(data, copy, shallow=False):
            continue
        # Replace only the old output's own .data file: other models may share any other name.
        is_old_data = copy.name == f"{output.name}.data" and copy in external_data(output)
        if copy == output or (os.path.lexists(copy) and not is_old_data):
            raise UsageError(f"--output: the model's external data would replace {copy}")
        check_replaceable(copy, read)
        changed[data] = copy
    # Write every file under a temporary name before replacing any.
    with ExitStack() as drafts:
        for original, copy in ({file.path: output} | changed).items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, drafts.enter_context(replacing(copy)))
    return sum(copy.stat().st_size for copy in (output, *copies.values()))
