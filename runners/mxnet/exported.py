"""Loads a model that was exported as a symbol with its parameters."""

import json
import tempfile
from pathlib import Path

from samegraph.exporting.contracts import LoadedModel, Signature
from samegraph.graph.model import Array, Arrays

from .runner import mx

_MAX_AXES = 6


def load(folder: Path, signature: Signature) -> LoadedModel:
    return _Loaded(folder, signature)


class _Loaded(LoadedModel):
    def __init__(self, folder: Path, signature: Signature) -> None:
        self._folder, self._signature = folder, signature
        self._import(folder / "model-symbol.json")

    def _import(self, symbol: Path) -> None:
        names = [each.name for each in self._signature.inputs]
        weights = self._folder / "model-0000.params"
        self._model = mx.gluon.SymbolBlock.imports(str(symbol), names, str(weights))
        self._model.collect_params("constant_").setattr("grad_req", "null")
        self._parameters = self._model.collect_params()

    def weights(self) -> Arrays:
        mx.nd.waitall()  # backward writes the running statistics without telling the engine
        return {name: each.data().asnumpy() for name, each in self._parameters.items()}

    def assign(self, weights: Arrays) -> None:
        for name, array in weights.items():
            self._parameters[name].set_data(_stored(array))

    def infer(self, inputs: list[Array]) -> list[Array]:
        made = self._model(*map(_stored, inputs))
        self._outputs = made if isinstance(made, list) else [made]
        pairs = zip(self._outputs, self._signature.outputs, strict=True)
        return [x.asnumpy().reshape(info.shape).astype(info.dtype) for x, info in pairs]

    def switch_dropout_off(self) -> list[float]:
        """Load the model again from an edited copy of the symbol, whose rates are fixed."""
        symbol = json.loads((self._folder / "model-symbol.json").read_text())
        settings = [node["attrs"] for node in symbol["nodes"] if node["op"] == "Dropout"]
        rates = [float(each["p"]) for each in settings]
        for each in settings:
            each["p"] = "0"
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(symbol, file)
            file.flush()
            self._import(Path(file.name))
        return rates

    def forward(self, inputs: list[Array]) -> list[Array]:
        with mx.autograd.record():
            return self.infer(inputs)

    def backward(self, output_gradients: dict[int, Array]) -> Arrays:
        outputs = [self._outputs[index] for index in output_gradients]
        mx.autograd.backward(outputs, list(map(_stored, output_gradients.values())))
        trained = {name: x for name, x in self._parameters.items() if x.grad_req != "null"}
        return {name: each.grad().asnumpy() for name, each in trained.items()}


def _stored(array: Array) -> mx.nd.NDArray:
    """Convert an array to the shape and dtype in which the symbol holds it."""
    array = array if 0 < array.ndim <= _MAX_AXES else array.reshape(-1)
    return mx.nd.array(array, dtype="float32" if array.dtype == bool else array.dtype)
