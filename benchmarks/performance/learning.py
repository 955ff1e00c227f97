"""LeNet on Fashion-MNIST, on twelve backends that train on a CPU."""

import argparse
import sys

import numpy as np

import samegraph
from samegraph.workloads.training_tables import FIRST_STEPS

_BACKENDS = (
    "pytorch,tensorflow,jax,mxnet,onnxruntime,keras+tensorflow,keras+jax,keras+torch,"
    "pytorch+graph,pytorch+compile,pytorch+onnx2torch,tensorflow+xla"
)
_MIN_ACCURACY, _WIDEST_ACCURACIES, _WIDEST_LOSSES = 0.88, 0.01, 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--backends", default=_BACKENDS)
    parser.add_argument("--json")
    parser.add_argument("--svg")
    options = {name: x for name, x in vars(parser.parse_args()).items() if x}
    results = samegraph.train("lenet", dataset="fashion-mnist", device="cpu", **options)
    print(results)
    if not results.ok:
        return 1
    accuracies = [row.test_accuracy or 0 for row in results.rows]
    losses = [row.training.losses[:FIRST_STEPS] for row in results.rows if row.training]
    apart = np.ptp(losses, axis=0).max()
    print(f"\nAccuracies from {min(accuracies):.2%} to {max(accuracies):.2%}")
    print(f"The first {FIRST_STEPS} losses of any two are at most {apart:.1e} apart")
    are_alike = np.ptp(accuracies) <= _WIDEST_ACCURACIES and apart <= _WIDEST_LOSSES
    return 0 if are_alike and min(accuracies) >= _MIN_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
