"""Finds out how this process was launched: its rank, the world size, and its share of the CPUs.

This module never imports torch. It uses torch only if the program has already imported it.
"""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import re
import sys
from pathlib import Path
from typing import Any

from pyshard._base import checks

# The variables for the rank and the world size, from launchers that start the ranks of one job.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE"), ("HOROVOD_RANK", "HOROVOD_SIZE")
# The same from launchers that start tasks, which may be the ranks of one job or independent runs.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # SLURM_NTASKS is also set in a batch script.
)

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_INFO = Path("/proc/meminfo")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """Holds the `rank` and `world_size` arguments of a loader or a writer.

    An argument that is None is looked up on every use, because the process group may be created
    after the loader.
    """

    rank: int | None = None
    world_size: int | None = None
    from_framework: bool = False  # True if a framework took both from its process group.
    _of_parent: tuple[int, int] | None = None
    _pickled_by: int | None = None  # The ID of the process to which `_of_parent` applies.

    def __post_init__(self) -> None:
        world_size = checks.optional_integer("world_size", self.world_size, 1, 2**24)
        rank = checks.optional_integer("rank", self.rank, 0, (world_size or 2**24) - 1)
        vars(self).update(rank=rank, world_size=world_size)

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is not forked has no process group, and a fork server gives it the
        # environment from the time when that server started. So it learns its parent's rank here.
        return {**vars(self), "_of_parent": self._of_job(), "_pickled_by": os.getpid()}

    def resolve(self) -> tuple[int, int]:
        """Return this process's rank and the world size."""
        rank, world_size = self.rank, self.world_size
        if rank is None or world_size is None:
            found = self._of_job() or (0, 1)
            if rank is None and world_size not in (None, 1, found[1]):
                raise ValueError(
                    f"world_size={world_size} differs from the job's world size of {found[1]}, so "
                    "the rank cannot be detected. Pass rank= too"
                )
            world_size = world_size or found[1]
            rank = min(found[0], world_size - 1) if rank is None else rank
        if rank >= world_size:
            raise ValueError(
                f"rank={rank} must be less than the world size, which is {world_size}. Pass both "
                "rank= and world_size="
            )
        return rank, world_size

    @property
    def must_agree(self) -> bool:
        """True if this is one of several ranks that must all load the same dataset and epoch.

        It is False if the user chose `rank` by hand, because the ranks may then be independent.
        """
        return (self.rank is None or self.from_framework) and self.resolve()[1] > 1

    def unsplit_tasks(self) -> tuple[str, str] | None:
        """Detect mpirun or srun processes that have no rank set, and would each load all data.

        Returns the names of the launcher's rank and world size variables, or None.
        """
        if self.world_size is not None or self._of_job() is not None:
            return None
        return next((names for names in _TASK_VARIABLES if _number(names[1]) > 1), None)

    def _of_job(self) -> tuple[int, int] | None:
        parent = multiprocessing.parent_process() if _worker_info() else None
        of_parent = self._of_parent if parent and parent.pid == self._pickled_by else None
        return group_rank() or of_parent or _rank_from_environment()


def group_rank() -> tuple[int, int] | None:
    """Return the rank and the world size of the default process group, if there is one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _rank_from_environment() -> tuple[int, int] | None:
    for names in _RANK_VARIABLES:
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank and world_size:
            if not (rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size)):
                raise ValueError(
                    f"the environment variables {names[0]}={rank} and {names[1]}={world_size} are "
                    f"invalid. Unset them, or use integers with 0 <= {names[0]} < {names[1]}"
                )
            return int(rank), int(world_size)
    return None


def default_threads(workers: int | None = None) -> int:
    """Return this process's share of the CPUs, among the node's ranks and their workers."""
    if workers is None:
        workers = worker.num_workers if (worker := _worker_info()) else 1
    return max(1, rank_cpus() // workers)


def rank_cpus() -> int:
    """Return the number of CPUs that this rank and its workers may use together.

    The node's ranks divide the launcher's CPUs and any CPU quota equally. This process's CPU
    affinity is only an upper limit, because it may be shared by all ranks, as with `taskset ...
    torchrun`, or belong to this rank alone, as with mpirun.
    """
    ranks, own_cpus = _ranks_on_node(), _cpu_count(os.getpid())
    limits = [quota // ranks for quota in _cgroup_quotas()]
    limits += [own_cpus, max(_launcher_cpus(), own_cpus) // ranks]
    has_other_launcher = _number("LOCAL_WORLD_SIZE") or _number("OMPI_COMM_WORLD_LOCAL_SIZE")
    if _number("SLURM_NTASKS") > 1 and not has_other_launcher:
        limits.append(_number("SLURM_CPUS_PER_TASK") or own_cpus)
    return min(limits)


def _tasks() -> tuple[int, int]:
    """Return how many tasks mpirun or srun started on this node, and on all nodes."""
    if on_node := _number("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return on_node, _number("OMPI_COMM_WORLD_SIZE") or on_node
    # This variable looks like "8(x2),7". The first node's count is taken for all nodes.
    if count := re.match(r"[1-9]\d*", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        return int(count[0]), _number("SLURM_STEP_NUM_TASKS") or int(count[0])
    return 1, 1


def _ranks_on_node() -> int:
    """Return the number of ranks on this node, whether torchrun, mpirun or srun started them."""
    tasks_on_node, all_tasks = _tasks()
    if local := _number("LOCAL_WORLD_SIZE"):
        # torchrun only counts its own ranks. A script that sets the variable counts the node's.
        return local * tasks_on_node if "TORCHELASTIC_RUN_ID" in os.environ else local
    world_size = group[1] if (group := group_rank()) else _number("WORLD_SIZE")
    per_task = max(world_size // all_tasks, 1)
    if per_task > 1 and (torch := sys.modules.get("torch")):
        # The ranks may be spread over several nodes, but a node has at most one per GPU.
        per_task = min(per_task, torch.cuda.device_count() or per_task)
    return tasks_on_node * per_task


def _launcher_cpus() -> int:
    """Return the number of CPUs over which the launcher has spread this node's ranks."""
    # srun and mpirun may bind a wrapper script, so the parent's affinity says nothing about them.
    if _tasks()[0] > 1:
        if not _number("OMPI_COMM_WORLD_LOCAL_SIZE"):
            return _number("SLURM_CPUS_ON_NODE") or _cpuset_size()
        if os.environ.get("OMPI_MCA_hwloc_base_binding_policy") != "none":  # noqa: SIM112
            return _cpuset_size()
    launcher = os.getppid()
    if _worker_info() and (rank := multiprocessing.parent_process()):
        # A worker belongs to a rank, so the launcher is that rank's parent.
        parent = re.search(r"^PPid:\s*(\d+)", _read(Path(f"/proc/{rank.pid}/status")), re.M)
        launcher = int(parent[1]) if parent else os.getpid()
    return _cpu_count(launcher)


def _cpu_count(pid: int) -> int:
    """Return the number of CPUs in a process's affinity, or 0 if that process has ended."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    with contextlib.suppress(OSError):
        return len(os.sched_getaffinity(pid))
    return 0


def available_memory(*, of_machine: bool = False) -> int:
    """Return the free bytes of memory, or all of the machine's, within a container's limit."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if not of_machine and (free := re.search(r"MemAvailable: *(\d+)", _read(_MEMORY_INFO))):
        sizes.append(1024 * int(free[1]))
    for group in _cgroups():
        v2, v1 = (
            _CGROUPS / group / "memory.max",
            _CGROUPS / "memory" / group / "memory.limit_in_bytes",
        )
        sizes += [int(text) for text in (_read(v2), _read(v1)) if text.isdigit()]
    return min(sizes)


def _cgroup_quotas() -> list[int]:
    """Return the CPU quotas of this process's cgroups, rounded up, for cgroup v2 and v1."""
    quotas = []
    for group in _cgroups():
        v1 = [_read(_CGROUPS / "cpu" / group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        for words in (_read(_CGROUPS / group / "cpu.max").split(), v1):
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return quotas


def _cpuset_size() -> int:
    """Return the number of CPUs that this process's cgroups allow, regardless of its affinity."""
    sizes = [os.cpu_count() or 1]
    for group in _cgroups():
        v2 = _read(_CGROUPS / group / "cpuset.cpus.effective")
        if text := v2 or _read(_CGROUPS / "cpuset" / group / "cpuset.effective_cpus"):
            spans = [span.split("-") for span in text.split(",")]  # The text is like "0-3,8".
            sizes.append(sum(int(span[-1]) - int(span[0]) + 1 for span in spans))
    return min(sizes)


def _cgroups() -> set[Path]:
    """Return the relative paths of this process's cgroups and of their ancestors."""
    groups = {Path()}
    for line in _read(_MEMBERSHIP).splitlines():
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.update([group, *group.parents])
    return groups


def _worker_info() -> Any:
    """Return torch's WorkerInfo in a DataLoader worker, and None in any other process."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def _read(path: Path) -> str:
    """Return the text of a system file, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(variable: str) -> int:
    """Return the value of an environment variable, or 0 if it is not set to a number."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0
