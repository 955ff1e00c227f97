"""How an option is declared. One dataclass field gives its flag, its help, and its valid values.

The command line, the Python API and study files all read these declarations.
"""

from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform

from samegraph.config.flag_values import Check, one_of


def option(
    help: str,
    metavar: str | None = None,
    default: Any = None,
    check: Check | None = None,
    in_resume_key: bool = False,
) -> Any:
    """Declare a field of an `OptionGroup`.

    `check` validates and normalises a value. It sees each item of a list, and never None. With
    `in_resume_key`, `--resume` requires the option to be unchanged.
    """
    metadata = {"help": help, "metavar": metavar, "check": check, "in_resume_key": in_resume_key}
    return field(default=default, metadata=metadata)


def switch(help: str, in_resume_key: bool = False) -> Any:
    """Declare an option that is off unless its flag is given."""
    return option(help, default=False, in_resume_key=in_resume_key)


def flag_of(name: str) -> str:
    """The flag of an option: `--batch-size` for `batch_size`."""
    return f"--{name}".replace("_", "-")


def choice(help: str, what: str, names: Iterable[str], default: str) -> Any:
    """Declare an option that takes one of these names, which are added to its help.

    `what` is the kind of name, such as "schedule", for the error message.
    """
    help = f"{help}: {', '.join(names)} (default: {default})"
    return option(help, "NAME", default, one_of(what, names))


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _FrozenDataclass:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class OptionGroup(_FrozenDataclass):
    """A frozen dataclass of related options."""

    title: ClassVar[str]
    """The heading of its section in `--help`, which several groups may share."""

    def __post_init__(self) -> None:
        for each in fields(self):
            check, value = each.metadata["check"], getattr(self, each.name)
            if check and isinstance(value, tuple):
                value = tuple(check(flag_of(each.name), item) for item in value)
            elif check and value is not None:
                value = check(flag_of(each.name), value)
            object.__setattr__(self, each.name, value)

    def resume_key(self) -> dict[str, Any]:
        """The values, by flag, that `--resume` requires to be unchanged."""
        names = [each.name for each in fields(self) if each.metadata["in_resume_key"]]
        return {flag_of(name): getattr(self, name) for name in names}


OptionGroups = tuple[type[OptionGroup], ...]
_Group = TypeVar("_Group", bound=OptionGroup)


def declared_options(groups: OptionGroups) -> dict[str, Field[Any]]:
    """The fields of all these groups, by name."""
    return {each.name: each for group in groups for each in fields(group)}


class Options:
    """The checked options of one command: `options[TimingOptions].rounds`."""

    def __init__(self, groups: OptionGroups, given: Mapping[str, Any]) -> None:
        self._groups: dict[type[OptionGroup], Any] = {}
        self.values: dict[str, Any] = {}
        """Every option of the command, by name."""
        for group in groups:
            own = {name: given[name] for name in declared_options((group,)) if name in given}
            self._groups[group] = group(**own)
            self.values |= vars(self._groups[group])

    def __contains__(self, group: type[OptionGroup]) -> bool:
        return group in self._groups

    def __getitem__(self, group: type[_Group]) -> _Group:
        """The group's values. They are its defaults if the command does not have the group."""
        return self._groups.get(group) or group()

    def resume_key(self) -> dict[str, Any]:
        """The `resume_key` of all groups together."""
        return {k: x for group in self._groups.values() for k, x in group.resume_key().items()}
