"""Two replicas on the CPU against one, on each framework's own engine."""

import argparse
import sys

import samegraph


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet20")
    parser.add_argument("--backends", default="pytorch,tensorflow,mxnet,jax")
    parser.add_argument("--replicas", default="2")
    parser.add_argument("--json")
    options = {name: x for name, x in vars(parser.parse_args()).items() if x}
    results = samegraph.benchmark(rounds=18, **options)
    print(results)
    return 0 if results.ok else 1


if __name__ == "__main__":
    sys.exit(main())
