"""Results made up of given samples, with the product's own statistics."""

import random

from samegraph.api import Results
from samegraph.results.measures import Memory
from samegraph.results.records import Parity, Row
from samegraph.stats.percentiles import percentiles
from samegraph.stats.ranking import TimingRecord, fill_phases


def row(label, **fields):
    settings = {"mode": "infer", "device": "cpu", "batch_size": 4, "precision": "fp32"}
    identity = {"model": "toy", "graph": "sha256:0", "parameters": 1, "backend": label}
    return Row(**identity | settings | {"label": label, "threads": 2} | fields)


def cell(times_ms, *, rounds=12, calls=5, noise=0.02, yardstick=10.0, seed=0, nodes=3, **fields):
    """A row for each backend in `times_ms`."""
    draw, records = random.Random(seed), []
    for label, ms in times_ms.items():
        shares = {f"node{index}": draw.uniform(0.001, 0.1) for index in range(nodes)}
        own = row(label, parity=Parity(verdict="pass", node_shares=shares), **fields)
        own.memory = Memory(host_bytes=10**6 * (50 + own.batch_size))
        own.yardstick_ms = [yardstick] * rounds if yardstick else []
        samples = [
            [ms * draw.lognormvariate(0, noise) for _ in range(calls)] for _ in range(rounds)
        ]
        records.append(TimingRecord(own, {"inference": samples}))
    fill_phases(records)
    for record in records:
        record.row.phases["inference"].percentiles = percentiles(record.rounds["inference"])
    return [record.row for record in records]


def results(rows, cpu="A CPU", **fields):
    environment = {"date": "2026-01-01T00:00:00+00:00", "cpu": cpu, "cores": {"usable": 2}}
    return Results(environment=environment, rows=rows, **fields)
