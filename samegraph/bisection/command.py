"""Checks the options of `bisect`, and prepares the model for the search."""

from dataclasses import replace
from pathlib import Path

from samegraph.bisection.environments import temporary_installs
from samegraph.bisection.options import RUN_GROUPS, BisectOutputOptions, SlowdownOptions
from samegraph.bisection.release_range import ReleaseRange, parse_range
from samegraph.bisection.run import Search
from samegraph.config.flag_values import given_percent
from samegraph.config.option_groups import Options, declared_options
from samegraph.errors import Unsupported, UsageError
from samegraph.execution.context import runner_for
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.files.new_folder import new_folder_path
from samegraph.models.files_read import files_read
from samegraph.progress import Progress
from samegraph.results.bisection import Bisection
from samegraph.results.records import RunResults
from samegraph.run_config import RunConfig
from samegraph.study.output_paths import output_paths
from samegraph.study.planning import single_config
from samegraph.study.run import Run
from samegraph.study.study import Study
from samegraph.study.sweep import start_results


def run_bisection(options: Options, progress: Progress) -> tuple[RunResults, Path | None]:
    """Search the releases. Returns results that have a `bisect`, and the path of `--json`."""
    given, typed_threshold = options[BisectOutputOptions], options[SlowdownOptions].threshold
    threshold = None if typed_threshold is None else given_percent("--threshold", typed_threshold)
    if threshold is None and options[SlowdownOptions].time_limit:
        raise UsageError("--time-limit is for timing, which takes a --threshold")
    releases = parse_range(options.values["backends"])
    config = _config(options, releases)
    read = [path for paths in files_read(config).values() for path in paths]
    json = output_paths({"json": given.json}, read).get("json")
    output = None if given.output is None else new_folder_path("--output", given.output)
    if json and output and json.resolve().is_relative_to(output):
        raise UsageError("--json must lie outside the folder of --output")
    progress.step(f"Listing the releases of {releases.name}")
    published = releases.published(config.device.kind)
    results = start_results(Study([config]), progress)
    results.bisect = Bisection(
        model=config.model.name, backend=releases.label, releases=published, threshold=threshold
    )
    logs = new_log_folder()
    started = Run(replace(config, backends=[]), results, progress, logs)
    with scratch_folder() as scratch, started.prepared([*config.modes], scratch) as run:
        if not run.modes:
            raise UsageError(results.warnings[-1])
        run.context.reference_data(run.modes[0])  # it may install PyTorch, which is to stay cached
        with temporary_installs() as installs:
            search = Search(run, releases, results.bisect, installs)
            if given.resume:
                search.resume()
            search.try_releases()
            search.diagnose(output or logs / "bug-report")
    return results, json


def _config(options: Options, releases: ReleaseRange) -> RunConfig:
    """The config that `run` would make for the backend at its pinned release."""
    values = {name: options.values[name] for name in declared_options(RUN_GROUPS)}
    if values["xla"]:
        raise UsageError("bisect takes no --xla; write tensorflow@FIRST..LAST+xla")
    values["backends"] = (releases.label,)
    lists = "--model, --batch-size, --shape, --precision and --threads"
    config = single_config("bisect", values, lists)
    try:
        runner_for(releases.at(releases.first), config.modes[0], config.device)
    except Unsupported as error:
        raise UsageError(str(error)) from error
    return config
