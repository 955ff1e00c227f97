"""The failures that samegraph expects, and explains without a traceback."""

import re
from collections.abc import Sequence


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

    status = "crashed"
    passed_over: Sequence[str] = ()
    """Why other Pythons that have the framework were not used."""


class Died(Failure):
    """A worker that ended without a word."""


class HostLost(RuntimeError):
    """A node of the cluster died, or stopped answering. That is no backend's fault."""


class Unsupported(Failure):
    """The backend cannot express this graph or serve this device."""

    status = "unsupported"


class Unavailable(Failure):
    """The framework is not installed, could not be installed, or does not load."""

    status = "unavailable"


class NotInstalled(Unavailable):
    """Nothing is broken, but the environment has yet to be made, and cannot be made now."""


class BadSource(Failure):
    """A `BadModel` on its way from the reference's worker. It is never a row's status."""

    status = "bad_model"


class OptimizerFault(Failure):
    """An engine loads a model with its graph optimisations off, but not with them on."""

    status = "mismatch"


class OutOfMemory(Failure):
    status = "out_of_memory"


class Timeout(Failure):
    status = "timeout"


class Inconclusive(Failure):
    """The work finished, but its numbers cannot be trusted."""

    status = "inconclusive"


FAILURES = {
    kind.status: kind
    for kind in (
        *(Failure, Unsupported, Unavailable, OutOfMemory, Timeout, Inconclusive),
        *(BadSource, OptimizerFault),
    )
}


def summary(error: BaseException) -> str:
    """One line of an exception, for a table; the log has the rest."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())  # without colours
    return f"{type(error).__name__}: {text[:240]}{'...' if len(text) > 240 else ''}".rstrip(": ")
