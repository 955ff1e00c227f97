"""Shrinks a failing list of nodes to a minimal list that still fails (delta debugging)."""

from collections.abc import Callable

# The most calls of `fails` in one search.
_MAX_TRIALS = 150


def smallest_failing(names: list[str], fails: Callable[[list[str]], bool]) -> list[str] | None:
    """A subset of `names` that fails, but passes if any one of its nodes is removed.

    `names` itself must fail. Returns None if the trials run out before such a subset is found.
    """
    passed: set[tuple[str, ...]] = {()}
    length = max(len(names) // 2, 1)
    trials = 0
    while True:
        for rest in _without_each_chunk(names, length):
            if tuple(rest) in passed:
                continue
            if (trials := trials + 1) > _MAX_TRIALS:
                return None
            if fails(rest):
                names = rest
                length = min(length, max(len(rest) // 2, 1))
                break
            passed.add(tuple(rest))
        else:
            if length == 1:
                return names
            length //= 2


def _without_each_chunk(names: list[str], length: int) -> list[list[str]]:
    """Return copies of the list, each with `length` consecutive names removed.

    The copies that lack an end come first: the nodes of a faulty fusion are close together, so
    trimming the ends is likely to keep the failure.
    """
    starts = [len(names) - length, 0, *range(length, len(names) - length, length)]
    return [names[:start] + names[start + length :] for start in starts]
