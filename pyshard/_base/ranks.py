"""Finds this process's rank and the world size. It never imports torch."""

import dataclasses
import os
import sys
from typing import Any

from pyshard._base import checks

# These launchers start the ranks of one job. Each entry names the rank and the world size.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE"), ("HOROVOD_RANK", "HOROVOD_SIZE")
# These launchers start tasks, which may be the ranks of one job or independent runs.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # A batch script has SLURM_NTASKS too, but is alone.
)


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The `rank` and `world_size` arguments. What is None is looked up at each use, because the
    process group may be created after the loader.
    """

    rank: int | None = None
    world_size: int | None = None
    from_framework: bool = False  # A framework took both values from its process group.
    _of_parent: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        world_size = checks.optional_integer("world_size", self.world_size, 1, 2**24)
        rank = checks.optional_integer("rank", self.rank, 0, (world_size or 2**24) - 1)
        vars(self).update(rank=rank, world_size=world_size)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it learns the ranks from its parent.
        return {**vars(self), "_of_parent": group_rank()}

    def resolve(self) -> tuple[int, int]:
        """This process's rank and the world size."""
        rank, world_size = self.rank, self.world_size
        if rank is None or world_size is None:
            found = self._of_job() or (0, 1)
            if rank is None and world_size not in (None, 1, found[1]):
                raise ValueError(
                    f"world_size={world_size} is not the job's, {found[1]}, so give rank= too"
                )
            world_size = world_size or found[1]
            rank = min(found[0], world_size - 1) if rank is None else rank
        if rank >= world_size:
            raise ValueError(f"rank={rank} is not below the world size, {world_size}; give both")
        return rank, world_size

    @property
    def must_agree(self) -> bool:
        """True if the job's other ranks are expected to make the same passes as this one."""
        return (self.rank is None or self.from_framework) and self.resolve()[1] > 1

    def unsplit_tasks(self) -> tuple[str, str] | None:
        """The launcher's variables, if it started several tasks that would each get all data."""
        if self.world_size is not None or self._of_job() is not None:
            return None
        return next((names for names in _TASK_VARIABLES if _number(names[1]) > 1), None)

    def _of_job(self) -> tuple[int, int] | None:
        data = sys.modules.get("torch.utils.data")
        of_parent = self._of_parent if data and data.get_worker_info() is not None else None
        return group_rank() or of_parent or _launched_rank()


def group_rank() -> tuple[int, int] | None:
    """The rank and the world size of the default process group, if there is one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _launched_rank() -> tuple[int, int] | None:
    for names in _RANK_VARIABLES:
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank and world_size:
            if not (rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size)):
                raise ValueError(
                    f"{names[0]}={rank} and {names[1]}={world_size} do not name a rank"
                )
            return int(rank), int(world_size)
    return None


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdigit() else 0
