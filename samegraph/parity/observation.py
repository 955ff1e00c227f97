"""Runs a program once and collects its results, alike for the reference and every backend."""

import numpy as np

from samegraph.backends.executable import Executable
from samegraph.graph.model import Arrays

OUTPUT, GRADIENT, STATISTIC = "output", "gradient", "running statistic"

Observation = dict[str, Arrays]
"""Results by kind (`OUTPUT`, `GRADIENT` or `STATISTIC`), and then by tensor name."""


def observe(executable: Executable, inputs: Arrays, weights: Arrays | None = None) -> Observation:
    """Run inference, or forward and backward without an update, and return the results.

    `weights`, if given, replaces the graph's values of the weights that training changes.
    """
    executable.prepare(inputs, weights)
    if not executable.graph.training:
        executable.runner.inference()
        return {OUTPUT: executable.outputs()}
    executable.runner.forward()
    outputs = executable.outputs()
    executable.runner.backward()
    state = executable.state() if executable.graph.buffers else {}
    return {
        OUTPUT: outputs,
        STATISTIC: statistic_changes(executable, state),
        GRADIENT: executable.gradients(),
    }


def outputs_of(executable: Executable, inputs: Arrays) -> Arrays:
    """Run only inference or the forward pass, from the graph's own weights."""
    executable.restart()
    executable.feed(inputs)
    (executable.runner.forward if executable.graph.training else executable.runner.inference)()
    return executable.outputs()


def statistic_changes(executable: Executable, state: Arrays) -> Arrays:
    """Return how much one training forward pass changed each running statistic.

    If the backend accumulates the unbiased variance, the change is converted to that of the biased
    variance, so that all backends can be compared.
    """
    graph = executable.graph
    changes = {}
    for node in graph.nodes_of("BatchNormalization"):
        image, _, _, mean, variance = node.inputs
        changes[mean] = state[mean] - graph.weights[mean].astype(np.float64)
        old_variance = graph.weights[variance].astype(np.float64)
        kept = node.attributes["momentum"] * old_variance
        added = state[variance] - kept
        if not executable.runner.biased_running_variance:
            count = graph.types[image].size // old_variance.size
            added *= (count - 1) / count
        changes[variance] = kept + added - old_variance
    return changes


def repeated(arrays: Arrays, small: int, large: int) -> Arrays:
    """Grow a batch from `small` to `large` samples by repeating them.

    The batch's statistics, mean loss and gradients stay the same. The copies are shuffled, since a
    regular pattern would hide a backend that mixes samples up.
    """
    order = np.random.default_rng(0).permutation(large) % small
    return {
        name: x.reshape(small, -1)[order].reshape(-1, *x.shape[1:]) if x.ndim else x
        for name, x in arrays.items()
    }
