"""Carries a pullback from one jitted function to another. Its methods run while tracing."""

from typing import Any

import jax


class CarriedPullback:
    """Splits a pullback into arrays in the forward pass, and rebuilds it in the backward pass.

    An argument that came back as a result would be copied, so backward is given it again.
    """

    def take_apart(self, pullback: Any, arguments: Any) -> list[Any]:
        """The arrays that the pullback needs besides the arguments."""
        given = {id(x): index for index, x in enumerate(jax.tree.leaves(arguments))}
        needed, self._structure = jax.tree.flatten(pullback)
        self._indices = [given.get(id(x)) for x in needed]
        return [x for x in needed if id(x) not in given]

    def put_together(self, kept: list[Any], arguments: Any) -> Any:
        given, rest = jax.tree.leaves(arguments), iter(kept)
        needed = [next(rest) if index is None else given[index] for index in self._indices]
        return jax.tree.unflatten(self._structure, needed)
