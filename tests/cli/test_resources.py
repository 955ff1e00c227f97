"""Arithmetic, memory, power and profiles. The meters are fakes: this needs no GPU."""

import json
import sys
from itertools import pairwise

import pytest

import samegraph
from samegraph.cli.main import main
from samegraph.execution import memory_probe
from samegraph.graph.flops import flops, layer_count
from samegraph.monitoring import energy_meter, power
from samegraph.monitoring import nvml as gpu_monitor
from samegraph.monitoring.nvml import open_gpu
from samegraph.onnx_io.from_onnx import read_at_batch
from samegraph.stats.searches import next_batch
from tests.support.fake_nvml import GPU
from tests.support.models.networks import Network, every_kind

QUICK = {
    "backends": "onnxruntime",
    "mode": "infer",
    "rounds": 1,
    "no_verify": True,
    "device": "cpu",
}


def test_flops_by_hand(tmp_path):
    graph = read_at_batch(every_kind().save(tmp_path / "net.onnx"), 2)
    first, rest = 2 * 2 * 64 * 8 * 27, 2 * 2 * (64 * 8 * 72 + 128 * 16 + 16 * 5)
    assert flops(graph, "infer") == {"inference": first + rest}
    assert flops(graph, "train")["backward"] == first + 2 * rest  # the input has no gradient
    assert layer_count(graph) == 4


@pytest.mark.parametrize(
    ("op", "sample", "weights", "attributes", "multiply_adds"),
    [
        ("Conv", (8, 6, 6), [(8, 1, 3, 3)], {"group": 8}, 8 * 9 * 16),
        ("ConvTranspose", (4, 3, 3), [(4, 6, 2, 2)], {"strides": [2, 2]}, 4 * 6 * 4 * 9),
        ("MatMul", (7, 5), [(5, 3)], {}, 7 * 5 * 3),
        ("LSTM", (7, 5), [(1, 12, 5), (1, 12, 3)], {"hidden_size": 3}, 7 * 12 * (5 + 3)),
    ],
)
def test_flops_of_each_product(tmp_path, op, sample, weights, attributes, multiply_adds):
    network = Network(*sample)
    network.add(op, *(network.weight(*shape) for shape in weights), **attributes)
    graph = read_at_batch(network.save(tmp_path / "net.onnx"), 2)
    assert flops(graph, "infer")["inference"] == 2 * 2 * multiply_adds


def test_the_rate_of_a_matrix_product(lab):
    assert lab.worker("onnxruntime", "infer").rpc().matmul_rate(side=128) > 1e6


@pytest.fixture
def wide(tmp_path):
    """40 MB of weights, and 20 MB of outputs for each sample."""
    network = Network(500, 1000)
    return network.add("MatMul", network.weight(1000, 10_000)).save(tmp_path / "wide.onnx")


@pytest.fixture
def broad(tmp_path):
    """The same outputs, for next to no arithmetic."""
    network = Network(500, 1)
    return network.add("Mul", network.weight(10_000)).save(tmp_path / "broad.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process reset its peak")
def test_memory_follows_weights_and_activations(wide, broad):
    (weighty,) = samegraph.benchmark(wide, batch_size=1, memory=True, **QUICK).rows
    one, five = samegraph.benchmark(broad, batch_size=[1, 5], memory=True, **QUICK).rows
    assert five.memory.host_bytes - one.memory.host_bytes == pytest.approx(80e6, rel=0.1)
    assert weighty.memory.host_bytes - one.memory.host_bytes == pytest.approx(40e6, rel=0.25)
    assert one.memory.allocator_bytes is one.memory.card_bytes is None


def test_running_out_is_a_mark_in_a_sweep_and_else_a_failure(broad):
    sweep = samegraph.benchmark(broad, batch_size=[1, 64], memory_limit="400MB", **QUICK)
    assert [row.status for row in sweep.rows] == ["ok", "out_of_memory"]
    assert sweep.ok
    assert "OOM" in str(sweep)
    sweep.is_sweep = False
    assert not sweep.ok


def test_the_largest_batch_under_a_limit(broad):
    options = {"shape": "4x500x1", "max_batch": True, "memory_limit": "220MB"}
    (row,) = samegraph.benchmark(broad, **options, **QUICK).rows
    search = row.max_batch
    peak = search.probes[str(search.largest)]
    assert search.too_large == search.largest + 1
    assert 180e6 < peak.idle_bytes + peak.host_loading_bytes <= 220e6


@pytest.mark.parametrize("largest", [0, 1, 5, 64, 9_999])
def test_the_search_is_short_and_close(largest):
    fits, too_large, batch, tries = {}, None, 4, 0
    while batch is not None:
        if batch <= largest:
            fits[batch] = 1000 + 10 * batch
        else:
            too_large = batch
        batch, tries = next_batch(fits, too_large, 1000 + 10 * largest), tries + 1
    assert largest / 1.03 <= max(fits, default=0) <= largest
    assert tries <= 12


def traced(meter, between=lambda: None):
    trace = power.Trace(meter, iter(range(10)).__next__)
    for _ in range(3):
        trace.sample()
        between()
    return trace.power(samples_per_second=100)


@pytest.mark.parametrize(("counter", "watts"), [([5, 5, 5], 300), ([0, 280_000, 560_000], 280)])
def test_a_gpus_power_comes_from_its_counter_if_that_moves(nvml, counter, watts):
    nvml.nvmlDeviceGetTotalEnergyConsumption = lambda _: counter.pop(0)
    with open_gpu(GPU) as gpu:
        found = traced(gpu)
    assert (found.watts, found.joules_per_sample) == (watts, watts / 100)
    assert (found.utilisation, found.clock_mhz) == (0.9, 1000)
    assert found.throttled_by == ["power cap"]
    assert found.celsius is None
    assert (found.trace["watts"], "celsius" in found.trace) == ([300] * 3, False)


def test_rapl_counts_packages_once_and_survives_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(power, "_POWERCAP", tmp_path)
    assert power.find_rapl() is None
    for zone, name in {"0": "package-0", "0:0": "core", "1": "package-1", "2": "psys"}.items():
        (folder := tmp_path / f"intel-rapl:{zone}").mkdir()
        files = {"name": name, "energy_uj": 90_000_000, "max_energy_range_uj": 100_000_000}
        for file, value in files.items():
            (folder / file).write_text(f"{value}\n")

    def spend():
        for counter in tmp_path.glob("*/energy_uj"):
            counter.write_text(str((int(counter.read_text()) + 30_000_000) % 100_000_000))

    assert traced(power.find_rapl(), spend).watts == 60


def test_a_run_with_a_gpu_to_read(nvml, monkeypatch):
    for module in (energy_meter, memory_probe, gpu_monitor):
        monkeypatch.setattr(module, "open_gpu", lambda _: open_gpu(GPU))
    monkeypatch.setattr(energy_meter, "find_rapl", lambda: None)
    results = samegraph.benchmark("mlp_small", energy=True, memory=True, duration=0.2, **QUICK)
    (row,) = results.rows
    reading = row.energy
    assert reading.gpu.joules_per_sample == pytest.approx(300 * reading.seconds / reading.samples)
    assert reading.samples % 64 == 0
    assert reading.cpu is row.memory.card_bytes is None  # the process on the GPU is not ours
    assert "Other processes are using the GPU (7)" in str(results)
    assert "J/sample" in str(results)


def test_without_a_meter_there_is_no_figure(monkeypatch):
    monkeypatch.setattr(energy_meter, "find_rapl", lambda: None)
    results = samegraph.benchmark("mlp_small", energy=True, **QUICK)
    assert results.rows[0].energy is None
    assert "No power could be read" in str(results)


def test_profiles_side_by_side_and_their_trace(tmp_path, capsys):
    path, trace = every_kind().save(tmp_path / "net.onnx"), tmp_path / "trace.json"
    flags = ["--backends", "onnxruntime,mxnet", "--mode", "infer", "--rounds", "1", "--no-verify"]
    assert main(["profile", "--model", str(path), *flags, "--trace", str(trace)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Slowest", "nodes,", "ms", "onnxruntime", "mxnet"] in lines
    assert [len(line) for line in lines if line[:1] in (["Conv"], ["second"])] == [3, 3]
    events = json.loads(trace.read_text())["traceEvents"]
    for track in (1, 2):
        slices = [x for x in events if x["pid"] == track and x["ph"] == "X"]
        assert {"first", "second", "head"} <= {x["name"] for x in slices}
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
