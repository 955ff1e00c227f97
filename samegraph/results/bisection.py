"""What `bisect` found, as it is stored in a results file."""

from dataclasses import dataclass, field
from enum import StrEnum


class Outcome(StrEnum):
    """How one release fared."""

    GOOD = "good"
    WRONG = "wrong"
    SLOWER = "slower"
    BROKEN = "broken"
    """It crashes on the model or refuses it, although an older release runs it."""
    UNDECIDED = "undecided"
    """It is right, but the time ran out before its ratio was clear of the threshold."""
    SKIPPED = "skipped"
    """It did not install or import, ran out of memory or time, or is too old for the model."""

    @property
    def is_bad(self) -> bool:
        return self in (Outcome.WRONG, Outcome.SLOWER, Outcome.BROKEN)


@dataclass(kw_only=True)
class Trial:
    """One release that was tried."""

    release: str
    outcome: Outcome
    detail: str = ""
    """What was wrong, or why it was skipped."""
    ratio: float | None = None
    """Its time over the baseline's, if it was timed."""
    ratio_ci: list[float] | None = None


@dataclass(kw_only=True)
class Bisection:
    """Where in a range of releases a model became wrong, slow or unable to run, and why."""

    model: str
    backend: str
    """Its name and options, without a version."""
    releases: list[str]
    """All the releases in the range, the oldest first."""
    threshold: float | None = None
    """The slowdown that makes a release bad, or None if releases were not timed."""
    trials: list[Trial] = field(default_factory=list)
    """In the order in which they were made."""
    baseline: str | None = None
    """The release that the later ones are timed against."""
    last_good: str | None = None
    """The last good release before `first_bad`. None if the range has none."""
    first_bad: str | None = None
    fixed_in: str | None = None
    """The first good release after `first_bad`. None if the newest is still bad."""
    passes: list[str] = field(default_factory=list)
    """The optimiser's passes without which `first_bad` is right, is faster, or runs."""
    nodes: list[str] = field(default_factory=list)
    """The smallest group of nodes that shows the fault of `first_bad`, or half its slowdown."""
    reproducer: str | None = None
    """The folder for a bug report."""
    script_shows_fault: bool | None = None
    """Whether its script failed on `first_bad`, and passed on a good release if there is one."""

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """The outcome of each release that was tried, the oldest first."""
        tried = {trial.release: trial.outcome for trial in self.trials}
        return {release: tried[release] for release in self.releases if release in tried}

    @property
    def last_bad(self) -> str | None:
        """The newest release before `fixed_in` that was tried and is bad."""
        outcomes = self.outcomes
        bad = [x for x in self.between(None, self.fixed_in) if x in outcomes and outcomes[x].is_bad]
        return bad[-1] if bad else None

    def between(self, first: str | None, last: str | None) -> list[str]:
        """The releases after one and before another. None stands for that end of the range."""
        start = 0 if first is None else self.releases.index(first) + 1
        return self.releases[start : None if last is None else self.releases.index(last)]

    def ran_before(self, release: str) -> bool:
        """Whether an older release is known to run the model."""
        older = self.between(None, release)
        return any(x.release in older and x.outcome != Outcome.SKIPPED for x in self.trials)

    @property
    def has_change(self) -> bool:
        """Whether there is a bad release, and a good one before or after it."""
        return bool(self.first_bad and (self.last_good or self.fixed_in))

    @property
    def exit_code(self) -> int:
        """0 if a change was found, 3 if timing left it undecided, and else 1."""
        suspects = self.between(self.last_good, self.first_bad) if self.first_bad else self.releases
        if Outcome.UNDECIDED in map(self.outcomes.get, suspects):
            return 3
        return 0 if self.has_change else 1
