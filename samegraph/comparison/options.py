"""The options of `compare`. This module is imported for `--help`, so it must stay light."""

from dataclasses import MISSING

from samegraph.config import options as opts
from samegraph.config.flag_values import one_of, positive, valid_size, whole_number
from samegraph.config.option_groups import OptionGroup, OptionGroups, option
from samegraph.enums import INFER_AND_TRAIN, Precision


class CompareOptions(OptionGroup):
    """What to compare, and the slowdown to accept."""

    title = "what to compare"
    old: str = option(
        f"a result file that --json wrote, or a model: {opts.MODEL_FORMS}. Put git:REV: before a"
        " model's path to take it from a git revision",
        "OLD",
        MISSING,
    )
    new: tuple[str, ...] = option("the later result file, or one or more models", "NEW", MISSING)
    threshold: str = option(
        "exit with 1 if a time is significantly slower by more than this (default: 10%)",
        "PERCENT",
        "10%",
    )


class ComparisonOutputOptions(OptionGroup):
    """The files that a comparison writes."""

    title = "output"
    json: str | None = option("write the comparison as JSON, with every timing", "PATH")
    markdown: str | None = option("write the comparison as Markdown, for a pull request", "PATH")
    html: str | None = option("write one HTML page, which plots speed against error", "PATH")
    save_int8: str | None = option("keep the model that --precision int8 makes, as ONNX", "PATH")


class ComparedOutputOptions(OptionGroup):
    """How two models' outputs are compared."""

    title = "inputs and data"
    eval_samples: int = option(
        "compare the outputs on at most N samples (default: 512)", "N", 512, whole_number(1, 10**6)
    )
    error_budget: str | None = option(
        "exit with 1 if an output is beyond any of these limits: error=5%, cosine=0.99, top1=99%"
        " or kl=0.01, separated by commas",
        "LIMITS",
    )


class ComparedRunOptions(OptionGroup):
    """How two models are run. Unlike in the other commands, none of these makes a sweep."""

    title = "model"
    batch_size: tuple[int, ...] = option(
        "samples in a batch (default: the old model's own, else 2)", "N", (), valid_size
    )
    precision: tuple[str, ...] = option(
        f"the precision to compute in: {', '.join(Precision)}. Give one for each model to compare"
        " precisions, as in fp32,int8 (default: fp32)",
        "NAME",
        ("fp32",),
    )
    mode: str = option(
        "what to time: infer or train (default: infer)",
        "MODE",
        "infer",
        one_of("mode", INFER_AND_TRAIN),
    )


class ComparedBackendOptions(opts.OneDeviceOptions):
    """Which backends run the two models, and on what."""

    backends: tuple[str, ...] = option(
        "the backends to run: NAME[@VERSION][+VARIANT] separated by commas (default: pytorch for"
        " two PyTorch modules, else onnxruntime)",
        "NAME",
        (),
    )


class TimeLimitOptions(OptionGroup):
    """How long two models are timed."""

    title = "timing"
    time_limit: float | None = option(
        "give up as undecided after timing for this long (default: until the command has run for"
        " 50 s, but at least 15)",
        "SECONDS",
        check=positive(86_400),
    )


MODEL_GROUPS: OptionGroups = (
    *(ComparedRunOptions, opts.ModelOptions, ComparedBackendOptions, opts.InterpreterOptions),
    *(TimeLimitOptions, opts.OptimizerOptions, opts.GateOptions, opts.InputOptions),
    *(opts.DataOptions, ComparedOutputOptions),
)
"""The options that apply only to two models."""
ALL_GROUPS: OptionGroups = (CompareOptions, *MODEL_GROUPS, ComparisonOutputOptions)
