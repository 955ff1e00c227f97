"""Devices and limits, with a fake CUDA driver and fake control groups."""

from types import SimpleNamespace

import pytest

import samegraph
from samegraph import devices, limits
from samegraph.errors import Unavailable, UsageError
from samegraph.harness import room
from samegraph.workers.backends import ALL, BACKENDS


class Driver:
    CARDS = (("A10", 8, 6), ("H100", 9, 0))

    def cuDeviceGetCount(self, count):
        count[0] = len(self.CARDS)

    def cuDeviceGet(self, handle, index):
        handle[0] = index

    def cuDeviceGetName(self, name, length, handle):
        name.value = self.CARDS[handle.value][0].encode()

    def cuDeviceGetAttribute(self, value, attribute, handle):
        value[0] = self.CARDS[handle.value][{75: 1, 76: 2}[attribute]]

    def cuDeviceTotalMem_v2(self, size, handle):
        size[0] = 2**34

    def cuDeviceGetUuid(self, identity, handle):
        identity.raw = bytes(range(handle.value, handle.value + 16))

    def cuMemGetInfo_v2(self, free, total):
        free[0], total[0] = 2**32, 2**34

    def _succeed(self, *_):
        return 0

    cuInit = cuDevicePrimaryCtxRetain = cuCtxPushCurrent_v2 = cuCtxPopCurrent_v2 = _succeed


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(devices, "_cuda_driver", Driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_without_a_driver_the_default_is_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "_cuda_driver", lambda: None)
    assert str(devices.find_device(None)) == "cpu"
    with pytest.raises(UsageError, match="no NVIDIA GPU was found"):
        devices.find_device("cuda:0")


def test_cards_are_found_and_numbered(two_cards):
    assert str(devices.find_device(None)) == str(devices.find_device("CUDA")) == "cuda:0"
    uuid = "GPU-01020304-0506-0708-090a-0b0c0d0e0f10"
    assert devices.find_device("cuda:1") == devices.Device("cuda", "H100", 1, (9, 0), 2**34, uuid)
    with pytest.raises(UsageError, match="this machine has cuda:0, cuda:1"):
        devices.find_device("cuda:2")


def test_a_full_card_admits_no_more_workers(two_cards):
    worker = SimpleNamespace(card_memory=devices.card_memory(), peak_bytes=1)
    assert [room.fits_one_more([worker] * count) for count in (1, 3, 4)] == [False, False, True]


def test_a_worker_sees_only_its_own_card(two_cards, monkeypatch):
    assert devices.find_device("cpu").cuda_visible_devices() == ""
    assert devices.find_device("cuda:1").cuda_visible_devices() == "1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab")
    assert devices.find_device("cuda:1").cuda_visible_devices() == "GPU-ab"


def test_mxnet_explains_its_architecture_limit(two_cards):
    options = {"device": "cuda:1", "mode": "infer", "no_verify": True, "batch_size": 64}
    (row,) = samegraph.benchmark("mlp_small", backends="mxnet", **options).rows
    assert row.status == "unsupported"
    assert "up to compute capability 8.x, and H100 is 9.0" in row.reason


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", ALL)
def test_a_framework_that_cannot_reach_the_card_never_falls_back(lab, backend, mode):
    worker = lab.worker(backend, mode)
    runner = BACKENDS[backend].engines[mode].runner
    target = {"device": "cuda", "threads": 2, "optimizer": {}}
    with pytest.raises(Unavailable, match="CUDA"):
        worker.call(
            "start", variables={}, converter=f"converters.{backend}", runner=runner, target=target
        )


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "150000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": "5000",
                "job/memory.stat": "file 900\nanon 1000\n",
            },
        ),
        (
            "3:cpu,cpuacct:/job\n2:memory:/job",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "5000",
                "memory/job/memory.stat": "total_cache 900\ntotal_rss 1000\n",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_container_limits_threads_and_memory(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    assert (limits.usable_cores(), limits.available_memory()) == (1, 4000)
