"""Results as they go into files, which people pass on: without private paths, hosts or secrets."""

import re
from dataclasses import replace
from typing import Any

from samegraph.privacy import own_host_names, redacted, without_home
from samegraph.results.records import Row, RunResults

_STAND_IN = re.compile(r"host-\d+")


def shareable(results: RunResults) -> RunResults:
    """A copy in which home is `~`, and a cluster's nodes are host-1, host-2 and so on."""
    names = results.host_names + [name for row in results.rows for name in row.hosts]
    hosts = {name: name for name in names if _STAND_IN.fullmatch(name)}
    for name in names:
        hosts.setdefault(name, f"host-{len(hosts) + 1}")
    environment = _plain(results.environment)
    for details in environment.get("frameworks", {}).values():
        if "interpreter" in details:
            details["interpreter"] = _path(details["interpreter"], hosts)
    return replace(
        results,
        environment=environment,
        cells=_plain(results.cells),
        rows=[_row(row, hosts) for row in results.rows],
        warnings=[redacted(text, hosts.items()) for text in results.warnings],
        errors=[redacted(text, hosts.items()) for text in results.errors],
        host_names=[],
    )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return without_home(value) if isinstance(value, str) else value


def _path(path: Any, hosts: dict[str, str]) -> Any:
    """Without home, and without a folder that is named after a host."""
    if not isinstance(path, str):
        return path
    stand_ins = dict(own_host_names()) | hosts
    return "/".join(stand_ins.get(part, part) for part in without_home(path).split("/"))


def _row(row: Row, hosts: dict[str, str]) -> Row:
    def message(text: str | None) -> Any:
        return text and redacted(text, hosts.items())

    row = replace(
        row,
        model=without_home(row.model),
        recorded_inputs=_path(row.recorded_inputs, hosts),
        hosts=[hosts[name] for name in row.hosts],
        reason=message(row.reason),
        missing_phases={name: message(why) for name, why in row.missing_phases.items()},
        parity=replace(
            row.parity,
            detail=message(row.parity.detail),
            reproducer=_path(row.parity.reproducer, hosts),
        ),
    )
    if row.scaling:
        seats = [replace(seat, host=message(seat.host)) for seat in row.scaling.seats]
        row.scaling = replace(row.scaling, seats=seats)
    if row.max_batch:
        row.max_batch = replace(row.max_batch, reason=message(row.max_batch.reason))
    if row.scenario:
        row.scenario = replace(row.scenario, logs=_path(row.scenario.logs, hosts))
    if row.training:
        row.training = replace(row.training, checkpoint=_path(row.training.checkpoint, hosts))
    return row
