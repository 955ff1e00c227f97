"""Devices, and the limits of fake control groups."""

import pytest

from samegraph.errors import UsageError
from samegraph.system import cuda_driver, devices, limits


def test_without_a_driver_the_default_is_the_cpu(monkeypatch):
    monkeypatch.setattr(cuda_driver, "_driver", lambda: None)
    assert str(devices.find_device(None)) == "cpu"
    with pytest.raises(UsageError, match="no NVIDIA GPU was found"):
        devices.find_device("cuda:0")


def test_a_worker_sees_only_its_own_gpu(monkeypatch):
    second = devices.Device("cuda", "H100", 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.find_device("cpu").cuda_visible_devices() == ""
    assert second.cuda_visible_devices() == "1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab")
    assert second.cuda_visible_devices() == "GPU-ab"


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
