"""What workers reply. A type with a `merge` says how several replicas' replies become one."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, Self, TypeVar

from samegraph.results.measures import Score
from samegraph.results.records import Parity
from samegraph.stats.rounds import Samples
from samegraph.training.scoring import joined

_Reply = TypeVar("_Reply")


def merged(replies: list[_Reply]) -> _Reply:
    """Combine a replica group's replies with their type's `merge`, or else take the first."""
    merge = getattr(replies[0], "merge", None)
    return merge(replies) if merge else replies[0]


@dataclass(frozen=True)
class BuildReply:
    """The program that a worker has built for timing."""

    seconds: dict[str, float]
    """The times of the conversion, the first call and any compilation."""
    peak_bytes: int
    """The worker's peak RSS so far."""
    layout: str
    """The layout that was chosen."""
    data_format: str
    """The layout that the program has. Without images it is nchw, whatever was chosen."""
    layout_ms: dict[str, float]
    """The time of a step in each layout, if several were tried."""
    cpu_operators: list[str]
    """The operators that a GPU program ran on the CPU."""
    caveat: str | None
    """What a reader of this program's times must know."""
    missing_phases: dict[str, str]
    """For each phase that the program lacks, the reason."""

    @classmethod
    def merge(cls, replies: list[Self]) -> Self:
        """Take the first replica's reply, with the memory of all added up."""
        return replace(replies[0], peak_bytes=sum(reply.peak_bytes for reply in replies))


@dataclass(frozen=True)
class WarmUpReply:
    """Roughly how long one call takes, for each sequence of phases that is timed together."""

    step_ms: dict[tuple[str, ...], float]

    @classmethod
    def merge(cls, replies: list[Self]) -> Self:
        """Take the slowest process's reply, since that one sets the pace."""
        return max(replies, key=lambda reply: sum(reply.step_ms.values()))


@dataclass(frozen=True)
class BlockReply:
    """The times of the calls in one block."""

    samples: Samples

    @classmethod
    def merge(cls, replies: list[Self]) -> Self:
        """Take the slowest process's reply, since that one sets the pace."""
        return max(replies, key=lambda reply: sum(map(sum, reply.samples.values())))


class RunReply(NamedTuple):
    """How many steps were run without pause, and how long they took."""

    steps: int
    seconds: float

    @staticmethod
    def merge(replies: list["RunReply"]) -> "RunReply":
        """Take the slowest process's reply, since the run lasts until that one has finished."""
        return max(replies, key=lambda reply: reply.seconds)


@dataclass(frozen=True)
class TrainReply:
    """The outcome of some training steps."""

    score: Score
    losses: list[float]
    """The loss of each step."""
    crc_before: int
    """The checksum of the batches before these steps."""
    crc: int
    """The checksum of all batches so far."""

    @classmethod
    def merge(cls, replies: list[Self]) -> Self:
        """Combine the scores, losses and checksums over the samples of all replicas."""
        scores = [reply.score for reply in replies]
        # Subtract the longest wait for data, which the other processes count as compute time.
        waited = max(score.data_seconds for score in scores)
        compute = max(score.seconds for score in scores) - waited
        steps = zip(*(reply.losses for reply in replies), strict=True)
        before = replies[0].crc_before
        return cls(
            replace(joined(scores), compute_seconds=compute, data_seconds=waited),
            [float(f"{fmean(losses):.7g}") for losses in steps],
            before,
            # Each process has added its own batches' checksums to `before`, so sum the additions.
            (before + sum(reply.crc - before for reply in replies)) % 2**32,
        )


@dataclass(frozen=True)
class ReplicaCheckReply:
    """One process's verdict, and the checksum of each weight of its replicas after a step."""

    parity: Parity
    checksums: list[dict[str, int]]
    """For each replica in the process, the CRC-32 of each parameter by name."""
