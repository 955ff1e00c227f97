"""Turns the names in a user's file, which may be any text, into names that a framework accepts."""

import keyword
import re
from collections.abc import Iterable

from samegraph.graph.model import Graph

_LONGEST = 120


class Namer:
    """Hands out unique names, each as near as it can be to the original.

    `reserved` is a regular expression for the names that the exported code uses itself.
    """

    def __init__(self, reserved: str = "") -> None:
        self._reserved = re.compile(reserved)
        self.taken: set[str] = set()

    def identifier(self, original: str) -> str:
        """A Python identifier in ASCII that starts with a letter: `input.1` becomes `input_1`."""
        stem = re.sub("[^A-Za-z0-9_]+", "_", original)[:_LONGEST].strip("_")
        if not stem[:1].isalpha():
            stem = f"tensor_{stem}".rstrip("_")
        if keyword.iskeyword(stem) or self._reserved.fullmatch(stem):
            stem += "_"
        name, count = stem, 0
        while name in self.taken or self._reserved.fullmatch(name):
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name

    def identifiers(self, originals: Iterable[str]) -> dict[str, str]:
        """An identifier for each of these names."""
        return {name: self.identifier(name) for name in originals}

    def weight_names(self, graph: Graph, kept: Iterable[str]) -> dict[str, str]:
        """Name all of the graph's weights. The `kept` ones keep their names exactly.

        Other parameters and buffers get identifiers, and constants are numbered.
        """
        names = {name: name for name in kept}
        self.taken.update(names)
        names |= self.identifiers(name for name in graph.state if name not in names)
        constants = [name for name in graph.weights if name not in names]
        return names | {x: self.identifier(f"constant_{n}") for n, x in enumerate(constants)}
