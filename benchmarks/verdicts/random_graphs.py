"""Runs seeded chains of fusible nodes through the gate, and reduces and groups those that fail."""

import argparse
import re
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from samegraph.enums import INFER_AND_TRAIN, Verdict
from samegraph.errors import Failure, Unavailable, Unsupported, UsageError
from samegraph.ipc.launcher import installed_backends
from samegraph.parity.reduction import smallest_failing
from samegraph.study.backend_selection import choose_backends
from samegraph.system.devices import find_device
from tests.support.lab import Lab, Specimen
from tests.support.models.random_graphs import Chain, random_chain, sheet_of

# Chains are checked several to a file, since compilers take seconds to start.
_CHAINS_IN_A_FILE = 10
_OUTCOMES = ("pass", "wrong", "crashed", "refused", "inconclusive")
_FAULTS = ("wrong", "crashed")


@dataclass(frozen=True)
class Fault:
    """A reduced chain that a backend gets wrong, or crashes on."""

    chain: Chain
    outcome: str
    detail: str


class ChainChecker:
    """Checks chains on backends, and keeps the reference data of each file that it has made."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._specimens: dict[str, Specimen] = {}

    def outcome(self, chains: list[Chain], backend: str, mode: str) -> tuple[str, str]:
        """One of `_OUTCOMES` for a file of these chains, and the details."""
        key = repr([(chain.seed, *chain.steps) for chain in chains])
        if key not in self._specimens:
            self._specimens[key] = self._lab.specimen(sheet_of(chains), batches=(None, None))
        specimen = self._specimens[key]
        specimen.reference_data_folder(mode)  # a failure here is no backend's
        try:
            parity = self._lab.check_parity(specimen, backend, mode)
        except Unavailable:
            raise
        except Unsupported as error:
            return "refused", str(error)
        except Failure as error:
            self._lab.dismiss_backends()
            return "crashed", str(error)
        outcomes = {Verdict.PASS: "pass", Verdict.FAIL: "wrong"}
        return outcomes.get(parity.verdict, "inconclusive"), parity.detail or ""

    def outcomes(self, chains: list[Chain], backend: str, mode: str) -> list[str]:
        """The outcome of each chain. A file that does not pass is halved."""
        outcome, _ = self.outcome(chains, backend, mode)
        if outcome == "pass" or len(chains) == 1:
            return [outcome] * len(chains)
        halves = chains[: len(chains) // 2], chains[len(chains) // 2 :]
        return [each for half in halves for each in self.outcomes(half, backend, mode)]

    def reduced(self, chain: Chain, outcome: str, backend: str, mode: str) -> Fault:
        """Leave out every step that the outcome does not depend on."""

        def fails(steps: list[str]) -> bool:
            return self.outcome([chain.with_only(steps)], backend, mode)[0] == outcome

        steps = list(chain.steps)
        smallest = chain.with_only(smallest_failing(steps, fails) or steps)
        return Fault(smallest, outcome, self.outcome([smallest], backend, mode)[1])


def _print_faults(faults: dict[tuple[str, str], list[Fault]], output: Path | None) -> None:
    """Print a line for each reduced pattern, and save its first model in `output`."""
    print("\n| Backend | Mode | Outcome | Steps | Seeds | The first one's details |")
    for (backend, mode), found in faults.items():
        groups = defaultdict(list)
        for fault in found:
            groups[fault.outcome, fault.chain.pattern].append(fault)
        for (outcome, pattern), group in groups.items():
            seeds = ", ".join(str(fault.chain.seed) for fault in group)
            detail = group[0].detail.partition("; see ")[0]
            print(f"| {backend} | {mode} | {outcome} | {pattern} | {seeds} | {detail} |")
            if output:
                output.mkdir(parents=True, exist_ok=True)
                name = re.sub(r"\W+", "-", f"{backend} {mode} {group[0].chain.seed}")
                sheet_of([group[0].chain]).save(output / f"{name}.onnx")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default="installed", help="such as opencv,onnxruntime@1.20")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--chains", type=int, default=100)
    parser.add_argument("--output", type=Path, help="a folder for the reduced models")
    options = parser.parse_args()
    installed = installed_backends(find_device("cpu"), {})
    try:
        backends = choose_backends((options.backends,), installed)
    except UsageError as error:
        parser.error(str(error))
    if any(backend.given_options for backend in backends):
        parser.error("--backends takes no engine options")
    runs = [
        (backend.name, mode)
        for backend in backends
        for mode in INFER_AND_TRAIN
        if mode in backend.definition.runners
    ]
    chains = [random_chain(options.first + index) for index in range(options.chains)]
    faults: dict[tuple[str, str], list[Fault]] = defaultdict(list)
    print(f"| Backend | Mode | {' | '.join(map(str.capitalize, _OUTCOMES))} |")
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Lab(lambda name: Path(tempfile.mkdtemp(dir=folder)))) as lab,
    ):
        checker = ChainChecker(lab)
        for backend, mode in runs:
            counts: Counter[str] = Counter()
            for start in range(0, len(chains), _CHAINS_IN_A_FILE):
                batch = chains[start : start + _CHAINS_IN_A_FILE]
                for chain, outcome in zip(
                    batch, checker.outcomes(batch, backend, mode), strict=True
                ):
                    counts[outcome] += 1
                    if outcome in _FAULTS:
                        faults[backend, mode].append(checker.reduced(chain, outcome, backend, mode))
            cells = " | ".join(str(counts[outcome]) for outcome in _OUTCOMES)
            print(f"| {backend} | {mode} | {cells} |", flush=True)
            lab.dismiss_backends()
    _print_faults(faults, options.output)
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
