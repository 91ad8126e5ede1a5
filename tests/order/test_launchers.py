"""The variables of Horovod, mpirun and srun, where there is no process group."""

import pickle

import pytest
from torch.utils.data import DataLoader

import pyshard
from ordering import WAYS, flat, labels, make, numbered
from shards import numbered_shards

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


def test_a_worker_takes_its_parents_rank_instead_of_an_outdated_environment(tmp_path, monkeypatch):
    """A fork server's workers get the environment from the time when the server started."""
    dataset = pyshard.ShardDataset(numbered_shards(tmp_path, [4]), ("cls",))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    sent = pickle.loads(pickle.dumps(pyshard.IterableShardDataset(dataset, 1)))
    monkeypatch.setenv("WORLD_SIZE", "4")
    loader = DataLoader(sent, num_workers=1, multiprocessing_context="fork", timeout=30)
    assert [labels.item() for (labels,) in loader] == [1, 3]
