"""The fixed sets of names in options and results. Each compares and prints as its stored text."""

from enum import StrEnum, auto


class _Name(StrEnum):
    __repr__ = str.__repr__


class Mode(_Name):
    """Whether a program runs inference, trains, or generates tokens with a KV cache."""

    INFER = auto()
    TRAIN = auto()
    GENERATE = auto()


INFER_AND_TRAIN = (Mode.INFER, Mode.TRAIN)
"""The modes that `--mode` chooses between, and that a backend has runners for."""


class Precision(_Name):
    """The number format that a program computes in."""

    FP32 = auto()
    TF32 = auto()
    FP16 = auto()
    BF16 = auto()
    FP64 = auto()
    INT8 = auto()
    """The model is quantised to an ONNX file first, which the workers run as under `FP32`."""


class Status(_Name):
    """How one backend's run ended."""

    OK = auto()
    MISMATCH = auto()
    """Its results are wrong, as when it fails the parity gate."""
    INCONCLUSIVE = auto()
    UNSUPPORTED = auto()
    """It cannot express this graph, or serve this device."""
    UNAVAILABLE = auto()
    """Its framework is not installed, or does not load."""
    OUT_OF_MEMORY = auto()
    TIMEOUT = auto()
    CRASHED = auto()


class Verdict(_Name):
    """The outcome of the parity gate."""

    PASS = auto()
    FAIL = auto()
    INCONCLUSIVE = auto()
    SKIPPED = auto()


class SpeedVerdict(_Name):
    """How `compare` judges a new time against an old one, given a threshold."""

    FASTER = auto()
    WITHIN = auto()
    """It is not slower by more than the threshold."""
    SLOWER = auto()
    UNDECIDED = auto()
    """Its interval is too wide to tell."""


PHASES = {
    Mode.INFER: ("inference",),
    Mode.TRAIN: ("forward", "backward", "iteration"),
    Mode.GENERATE: ("prefill", "decode"),
}
"""The phases that are timed in each mode. The last is one whole step."""
