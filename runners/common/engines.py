"""What the runners of inference engines share: how they refuse a model, and warn of it."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.errors import Unsupported

_OUT_OF_MEMORY = re.compile(r"bad_alloc|(failed to|cannot|can't) allocate|out of memory", re.I)
_LONGEST_REASON = 300


@contextmanager
def refusing(
    what: str, errors: tuple[type[Exception], ...], reason_of: Callable[[str], str] = str
) -> Iterator[None]:
    """Turn these errors into `Unsupported`, whose message begins with `what`.

    `reason_of` picks the cause from the error's text.
    """
    try:
        yield
    except (MemoryError, Unsupported):
        raise
    except errors as error:
        if _OUT_OF_MEMORY.search(str(error)):
            raise MemoryError(str(error)) from error
        reason = " ".join(reason_of(str(error)).split())[:_LONGEST_REASON]
        raise Unsupported(f"{what}: {reason or type(error).__name__}") from error


class Float32Engine(Runner):
    """A runner that infers in fp32 on the CPU, with calls that return when they have finished."""

    name: str
    """The engine's name, for messages."""
    errors: tuple[type[Exception], ...]
    """What the engine raises for a model that it cannot run."""

    def __init__(self, program: Program, target: Target) -> None:
        if target.precision != Precision.FP32:
            raise Unsupported(f"{self.name} is run only in fp32")
        super().__init__(program, target)

    @abstractmethod
    def run(self) -> None:
        """Call the engine on the inputs that were fed."""

    def inference(self) -> None:
        try:
            self.run()
        except self.errors:  # some engines check a model only when they run it
            with self.refusing("run"):
                raise

    def synchronize(self) -> None:
        """`run` returns when it has finished."""

    def refusing(self, action: str) -> AbstractContextManager[None]:
        """Turn the engine's errors into `Unsupported`. `action` is a verb, such as "load"."""
        return refusing(f"{self.name} cannot {action} the model", self.errors, self.reason_of)

    def reason_of(self, text: str) -> str:
        """Pick the cause from the text of one of the engine's errors."""
        return text

    def warn_of_fallback(self, operators: set[str]) -> None:
        """Name the operators that the engine did not delegate to XNNPACK."""
        if operators:
            listed = ", ".join(sorted(operators))
            self.caveat = f"{self.name} runs {listed} on its own kernels, not on XNNPACK's"
