"""Seeded random nodes through the whole gate, for more seeds than the tests have time for."""

import argparse
import sys
import tempfile
from contextlib import closing
from itertools import product
from pathlib import Path

from samegraph.backends.catalogue import ALL
from samegraph.enums import Verdict
from samegraph.errors import Failure, Unsupported
from tests.support.lab import Lab
from tests.support.models.random_nodes import FAMILIES, sheet


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default=",".join(ALL))
    parser.add_argument("--modes", default="infer,train")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--from-graph", action="store_true", help="no backend reads the file")
    parser.add_argument("--integer-bits", type=int, default=64, help="that the values may need")
    parser.add_argument("--singly", action="store_true", help="node by node; refusals are left out")
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    options, outcomes = parser.parse_args(), []
    seeds = range(options.first, options.first + options.seeds)
    runs = list(product(options.backends.split(","), options.modes.split(",")))
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Lab(lambda name: Path(tempfile.mkdtemp(dir=folder)))) as lab,
    ):
        for seed, family in product(seeds, options.families):
            network = sheet(seed, [family], options.integer_bits)
            for name, piece in network.pieces() if options.singly else [("sheet", network)]:
                specimen = lab.specimen(piece, batches=(None, None))
                for backend, mode in runs:
                    try:
                        parity = lab.check_parity(
                            specimen, backend, mode, from_graph=options.from_graph
                        )
                        detail = f"{parity.detail} {parity.node or ''}"
                        trouble = parity.verdict != Verdict.PASS and detail
                    except Failure as error:
                        if options.singly and isinstance(error, Unsupported):
                            continue
                        trouble = f"{error.status}: {error}"
                        lab.dismiss_backends()
                    outcomes.append(not trouble)
                    if trouble:
                        print(f"{family} {name}, seed {seed}, {backend} ({mode}): {trouble}")
    print(f"{sum(outcomes)} of {len(outcomes)} pass")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
