"""Removes private paths, host names and secrets from results before they are written to a file."""

import re
from dataclasses import replace
from typing import Any

from samegraph.privacy import own_host_names, redacted, without_home
from samegraph.results.bisection import Bisection
from samegraph.results.comparison import Comparison
from samegraph.results.records import Row, RunResults

_HOST_ALIAS = re.compile(r"host-\d+")


def shareable(results: RunResults) -> RunResults:
    """A copy in which home is `~`, and a cluster's nodes are host-1, host-2 and so on."""
    names = results.host_names + [name for row in results.rows for name in row.hosts]
    # Results that were read from a file have aliases already. Keep those.
    hosts = {name: name for name in names if _HOST_ALIAS.fullmatch(name)}
    for name in names:
        hosts.setdefault(name, f"host-{len(hosts) + 1}")
    environment = _without_home_paths(results.environment)
    for details in environment.get("frameworks", {}).values():
        if "interpreter" in details:
            details["interpreter"] = _redacted_path(details["interpreter"], hosts)
    best = results.recommendation
    return replace(
        results,
        environment=environment,
        cells=_without_home_paths(results.cells),
        rows=[_redacted_row(row, hosts) for row in results.rows],
        warnings=[redacted(text, hosts.items()) for text in results.warnings],
        errors=[redacted(text, hosts.items()) for text in results.errors],
        comparison=results.comparison and _redacted_comparison(results.comparison, hosts),
        bisect=results.bisect and _redacted_bisection(results.bisect, hosts),
        recommendation=best and replace(best, model=without_home(best.model)),
        host_names=[],
    )


def _without_home_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_home_paths(item) for key, item in value.items()}
    return without_home(value) if isinstance(value, str) else value


def _redacted_path(path: Any, hosts: dict[str, str]) -> Any:
    """Replace the home folder, and any folder that is named after a host."""
    if not isinstance(path, str):
        return path
    aliases = dict(own_host_names()) | hosts
    return "/".join(aliases.get(part, part) for part in without_home(path).split("/"))


def _redacted_comparison(comparison: Comparison, hosts: dict[str, str]) -> Comparison:
    return replace(
        comparison,
        old=_redacted_path(comparison.old, hosts),
        new=_redacted_path(comparison.new, hosts),
        speed=[replace(x, settings=without_home(x.settings)) for x in comparison.speed],
        failures=[redacted(text, hosts.items()) for text in comparison.failures],
        notes=[redacted(text, hosts.items()) for text in comparison.notes],
        sample_source=_redacted_path(comparison.sample_source, hosts),
        other_candidates=[_redacted_comparison(x, hosts) for x in comparison.other_candidates],
    )


def _redacted_bisection(found: Bisection, hosts: dict[str, str]) -> Bisection:
    return replace(
        found,
        model=_redacted_path(found.model, hosts),
        trials=[replace(x, detail=redacted(x.detail, hosts.items())) for x in found.trials],
        reproducer=_redacted_path(found.reproducer, hosts),
    )


def _redacted_row(row: Row, hosts: dict[str, str]) -> Row:
    def message(text: str | None) -> Any:
        return text and redacted(text, hosts.items())

    def path(text: str | None) -> Any:
        return _redacted_path(text, hosts)

    parity = row.parity
    row = replace(
        row,
        model=without_home(row.model),
        recorded_inputs=path(row.recorded_inputs),
        hosts=[hosts[name] for name in row.hosts],
        reason=message(row.reason),
        missing_phases={name: message(why) for name, why in row.missing_phases.items()},
        parity=replace(parity, detail=message(parity.detail), reproducer=path(parity.reproducer)),
    )
    if row.scaling:
        # `seats` says where each replica ran.
        replicas = [replace(each, host=message(each.host)) for each in row.scaling.seats]
        row.scaling = replace(row.scaling, seats=replicas)
    if row.max_batch:
        row.max_batch = replace(row.max_batch, reason=message(row.max_batch.reason))
    if row.scenario:
        row.scenario = replace(row.scenario, logs=path(row.scenario.logs))
    if row.training:
        row.training = replace(row.training, checkpoint=path(row.training.checkpoint))
    return row
