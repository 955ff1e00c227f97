"""Switches Grappler's optimisers off by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target

from .runner import create

# The keys of `tf.config.optimizer.set_experimental_options`, for the optimisers that are on.
_OPTIMIZERS = (
    *("remapping", "layout_optimizer", "arithmetic_optimization", "shape_optimization"),
    *("dependency_optimization", "loop_optimization", "constant_folding"),
)


def names(target: Target) -> list[str]:
    return list(_OPTIMIZERS)


@contextmanager
def without(passes: list[str]) -> Iterator[Callable[[Program, Target], Runner]]:
    before = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options(dict.fromkeys(passes, False))
    try:
        yield create
    finally:
        tf.config.optimizer.set_experimental_options({x: before.get(x, True) for x in passes})
