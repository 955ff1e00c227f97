"""Each framework's exported model: written, loaded back, and used without samegraph."""

import zipfile
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from samegraph.backends.registry import find_backend
from samegraph.config.export_formats import EXPORT_FORMATS
from samegraph.config.settings import Target
from samegraph.enums import INFER_AND_TRAIN, Mode
from samegraph.environments.addons import SAFETENSORS
from samegraph.errors import Failure
from samegraph.execution.context import start_backend
from samegraph.exporting.readme import readme
from samegraph.files.cache import new_log_folder
from samegraph.graph.store import load_graph, save_graph
from samegraph.ipc.launcher import Launcher
from samegraph.ipc.protocol import EXPORT_SERVICE
from samegraph.parity.findings import compare
from samegraph.parity.observation import OUTPUT
from samegraph.progress import Progress
from samegraph.run_config import BackendSpec
from samegraph.system.devices import find_device
from tests.support.commands import ROOT
from tests.support.exports import used
from tests.support.lab import assert_passes
from tests.support.models import to_export
from tests.support.models.networks import every_kind
from tests.support.planted import _weight_gradient as with_wrong_weight_gradient


class Exporter:
    """One framework's worker."""

    def __init__(self, to):
        name = EXPORT_FORMATS[to].backend
        launcher = Launcher({}, True, 1, new_log_folder(), Progress(), is_timed=False)
        backend, cpu = BackendSpec(name, name, find_backend(name), True), find_device("cpu")
        started = start_backend(launcher, backend, Mode.INFER, cpu, Target(), 300, EXPORT_SERVICE)
        self.to, self.worker = to, started.worker
        if EXPORT_FORMATS[to].uses_safetensors:
            launcher.provide(SAFETENSORS, self.worker)

    def write(self, graph, folder):
        return self.worker.rpc().write(self.to, str(graph), str(folder))

    def check(self, specimen, folder):
        data = {mode: str(specimen.reference_data_folder(mode)) for mode in INFER_AND_TRAIN}
        return self.worker.rpc().check_written(self.to, str(folder), data)


@pytest.fixture(scope="module", params=EXPORT_FORMATS)
def exporter(request):
    exporter = Exporter(request.param)
    with closing(exporter.worker):
        yield exporter


@pytest.fixture(scope="module")
def mixed(lab):
    return lab.specimen(to_export.Mixed(), batches=(None, None))


@pytest.fixture(scope="module")
def exported(exporter, mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    signature, instructions = exporter.write(mixed.graph, folder)
    verdicts = exporter.check(mixed, folder)
    (folder / "README.md").write_text(readme(signature, instructions, "a model", "", "", True))
    return SimpleNamespace(to=exporter.to, folder=folder, signature=signature, verdicts=verdicts)


def test_it_passes_after_loading(exported):
    assert_passes(exported.verdicts[Mode.INFER])
    assert_passes(exported.verdicts[Mode.TRAIN])


def test_it_infers_and_trains_without_samegraph(exported, mixed):
    case = mixed.reference_data("infer").program()
    inputs = [case.inputs[name] for name in to_export.INPUTS]
    before, loss, after = used(exported.to, exported.folder, inputs)
    findings = compare(case, {OUTPUT: dict(zip(to_export.OUTPUTS, before, strict=True))})
    assert [str(finding) for finding in findings if not finding.passed] == []
    # The loss is of the first output, which has dropout but no batch norm.
    without_dropout, stepped = (np.mean((outputs[0] - 1) ** 2) for outputs in (before, after))
    # Not every framework's mask can be seeded, and one mask may leave the loss nearly unchanged.
    _, second_loss, _ = used(exported.to, exported.folder, inputs)
    assert max(abs(loss - without_dropout), abs(second_loss - without_dropout)) > 1e-5
    assert 0 < abs(stepped - without_dropout) < 0.01


def test_names_are_kept_as_far_as_the_framework_allows(exported):
    signature = exported.signature
    assert [x.original_name for x in signature.inputs] == to_export.INPUTS
    assert [x.name for x in signature.inputs] == ["pixel_values", "input_ids"]
    assert [x.original_name for x in signature.outputs] == to_export.OUTPUTS
    assert [x.name for x in signature.outputs][1:] == ["import_os", "class_"]
    plain = "features_0/kernel" if exported.to == "keras" else to_export.PLAIN_WEIGHT
    assert signature.weights[to_export.PLAIN_WEIGHT] == plain
    assert to_export.HOSTILE_WEIGHT in signature.weights
    if exported.to == "keras":  # each direction is Keras's own layer, and is not unrolled
        assert {"lstm/recurrent_kernel", "lstm_1/bias"} <= set(signature.weights.values())


def test_no_file_names_this_machine_or_needs_samegraph(exported):
    contents = [path.read_bytes() for path in exported.folder.rglob("*") if path.is_file()]
    for path in exported.folder.glob("*.keras"):
        with zipfile.ZipFile(path) as archive:
            contents += map(archive.read, archive.namelist())
    for text in (str(ROOT), str(exported.folder), "site-packages", "samegraph.", "Lambda"):
        assert not any(text.encode() in content for content in contents), text
    assert not list(exported.folder.rglob("__pycache__"))


@pytest.fixture(scope="module")
def convolutional(lab):
    return lab.specimen(every_kind())


def test_a_gradient_that_is_wrong_by_a_thousandth_fails(exporter, convolutional, tmp_path):
    save_graph(with_wrong_weight_gradient(load_graph(convolutional.graph)), tmp_path / "g.json")
    (folder := tmp_path / "model").mkdir()
    exporter.write(tmp_path / "g.json", folder)
    verdicts = exporter.check(convolutional, folder)
    assert_passes(verdicts[Mode.INFER])
    assert (verdicts[Mode.TRAIN].verdict, verdicts[Mode.TRAIN].direction) == ("fail", "backward")
    assert "the gradient of w2 " in verdicts[Mode.TRAIN].detail


@pytest.mark.parametrize("exporter", ["pytorch"], indirect=True)
class TestEditedFiles:
    """The check reads the files, and not what the writer still holds in memory."""

    @pytest.fixture
    def check_with(self, exporter, convolutional, tmp_path):
        def check(old, new):
            exporter.write(convolutional.graph, tmp_path)
            source = (tmp_path / "model.py").read_text()
            assert old in source
            (tmp_path / "model.py").write_text(source.replace(old, new))
            return exporter.check(convolutional, tmp_path)

        return check

    def test_another_activation(self, check_with):
        assert check_with("torch.relu(", "F.silu(")[Mode.INFER].verdict == "fail"

    def test_batch_norm_that_ignores_the_mode(self, check_with):
        verdicts = check_with("self.training", "False")
        assert [verdicts[mode].verdict for mode in (Mode.INFER, Mode.TRAIN)] == ["pass", "fail"]

    def test_another_dropout_rate(self, check_with):
        with pytest.raises(Failure, match=r"dropout rates are \[0.5\]"):
            check_with("nn.Dropout(0.25)", "nn.Dropout(0.5)")

    def test_another_weight(self, check_with):
        with pytest.raises(Failure, match="the weight w0 has other values"):
            check_with("return model.eval()", "model.w0.data[0] += 1e-6; return model.eval()")

    def test_parameters_keep_their_values_and_layout(self, exporter, convolutional, tmp_path):
        exporter.write(convolutional.graph, tmp_path)
        graph, stored = load_graph(convolutional.graph), load_file(tmp_path / "model.safetensors")
        assert all(np.array_equal(stored[name], graph.weights[name]) for name in graph.state)
