"""Exports a graph as the source of a pure JAX function, with its weights as safetensors."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from safetensors.numpy import save

from samegraph.errors import Unsupported
from samegraph.exporting import source_code as code
from samegraph.exporting.contracts import Written
from samegraph.exporting.naming import Namer
from samegraph.graph.model import Array, Graph, Node
from samegraph.graph.passes.modes import pruned

from . import _with_settings
from .jaxpr_source import Printer
from .table import OPERATORS
from .windows import Images

# The file's layout, and XLA's own convolutions and pools, which suit every device.
_IMAGES = Images(is_last=False, on_cpu=False)
_RESERVED = (
    r"jax|jnp|lax|np|dict|float|params|state|training|key|dropout_rates|step|carry|row|Outputs|t\d+"
)
# A node with more statements than this gets a function of its own.
_MOST_INLINED = 2

_HEADER = '''"""A JAX function that samegraph exported. README.md says how to use it."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from safetensors.numpy import load_file
'''
_ENABLE_X64 = """
jax.config.update("jax_enable_x64", True)  # the model has numbers that need 64 bits
"""
_FUNCTIONS = '''
def load(folder=Path(__file__).parent):
    """Return `params`, which are trained, and `state`: the running statistics and constants."""
    files = (Path(folder) / f"{{name}}.safetensors" for name in ("params", "state"))
    return tuple(jax.tree.map(jnp.asarray, load_file(file)) for file in files)


def apply({arguments}, *, training=False, key=None, dropout_rates=DROPOUT_RATES):
    """Return the outputs and the new state. In training, dropout needs a random `key`."""
    _check_shapes({inputs})
    state = dict(state)
{body}
'''
_DROPOUT = """
def _dropout(x, rate, key, index):
    if key is None:
        raise ValueError("dropout needs a random key in training")
    is_kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - rate, x.shape)
    return jnp.where(is_kept, x / (1 - rate), 0)
"""
_BATCH_NORM = '''
def _batch_norm(x, scale, shift, state, mean_name, variance_name, training, momentum, epsilon):
    """Normalise NCHW images. In training, also update the running statistics in `state`."""
    mean, variance = state[mean_name], state[variance_name]
    if training:
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3))
        for name, latest in ((mean_name, mean), (variance_name, variance)):
            state[name] = momentum * state[name] + (1 - momentum) * latest
    factor = scale * lax.rsqrt(variance + epsilon)
    return (x - mean[:, None, None]) * factor[:, None, None] + shift[:, None, None]
'''
_INSTRUCTIONS = """
`model.py` needs `jax` and `safetensors`. `apply` returns an array, or a named tuple if the model
has several outputs, and then the new state. As usual in JAX, int64 is computed as int32, unless
`model.py` enables 64 bits at its top.

```python
import jax
from model import apply, load

params, state = load()
outputs, _ = jax.jit(apply)(params, state, *inputs)
```

`training` switches batch norm and dropout, and must be a static argument under `jax.jit`. One
training step, with an example loss:

```python
def loss_of(params, state, inputs, key):
    outputs, state = apply(params, state, *inputs, training=True, key=key)
    return ((<output> - 1) ** 2).mean(), state


step = jax.jit(jax.value_and_grad(loss_of, has_aux=True))
(loss, state), gradients = step(params, state, inputs, jax.random.key(0))
params = jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, gradients)
```
"""


def write(graph: Graph, folder: Path) -> Written:
    graph = pruned(OPERATORS.lower(graph))
    needs_x64 = _needs_x64(graph)
    # Releases before 0.8 have it only in `jax.experimental`.
    enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
    with enable_x64(needs_x64), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        module = _Module(graph)
        source = module.source(_HEADER + _ENABLE_X64 if needs_x64 else _HEADER)
    (folder / "model.py").write_text(source)
    arrays = {name: np.asarray(array, order="C") for name, array in module.arrays.items()}
    params = {module.weights[name]: arrays.pop(module.weights[name]) for name in graph.parameters}
    (folder / "params.safetensors").write_bytes(save(params))
    (folder / "state.safetensors").write_bytes(save(arrays))
    weights = {name: module.weights[name] for name in graph.state}
    return Written(module.inputs, module.outputs, weights, _INSTRUCTIONS)


def _needs_x64(graph: Graph) -> bool:
    """Whether the graph has float64 tensors, or integers that may well overflow int32."""
    if any(kind.dtype in ("float64", "uint32", "uint64") for kind in graph.types.values()):
        return True
    if any(graph.types[node.output].dtype == "int64" for node in graph.nodes_of("Mul")):
        return True
    constants = (array for array in graph.weights.values() if array.dtype == np.int64)
    return any((array != array.astype(np.int32)).any() for array in constants)


class _Module:
    """Writes the source of `model.py`, and collects the `arrays` that it reads, by their names."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._arguments, self._keys, self._function_names = Namer(_RESERVED), Namer(), Namer()
        self.inputs = self._arguments.identifiers(graph.inputs)
        self.outputs = Namer().identifiers(graph.outputs)
        self.weights = self._keys.weight_names(graph, kept=graph.state)
        self.arrays = {new: graph.weights[name] for name, new in self.weights.items()}
        self._rates: list[float] = []
        self._functions: dict[str, str] = {}
        """The names of the generated functions, by their parameters and body."""

    def source(self, header: str) -> str:
        graph = self._graph
        body = code.indented(self._body())
        shapes = {new: code.literal(graph.types[name].shape) for name, new in self.inputs.items()}
        rates = f"DROPOUT_RATES = {code.literal(tuple(self._rates))}"
        return code.joined(
            header,
            f"{code.dict_definition('INPUT_SHAPES', shapes)}\n{rates}",
            code.outputs_class(self.outputs.values(), "jax.Array"),
            _FUNCTIONS.format(
                arguments=", ".join(["params", "state", *self.inputs.values()]),
                inputs=", ".join(self.inputs.values()),
                body="\n".join(body),
            ),
            code.CHECK_SHAPES,
            _DROPOUT if self._rates else "",
            _BATCH_NORM if graph.nodes_of("BatchNormalization") else "",
            *(f"def {name}{definition}" for definition, name in self._functions.items()),
        )

    def _body(self) -> list[str]:
        graph = self._graph
        steps = [(node.inputs, node.outputs) for node in graph.nodes]
        known = self.inputs | code.variable_names(steps, graph.outputs, self._arguments.taken)
        for name, key in self.weights.items():
            owner = "params" if name in graph.parameters else "state"
            known[name] = f"{owner}[{code.literal(key)}]"
        lines = [
            f'{new} = jnp.asarray({new}, "{self._type_of(name).dtype}")'
            for name, new in self.inputs.items()
        ]
        for node in graph.nodes:
            before, expression = self._node(node, [known[name] for name in node.inputs])
            lines += [*before, f"{', '.join(known[name] for name in node.outputs)} = {expression}"]
        results = {new: known[name] for name, new in self.outputs.items()}
        return [*lines, f"return {code.outputs_value(results)}, state"]

    def _node(self, node: Node, operands: list[str]) -> tuple[list[str], str]:
        """Return the statements that a node needs first, and the expression for its results."""
        x, attributes = operands[0], node.attributes
        if node.op == "Relu":  # the converter's has a custom gradient, which a trace would lose
            return [], f"jax.nn.relu({x})"
        if node.op == "Dropout":
            index = len(self._rates)
            self._rates.append(attributes["ratio"])
            return [], f"_dropout({x}, dropout_rates[{index}], key, {index}) if training else {x}"
        if node.op == "BatchNormalization":
            names = (code.literal(self.weights[name]) for name in node.inputs[3:])
            settings = (f"{key}={attributes[key]}" for key in ("momentum", "epsilon"))
            arguments = [*operands[:3], "state", *names, "training", *settings]
            return [], f"_batch_norm({', '.join(arguments)})"
        try:
            return self._printed(node, operands)
        except Unsupported as error:
            raise Unsupported(f"node {node.name} ({node.op}): {error}") from error

    def _printed(self, node: Node, operands: list[str]) -> tuple[list[str], str]:
        """Print the node's jaxpr, in place if it is short, and else as a call of a function."""
        jaxpr = self._traced(node)
        stored = len(self.arrays)
        in_place = Printer(self._constant)
        expression = in_place.expression(jaxpr, operands)
        # Only `apply` can read the constants that were just added to `state`.
        if len(in_place.lines) <= _MOST_INLINED or len(self.arrays) > stored:
            return in_place.lines, expression
        parameters = [f"x{index or ''}" for index in range(len(operands))]
        apart = Printer(self._constant)
        returned = f"return {apart.expression(jaxpr, parameters)}"
        body = code.indented([*apart.lines, returned])
        definition = "\n".join([f"({', '.join(parameters)}):", *body])
        if definition not in self._functions:
            words = re.sub("(?<=[a-z])(?=[A-Z])", "_", node.op).lower()
            self._functions[definition] = f"_{self._function_names.identifier(words)}"
        return [], f"{self._functions[definition]}({', '.join(operands)})"

    def _traced(self, node: Node) -> ClosedJaxpr:
        """Trace the converter's implementation of one node."""
        graph = self._graph
        (node,) = _with_settings(replace(graph, nodes=(node,)), _IMAGES, None)
        trace = jax.make_jaxpr(lambda *operands: OPERATORS.apply(node, list(operands), graph.types))
        return trace(*map(self._type_of, node.inputs))

    def _type_of(self, name: str) -> jax.ShapeDtypeStruct:
        kind = self._graph.types[name]
        return jax.ShapeDtypeStruct(kind.shape, jax.dtypes.canonicalize_dtype(kind.dtype))

    def _constant(self, array: Array) -> str:
        key = self._keys.identifier("constant")
        self.arrays[key] = array
        return f"state[{code.literal(key)}]"
