"""Runs a ComputationGraph of Deeplearning4j's, in a JVM inside the worker.

A program is its configuration, the tensors to feed it, and its vertex for each output. Handles
name the layers' parameters, and say whether each is stored transposed.
"""

import ctypes
from typing import Any

import numpy as np
from jpype import JArray, JClass, JLong, JString

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target
from samegraph.graph.model import Array, Arrays

from .jvm import start_jvm
from .optimizers import Update

_HELPERS = {"ConvolutionLayer": "MKLDNNConvHelper", "BatchNormalization": "MKLDNNBatchNormHelper"}


def configure(target: Target) -> dict[str, Any]:
    start_jvm()
    nd4j = JClass("org.nd4j.linalg.factory.Nd4j")
    nd4j.getRandom().setSeed(JLong(target.seed))
    nd4j.getEnvironment().setMaxThreads(target.threads)
    nd4j.getEnvironment().setMaxMasterThreads(target.threads)
    nd4j.factory().blas().setMaxThreads(target.threads)
    jar = JClass("org.deeplearning4j.nn.graph.ComputationGraph").class_.getProtectionDomain()
    version = str(jar.getCodeSource().getLocation()).rpartition("deeplearning4j-nn-")[2]
    return {
        "version": version.removesuffix(".jar"),
        "blas": str(nd4j.factory().blas().getBlasVendor()),
        "java": str(JClass("java.lang.System").getProperty("java.version")),
    }


def create(program: Program, target: Target) -> Runner:
    return DL4JRunner(program, target)


def _memory(array: Any) -> Array:
    """A NumPy view of a dense array's entries, in storage order. The array must outlive it."""
    address = int(array.data().addressPointer().address())
    return np.ctypeslib.as_array((ctypes.c_float * int(array.length())).from_address(address))


def _java_array(shape: tuple[int, ...]) -> Any:
    nd4j = JClass("org.nd4j.linalg.factory.Nd4j")
    kinds = JClass("org.nd4j.linalg.api.buffer.DataType")
    return nd4j.zeros(kinds.FLOAT, JArray(JLong)(shape))


def _vector(array: Any) -> Any:
    return array.reshape(JLong(array.length()))


def _is_dilated(settings: Any) -> bool:
    """Whether a layer is dilated. Some dilated layers fail in oneDNN."""
    return hasattr(settings, "getDilation") and max(settings.getDilation()) > 1


class DL4JRunner(Runner):
    biased_running_variance = True
    clips_gradients = True
    warm_up_ms = 3000.0  # until Java's compiler has caught up, small steps take twice as long
    _open: Any = None
    """The network whose forward pass holds the workspace, of which a thread has one."""

    def __init__(self, program: Program, target: Target) -> None:
        super().__init__(program, target)
        self._leave()
        built = program.native
        arrays = JArray(JClass("org.nd4j.linalg.api.ndarray.INDArray"))
        self._network = network = JClass("samegraph.Stepped")(built.configuration)
        count = sum(self.graph.types[name].size for name, at in program.handles.items() for _ in at)
        network.init(_java_array((1, count)) if count else None, False)
        self._use_onednn()
        self._fed = {name: _java_array(shape) for name, shape in built.inputs.items()}
        self._inputs = arrays(list(self._fed.values()))
        self._assign({None: np.ones(1, np.float32)} | self.graph.weights)
        self._vertices = JArray(JString)([vertex for vertex, _ in built.outputs])
        if self.graph.training:
            network.initGradientsView()
            self._results = arrays([_java_array(shape) for _, shape in built.outputs])
            self._seeds = arrays([_java_array(shape).addi(seed) for shape, seed in built.seeds])
            self._flat = _vector(network.params()), _vector(network.getFlattenedGradients())
            pairs = [arrays([self._part(x, name) for x in self._flat]) for name in self._statistics]
            self._changes = JClass("java.util.ArrayList")(pairs)

    @property
    def _statistics(self) -> list[str]:
        return [
            name for node in self.graph.nodes_of("BatchNormalization") for name in node.inputs[3:]
        ]

    def _leave(self) -> None:
        if DL4JRunner._open is not None:
            DL4JRunner._open.leave()
            DL4JRunner._open = None

    def _use_onednn(self) -> None:
        """Give layers their oneDNN helpers. This release seeks them by an outdated class name."""
        for layer in self._network.getLayers():
            helper = _HELPERS.get(str(layer.getClass().getSimpleName()))
            if helper and not _is_dilated(layer.conf().getLayer()):
                field = layer.getClass().getDeclaredField("helper")
                field.setAccessible(True)
                kind = JClass(f"org.deeplearning4j.nn.layers.mkldnn.{helper}")
                field.set(layer, kind(self._network.params().dataType()))

    def _span(self, key: str) -> slice:
        """Where a layer's parameter lies among all, which are views of one array."""
        own, first = (_memory(x) for x in (self._network.getParam(key), self._network.params()))
        start = (own.ctypes.data - first.ctypes.data) // own.itemsize
        return slice(start, start + own.size)

    def _part(self, flat: Any, name: str) -> Any:
        span = self._span(self.program.handles[name][0][0])
        indices = JClass("org.nd4j.linalg.indexing.NDArrayIndex")
        return flat.get(indices.interval(span.start, span.stop))

    def _views(self, flat: Any, name: str) -> list[Array]:
        shape = self.graph.types[name].shape
        memory = _memory(flat)
        return [
            memory[self._span(key)].reshape(shape[::-1]).T
            if is_transposed
            else memory[self._span(key)].reshape(shape)
            for key, is_transposed in self.program.handles[name]
        ]

    def _read(self, flat: Any, names: tuple[str, ...]) -> Arrays:
        return {name: self._views(flat, name)[0].copy() for name in names}

    def _assign(self, arrays: dict[Any, Array]) -> None:
        for name, array in arrays.items():
            if name in self._fed:
                _memory(self._fed[name])[:] = array.reshape(-1)
            if name in self.program.handles:
                for view in self._views(self._network.params(), name):
                    view[...] = array

    def feed(self, inputs: Arrays) -> None:
        self._assign(inputs)

    def synchronize(self) -> None:
        pass  # on the CPU, a call has finished when it returns

    def restart(self, weights: Arrays, learning_rate: float) -> None:
        self._leave()
        self._assign(weights)
        trained = set(self.graph.parameters)
        frozen = [x for x in self.program.handles if x not in trained and x not in self._statistics]
        self._update = Update(
            self.target.optimizer,
            learning_rate,
            *self._flat,
            decayed=[[self._part(x, name) for x in self._flat] for name in self.graph.parameters],
            frozen=[self._part(self._flat[1], name) for name in frozen],
        )

    def inference(self) -> None:
        self._leave()
        self._results = self._network.output(False, self._inputs)

    def forward(self) -> None:
        self._leave()
        DL4JRunner._open = self._network
        self._network.forward(self._inputs, self._vertices, self._results)

    def backward(self) -> None:
        self._network.backward(self._seeds, self._changes)
        DL4JRunner._open = None

    def iteration(self) -> None:
        self.forward()
        self.backward()
        self._update.apply()

    def outputs(self) -> Arrays:
        copies = [array.dup("c") for array in self._results]
        return {
            name: _memory(copy).reshape(self.graph.types[name].shape).copy()
            for name, copy in zip(self.graph.outputs, copies, strict=True)
        }

    def gradients(self) -> Arrays:
        return self._read(self._flat[1], self.graph.parameters)

    def state(self) -> Arrays:
        return self._read(self._flat[0], self.graph.state)

    def set_learning_rate(self, rate: float) -> None:
        self._update.rate = rate

    def moments(self) -> list[Arrays]:
        return [self._read(slot, self.graph.parameters) for slot in self._update.slots]

    def set_moments(self, moments: list[Arrays], steps: int) -> None:
        self._update.steps = steps
        for slot, moment in zip(self._update.slots, moments, strict=True):
            for name, array in moment.items():
                self._views(slot, name)[0][...] = array
