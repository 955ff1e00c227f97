"""A Caffe net's layers, and their prototxt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from samegraph.errors import Unsupported
from samegraph.graph.model import Graph
from samegraph.graph.shapes import Shape

from ..retired import fixed_number, is_trained

Fields = dict[str, Any]
"""A list is a repeated field, and bytes are a value of an enumeration."""
Location = tuple[str, int | None]
"""Where a tensor is kept: a blob's name and None, or a layer's name and a weight's index."""


@dataclass(frozen=True)
class Blob:
    net: "Net"
    shape: Shape
    name: str | None = None
    leaf: str | None = None
    """An input or weight of the graph, which has no blob until a layer reads it as one."""

    @property
    def number(self) -> float | None:
        return fixed_number(self.net.graph, self.leaf)

    def layer(self, kind: str, *others: "Blob", shape: Shape | None = None, **rest: Any) -> "Blob":
        return self.net.add(kind, [self, *others], self.shape if shape is None else shape, **rest)

    def reshape(self, shape: Shape) -> "Blob":
        return self.layer("Reshape", shape=shape, reshape_param={"shape": dimensions(shape)})


def dimensions(shape: Shape) -> Fields:
    """Write a shape for Caffe. A scalar gets one axis, since not every layer takes none."""
    return {"dim": list(shape or (1,))}


class Net:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers: list[Fields] = []
        self.locations: dict[str, list[Location]] = {}
        self.may_overwrite = False
        """Whether the operator at hand may work in place."""

    def add(
        self,
        kind: str,
        bottoms: Sequence[Blob],
        shape: Shape,
        weights: Sequence[Blob] = (),
        in_place: bool = False,
        **settings: Any,
    ) -> Blob:
        names = [self.name_of(bottom) for bottom in bottoms]
        name = f"layer{len(self.layers)}"
        top = names[0] if in_place else name
        own = [self._owned(weight, name, index) for index, weight in enumerate(weights)]
        wiring = {"name": name, "type": kind, "bottom": names, "top": top, "param": own}
        self.layers.append(wiring | settings)
        return Blob(self, shape, top)

    def placeholder(self, shape: Shape) -> Blob:
        return self.add("Input", [], shape, input_param={"shape": dimensions(shape)})

    def name_of(self, blob: Blob) -> str:
        if blob.leaf is None:
            return str(blob.name)
        locations = self.locations.setdefault(blob.leaf, [])
        if known := [name for name, index in locations if index is None]:
            return known[0]
        if is_trained(self.graph, blob.leaf):
            shape = {"shape": dimensions(blob.shape)}
            made = self.add("Parameter", [], blob.shape, [blob], parameter_param=shape)
        else:
            made = self.placeholder(blob.shape)
        locations.append((str(made.name), None))
        return str(made.name)

    def _owned(self, weight: Blob, layer: str, index: int) -> Fields:
        """Describe a layer's weight.

        Layers that name the same one share it and sum its gradient.
        """
        if weight.leaf not in self.graph.weights:
            raise Unsupported("Caffe's layers cannot take weights that are computed")
        locations = self.locations.setdefault(weight.leaf, [])
        locations.append((layer, index))
        if not is_trained(self.graph, weight.leaf):
            return {"lr_mult": 0, "decay_mult": 0}
        return {"name": "{}_{}".format(*locations[0]), "share_mode": b"PERMISSIVE"}

    def check_gradients_add_up(self) -> None:
        """Refuse a weight that both a Parameter layer and another layer would train.

        A Parameter layer's gradient is overwritten, where the others' are added to.
        """
        for name, locations in self.locations.items():
            is_blob = any(index is None for _, index in locations)
            if is_trained(self.graph, name) and is_blob and len(locations) > 2:
                raise Unsupported(f"Caffe cannot train {name} both in a layer and as a tensor")

    def prototxt(self) -> str:
        return "\n".join(_formatted({"layer": self.layers}))


def _formatted(fields: Fields) -> Iterator[str]:
    for name, values in fields.items():
        repeated = values if isinstance(values, list | tuple) else [values]
        for value in repeated:
            if isinstance(value, dict):
                yield f"{name} {{ {' '.join(_formatted(value))} }}"
            elif isinstance(value, str):
                yield f'{name}: "{value}"'
            elif isinstance(value, bytes):
                yield f"{name}: {value.decode()}"
            else:
                yield f"{name}: {str(value).lower()}"
