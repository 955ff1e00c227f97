"""The `export` command."""

import filecmp
import shutil
from contextlib import closing
from pathlib import Path

from samegraph.cache import new_log_folder, replacing, scratch_folder
from samegraph.cli.display import shown_progress
from samegraph.contracts import Target
from samegraph.errors import UsageError
from samegraph.harness.choosing import given_pythons
from samegraph.harness.flags import (
    adjusted_as_asked,
    check_batch_size,
    check_seed,
    given_shapes,
    opened_checkpoint,
    output_path,
)
from samegraph.harness.model_source import ModelSource
from samegraph.harness.reference import ReferenceWorker
from samegraph.limits import usable_cores
from samegraph.options import ExportOptions
from samegraph.origins import parse_origin
from samegraph.reading.file import OnnxFile
from samegraph.reading.from_onnx import read_onnx
from samegraph.reading.inputs import Inputs, Request, resolve
from samegraph.training.exporting import with_weights
from samegraph.workers.interpreters import Launcher


def run(options: ExportOptions) -> int:
    saved = opened_checkpoint(options.checkpoint)
    if options.model is None and not saved:
        raise UsageError("the following arguments are required: --model")
    origin = parse_origin(saved.model() if options.model is None else options.model)
    origin = adjusted_as_asked(origin, options, saved)
    read = [Path(origin.location), *([saved.path] if saved else [])]
    output = output_path("--output", options.output, read)
    check_seed(options.seed)
    check_batch_size(options.batch_size)
    shapes, *further = given_shapes(options.shape)
    if further:
        raise UsageError("--shape: export takes one shape for each input, such as 2x3x224x224")
    request = Request(options.batch_size, shapes)
    pythons, target = (
        given_pythons(options.python),
        Target(threads=usable_cores(), seed=options.seed),
    )
    with shown_progress() as progress, scratch_folder() as scratch:
        settings = target.threads, new_log_folder(), progress, origin.packages()
        launcher = Launcher(pythons, not options.no_install, *settings)
        with closing(ReferenceWorker(target, launcher, progress)) as reference:
            source, inputs = ModelSource(origin, reference, scratch), Inputs({}, 0, False)
            if source.needs_export:
                inputs = resolve(source.declared(request, {}), request)
            elif request != Request():
                raise UsageError(f"{origin.name} is written with the shapes that it declares")
            (scratch / "export").mkdir()
            file, trained = source.onnx(inputs, f"export/{output.name}")
            if saved:
                inputs = resolve(source.declared(request, {}), request)
                graph = read_onnx(file, inputs, trained, origin.loss)
                file = with_weights(file, graph, saved, scratch / "trained" / output.name)
        size = _copy(file, output)
    print(f"Wrote {origin.name} to {output} ({size / 1e6:,.1f} MB)")
    return 0


def _copy(file: OnnxFile, output: Path) -> int:
    """External data comes along, but never in place of another file."""
    copies = {file.path.parent / name: output.parent / name for name in file.external_files}
    for data, place in copies.items():
        is_own = place.name == f"{output.name}.data" and output.exists()
        if place.exists() and not is_own and not filecmp.cmp(data, place, shallow=False):
            raise UsageError(f"--output: the model's external data would replace {place}")
    for original, place in (copies | {file.path: output}).items():
        if not (place.exists() and place.samefile(original)):
            place.parent.mkdir(parents=True, exist_ok=True)
            with replacing(place) as draft:
                shutil.copyfile(original, draft)
    return sum(place.stat().st_size for place in (output, *copies.values()))
