"""The options of the commands and of the Python API, as dataclasses that argparse reads."""

from dataclasses import MISSING, dataclass, field
from typing import Any

from samegraph.optimizers import OPTIMIZERS

DEFAULT_TIMEOUT = 600.0


def _flag(help: str, default: Any = MISSING, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def _number(help: str, default: int | None = None) -> Any:
    return _flag(help, default, type=int, metavar="N")


def _path(help: str, default: Any = None) -> Any:
    return _flag(help, default, type=str, metavar="PATH")


@dataclass(frozen=True, kw_only=True)
class InterpreterOptions:
    python: tuple[str, ...] = _flag(
        "run a framework in this Python; may be repeated", (), nargs="+", metavar="NAME=PATH"
    )
    no_install: bool = _flag("never install a missing framework", False)


@dataclass(frozen=True, kw_only=True)
class DoctorOptions(InterpreterOptions):
    backends: tuple[str, ...] = _flag(
        "separated by commas; the first that passes is the baseline (default: all)",
        ("all",),
        nargs="+",
        metavar="NAME",
    )
    device: str | None = _flag("cpu, cuda:N or mps (default: cuda:0, else cpu)", None, type=str)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str = _flag(
        "a name from `list models`, FILE.onnx, FILE.py:FACTORY, torchvision:NAME, timm:NAME,"
        " hf:REPO or hf:REPO/FILE.onnx",
        metavar="MODEL",
    )
    batch_size: int | None = _number("(default: the model's own, else 2)")
    shape: tuple[str, ...] = _flag(
        "of an input, or the size of a free dimension", (), nargs="+", metavar="NAME=1x128"
    )
    seed: int = _number("for weights, inputs and the order of rounds (default: 0)", 0)


@dataclass(frozen=True, kw_only=True)
class ExportOptions(InterpreterOptions, ModelOptions):
    output: str = _path("the ONNX file to write", MISSING)


@dataclass(frozen=True, kw_only=True)
class GateOptions(DoctorOptions, ModelOptions):
    inputs: str | None = _path("recorded inputs: npz, npy, or an ONNX test_data_set folder")
    expect: str | None = _path("the outputs that those inputs must give, by name")
    mode: str | None = _flag("infer or train (default: both)", None, type=str)
    precision: str = _flag("fp32, with TF32 off (default: fp32)", "fp32")
    threads: int | None = _number("for every backend (default: the usable physical cores)")
    optimizer: str = _flag(f"{', '.join(OPTIMIZERS)} (default: sgd)", "sgd", metavar="NAME")
    weight_decay: float = _flag("decoupled for adam, else L2 (default: 0)", 0.0, metavar="X")
    timeout: float = _flag(
        f"the longest that a worker may take over one step (default: {DEFAULT_TIMEOUT:g})",
        DEFAULT_TIMEOUT,
        metavar="SECONDS",
    )
    json: str | None = _path("write the results, with every sample")
    csv: str | None = _path("write the results, one line per backend and phase")
    reproducers: str | None = _path("the folder for failing nodes (default: with the logs)")


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(GateOptions):
    against: str | None = _path("compare the model with this ONNX file, instead of backends")


@dataclass(frozen=True, kw_only=True)
class RunOptions(GateOptions):
    rounds: int | None = _number("of timing (default: 24 for fast steps, down to 9 for slow ones)")
    repeats: int = _number("time this often, each in fresh workers (default: 1)", 1)
    no_verify: bool = _flag("skip the parity gate; results are marked unverified", False)
    reverify: bool = _flag("run the parity gate even where a verdict is cached", False)
