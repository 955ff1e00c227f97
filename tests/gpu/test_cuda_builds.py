"""The frameworks' real CUDA builds, installed and driven without a GPU: `make test-cuda-builds`."""

import os
import re

import pytest

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.config.optimizers import Optimizer
from samegraph.errors import Failure
from samegraph.ipc.model_ref import ModelRef
from samegraph.runners.jax.backends import JAX
from samegraph.runners.mxnet.backends import MXNET
from samegraph.runners.onnxruntime.backends import ONNXRUNTIME, ONNXRUNTIME_TRAINING
from samegraph.runners.pytorch.backends import PYTORCH
from samegraph.runners.tensorflow.backends import TENSORFLOW
from tests.support import as_if_on_gpu
from tests.support.fake_gpu import GPUS
from tests.support.fake_gpu.binaries import architectures, dependencies
from tests.support.fake_gpu.builds import CudaBuilds, installed, kernel_library, load
from tests.support.models.fusions import fusions
from tests.support.models.networks import Network, windows
from tests.support.models.random_nodes import sheet

pytestmark = pytest.mark.cuda_builds
FRAMEWORKS = (
    *(PYTORCH, TENSORFLOW, MXNET),
    *(ONNXRUNTIME, ONNXRUNTIME_TRAINING, JAX),
)
RECIPES = [recipe for framework in FRAMEWORKS for recipe in framework.recipes_on("cuda")]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return CudaBuilds(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="module")
def specimens(lab):
    return {
        "random": lab.specimen(sheet(1), batches=(None, None)),
        "fusions": lab.specimen(fusions(), batches=(None, None)),
        "windows": lab.specimen(windows()),
    }


def packages(recipe):
    (folder,) = installed(recipe).folder.glob("venv/lib/*/site-packages")
    return folder


@each_recipe
def test_its_libraries_are_found_in_its_own_environment(builds, recipe):
    environment = installed(recipe)
    variables = environment.variables(os.environ | {"LD_LIBRARY_PATH": str(builds.driver)})
    found = dependencies(kernel_library(environment), variables)
    assert [name for name, path in found.items() if path == "not found"] == []
    nvidia = [path for name, path in found.items() if re.match("lib(cu(?!da\\.)|nccl|nv)", name)]
    assert all(environment.folder.name in path for path in nvidia)
    runtimes = {x.name.split(".")[2] for x in packages(recipe).glob("nvidia/*/lib/libcudart.so.*")}
    assert runtimes
    assert max(map(int, runtimes)) <= recipe.cuda.version


@each_recipe
def test_it_has_code_for_the_gpus_that_it_is_chosen_for(recipe):
    own = architectures(kernel_library(installed(recipe)))
    convolutions = min(packages(recipe).glob("nvidia/cudnn/lib/libcudnn_cnn*.so.?"))
    cudnn = architectures(convolutions)["machine code"]

    def covers(capabilities, wanted):
        return any(x[0] == wanted[0] and x <= wanted for x in capabilities)

    assert all(covers(own["machine code"], x) for x in recipe.cuda.compiled_for)
    assert all(min(own["ptx"]) <= x for x in recipe.cuda.from_ptx)
    assert all(covers(cudnn, x) for x in recipe.cuda.compiled_for + recipe.cuda.from_ptx)
    for capability in (divmod(gpu.capability, 10) for gpu in GPUS):
        if not recipe.cuda.runs_on(capability):  # so the reason that a row gives is true
            assert not (covers(own["machine code"], capability) and covers(cudnn, capability))


@pytest.mark.parametrize("place", [0, -1], ids=["newer", "older"])
def test_the_maintained_frameworks_share_one_cudnn(place):
    maintained = PYTORCH, TENSORFLOW, ONNXRUNTIME, JAX
    folders = [packages(framework.recipes_on("cuda")[place]) for framework in maintained]
    found = [path.name for x in folders for path in x.glob("nvidia_cudnn_cu1?-*.dist-info")]
    assert len(found) == len(maintained)
    assert len({name.partition("-")[2] for name in found}) == 1


def test_onnxruntime_keeps_its_cudnn_handle_and_its_memory_from_step_to_step(builds, specimen):
    with builds.worker("onnxruntime", "train") as worker:
        load(worker, specimen.graph, "train").rpc().build()
        assert len(set(worker.rpc().used_shares(steps=20)[2:])) == 1
    with (
        builds.worker("onnxruntime", "train") as worker,
        pytest.raises(Failure, match="while running ConvGrad"),
    ):
        load(worker, specimen.graph, "train").rpc().build_on_a_stream_for_each_step()


@pytest.mark.parametrize(
    ("precision", "layout", "expected"),
    [("fp32", "nchw", ["0", "0"]), ("tf32", "nchw", ["1", "0"]), ("fp16", "nhwc", ["1", "1"])],
)
def test_onnxruntimes_provider_takes_the_settings(builds, specimen, precision, layout, expected):
    with builds.worker("onnxruntime", "infer", precision=precision, data_format=layout) as worker:
        load(worker, specimen.graph, "infer").rpc().build()
        options = worker.rpc().provider_options()
    assert [options["use_tf32"], options["prefer_nhwc"]] == expected


@pytest.mark.parametrize("is_older", [False, True])
def test_an_operator_that_onnxruntime_leaves_to_the_cpu_is_named(lab, builds, is_older):
    specimen = lab.specimen(Network(3, 8, 8).conv(4, 3, 3, 3).add("Softsign").add("Atan"))
    with builds.worker("onnxruntime", "infer", is_older) as worker:
        load(worker, specimen.graph, "infer", ModelRef(file=str(specimen.onnx)))
        assert worker.rpc().build().cpu_operators == ["Atan"]


@pytest.mark.parametrize(
    ("backend", "mode", "settings"),
    [
        *(
            (backend, mode, {"precision": precision, "data_format": layout})
            for backend, mode, layouts in (
                ("onnxruntime", "infer", ("nchw", "nhwc")),
                ("onnxruntime", "train", ("nchw",)),
                ("mxnet", "infer", ("nchw", "nhwc")),
                ("mxnet", "train", ("nchw", "nhwc")),
            )
            for layout in layouts
            for precision in ("fp32", "fp16")
        ),
        ("onnxruntime", "train", {"optimizer": Optimizer("adam", 0.01, 1.0)}),
        ("mxnet", "train", {"optimizer": Optimizer("momentum", 0.01)}),
        ("onnxruntime+cudagraphs", "infer", {}),
    ],
    ids=str,
)
def test_the_timed_program_and_the_gates_run_on_the_gpu(builds, specimen, backend, mode, settings):
    reference_data = specimen.reference_data_folder(mode, settings.get("precision", "fp32"))
    with builds.worker(backend, mode, **settings) as worker:
        assert load(worker, specimen.graph, mode).rpc().build().cpu_operators == []
        assert worker.rpc().run_the_gates_programs(reference_data=str(reference_data)) == []


@pytest.mark.parametrize("network", ["random", "fusions", "windows"])
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_mxnet_has_a_gpu_kernel_for_every_operator(builds, specimens, mode, network):
    with builds.worker("mxnet", mode, data_format="nhwc") as worker:
        assert load(worker, specimens[network].graph, mode).rpc().build().data_format == "nhwc"


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_onnxruntime_has_a_gpu_kernel_for_every_window(builds, specimens, mode):
    with builds.worker("onnxruntime", mode) as worker:
        assert load(worker, specimens["windows"].graph, mode).rpc().build().cpu_operators == []


def test_onnxruntime_trains_a_convolution_whose_bias_is_a_separate_add(lab, builds):
    network = Network(3, 8, 8).conv(4, 3, 3, 3).conv(4, 4, 3, 3, bias=False)
    network.add("Add", network.weight(1, 4, 1, 1)).add("Relu")
    specimen = lab.specimen(network.classify())
    with builds.worker("onnxruntime", "train") as worker:
        assert load(worker, specimen.graph, "train").rpc().build().cpu_operators == []


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_onnxruntimes_profile_places_its_cuda_kernels(builds, specimen, layout):
    with builds.worker("onnxruntime", "infer", data_format=layout) as worker:
        profile = load(worker, specimen.graph, "infer").rpc().operator_times()
    convolutions = [x.nodes for x in profile.kernels if "Conv" in x.name]
    assert sorted(nodes[0] for nodes in convolutions) == ["first", "second"]


def test_grappler_leaves_each_layout_as_it_is(builds, specimen):
    with builds.tracer("tensorflow") as worker:
        load(worker, specimen.graph, "train")

        def run(layout, as_configured):
            return worker.rpc().grappler_on_a_gpu(data_format=layout, as_configured=as_configured)

        assert run("nhwc", as_configured=False)[0] == ["NCHW"]
        assert run("nchw", as_configured=True) == (["NCHW"], 0)
        assert run("nhwc", as_configured=True) == (["NHWC"], 2)  # to flatten, and back
        assert worker.rpc().tensorflow_without_gpu_kernel() == []


def test_jaxs_step_for_cuda_has_no_float64(builds, specimens):
    with builds.tracer("jax") as worker:
        for network in ("windows", "fusions"):
            load(worker, specimens[network].graph, "train")
            assert worker.rpc().jax_types_for_cuda() == ["f32"]


def test_pytorch_leaves_no_tensor_on_the_cpu(builds, specimens):
    with builds.tracer("pytorch") as worker:
        for specimen in specimens.values():
            assert load(worker, specimen.graph, "train").rpc().pytorch_training_bytes() > 0


@pytest.mark.parametrize(
    "model",
    ["googlenet", "mobilenet_v2", "densenet40_k12", "unet_small", "imdb_bilstm", "imdb_cnn"],
)
@pytest.mark.parametrize(("backend", "layout"), [("onnxruntime", "nchw"), ("mxnet", "nhwc")])
def test_the_zoos_programs_for_cuda_are_right_on_the_cpu(monkeypatch, model, backend, layout):
    monkeypatch.setitem(BACKENDS, "for-cuda", as_if_on_gpu.backend(backend))
    options = {"backends": "for-cuda", "data_format": layout, "device": "cpu", "batch_size": 2}
    samegraph.verify(model, mode="train", **options).assert_ok()
