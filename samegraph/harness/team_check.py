"""Puts a team through the gate, and compares its replicas with each other."""

from dataclasses import replace
from typing import Any

from samegraph.harness.team import Team
from samegraph.results import Parity


def check_team(team: Team, exchanges: bool, retries: int) -> Parity:
    """A ReLU that a backend's rounding flips gets the chances that it has in one replica."""
    parity, is_whole = _verdict(team, exchanges, 0)
    may_have_flipped = retries and (parity.part, parity.direction) == ("replicas", "update")
    if not (may_have_flipped and is_whole):
        return parity
    again, is_whole = _verdict(team, exchanges, 0)
    if again.verdict == "pass" or not is_whole:  # a fault that comes and goes
        return parity
    for nudge in range(1, 1 + retries):
        again, is_whole = _verdict(team, exchanges, nudge)
        if not is_whole:
            break
        if again.verdict == "pass":
            again.margins["replicas nudged"] = again.margins.pop("replicas")
            return again
    return parity


def _verdict(team: Team, exchanges: bool, nudge: int) -> tuple[Parity, bool]:
    """And whether all replicas answered, with the same weights."""
    replies = team.check(nudge)
    verdicts = [Parity(**reply["parity"]) for reply in replies]
    apart = _disagreement([x for reply in replies for x in reply["checksums"]] * exchanges)
    is_whole = not apart and not team.is_closed
    if failures := [each for each in verdicts if each.verdict == "fail"]:
        failed = min(failures, key=lambda each: each.direction != "forward")
        return replace(failed, detail="; ".join(filter(None, (failed.detail, apart)))), is_whole
    if apart:
        return Parity(verdict="fail", part="replicas", direction="update", detail=apart), False
    nearest = {
        part: max((each.margins[part] for each in verdicts), key=_share)
        for part in verdicts[0].margins
    }
    return replace(verdicts[0], margins=nearest), is_whole


def _share(margin: dict[str, Any]) -> float:
    return float(margin["error"] / margin["allowed"])


def _disagreement(checksums: list[dict[str, int]]) -> str | None:
    for rank, own in enumerate(checksums):
        for name in (name for name in own if own[name] != checksums[0][name]):
            return f"after a step, replicas 0 and {rank} hold different values of {name}"
    return None
