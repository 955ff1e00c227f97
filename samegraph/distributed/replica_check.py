"""Runs the parity gate on a replica group, and compares its replicas with each other."""

from dataclasses import replace
from typing import Any

from samegraph.distributed.replica_group import ReplicaGroup
from samegraph.enums import Verdict
from samegraph.results.records import Parity


def check_replica_group(group: ReplicaGroup, all_reduces: bool) -> Parity:
    """The worst of the replicas' verdicts. After an all-reduce their weights must be equal."""
    replies = group.check()
    verdicts = [reply.parity for reply in replies]
    checksums = [each for reply in replies for each in reply.checksums]
    difference = _disagreement(checksums) if all_reduces else None
    if failures := [each for each in verdicts if each.verdict == Verdict.FAIL]:
        # Prefer a fault in the forward pass, which also makes the later results wrong.
        failed = min(failures, key=lambda each: each.direction != "forward")
        return replace(failed, detail="; ".join(filter(None, (failed.detail, difference))))
    if difference:
        return Parity(verdict=Verdict.FAIL, part="replicas", direction="update", detail=difference)
    # For each part of the check, keep the margin of the replica nearest to its bound.
    nearest = {
        part: max((each.margins[part] for each in verdicts), key=_share_of_bound)
        for part in verdicts[0].margins
    }
    return replace(verdicts[0], margins=nearest)


def _share_of_bound(margin: dict[str, Any]) -> float:
    return float(margin["error"] / margin["allowed"])


def _disagreement(checksums: list[dict[str, int]]) -> str | None:
    """Describe the first tensor whose checksum differs from replica 0's, if there is one."""
    for rank, own in enumerate(checksums):
        if differing := [name for name in own if own[name] != checksums[0][name]]:
            return f"after a step, replicas 0 and {rank} hold different values of {differing[0]}"
    return None
