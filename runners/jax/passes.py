"""Switches XLA's HLO passes off by name."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target

from .runner import JaxInferrer, JaxTrainer

# JAX has no call that lists XLA's passes, so these are the main ones that only optimise.
_PASSES = (
    *("algsimp", "fusion", "transpose-folding", "reshape-mover", "tree_reduction_rewriter"),
    *("batch-dot-simplification", "simplify-fp-conversions", "constant_folding", "cse"),
)


def names(target: Target) -> list[str]:
    takes_options = "compiler_options" in inspect.signature(jax.jit).parameters  # since 0.4.36
    return list(_PASSES) if takes_options else []


@contextmanager
def without(passes: list[str]) -> Iterator[Callable[[Program, Target], Runner]]:
    options = {"xla_disable_hlo_passes": ",".join(passes)}

    class WithOptions:
        def _compiled(self, function: Callable[..., Any], *donated: int) -> Any:
            return jax.jit(function, donate_argnums=donated, compiler_options=options)

    class Inferrer(WithOptions, JaxInferrer):
        pass

    class Trainer(WithOptions, JaxTrainer):
        pass

    yield lambda program, target: (Trainer if program.graph.training else Inferrer)(program, target)
