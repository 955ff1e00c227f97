"""The options of `bisect`. This module is imported for `--help`, so it must stay light."""

from samegraph.config import options as opts
from samegraph.config.flag_values import one_of, positive, valid_size
from samegraph.config.option_groups import OptionGroup, OptionGroups, option, switch
from samegraph.enums import INFER_AND_TRAIN, Precision


class BisectedModelOptions(OptionGroup):
    """The model. Unlike in the other commands, none of these makes a sweep."""

    title = "model"
    model: tuple[str, ...] = option(f"the model: {opts.MODEL_FORMS}", "MODEL", ())
    batch_size: tuple[int, ...] = option(
        "samples in a batch (default: the model's own, else 2)", "N", (), valid_size
    )
    precision: tuple[str, ...] = option(
        f"the precision to compute in: {', '.join(Precision)} (default: fp32)", "NAME", ("fp32",)
    )
    mode: str = option(
        "what to run: infer or train (default: infer)",
        "MODE",
        "infer",
        one_of("mode", INFER_AND_TRAIN),
    )


class BisectedBackendOptions(opts.OneDeviceOptions):
    """The releases to search, and what they run on."""

    backends: tuple[str, ...] = option(
        "one backend and its releases: NAME@FIRST..LAST[+VARIANT][:OPTION=VALUE]", "RANGE", ()
    )


class SlowdownOptions(OptionGroup):
    """Whether releases are timed."""

    title = "timing"
    threshold: str | None = option(
        "also count a release as bad if it is this much slower than the oldest good one, as in 10%",
        "PERCENT",
    )
    time_limit: float | None = option(
        "give up on a release as undecided after timing it for this long (default: 60)",
        "SECONDS",
        check=positive(86_400),
    )


class BisectOutputOptions(OptionGroup):
    """The files that `bisect` writes."""

    title = "output"
    output: str | None = option(
        "a new folder for the bug report (default: in the cache's logs)", "PATH"
    )
    json: str | None = option("write the findings as JSON, with a row for each release", "PATH")
    resume: bool = switch("keep the outcomes of the last run of the same search, and go on")


RUN_GROUPS: OptionGroups = (
    *(BisectedModelOptions, opts.ModelOptions, BisectedBackendOptions, SlowdownOptions),
    *(opts.OptimizerOptions, opts.InputOptions),
)
"""The options that decide each release's outcome."""
ALL_GROUPS: OptionGroups = (*RUN_GROUPS, BisectOutputOptions)
