"""How many threads a rank uses by default, under each kind of launcher."""

import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import seams

ALL, SOCKET, OWN, NARROW = range(96), range(48), range(12), range(16)

TORCHRUN = {"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 32, "TORCHELASTIC_RUN_ID": "job"}
SPAWN = {"WORLD_SIZE": 8}
MPIRUN = {"OMPI_COMM_WORLD_LOCAL_SIZE": 8, "OMPI_COMM_WORLD_SIZE": 32}
UNBOUND_MPIRUN = MPIRUN | {"OMPI_MCA_hwloc_base_binding_policy": "none"}


def srun(tasks_per_node, cpus_on_node=96):
    """Return the variables of a step on four nodes."""
    return {
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_node}(x4)",
        "SLURM_STEP_NUM_TASKS": 4 * tasks_per_node,
        "SLURM_NTASKS": 4 * tasks_per_node,
        "SLURM_CPUS_ON_NODE": cpus_on_node,
    }


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Makes this process a rank on a machine with 96 CPUs and 8 GPUs."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    seams.patch(monkeypatch, CGROUP_FOLDER=tmp_path, CGROUP_MEMBERSHIP_FILE=tmp_path / "membership")
    parent_pid = os.getppid()

    def launch(variables, own, parent, files=()):
        def affinity(pid):
            return set(parent if pid == parent_pid else own)

        monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return launch


CASES = {
    "alone": ({}, ALL, ALL, 96),
    "alone under taskset": ({}, NARROW, ALL, 16),
    "torchrun": (TORCHRUN, ALL, ALL, 12),
    "taskset around torchrun": (TORCHRUN, NARROW, NARROW, 2),
    "torchrun with a core for each rank": (TORCHRUN, OWN, ALL, 12),
    "torchrun with a few cores for each rank": (TORCHRUN, range(4), ALL, 4),
    "torchrun with ranks bound to sockets": (TORCHRUN, SOCKET, ALL, 12),
    "a world size and a rank for each GPU": ({"WORLD_SIZE": 32}, ALL, ALL, 12),
    "taskset around spawn": (SPAWN, NARROW, NARROW, 2),
    "spawned ranks that bind themselves": (SPAWN, OWN, ALL, 12),
    "mpirun": (MPIRUN, OWN, ALL, 12),
    "mpirun with a wrapper script": (MPIRUN, OWN, OWN, 12),
    "mpirun with ranks bound to sockets": (MPIRUN, SOCKET, SOCKET, 12),
    "taskset around mpirun": (UNBOUND_MPIRUN, NARROW, NARROW, 2),
    "srun": (srun(8) | {"WORLD_SIZE": 32}, OWN, ALL, 12),
    "srun with a wrapper script": (srun(8) | {"LOCAL_WORLD_SIZE": 8}, OWN, OWN, 12),
    "srun without binding": (srun(8), ALL, ALL, 12),
    "srun on part of a node": (srun(8, cpus_on_node=16), NARROW, ALL, 2),
    "srun with few CPUs for each task": (srun(8) | {"SLURM_CPUS_PER_TASK": 5}, ALL, ALL, 5),
    "srun of torchrun": (srun(1) | TORCHRUN, NARROW, NARROW, 2),
    "srun of two torchruns": (srun(2) | TORCHRUN | {"LOCAL_WORLD_SIZE": 4}, SOCKET, SOCKET, 12),
    "srun of spawn": (srun(1) | {"WORLD_SIZE": 32, "SLURM_CPUS_PER_TASK": 96}, ALL, ALL, 12),
}


@pytest.mark.parametrize(("variables", "own", "parent", "threads"), CASES.values(), ids=CASES)
def test_ranks_divide_the_cpus_of_their_launcher(launch, variables, own, parent, threads):
    launch(variables, own, parent)
    assert seams.default_threads() == threads


def test_srun_with_one_visible_gpu_for_each_task(launch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    launch(srun(8) | {"WORLD_SIZE": 32}, ALL, ALL)
    assert seams.default_threads() == 12


def test_workers_divide_the_share_of_their_rank(launch):
    launch({"LOCAL_WORLD_SIZE": 4}, ALL, ALL)
    assert [seams.default_threads(workers) for workers in (None, 3, 99)] == [24, 8, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has CPU affinities")
@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize(("own", "parent", "threads"), [(OWN, ALL, 6), (SOCKET, SOCKET, 3)])
def test_a_dataloader_worker_looks_at_the_parent_of_its_rank(launch, own, parent, threads):
    launch(TORCHRUN, own, parent)
    options = {"num_workers": 2, "timeout": 120}
    loader = DataLoader(range(2), collate_fn=lambda _: seams.default_threads(), **options)
    assert list(loader) == [threads, threads]


V1_QUOTA = {"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}
V2_QUOTA = {"membership": "0::/job/step\n", "cpu.max": "max 100000\n", "job/cpu.max": "250 100\n"}


@pytest.mark.parametrize(
    ("variables", "own", "files", "threads"),
    [
        ({}, ALL, V1_QUOTA, 8),
        ({}, ALL, V1_QUOTA | V2_QUOTA, 3),
        (TORCHRUN, OWN, {"cpu.max": "3200000 100000"}, 4),
        (MPIRUN, NARROW, {"cpuset.cpus.effective": "0-14,15"}, 2),
        (MPIRUN, NARROW, {"cpuset/cpuset.effective_cpus": "0-31"}, 4),
    ],
)
def test_cgroups_limit_all_ranks_together(launch, variables, own, files, threads):
    launch(variables, own, ALL, files)
    assert seams.default_threads() == threads
