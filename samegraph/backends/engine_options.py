"""Engine options: a framework's own settings, chosen as in `onnxruntime:optimization=basic`."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from samegraph.config.settings import Target
from samegraph.errors import UsageError

# Names and values become part of a backend's label and of file names, and need no shell quoting.
_WORD = re.compile(r"[a-z0-9][a-z0-9._-]*")


@dataclass(frozen=True)
class EngineOption:
    """A setting of a framework, and the values that an entry of `--backends` may give it."""

    name: str
    values: tuple[str, ...]
    """The default is the first of them that runs on the device."""
    only_on: Mapping[str, str] = field(default_factory=dict, hash=False)
    """For each value that runs on only one kind of device, that kind."""
    concurrent: tuple[str, ...] = ()
    """The values with which a call runs several batches at once. See `Runner.batches_per_call`."""
    autotuning: tuple[str, ...] = ()
    """The values with which the framework chooses kernels by timing, and so is built alone."""

    def __post_init__(self) -> None:
        if not self.values:
            raise ValueError(f"the option {self.name} has no values")
        for word in (self.name, *self.values):
            if not (isinstance(word, str) and _WORD.fullmatch(word)):
                allowed = "lower-case letters, digits, dots, hyphens and underscores"
                raise ValueError(f"an option's name and values are text of {allowed}, not {word!r}")

    def values_on(self, device: str) -> list[str]:
        """The values that run on this kind of device, the default first."""
        return [value for value in self.values if self.only_on.get(value, device) == device]

    def value_in(self, target: Target) -> str:
        """Its value in a worker's target, or its default if the target does not have it."""
        return target.engine_options.get(self.name) or self.values_on(target.device)[0]


def parse_options(
    backend: str, items: Sequence[str], declared: Sequence[EngineOption]
) -> dict[str, str]:
    """Check a backend's OPTION=VALUE items, and return the values by name in the declared order."""
    options = {option.name: option for option in declared}
    if items and not options:
        raise UsageError(f"{backend} has no options; `list backends` shows the backends that do")
    given: dict[str, str] = {}
    for item in items:
        typed_name, _, typed_value = item.partition("=")
        name = _choose(f"option of {backend}", typed_name, list(options))
        values = options[name].values
        if name in given:
            raise UsageError(f"{backend}: the option {name} is given twice")
        if not typed_value.strip():
            raise UsageError(f"{backend}: write {name}=VALUE, with one of {', '.join(values)}")
        given[name] = _choose(f"value of {backend}:{name}", typed_value, values)
    return {name: given[name] for name in options if name in given}


def with_options(backend: str, given: Mapping[str, str]) -> str:
    """The backend's name followed by its options, as `--backends` takes it."""
    return ":".join([backend, *(f"{name}={value}" for name, value in given.items())])


def _choose(what: str, typed: str, known: Sequence[str]) -> str:
    """The known word that the user typed. The error always lists all of them."""
    words = {_normalised(word): word for word in known}
    if _normalised(typed) in words:
        return words[_normalised(typed)]
    close = difflib.get_close_matches(_normalised(typed), words, n=1)
    hint = f"did you mean {words[close[0]]!r}? Choose" if close else "choose"
    raise UsageError(f"{typed!r} is no {what}; {hint} from {', '.join(known)}")


def _normalised(word: str) -> str:
    """Ignore case, British spelling, and the difference between hyphens and underscores."""
    return word.strip().lower().replace("_", "-").replace("isation", "ization")
