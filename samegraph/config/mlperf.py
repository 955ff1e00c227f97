"""MLPerf's inference scenarios, and the settings of one trial."""

from dataclasses import dataclass

MULTI_STREAM_SAMPLES = 8
# The queries that LoadGen's early stopping needs for a valid p90 or p99.
MIN_QUERIES = {"single-stream": 64, "multi-stream": 662, "server": 662, "offline": 1}


@dataclass(frozen=True)
class LoadGenTrial:
    """One run of MLPerf's load generator."""

    scenario: str
    """One of the keys of `MIN_QUERIES`."""
    seconds: float
    queries: int
    """The fewest queries to issue, as `seconds` is the shortest time to run."""
    rate: float
    """Samples per second: a server's load, or else the rate to expect."""
    bound_ms: float | None
    """The limit on latency in the server scenario, from `--latency-bound`."""
