"""How many threads this process should use by default."""

import contextlib
import math
import os
import sys
from pathlib import Path

_CGROUPS, _MEMBERSHIP, _PROCESSES = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc")
_LOCAL_RANKS = b"LOCAL_RANK", b"OMPI_COMM_WORLD_LOCAL_RANK", b"SLURM_LOCALID"
_JOB_NAMES = b"MASTER_PORT", b"PMIX_NAMESPACE", b"SLURM_JOB_ID", b"SLURM_STEP_ID"


def default_threads(workers: int | None = None) -> int:
    """This process's share of the CPUs, among the node's ranks and their DataLoader workers."""
    if workers is None:
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        workers = worker.num_workers if worker else 1
    return max(1, rank_cpus() // workers)


def rank_cpus() -> int:
    """The CPUs are divided among the ranks that may run on them, and a quota among all."""
    cpus = usable_cpus()
    ranks = _environment("LOCAL_WORLD_SIZE") or _environment("OMPI_COMM_WORLD_LOCAL_SIZE")
    per_task = _environment("SLURM_CPUS_PER_TASK")
    if not ranks and per_task and _environment("SLURM_NTASKS") > 1:
        return min(cpus, per_task)
    is_exact, ranks = bool(ranks), ranks or _most_ranks_on_node()
    quotas = cgroup_quotas(_CGROUPS, _MEMBERSHIP)
    return min([cpus // _ranks_on_my_cpus(ranks, is_exact), *(quota // ranks for quota in quotas)])


def _most_ranks_on_node() -> int:
    """Some launchers only give the number of all ranks. A node has no more of them than GPUs."""
    ranks = _environment("WORLD_SIZE") or 1
    if torch := sys.modules.get("torch"):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = torch.distributed.get_world_size()
        if ranks > 1:
            ranks = min(ranks, torch.cuda.device_count() or ranks)
    return ranks


def _ranks_on_my_cpus(ranks: int, is_exact: bool) -> int:
    """A narrow affinity may be this rank's alone, as from mpirun, or the job's, as from taskset."""
    machine = os.cpu_count() or 1
    if ranks == 1 or not hasattr(os, "sched_getaffinity"):
        return ranks
    if len(mine := os.sched_getaffinity(0)) >= machine:
        return ranks
    if others := _affinities_of_other_ranks():
        return max(ranks - sum(map(mine.isdisjoint, others)), 1)
    if not is_exact:  # Launchers that bind ranks also tell how many a node has.
        return ranks
    # They have not started yet, or are hidden. Launchers spread ranks over what the job may use.
    allowed = min((len(cpus) for cpus in _cpusets() if cpus >= mine), default=machine)
    return math.ceil(ranks * len(mine) / allowed)


def _affinities_of_other_ranks() -> list[set[int]]:
    own = os.environb
    if (variable := next(filter(own.__contains__, _LOCAL_RANKS), None)) is None:
        return []
    by_rank: dict[bytes, set[int]] = {}
    for pid in sorted(int(path.name) for path in _PROCESSES.glob("[0-9]*")):
        theirs = _environment_of(pid)
        rank = theirs.get(variable, own[variable])
        if rank != own[variable] and all(theirs.get(name) == own.get(name) for name in _JOB_NAMES):
            with contextlib.suppress(OSError):
                cpus = os.sched_getaffinity(pid)
                # A wrapper script may be wider than the process that it binds.
                by_rank[rank] = min(by_rank.get(rank, cpus), cpus, key=len)
    return list(by_rank.values())


def _environment_of(pid: int) -> dict[bytes, bytes]:
    try:
        entries = (_PROCESSES / str(pid) / "environ").read_bytes().split(b"\0")
    except OSError:
        return {}
    return dict(entry.partition(b"=")[::2] for entry in entries)


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *cgroup_quotas(_CGROUPS, _MEMBERSHIP)])


def cgroup_quotas(root: Path, membership: Path) -> list[int]:
    """The CPU quotas of this process's control groups and their ancestors, in v2 and v1."""
    quotas = []
    for group in _groups(membership):
        v1 = [_read(root / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for words in (_read(root / group / "cpu.max").split(), v1):
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def _cpusets() -> list[set[int]]:
    """The CPUs that those groups allow. The files list them as "0-3,8"."""
    cpusets = []
    for group in _groups(_MEMBERSHIP):
        v2 = _read(_CGROUPS / group / "cpuset.cpus.effective")
        if text := v2 or _read(_CGROUPS / "cpuset" / group / "cpuset.effective_cpus"):
            spans = [list(map(int, span.split("-"))) for span in text.split(",")]
            cpusets.append({cpu for ends in spans for cpu in range(ends[0], ends[-1] + 1)})
    return cpusets


def _groups(membership: Path) -> set[Path]:
    groups = {Path()}
    for line in _read(membership).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    return groups


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _environment(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0
