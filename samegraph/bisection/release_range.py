"""Reads NAME@FIRST..LAST, the `--backends` of `bisect`."""

import re
from dataclasses import dataclass

from packaging.version import Version

from samegraph.backends.definition import ReleaseSeries
from samegraph.backends.registry import find_backend
from samegraph.backends.releases import published_releases, series_of, split_release
from samegraph.config.flag_values import listed
from samegraph.errors import ModelFailure, Unavailable, UsageError
from samegraph.run_config import BackendSpec
from samegraph.study.backend_selection import choose_backends

_RANGE = re.compile(r"(?P<name>[^@]+)@(?P<first>[^+:]+?)\s*\.\.\s*(?P<last>[^+:]+)(?P<rest>.*)")


@dataclass(frozen=True)
class ReleaseRange:
    """One backend, from one release to another."""

    name: str
    first: str
    last: str
    rest: str
    """The variant and the options, which follow the version."""

    def at(self, release: str) -> BackendSpec:
        """The backend at one release."""
        return choose_backends((f"{self.name}@{release}{self.rest}",))[0]

    @property
    def label(self) -> str:
        """The backend's name and options, without a version."""
        return self.at(self.first).label.replace(f"@{self.first}", "")

    @property
    def series(self) -> ReleaseSeries:
        name = split_release(self.at(self.first).name)[0]
        return series_of(name, find_backend(name))

    def published(self, device: str) -> list[str]:
        """The releases that the package index has. Raises `UsageError` unless there are two."""
        try:
            releases = published_releases(self.series, device, self.first, self.last)
        except Unavailable as error:
            raise ModelFailure(str(error)) from error
        if len(releases) < 2:
            found = f"only {releases[0]}" if releases else "no release"
            raise UsageError(
                f"the package index has {found} of {self.name} from {self.first} to {self.last}"
            )
        return releases


def parse_range(typed: tuple[str, ...]) -> ReleaseRange:
    """Check `--backends`. Raises `UsageError` unless it is one range of releases."""
    words = listed(typed)
    if len(words) != 1 or not (found := _RANGE.fullmatch(words[0])):
        raise UsageError(
            "bisect takes one backend and its releases, as in --backends onnxruntime@1.18..1.32"
        )
    parsed = ReleaseRange(**found.groupdict())
    parsed.at(parsed.first)  # these raise for a backend or a version that cannot be used
    parsed.at(parsed.last)
    last = Version(parsed.last).release
    if Version(parsed.first).release[: len(last)] > last:
        raise UsageError(f"{words[0]}: put the older release first")
    return parsed
