"""Uses exported models as their READMEs say, in a framework's Python that cannot import samegraph.

`python -I exported_user.py FOLDER INPUTS.npz RESULTS.npz [IMPORT_PATH]`
runs the README's code for inference, then that for a training step, and then the
inference again, without loading the model a second time.
"""

import ast
import importlib.util
import os
import re
import sys
from pathlib import Path

import numpy as np


def arrays_of(outputs):
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    return [x.asnumpy() if hasattr(x, "asnumpy") else np.asarray(x) for x in listed]


def use(folder, inputs_path, results_path):
    os.chdir(folder)
    sys.path.insert(0, folder)
    example, infer, train = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.S)
    names = {}
    exec(example, names)
    given = list(np.load(inputs_path).values())
    assert [(x.shape, x.dtype) for x in given] == [(x.shape, x.dtype) for x in names["inputs"]]
    names["inputs"] = given
    exec(infer, names)
    results = {f"before_{n}": x for n, x in enumerate(arrays_of(names["outputs"]))}
    exec(train, names)
    loss = names["loss"]
    results["loss"] = arrays_of(loss.detach() if hasattr(loss, "detach") else loss)[0]
    if hasattr(names.get("model"), "eval"):
        names["model"].eval()
    call = ast.unparse(ast.parse(infer).body[-1])
    exec(call, names)
    results |= {f"after_{n}": x for n, x in enumerate(arrays_of(names["outputs"]))}
    np.savez(results_path, **results)
    # The shapes are fixed, so a smaller batch must be an error.
    for name in {"inputs", "tensors", "x"} & names.keys():
        value = names[name]
        names[name] = [x[:1] for x in value] if isinstance(value, list) else value[:1]
    try:
        exec(call, names)
        arrays_of(names["outputs"])
    except Exception:
        return
    sys.exit("it accepted inputs of another shape")


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    sys.path += sys.argv[4:]
    assert importlib.util.find_spec("samegraph") is None
    use(*sys.argv[1:4])
