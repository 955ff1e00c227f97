"""Real workers that stay up between tests, so that each framework is imported once."""

from pathlib import Path

from samegraph.backends.catalogue import LOADER, REFERENCE
from samegraph.backends.registry import find_backend
from samegraph.config.model_spec import ModelSpec
from samegraph.config.optimizers import Optimizer
from samegraph.config.settings import Target
from samegraph.environments.addons import CRC32C
from samegraph.files.cache import new_log_folder
from samegraph.graph.store import save_arrays, save_graph
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.model_ref import ModelRef
from samegraph.ipc.protocol import LOADER_SERVICE, ServiceModule
from samegraph.models.reference_client import start_reference
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.parity.reference_data import ReferenceData
from samegraph.progress import Progress
from samegraph.system.devices import find_device

RETIRED = ("caffe", "cntk", "dl4j")
_THREADS = 2
_SERVICE = ServiceModule(str(Path(__file__).with_name("service.py")))
_QUANTISER = ServiceModule(str(Path(__file__).with_name("quantiser_worker.py")))
_LOSSES = ServiceModule(str(Path(__file__).with_name("loss_worker.py")))


def assert_passes(parity):
    assert parity.verdict == "pass", parity.detail


class Specimen:
    """A network's graphs, and the reference's evidence for each mode that a test asks about."""

    def __init__(
        self, reference, onnx_path, folder, source=None, bounds_for="cpu", batches=(2, 6), loss=None
    ):
        self._reference, self._folder, self._bounds_for = reference, folder, bounds_for
        self.onnx = onnx_path
        ref = (
            ModelRef(ModelSpec("zoo", source, source)) if source else ModelRef(file=str(onnx_path))
        )
        self.ref = ref
        self.small, self.graph = folder / "small.json", folder / "graph.json"
        save_graph(read_at_batch(onnx_path, batches[0], loss), self.small)
        save_graph(read_at_batch(onnx_path, batches[1], loss), self.graph)

    def reference_data_folder(self, mode, precision="fp32"):
        folder = self._folder / (mode if precision == "fp32" else f"{mode}-{precision}")
        if not folder.exists():
            target = Target(self._bounds_for, precision=precision)
            self._reference.rpc().evaluate(str(self.small), self.ref, mode, target, str(folder))
        return folder

    def reference_data(self, mode):
        return ReferenceData(self.reference_data_folder(mode))


class Lab:
    def __init__(self, new_folder):
        self._new_folder = new_folder
        packages = dict.fromkeys(("pytorch", "loader"), ("torchvision", "timm"))
        packages["reference"] = ("torchvision", "onnxruntime")
        logs = new_log_folder()
        self._launcher = Launcher({}, True, _THREADS, logs, Progress(), packages, is_timed=False)
        self._workers = {}

    def specimen(self, network, reference=None, **settings):
        folder = self._new_folder("specimen")
        path = network.save(folder / "network.onnx")
        return Specimen(reference or self.reference(), path, folder, **settings)

    def zoo_specimen(self, model):
        folder = self._new_folder("specimen")
        spec, path = ModelSpec("zoo", model, model), folder / "network.onnx"
        self.reference().rpc().export_zoo_model(spec, str(path))
        return Specimen(self.reference(), path, folder, source=model, loss=spec.loss)

    def reference(self):
        if "reference" not in self._workers:
            started = start_reference(self._launcher, Target(threads=_THREADS))
            self._workers["reference"] = started.worker
        return self._workers["reference"]

    def quantiser(self):
        """The calls of `quantiser_worker.py`."""
        return self._tools("quantiser", _QUANTISER)

    def losses(self):
        """The calls of `loss_worker.py`."""
        return self._tools("losses", _LOSSES)

    def _tools(self, key, service):
        if key not in self._workers:
            cpu = find_device("cpu")
            started = self._launcher.start(REFERENCE, cpu, service, lambda _: {}, "tools", 600)
            self._workers[key] = started.worker
        return self._workers[key].rpc()

    def worker(self, backend, mode, optimizer=None, device="cpu", **settings):
        """The framework's worker, set up afresh for this backend. `settings` are the target's."""
        engine, found = find_backend(backend).runners[mode], find_device(device)
        target = Target(found.kind, _THREADS, optimizer=optimizer or Optimizer(), **settings)
        arguments = {
            "converter": find_backend(backend).converter,
            "runner": engine.plugin,
            "target": target,
            "variables": engine.framework.variables,
        }
        # JAX cannot go back to 32 bits, and CUDA's libraries read their TF32 switch once.
        apart = target.precision if target.precision in ("fp64", "tf32") else ""
        key = f"{engine.framework.name}-{found.kind}{apart}"
        if key in self._workers:
            self._workers[key].rpc().start(**arguments)
        else:
            started = self._launcher.start(
                engine.framework,
                found,
                _SERVICE,
                lambda x: x.start(**arguments),
                key,
                300,
                apart == "tf32",
            )
            self._workers[key] = started.worker
        return self._workers[key]

    def loader(self, dataset):
        folder = self._new_folder("data")
        splits = {name: save_arrays(arrays, folder) for name, arrays in dataset.splits.items()}
        arguments = {"dataset": vars(dataset) | {"splits": splits}, "folder": str(folder)}
        if "loader" not in self._workers:
            started = self._launcher.start(
                LOADER,
                find_device("cpu"),
                LOADER_SERVICE,
                lambda x: x.start(**arguments),
                "loader",
                300,
            )
            self._workers["loader"] = started.worker
            self._launcher.provide(CRC32C, started.worker)
        self._workers["loader"].rpc().start(**arguments)
        return self._workers["loader"]

    def loaded(self, specimen, backend, mode, from_graph=False, **settings):
        """`from_graph` keeps the file from a backend that would read it itself."""
        worker = self.worker(backend, mode, **settings)
        ref = ModelRef() if from_graph else specimen.ref
        worker.rpc().load(graph=str(specimen.graph), mode=mode, ref=ref)
        return worker

    def check_parity(self, specimen, backend, mode, **settings):
        worker = self.loaded(specimen, backend, mode, **settings)
        reference_data = specimen.reference_data_folder(mode, settings.get("precision", "fp32"))
        return worker.rpc().check(reference_data=str(reference_data))

    def assert_passes(self, specimen, backend, mode, **settings):
        assert_passes(self.check_parity(specimen, backend, mode, **settings))

    def dismiss_backends(self):
        for key in set(self._workers) - {"reference"}:
            self._workers.pop(key).close()

    def close(self):
        while self._workers:
            self._workers.popitem()[1].close()
