"""The failures that samegraph expects, and explains without a traceback."""

import re
from collections.abc import Sequence

from samegraph.enums import Status


class UsageError(ValueError):
    """Bad flags or input. The command exits with 2."""


class BadModel(UsageError):
    """A model that contradicts itself, or the shapes that it was given."""


class WriteFailure(OSError):
    """A file could not be written, as on a full disk. The message names it."""


class ModelFailure(RuntimeError):
    """The export or the reference failed. That is no backend's fault, and ends the run."""


class Failure(RuntimeError):
    """Work that could not be done. `status` is what its row in the results will say."""

    status = Status.CRASHED
    passed_over: Sequence[str] = ()
    """Why other Pythons that have the framework were not used."""


class WorkerDied(Failure):
    """A worker process ended without sending a reply."""


class HostLost(RuntimeError):
    """A node of the cluster died, or stopped answering. That is no backend's fault."""


class Unsupported(Failure):
    """The backend cannot express this graph or serve this device."""

    status = Status.UNSUPPORTED


class NeedsOnnxEngine(Unsupported):
    """The model has no canonical graph, so only an engine that reads its ONNX file can run it."""


class Unavailable(Failure):
    """The framework is not installed, could not be installed, or does not load."""

    status = Status.UNAVAILABLE


class NotInstalled(Unavailable):
    """The framework's environment is not installed yet, and cannot be installed now."""


class BadSource(Failure):
    """A bad model or data set, as a worker reports it. The parent raises a `UsageError` for it."""


class ExportFailure(Failure):
    """A module runs, but none of PyTorch's exporters can write it as ONNX."""


class OptimizerFault(Failure):
    """A runtime loads a model with its graph optimisations off, but not with them on."""

    status = Status.MISMATCH


class OutOfMemory(Failure):
    """The host or the GPU ran out of memory, or the worker passed `--memory-limit`."""

    status = Status.OUT_OF_MEMORY


class Timeout(Failure):
    """A worker gave no answer within `--timeout`."""

    status = Status.TIMEOUT


class Inconclusive(Failure):
    """The work finished, but its numbers cannot be trusted."""

    status = Status.INCONCLUSIVE


def summary(error: BaseException) -> str:
    """Shorten an exception to one line, for a table. The log has the rest."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())  # without colours
    return f"{type(error).__name__}: {text[:240]}{'...' if len(text) > 240 else ''}".rstrip(": ")
