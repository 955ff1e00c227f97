"""The README of an exported model."""

import json

from samegraph.exporting.contracts import Signature, TensorInfo
from samegraph.exporting.source_code import literal
from samegraph.graph.shapes import format_shape

_TEXT = """\
# An exported model

samegraph {version} wrote this model for {framework}. It does not need samegraph to run.

    Source: {source}

{checks}

## Inputs and outputs

The shapes are fixed, the batch size too. For others, export the model again with `--batch-size` or
`--shape`. The axes are in the same order as in the source. The model has no loss.

| | Name | Shape | Type |
|---|---|---|---|
{table}

`signature.json` gives the original name of each input, output and weight.

## Use

Run the code below in this folder. Replace these zeros with your data:

```python
import numpy as np

inputs = [{inputs}]
```

{instructions}
"""
_TRAINS = """\
After it was loaded back from these files, its outputs in both modes, its gradients and any running
statistics matched a float64 evaluation of the source."""
_ONLY_INFERS = """\
After it was loaded back from these files, its outputs in inference matched a float64 evaluation of
the source. **Training was not checked**, and may differ from the source's."""


def readme(
    signature: Signature, instructions: str, source: str, framework: str, version: str, trains: bool
) -> str:
    """Write the README. `instructions` are the framework's, and `source` names the original."""
    rows = [_row("Input", each) for each in signature.inputs]
    rows += [_row("Output", each) for each in signature.outputs]
    zeros = (f"np.zeros({literal(x.shape)}, {literal(x.dtype)})" for x in signature.inputs)
    floats = (index for index, each in enumerate(signature.outputs) if "float" in each.dtype)
    output = f"outputs[{next(floats, 0)}]" if len(signature.outputs) > 1 else "outputs"
    return _TEXT.format(
        version=version,
        framework=framework,
        source=json.dumps(source),
        checks=_TRAINS if trains else _ONLY_INFERS,
        table="\n".join(rows),
        inputs=", ".join(zeros),
        instructions=instructions.strip().replace("<output>", output),
    )


def _row(role: str, tensor: TensorInfo) -> str:
    return f"| {role} | `{tensor.name}` | {format_shape(tensor.shape)} | {tensor.dtype} |"
