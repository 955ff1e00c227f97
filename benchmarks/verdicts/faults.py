"""Plants faults in real converters, and counts those that the gate catches and places."""

import argparse
import itertools
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import samegraph
from benchmarks.verdicts.fault_kinds import FAULTS, KINDS, Fault
from samegraph.backends.catalogue import ALL
from samegraph.enums import Mode, Verdict
from samegraph.execution.context import RunContext, start_backend
from samegraph.execution.parity_check import ParityCheck
from samegraph.execution.rows import new_row
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.graph.edges import consumers_of
from samegraph.graph.model import Graph, Node
from samegraph.graph.passes.modes import for_mode, without_dropout
from samegraph.ipc.protocol import ServiceModule
from samegraph.progress import Progress
from samegraph.results.records import RunResults
from samegraph.study.run import Run
from tests.support.configs import configs_of

_HERE = Path(__file__).parent
_NETWORKS = {name: name for name in ("googlenet", "resnet50", "resnet20")} | {
    name: f"{_HERE / 'fault_networks.py'}:{name}" for name in ("lstm", "transformer", "uneven")
}
_PLACES = {"lstm": 2, "transformer": 2, "resnet20": 2}  # for each kind; the others get one


def _chains(graph: Graph, fault: Fault) -> list[list[Node]]:
    """The runs of nodes, each reading the one before, that the fault can be planted in."""
    readers = consumers_of(graph)
    steps = [*((op,) for op in fault.after), fault.ops, *((op,) for op in fault.before)]
    first, rest = steps[0], steps[1:]
    chains = [[node] for node in graph.nodes if node.op in first]
    for ops in rest:
        chains = [[*x, y] for x in chains for y in readers[x[-1].output] if y.op in ops]
    return [chain for chain in chains if fault.suits(chain[len(fault.after)])]


def _planted_in(
    context: RunContext, network: str, mode: Mode, shuffler: random.Random
) -> Iterator[tuple[str, dict[str, bool]]]:
    """Each kind that suits the network, at random nodes, on each backend in turn."""
    config, prepared = context.config, context.prepared.for_mode(mode)
    graph, workers = without_dropout(for_mode(prepared.graph, mode)), {}
    choices = itertools.cycle(shuffler.sample(config.backends, len(config.backends)))
    kinds = {k: x for k, x in KINDS.items() if x.mode == mode and network in x.networks}
    with ExitStack() as running, scratch_folder() as scratch:
        for kind, fault in kinds.items():
            suited = _chains(graph, fault)
            for chain in shuffler.sample(suited, min(len(suited), _PLACES.get(network, 1))):
                if (choice := next(choices)).name not in workers:
                    how = (
                        config.device,
                        config.target,
                        config.timeout,
                        ServiceModule[Any](str(_HERE / "fault_worker.py")),
                    )
                    worker = start_backend(context.launcher, choice, mode, *how).worker
                    workers[choice.name] = running.enter_context(closing(worker))
                    prepared.load_into(worker.rpc(), mode)
                worker, outputs = workers[choice.name], [node.output for node in chain]
                reference_data = str(context.reference_data(mode))
                allclose = worker.rpc().plant(
                    kind=kind, chain=outputs, reference_data=reference_data
                )
                row = new_row(config, prepared, choice.name, choice.label, mode)
                ParityCheck(context, choice, row, scratch / "verdict").run(worker)
                guilty, named = [node.name for node in chain], set(row.parity.bad_nodes)
                where = f"{network}, {choice.name}, {kind} at {', '.join(guilty)}"
                print(f"{where}: {row.parity.detail}", file=sys.stderr, flush=True)
                scores = {
                    "planted": True,
                    "caught": row.parity.verdict == Verdict.FAIL,
                    "placed": named == set(guilty),
                    "innocent": not named.issubset(guilty),
                    "allclose": allclose,
                }
                yield kind, scores


def _planted(network: str, seed: int) -> Iterator[tuple[str, dict[str, bool]]]:
    (config,) = configs_of(
        "verify", model=_NETWORKS[network], batch_size=2, backends=ALL, device="cpu"
    )
    run = Run(config, RunResults(environment={}), Progress(), new_log_folder())
    with (
        scratch_folder() as folder,
        run.prepared(list(config.modes), folder / "reference_data") as ready,
    ):
        for mode in ready.modes:
            yield from _planted_in(
                ready.context, network, mode, random.Random(f"{seed} {network} {mode}")
            )


def _faults(networks: list[str], seed: int) -> bool:
    families = {kind: family for family, kinds in FAULTS.items() for kind in kinds}
    counts: dict[str, Counter[str]] = {name: Counter() for name in (*KINDS, *FAULTS, "all")}
    for network in networks:
        for kind, scores in _planted(network, seed):
            for name in (kind, families[kind], "all"):
                counts[name].update({key: int(score) for key, score in scores.items()})
    print(
        "| Fault | Planted | Caught | At its nodes | Innocent node named | Caught by `allclose` |"
    )
    for name, count in (pair for pair in counts.items() if pair[1]):
        print(f"| {name} | {' | '.join(map(str, count.values()))} |")
    return counts["all"]["planted"] == counts["all"]["caught"] and not counts["all"]["innocent"]


def _false_alarms(networks: list[str], seeds: range) -> bool:
    print("| Network | Seeds | Verdicts | Not a pass | Largest share of a bound used |")
    is_sound = True
    for network in networks:
        rows = [
            row
            for seed in seeds
            for row in samegraph.verify(
                _NETWORKS[network], seed=seed, batch_size=2, backends=ALL
            ).rows
        ]
        alarms = [row for row in rows if row.problem]
        for row in alarms:
            print(
                f"{network}, seed {row.seed}, {row.label} ({row.mode}): {row.problem}",
                file=sys.stderr,
            )
        used = max(m["error"] / m["allowed"] for row in rows for m in row.parity.margins.values())
        print(
            f"| `{network}` | {len(seeds)} | {len(rows)} | {len(alarms)} | {used:.2f} |", flush=True
        )
        is_sound &= not alarms
    return is_sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(_NETWORKS))
    parser.add_argument("--seeds", type=int, help="plant nothing, and count false alarms instead")
    parser.add_argument("--first", type=int, default=0, help="seed")
    options = parser.parse_args()
    if options.seeds:
        return (
            0
            if _false_alarms(options.networks, range(options.first, options.first + options.seeds))
            else 1
        )
    return 0 if _faults(options.networks, options.first) else 1


if __name__ == "__main__":
    sys.exit(main())
