"""Chooses the next release to try, from the outcomes so far.

A fault may come and go inside the range, so two good ends prove nothing. Releases are first tried
ever more densely, until one is good and one is bad. Binary search then finds each change.
"""

from samegraph.results.bisection import Bisection, Outcome


def update_changes(found: Bisection) -> None:
    """Set `last_good`, `first_bad` and `fixed_in` from the trials."""
    outcomes = found.outcomes
    good = [release for release, outcome in outcomes.items() if outcome == Outcome.GOOD]
    first_bad = found.first_bad = next((x for x in outcomes if outcomes[x].is_bad), None)
    before = [x for x in good if x in found.between(None, first_bad)]
    found.last_good = before[-1] if before else None
    found.fixed_in = next((x for x in good if x not in before), None)


def next_release(found: Bisection) -> str | None:
    """The release to try next, or None if the search is over."""
    outcomes = found.outcomes

    def untried(releases: list[str]) -> list[str]:
        return [release for release in releases if release not in outcomes]

    # Start with the oldest release that runs, since times are relative to it.
    if set(outcomes.values()) <= {Outcome.SKIPPED}:
        return next(iter(untried(found.releases)), None)
    if not found.has_change:
        return next(iter(untried(_coarse_to_fine(found.releases))), None)
    for first, last in ((found.last_good, found.first_bad), (found.last_bad, found.fixed_in)):
        if suspects := untried(found.between(first, last)):
            return suspects[len(suspects) // 2]
    return None


def _coarse_to_fine(releases: list[str]) -> list[str]:
    """The newest release, then each minor version's last patch, and then the other patches."""
    last_patches = list({tuple(x.split(".")[:2]): x for x in releases}.values())
    others = [release for release in releases if release not in last_patches]
    return [releases[-1], *_by_halving(last_patches[:-1]), *_by_halving(others)]


def _by_halving(releases: list[str]) -> list[str]:
    """The middle one, then the middles of both halves, and so on."""
    ordered, parts = [], [releases]
    while parts:
        if part := parts.pop(0):
            middle = len(part) // 2
            ordered.append(part[middle])
            parts += [part[:middle], part[middle + 1 :]]
    return ordered
