"""The `export` command."""

import shutil

from samegraph.cache import new_log_folder, replacing
from samegraph.cli.display import shown_progress
from samegraph.contracts import Target
from samegraph.harness.model_files import ModelFiles
from samegraph.harness.plan import check_seed, choose_model, given_pythons, output_path
from samegraph.limits import usable_cores
from samegraph.options import ExportOptions
from samegraph.workers.interpreters import Launcher


def run(options: ExportOptions) -> int:
    model, output = choose_model(options.model), output_path("--output", options.output)
    check_seed(options.seed)
    pythons, target = (
        given_pythons(options.python),
        Target(threads=usable_cores(), seed=options.seed),
    )
    with shown_progress() as progress:
        launcher = Launcher(
            pythons, not options.no_install, target.threads, new_log_folder(), progress
        )
        files = ModelFiles(model, target, launcher, progress)
        try:
            cached = files.onnx()
        finally:
            files.release_worker()
    with replacing(output) as draft:
        shutil.copyfile(cached, draft)
    print(f"Wrote {model} to {output} ({output.stat().st_size / 1e6:,.1f} MB)")
    return 0
