"""Exports a graph as the source of an `nn.Module`, with its weights as safetensors."""

import keyword
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save
from torch import fx, nn

from samegraph.exporting import source_code as code
from samegraph.exporting.contracts import Written
from samegraph.exporting.graphs import marked_as_training
from samegraph.exporting.naming import Namer
from samegraph.graph.model import Graph

from .fusions import fused
from .fx_source import statements
from .gate_order import with_kernel_weights
from .table import OPERATORS

_OPERATORS = OPERATORS.copy_for("PyTorch")
_OPERATORS.register("DropoutLayer")(lambda x, layer: layer(x))
_RESERVED = "self|torch|F|float|getattr|Outputs"
_MODULE_ATTRIBUTES = {*dir(nn.Module()), "_owner"}

_HEADER = '''"""A PyTorch module that samegraph exported. README.md says how to use it."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
'''
_CLASS = '''
class Model(nn.Module):
    """The network, with uninitialised weights. `load` also fills them in."""

    def __init__(self):
        super().__init__()
        for name, (shape, dtype) in PARAMETERS.items():
            owner, attribute = self._owner(name)
            owner.register_parameter(attribute, nn.Parameter(torch.empty(shape, dtype=dtype)))
        for name, (shape, dtype) in BUFFERS.items():
            owner, attribute = self._owner(name)
            owner.register_buffer(attribute, torch.empty(shape, dtype=dtype))
{dropouts}
    def _owner(self, name):
        """Create the submodules in a dotted name. Returns the last, and the name's last part."""
        *path, attribute = name.split(".")
        owner = self
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        return owner, attribute

    def forward(self, {inputs}):
        _check_shapes({inputs})
{body}
'''
_LOAD = '''
def load(weights=Path(__file__).with_name("model.safetensors")):
    """Return the model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(load_file(weights))
    return model.eval()
'''
_INSTRUCTIONS = """
`model.py` needs `torch` and `safetensors`. The model returns a tensor, or a named tuple if it has
several outputs.

```python
import torch
from model import load

model = load()
tensors = [torch.from_numpy(array) for array in inputs]
with torch.no_grad():
    outputs = model(*tensors)
```

`train()` and `eval()` switch batch norm and dropout. One training step, with an example loss:

```python
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
model.train()
outputs = model(*tensors)
loss = (<output> - 1).square().mean()
optimizer.zero_grad()
loss.backward()
optimizer.step()
```
"""


def write(graph: Graph, folder: Path) -> Written:
    graph = fused(with_kernel_weights(OPERATORS.lower(marked_as_training(graph))))
    arguments = Namer(_RESERVED)
    inputs = arguments.identifiers(graph.inputs)
    outputs = Namer().identifiers(graph.outputs)
    attributes = Namer("|".join(_MODULE_ATTRIBUTES))
    kept = _valid_paths(graph.state)
    attributes.taken.update(name.partition(".")[0] for name in kept)
    weights = attributes.weight_names(graph, kept)
    dropouts = {x.output: attributes.identifier("dropout") for x in graph.nodes_of("Dropout")}
    expressions = inputs | {name: _attribute(path) for name, path in weights.items()}
    lines, results = _traced(graph, expressions, dropouts, arguments.taken)
    returned = code.outputs_value(dict(zip(outputs.values(), results, strict=True)))
    layers = (
        f"self.{dropouts[node.output]} = nn.Dropout({node.attributes['ratio']})\n"
        for node in graph.nodes_of("Dropout")
    )
    model = _CLASS.format(
        dropouts="".join(code.indented(layers, 2)),
        inputs=", ".join(inputs.values()),
        body="\n".join(code.indented([*lines, f"return {returned}"], 2)),
    )
    named_tuple = code.outputs_class(outputs.values(), "torch.Tensor")
    tables = _tables(graph, inputs, weights)
    source = code.joined(_HEADER, tables, named_tuple, model, _LOAD, code.CHECK_SHAPES)
    (folder / "model.py").write_text(source)
    arrays = {new: np.asarray(graph.weights[name], order="C") for name, new in weights.items()}
    (folder / "model.safetensors").write_bytes(save(arrays))
    return Written(inputs, outputs, {name: weights[name] for name in graph.state}, _INSTRUCTIONS)


def _valid_paths(names: tuple[str, ...]) -> list[str]:
    """The names that a `state_dict` can have as they are, with a submodule for each dot."""
    paths = {name: name.split(".") for name in names}
    modules = {".".join(parts[:end]) for parts in paths.values() for end in range(len(parts))}
    return [
        name
        for name, parts in paths.items()
        if name not in modules
        and all(x and x[0] != "_" and x not in _MODULE_ATTRIBUTES for x in parts)
    ]


def _attribute(path: str) -> str:
    """The expression that reads the weight with this dotted name."""
    expression = "self"
    for part in path.split("."):
        if part.isascii() and part.isidentifier() and not keyword.iskeyword(part):
            expression = f"{expression}.{part}"
        else:
            expression = f"getattr({expression}, {code.literal(part)})"
    return expression


def _traced(
    graph: Graph, expressions: dict[str, str], dropouts: dict[str, str], taken: set[str]
) -> tuple[list[str], list[str]]:
    """Trace the converter's calls. Returns them as statements, and the outputs' variables.

    `expressions` read the inputs and weights. `dropouts` names each Dropout's layer, by its output.
    """
    calls = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(calls)
    leaves: dict[fx.Node, str] = {}

    def leaf(expression: str) -> fx.Proxy:
        placeholder = calls.placeholder(f"leaf{len(leaves)}")
        leaves[placeholder] = expression
        return fx.Proxy(placeholder, tracer)

    nodes = []
    for node in graph.nodes:
        if node.op == "Dropout":
            layer = leaf(f"self.{dropouts[node.output]}")
            node = replace(node, op="DropoutLayer", attributes={"layer": layer})
        elif "training" in node.attributes:
            node = replace(node, attributes=node.attributes | {"training": leaf("self.training")})
        nodes.append(node)
    made = _OPERATORS.evaluate(graph, {name: leaf(x) for name, x in expressions.items()}, nodes)
    return statements(calls, leaves, [proxy.node for proxy in made], taken)


def _tables(graph: Graph, inputs: dict[str, str], weights: dict[str, str]) -> str:
    """Define the inputs' shapes, and the shape and dtype of each parameter and buffer."""
    shapes = {new: code.literal(graph.types[name].shape) for name, new in inputs.items()}
    parameters: dict[str, str] = {}
    buffers: dict[str, str] = {}
    for name, new in weights.items():
        kind = graph.types[name]
        table = parameters if name in graph.parameters else buffers
        table[new] = f"({code.literal(kind.shape)}, torch.{kind.dtype})"
    tables = {"INPUT_SHAPES": shapes, "PARAMETERS": parameters, "BUFFERS": buffers}
    return "\n".join(code.dict_definition(name, table) for name, table in tables.items())
