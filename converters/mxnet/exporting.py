"""Exports a graph as a symbol with its parameters, in the files that Gluon and Module read."""

import re
from pathlib import Path

import mxnet as mx
from mxnet import sym
from mxnet.symbol import Symbol

from samegraph.exporting.contracts import Written
from samegraph.exporting.graphs import marked_as_training
from samegraph.exporting.naming import Namer
from samegraph.graph.model import Graph

from .editing import without_dead_nodes
from .operators.recurrent import with_weights_in_one
from .passes import with_dense_layers, with_plain_joins, with_scalars, with_shared_ties
from .storage import check_storable, stored_dtype, stored_shape
from .table import OPERATORS
from .transposes import with_moves_merged
from .weights import with_constants_folded

# The names that a parameter may keep. The README freezes those that start with `constant_`.
_PLAIN_NAME = re.compile(r"(?!constant_)[A-Za-z0-9_./:~-]+")

_INSTRUCTIONS = """
The model returns an array, or a list if it has several outputs. MXNet holds a boolean as a float32
0 or 1, and a scalar or a tensor of more than six axes as a vector.

```python
import mxnet as mx

names = {names}
model = mx.gluon.SymbolBlock.imports("model-symbol.json", names, "model-0000.params")
arrays = [np.atleast_1d(x.astype("float32") if x.dtype == bool else x) for x in inputs]
tensors = [mx.nd.array(array, dtype=array.dtype) for array in arrays]
outputs = model(*tensors)
```

Dense weights are stored as output by input. Gluon takes the constants for parameters, so freeze
them. `autograd.record` switches batch norm and dropout. One training step, with an example loss:

```python
model.collect_params("constant_").setattr("grad_req", "null")
trainer = mx.gluon.Trainer(model.collect_params(), "sgd", {{"learning_rate": 1e-3}})
with mx.autograd.record():
    outputs = model(*tensors)
    loss = (<output> - 1).square().mean()
loss.backward()
trainer.step(1)
```
"""


def write(graph: Graph, folder: Path) -> Written:
    # These are the converter's passes for training on the CPU, except the one that would join
    # several parameters into one.
    graph = OPERATORS.lower(marked_as_training(graph), avoided=["ConvTranspose"])
    check_storable(graph)
    graph, layout = with_dense_layers(with_shared_ties(with_scalars(with_constants_folded(graph))))
    graph = without_dead_nodes(with_plain_joins(with_moves_merged(with_weights_in_one(graph))))
    read = {name for node in graph.nodes for name in node.inputs}
    namer = Namer()
    weights = namer.weight_names(graph, filter(_PLAIN_NAME.fullmatch, graph.state))
    inputs = namer.identifiers(name for name in graph.inputs if name in read)
    outputs = namer.identifiers(graph.outputs)
    leaves = {name: _variable(graph, name, new) for name, new in (inputs | weights).items()}
    made = OPERATORS.evaluate(graph, leaves)
    symbol = sym.Group(
        [
            (sym.identity if graph.types[name].is_float else sym.stop_gradient)(output, name=new)
            for (name, new), output in zip(outputs.items(), made, strict=True)
        ]
    )
    kinds = dict.fromkeys(symbol.list_arguments(), "arg")
    kinds |= dict.fromkeys(symbol.list_auxiliary_states(), "aux")
    arrays = {f"{kinds[x]}:{x}": _array(graph, name) for name, x in weights.items() if x in kinds}
    symbol.save(str(folder / "model-symbol.json"))
    mx.nd.save(str(folder / "model-0000.params"), arrays)
    instructions = _INSTRUCTIONS.format(names=list(inputs.values()))
    return Written(inputs, outputs, {x: weights[x] for x in graph.state}, instructions, layout)


def _variable(graph: Graph, name: str, new: str) -> Symbol:
    kind = graph.types[name]
    shape, dtype = stored_shape(kind.shape), stored_dtype(kind.dtype)
    if name in graph.inputs:
        # Gluon trusts a variable's declared shape and dtype, and overruns an array that has others.
        # This sum rejects such an array instead.
        return sym.elemwise_add(sym.var(new), sym.zeros(shape, dtype))
    if name not in graph.state:
        # The Module API reads these two multipliers, and so leaves the constant alone.
        return sym.stop_gradient(sym.var(new, shape=shape, dtype=dtype, lr_mult=0, wd_mult=0))
    return sym.var(new, shape=shape, dtype=dtype)


def _array(graph: Graph, name: str) -> mx.nd.NDArray:
    kind = graph.types[name]
    values = graph.weights[name].reshape(stored_shape(kind.shape))
    return mx.nd.array(values, dtype=stored_dtype(kind.dtype))
