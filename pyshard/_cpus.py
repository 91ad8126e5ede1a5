"""How many threads this process should use by default."""

import math
import os
import sys
from pathlib import Path


def default_threads(workers: int | None = None) -> int:
    """This process's share of the CPUs, among the node's ranks and their DataLoader workers."""
    if workers is None:
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        workers = worker.num_workers if worker else 1
    return max(1, rank_cpus() // workers)


def rank_cpus() -> int:
    cpus = usable_cpus()
    if ranks := _environment("LOCAL_WORLD_SIZE") or _environment("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return cpus // ranks
    if _environment("SLURM_NTASKS") > 1 and (per_task := _environment("SLURM_CPUS_PER_TASK")):
        return min(cpus, per_task)
    # Other launchers only give the number of all ranks. A node has no more of them than GPUs.
    ranks = _environment("WORLD_SIZE") or 1
    if torch := sys.modules.get("torch"):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = torch.distributed.get_world_size()
        if ranks > 1:
            ranks = min(ranks, torch.cuda.device_count() or ranks)
    return cpus // ranks


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *cgroup_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def cgroup_quotas(root: Path, membership: Path) -> list[int]:
    """The CPU quotas of this process's control groups and their ancestors, in v2 and v1."""
    groups = {Path()}
    for line in _read(membership).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    quotas = []
    for group in groups:
        v1 = [_read(root / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for words in (_read(root / group / "cpu.max").split(), v1):
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _environment(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0
