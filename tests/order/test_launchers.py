"""The variables of Horovod, mpirun and srun, where there is no process group."""

import pytest

import pyshard
from ordering import WAYS, flat, labels, make, numbered

TASKS = {
    "Open MPI": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"},
    "MPICH": {"PMI_RANK": "0", "PMI_SIZE": "2"},
    "srun": {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"},
}


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [20])


@pytest.fixture
def launched(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.mark.parametrize("way", WAYS)
def test_horovod_splits_the_data(dataset, launched, way):
    launched(HOROVOD_RANK="1", HOROVOD_SIZE="2", **TASKS["Open MPI"])
    assert flat(labels(make(way, dataset, 4, shuffle=False)[0])) == list(range(1, 20, 2))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("launcher", TASKS)
def test_tasks_may_look_at_one_batch_and_must_then_say_what_they_are(
    dataset, launched, way, launcher
):
    launched(**TASKS[launcher])
    next(batches := iter(make(way, dataset, 4)[0]))
    with pytest.raises(ValueError, match=r"init_process_group.*rank=0, world_size=1"):
        next(batches)
    with pytest.raises(ValueError, match="every task would get all the data"):
        list(make(way, dataset, 20)[0])
    assert len(flat(labels(make(way, dataset, 4, rank=0, world_size=1)[0]))) == 20
    launched(RANK="1", WORLD_SIZE="2")
    assert len(flat(labels(make(way, dataset, 4)[0]))) == 10


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("way", WAYS)
def test_prefetching_workers_allow_the_look_too(dataset, launched, way):
    launched(**TASKS["srun"])
    next(batches := iter(make(way, dataset, 2, workers=2)[0]))
    with pytest.raises(ValueError, match="every task would get all the data"):
        list(batches)


def test_a_batch_script_and_a_single_task_are_alone(dataset, launched):
    launched(SLURM_PROCID="0", SLURM_NTASKS="8")
    assert len(list(pyshard.Loader(dataset, 4))) == 5
    launched(SLURM_STEP_NUM_TASKS="1", PMI_RANK="0", PMI_SIZE="1")
    assert len(list(pyshard.Loader(dataset, 4))) == 5


def test_a_writer_is_named_by_its_rank_or_refuses_to_guess(tmp_path, launched):
    def written(**options):
        with pyshard.Writer(tmp_path, **options) as writer:
            writer.write("a", {"txt": "text"})
        return writer.paths[0].name

    launched(**TASKS["Open MPI"])
    with pytest.raises(ValueError, match="give each Writer a name="):
        written()
    assert written(name="task1") == "task1-00000.tar"
    launched(HOROVOD_RANK="1", HOROVOD_SIZE="2")
    assert written() == "00001-00000.tar"
