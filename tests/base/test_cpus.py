"""How many threads a rank takes by default."""

import os

import pytest
import torch

from pyshard._base import cpus as _cpus


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Lays out a machine of 96 CPUs, with ranks on the given CPUs. This process is the first."""
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(_cpus, "_PROCESSES", tmp_path / "proc")
    monkeypatch.setattr(_cpus, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(_cpus, "_MEMBERSHIP", tmp_path / "membership")

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def lay_out(masks, seen=8, variable="LOCAL_RANK", port=1, files=()):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(masks[pid]), raising=False)
        monkeypatch.setenv(variable, "0")
        monkeypatch.setenv("MASTER_PORT", "1")
        for rank in range(1, seen):
            write(f"proc/{rank}/environ", f"{variable}={rank}\0MASTER_PORT={port}\0")
        for name, text in dict(files).items():
            write(name, text)
        return _cpus.default_threads()

    return lay_out


OWN = [range(12 * rank, 12 * rank + 12) for rank in range(8)]
BY_SOCKET = [range(48)] * 4 + [range(48, 96)] * 4


@pytest.mark.parametrize(
    ("masks", "options", "threads"),
    [
        (OWN, {}, 12),
        (OWN, {"seen": 1}, 12),
        (OWN, {"variable": "OMPI_COMM_WORLD_LOCAL_RANK"}, 12),
        (OWN, {"files": {"cgroup/cpu.max": "3200000 100000"}}, 4),
        (BY_SOCKET, {}, 12),
        (BY_SOCKET, {"seen": 1}, 12),
        ([range(96)] * 8, {}, 12),
        ([range(16)] * 8, {}, 2),
        ([range(16)] * 8, {"seen": 1, "files": {"cgroup/cpuset.cpus.effective": "0-14,15"}}, 2),
        ([range(4 * rank, 4 * rank + 4) for rank in range(8)], {}, 4),
        ([range(96)] + [[99]] * 7, {"port": 2}, 12),
    ],
)
def test_ranks_divide_the_cpus_that_they_share(node, monkeypatch, masks, options, threads):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert node(masks, **options) == threads


def test_spawned_ranks_share_a_narrow_mask(node, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert node([range(16)], seen=1) == 2


def test_ranks_that_srun_has_bound(node, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "32")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert node(OWN, variable="SLURM_LOCALID") == 12


def test_the_default_is_this_processs_share_of_the_cpus(node, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert node([range(96)] * 8) == 96
    monkeypatch.setenv("WORLD_SIZE", "32")
    assert _cpus.default_threads() == 12
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (_cpus.default_threads(), _cpus.default_threads(3), _cpus.default_threads(99)) == (
        24,
        8,
        1,
    )


def test_cgroup_quotas(tmp_path):
    files = {
        "membership": "0::/job/step\n",
        "cpu.max": "max 100000\n",
        "job/cpu.max": "250000 100000\n",
        "cpu/cpu.cfs_quota_us": "800000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(_cpus.cgroup_quotas(tmp_path, tmp_path / "membership")) == [3, 8]
