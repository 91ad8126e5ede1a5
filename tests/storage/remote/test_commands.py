"""When the output of a pipe: command is reused, and when the command runs again."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import seams
from pyshard import Joined, ShardDataset
from seams import main
from shards import encode, picture, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:.*remote shards have no index")

LOGGED = "pipe:echo >> log; cat source"
KEEP = {"disk_cache_gb": 1}


@pytest.fixture(autouse=True)
def _in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(path, label):
    write_tar(Path(path), {"a.cls": str(label), "a.png": encode(picture(8, 8), "PNG")})


def labelled(shards, options=None):
    return ShardDataset(shards, ("cls",), storage_options=options)


def runs():
    return len(Path("log").read_text())


def cached_outputs():
    return list(Path(os.environ["PYSHARD_CACHE_DIR"]).glob("remote-v1/whole/*"))


def test_a_new_dataset_gets_the_new_output():
    store("source", 1)
    first = labelled(LOGGED)
    assert first.values("cls").tolist() == [1]
    store("source", 2)
    assert labelled(LOGGED).values("cls").tolist() == [2]
    assert first[0] == pickle.loads(pickle.dumps(first))[0] == (1,)
    assert runs() == 2


@pytest.mark.parametrize("options", [None, KEEP])
def test_another_folder_variable_or_tar_gives_another_output(monkeypatch, options):
    for label, path in enumerate(["train.tar", "val.tar", "other/val.tar", "other/val.tar"]):
        store(path, label)
        os.utime(path, (label, label))
        with monkeypatch.context() as patch:
            patch.chdir(Path(path).parent)
            patch.setenv("SPLIT", Path(path).stem)
            assert labelled("pipe:cat $SPLIT.tar", options)[0] == (label,)


def test_an_evicted_output_is_made_again_in_the_datasets_own_folder():
    store("source", 1)
    store("other/source", 2)
    dataset = labelled(LOGGED)
    os.chdir("other")
    cached_outputs()[0].unlink()
    with pytest.warns(UserWarning, match="downloaded again"):
        assert dataset[0] == (1,)


def test_views_and_commands_that_open_twice_run_it_once():
    store("source", 1)
    dataset = ShardDataset("source", ("__key__",))
    assert [dataset.with_fields((Joined(LOGGED, "cls"),))[0] for _ in range(2)] == [(1,)] * 2
    assert runs() == 1
    assert main(["show", LOGGED, "--quiet"]) == 0
    assert runs() == 2


# The command line needs no torch, so these processes start quickly.
RANK = """
import sys
from seams import main
main(["index", "--quiet", *sys.argv[1:]])
sys.stdout.flush()
sys.stdin.read()
"""


def launch(ranks, *options, killed=False):
    """Runs ranks that are alive together, and returns the first line that each printed."""
    group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, LOGGED, *options],
            env={**os.environ, **seams.importable(), **group, "RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    lines = [process.stdout.readline() for process in processes]
    for process in processes:
        if killed:
            process.kill()
        process.communicate()
    return [line.partition(" in ")[0] for line in lines]


@pytest.mark.parametrize("killed", [False, True])
def test_ranks_share_a_run_that_the_next_launch_does_not_reuse(killed):
    store("source", 1)
    assert launch(2, killed=killed) == ["1 sample"] * 2
    assert (runs(), len(cached_outputs())) == (1, killed)
    write_tar(Path("source"), {"a.cls": "1", "b.cls": "2"})
    assert launch(2) == ["2 samples"] * 2
    assert (runs(), cached_outputs()) == (2, [])
    assert not list(Path(os.environ["PYSHARD_CACHE_DIR"]).rglob("*.idx"))


def test_disk_cache_gb_keeps_the_output_for_later_launches():
    store("source", 1)
    assert launch(1, "--storage-option", "disk_cache_gb=1") == ["1 sample"]
    assert labelled(LOGGED, KEEP)[0] == (1,)
    assert runs() == 1


def in_two_living_children(prepare):
    """The label that each child reads. The second starts after the first has read its own."""
    context = multiprocessing.get_context("fork")
    labels, done = context.Queue(), context.Event()

    def read(number):
        labels.put(labelled(prepare(number))[0][0])
        done.wait(60)

    children = [context.Process(target=read, args=(n,), daemon=True) for n in range(2)]
    found = [child.start() or labels.get(timeout=60) for child in children]
    done.set()
    for child in children:
        child.join()
    return found


def test_a_sibling_process_notices_a_changed_tar():
    def prepare(number):
        store("live.tar", number)
        os.utime("live.tar", (number, number))
        return "pipe:cat live.tar"

    assert in_two_living_children(prepare) == [0, 1]


@pytest.mark.parametrize("difference", ["host", "job"])
def test_jobs_with_the_same_loopback_address_do_not_share(difference):
    def prepare(number):
        os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        if difference == "job":
            os.environ["SLURM_JOB_ID"] = str(number)
        else:
            os.uname = lambda: os.uname_result(("Linux", f"node{number}", "", "", ""))
        store("source", number)
        return LOGGED

    assert in_two_living_children(prepare) == [0, 1]


@pytest.mark.parametrize("option", ["region", "client_id"])
def test_an_option_for_a_later_table_only_warns(option):
    store("source", 1)
    with pytest.warns(UserWarning, match=f"'{option}', which these shards do not use"):
        assert labelled(LOGGED, {option: "x"})[0] == (1,)
