"""Plants faults in real converters, and counts those that the gate catches and places."""

import argparse
import itertools
import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import samegraph
from benchmarks.fault_worker import FAULTS
from samegraph.cache import new_log_folder, scratch_folder
from samegraph.graph.modes import for_mode
from samegraph.harness.planning import make_plans
from samegraph.harness.reference import ReferenceWorker
from samegraph.harness.setting import start_backend
from samegraph.harness.subject import prepare
from samegraph.options import VerifyOptions
from samegraph.progress import Progress
from samegraph.workers.backends import ALL
from samegraph.workers.interpreters import Launcher

_HERE = Path(__file__).parent
_NETWORKS = {
    "googlenet": "googlenet",
    "resnet50": "resnet50",
    "lstm": f"{_HERE / 'fault_networks.py'}:lstm",
    "transformer": f"{_HERE / 'fault_networks.py'}:transformer",
}
_PLACES = {"lstm": 2, "transformer": 2}  # for each kind; the large networks get one


def _planted(network: str, shuffler: random.Random) -> Iterator[dict[str, Any]]:
    """Each kind that suits the network, at random nodes, on each backend in turn."""
    options = VerifyOptions(
        model=(_NETWORKS[network],), batch_size=(2,), backends=ALL, device="cpu"
    )
    (plan,) = make_plans(options)
    launcher = Launcher({}, True, plan.target.threads, new_log_folder(), Progress())
    choices = itertools.cycle(plan.choices)
    with scratch_folder() as scratch:
        with closing(ReferenceWorker(plan.target, launcher, Progress())) as reference:
            subject = prepare(plan, reference, scratch)
            subject.gather_evidence(reference, plan.modes, scratch)
        for mode in plan.modes:
            nodes, workers = for_mode(subject.graph, mode).nodes, {}
            with ExitStack() as running:
                for kind, (ops, suits, _, own_mode) in FAULTS.items():
                    suited = [x for x in nodes if own_mode == mode and x.op in ops and suits(x)]
                    for node in shuffler.sample(suited, min(len(suited), _PLACES.get(network, 1))):
                        choice = next(choices)
                        if choice.name not in workers:
                            settings = (
                                plan.device,
                                plan.target,
                                plan.timeout,
                                str(_HERE / "fault_worker.py"),
                            )
                            worker = start_backend(launcher, choice, mode, *settings).worker
                            workers[choice.name] = running.enter_context(closing(worker))
                            worker.call(
                                "load",
                                graph=str(subject.path),
                                mode=mode,
                                handle=asdict(subject.handle),
                            )
                        told = workers[choice.name].call(
                            "check_planted",
                            kind=kind,
                            output=node.output,
                            evidence=str(scratch / mode),
                        )
                        yield told | {"kind": kind, "node": node.name, "backend": choice.name}


def _faults(networks: list[str]) -> bool:
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in [*FAULTS, "All"]}
    shuffler = random.Random(0)
    for network in networks:
        for fault in _planted(network, shuffler):
            parity = fault["parity"]
            scores = {
                "planted": 1,
                "caught": parity["verdict"] == "fail",
                "placed": parity["first_bad_node"] == fault["node"],
                "allclose": fault["allclose"],
            }
            for kind in (fault["kind"], "All"):
                counts[kind].update({name: int(score) for name, score in scores.items()})
            where = f"{network}, {fault['backend']}, {fault['kind']} at {fault['node']}"
            print(f"{where}: {parity['detail']}", file=sys.stderr, flush=True)
    print("| Fault | Planted | Caught | At its node | Caught by `allclose` |")
    for kind, count in counts.items():
        print(f"| {kind} | {' | '.join(map(str, count.values()))} |")
    return counts["All"]["planted"] == counts["All"]["caught"]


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
    return 0 if _faults(options.networks) else 1


if __name__ == "__main__":
    sys.exit(main())
