"""Holds a Caffe net and its solver. It runs in the legacy subprocess, and keeps to Python 3.6."""

import importlib
import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

import numpy as np

Arrays = Dict[str, Any]

# The package's own start would import SciPy and scikit-image, which nothing here needs.
_package = importlib.util.find_spec("caffe")
if _package is None:
    raise ModuleNotFoundError("No module named 'caffe'")
sys.modules["caffe"] = importlib.util.module_from_spec(_package)
_caffe = importlib.import_module("caffe._caffe")
_TEST = 1


def configure(seed: int) -> Dict[str, str]:
    _caffe.set_mode_cpu()
    _caffe.set_random_seed(seed)
    maps = Path("/proc/self/maps").read_text()
    blas = next((name for name in ("openblas", "mkl", "atlas") if f"lib{name}" in maps), "unknown")
    return {"version": _caffe.__version__, "blas": blas}


class Program:
    def __init__(
        self,
        prototxt: str,
        outputs: List[str],
        divisors: Dict[str, float],
        places: Dict[str, List[Tuple[str, Optional[int]]]],
        solver: Optional[str],
    ) -> None:
        self._prototxt, self._outputs, self._solver_text = prototxt, outputs, solver
        self._divisors, self._places = divisors, places
        self._fed: Arrays = {}
        self._rate = self._solver_rate = 0.0
        if solver is None:
            with tempfile.NamedTemporaryFile("w") as file:
                file.write(prototxt)
                file.flush()
                self._adopt(_caffe.Net(file.name, _TEST))

    def _adopt(self, net: Any) -> None:
        self._net, self._last = net, len(net.layers) - 1
        self._blobs = dict(zip(net._blob_names, net._blobs))
        self._layers = dict(zip(net._layer_names, net.layers))

    def _blob(self, name: str, index: Optional[int]) -> Any:
        return self._blobs[name] if index is None else self._layers[name].blobs[index]

    def restart(self, weights: Arrays, rate: float, clears_state: bool) -> None:
        """Set the weights. A new rate or state needs a new solver, as Python cannot reach them."""
        if clears_state or rate != self._solver_rate:
            self._solver: Any = None
            self._net = self._blobs = self._layers = {}
            with tempfile.NamedTemporaryFile("w") as file:
                self._snapshots = Path(file.name)
                file.write(f'{self._solver_text} base_lr: {rate} snapshot_prefix: "{file.name}"')
                file.write(f" net_param {{ {self._prototxt} }}")
                file.flush()
                self._solver = _caffe.get_solver(file.name)
            self._adopt(self._solver.net)
            self.assign(self._fed)
        self._rate = self._solver_rate = rate
        self.assign(weights)

    def assign(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            for owner, index in self._places.get(name, ()):
                data = self._blob(owner, index).data
                data[...] = array.reshape(data.shape)
                if index is not None and owner in self._divisors:
                    data *= self._divisors[owner]
                    self._blob(owner, 2).data[...] = self._divisors[owner]

    def feed(self, arrays: Arrays) -> None:
        self._fed = arrays
        if self._solver_text is None or self._solver_rate:
            self.assign(arrays)

    def forward(self) -> None:
        self._net._forward(0, self._last)

    inference = forward

    def backward(self) -> None:
        self._net.clear_param_diffs()
        self._net._backward(self._last, 0)

    def forward_and_backward(self) -> None:
        self.forward()
        self.backward()

    def iteration(self) -> None:
        self._solver.step(1)
        if self._rate != self._solver_rate:  # the solver has left its step where the gradient was
            for blob in self._trained:
                blob.diff[...] *= self._rate / self._solver_rate - 1
                blob.data[...] -= blob.diff

    def set_rate(self, rate: float, parameters: List[str]) -> None:
        self._rate = rate
        self._trained = [self._blob(*self._places[name][0]) for name in parameters]

    def outputs(self) -> List[Any]:
        return [self._blobs[name].data for name in self._outputs]

    def gradients(self, names: List[str]) -> List[Any]:
        return [self._blob(*self._places[name][0]).diff for name in names]

    def state(self, names: List[str]) -> List[Any]:
        def read(owner: str, index: Optional[int]) -> Any:
            data = self._blob(owner, index).data
            is_sum = index is not None and owner in self._divisors
            return data / self._blob(owner, 2).data if is_sum else data

        return [read(*self._places[name][0]) for name in names]

    def history(self, names: List[str], slot: int, given: Optional[List[Any]] = None) -> List[Any]:
        """Read one of the solver's state tensors for each parameter, or with `given` replace it.

        Only a snapshot holds them. Each `slot` has an entry for each blob that is not another's.
        """
        messages = importlib.import_module("caffe.proto.caffe_pb2")
        shared = {tuple(x) for name in names for x in self._places[name][1:]}
        blobs = [(k, i) for k, x in self._layers.items() for i in range(len(x.blobs))]
        order = {place: n for n, place in enumerate(x for x in blobs if x not in shared)}
        file = Path(f"{self._snapshots}_iter_{self._solver.iter}.solverstate")
        try:
            self._solver.snapshot()
            state = messages.SolverState.FromString(file.read_bytes())
            history = state.history[slot * len(order) :]
            entries = [history[order[tuple(self._places[x][0])]] for x in names]  # type: ignore[index]
            if given is None:
                return [np.array(entry.data, np.float32) for entry in entries]
            for entry, array in zip(entries, given):
                entry.data[:] = array.ravel().tolist()
            file.write_bytes(state.SerializeToString())
            self._solver.restore(str(file))
            return []
        finally:
            for left in file.parent.glob(f"{file.stem}.*"):
                left.unlink()
