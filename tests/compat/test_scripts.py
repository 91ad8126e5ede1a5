"""Scripts that are right under webdataset: their shares, their randomness and their lengths."""

import collections
import itertools
import pickle
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import pyshard
from compat.pipelines import MARKS, labelled, numbers, on_consumers, on_ranks
from pyshard import compat as wds
from shards import numbered_shards, run_script, write_tar
from storage.remote.server import Server

pytestmark = MARKS
ALL = list(range(512))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return list(map(str, numbered_shards(tmp_path_factory.mktemp("even"), [32] * 16)))


def labels(items):
    return numbers(list(items))


def test_each_rank_may_have_its_own_seed(urls, monkeypatch):
    def epoch(rank):
        dataset = labelled(urls, nodesplitter=wds.split_by_node, shardshuffle=9, seed=rank)
        return labels(dataset.shuffle(1000, seed=5 + rank))

    assert sorted(numbers(on_ranks(monkeypatch, 8, epoch))) == ALL


def test_one_rank_may_look_at_a_sample_first(urls, monkeypatch):
    def epoch(rank):
        dataset = labelled(urls, nodesplitter=wds.split_by_node).shuffle(1000)
        if rank == 0:
            next(iter(dataset))
        return labels(dataset)

    assert sorted(numbers(on_ranks(monkeypatch, 4, epoch))) == ALL


def test_an_unseeded_shard_shuffle_before_the_splitters_loses_nothing(urls, monkeypatch):
    stages = wds.shuffle(100), wds.split_by_node, wds.split_by_worker, wds.tarfile_to_samples()
    dataset = wds.DataPipeline(wds.SimpleShardList(urls), *stages, wds.to_tuple("cls"))
    for each in (dataset, dataset.compose(wds.select(bool))):
        shares = on_consumers(monkeypatch, 3, 2, lambda _, each=each: labels(each))
        assert sorted(set(numbers(shares))) == ALL


@pytest.mark.parametrize(
    "build",
    [
        lambda urls: labelled(urls).shuffle(100),
        lambda urls: labelled(urls, shardshuffle=100),
        lambda urls: labelled(urls, resampled=True).with_epoch(300),
        lambda urls: labelled(urls, resampled=True).shuffle(100).with_epoch(300),
        lambda urls: labelled(urls, resampled=True).shuffle(100, seed=1).with_epoch(300),
    ],
)
def test_every_pass_and_pipeline_has_a_new_order(urls, build):
    dataset = build(urls)
    orders = [labels(dataset), labels(dataset), labels(build(urls)), labels(build(urls))]
    assert len(set(map(tuple, orders))) == 4


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_shuffle_the_shards_anew_in_each_pass(urls, is_persistent):
    dataset = labelled(urls, shardshuffle=100)
    loader = DataLoader(dataset, 64, num_workers=2, persistent_workers=is_persistent)
    first, second = labels(loader), labels(loader)
    assert first != second
    assert sorted(first) == sorted(second) == ALL


def test_a_restarted_job_gets_other_samples(urls, tmp_path):
    script = """
        import sys, torch
        from pyshard import compat as wds
        torch.manual_seed(0)
        dataset = wds.WebDataset(sys.argv[1:], resampled=True).shuffle(100).with_epoch(20)
        print([sample["__key__"] for sample in dataset])
    """
    first, second = (run_script(script, *urls, cwd=tmp_path).stdout for _ in range(2))
    assert first != second


def test_a_pipeline_may_be_built_inside_iter(urls):
    class Wrapper(IterableDataset):
        def __iter__(self):
            return iter(labelled(urls, resampled=True).shuffle(100).with_epoch(50))

    assert labels(Wrapper()) != labels(Wrapper())


def deterministic_shards(urls, number):
    shards = wds.ResampledShards(urls, deterministic=True, worker_seed=lambda: number)
    stages = wds.tarfile_to_samples(), wds.detshuffle(100), wds.to_tuple("cls")
    return wds.DataPipeline(shards, *stages).with_epoch(100)


@pytest.mark.parametrize(
    ("build", "changes_each_pass"),
    [
        (lambda urls, n: labelled(urls).shuffle(100, seed=n), False),
        (lambda urls, n: labelled(urls, shardshuffle=100, seed=n), False),
        (lambda urls, n: labelled(urls).shuffle(100, rng=random.Random(n)), True),
        (lambda urls, n: labelled(urls).compose(wds.detshuffle(100, seed=10 * n)), True),
        (lambda urls, n: labelled(urls, shardshuffle=100, detshuffle=True, seed=10 * n), True),
        (lambda urls, n: random.seed(n) or labelled(urls, shardshuffle=100), True),
        (deterministic_shards, True),
    ],
)
def test_seeds_are_honoured(urls, build, changes_each_pass):
    def two_passes(seed):
        dataset = build(urls, seed)
        return labels(dataset), labels(dataset)

    first, second = passes = two_passes(1)
    assert passes == two_passes(1)
    assert first != two_passes(2)[0]
    assert (first != second) == changes_each_pass


def test_a_sample_shuffle_mixes_all_samples(urls):
    dataset = labelled(urls).select(bool).shuffle(4)
    assert "a shuffle of all samples" in repr(dataset)
    assert len({label // 32 for label in labels(dataset)[:64]}) > 10


@pytest.mark.parametrize("sizes", [[32] * 6, [48, 16, 32, 16, 16], [64, 32, 21], [112]])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_shards_that_were_written_as_buckets_keep_their_batches(
    tmp_path, monkeypatch, sizes, ranks
):
    shards = numbered_shards(tmp_path, sizes)
    dataset = labelled(shards, shardshuffle=9).batched(16).shuffle(10)
    shares = on_consumers(monkeypatch, ranks, 1 if ranks == 1 else 2, lambda _: list(dataset))
    by_rank = [list(itertools.chain(*own)) for own in shares]
    assert sorted(set(numbers(by_rank))) == list(range(sum(sizes)))
    assert len(set(map(len, by_rank))) == 1
    if sizes[-1] % 16 == 0 or ranks > 1:  # In webdataset too, a short shard shifts later ones.
        assert all(len(set(batch // 16)) == 1 for (batch,) in itertools.chain(*by_rank))


def test_a_stage_of_your_own_gets_whole_shards(tmp_path, monkeypatch):
    def by_shard(samples):
        for _, group in itertools.groupby(samples, lambda sample: sample["__url__"]):
            yield len(list(group))

    dataset = wds.WebDataset(numbered_shards(tmp_path, [7, 3, 5])).compose(by_shard).shuffle(5)
    assert sorted(numbers(on_consumers(monkeypatch, 2, 2, lambda _: list(dataset)))) == [3, 5, 7]


@pytest.mark.parametrize("splitter", [None, lambda shards: shards, wds.split_by_worker])
def test_a_script_may_split_the_samples_itself(urls, monkeypatch, splitter):
    def epoch(rank):
        return labels(
            labelled(urls, nodesplitter=splitter).shuffle(50, seed=0).slice(rank, None, 2)
        )

    assert sorted(numbers(on_ranks(monkeypatch, 2, epoch))) == ALL


@pytest.mark.usefixtures("_forked")
def test_one_shard_is_enough_for_all_ranks_and_workers(tmp_path, monkeypatch):
    dataset = labelled(numbered_shards(tmp_path, [46])).shuffle(10).batched(5)
    loader = wds.WebLoader(dataset, None, num_workers=2)
    by_rank = on_ranks(monkeypatch, 3, lambda _: (len(loader), list(loader)))
    for length, batches in by_rank:
        assert length == 4
        assert sorted(len(labels) for (labels,) in batches) == [1, 5, 5, 5]
    counts = collections.Counter(numbers([batches for _, batches in by_rank]))
    assert (sorted(counts), counts.total()) == (list(range(46)), 48)


def test_every_rank_gets_some_of_each_class_of_a_sorted_shard(tmp_path, monkeypatch):
    dataset = labelled(numbered_shards(tmp_path, [400])).shuffle(10)
    for share in on_ranks(monkeypatch, 4, lambda _: labels(dataset)):
        assert {label // 100 for label in share} == {0, 1, 2, 3}


def test_the_first_sample_of_60000_commands_runs_only_one(urls, tmp_path):
    commands = [f"pipe:echo {n} >> {tmp_path}/log; cat {urls[n % 16]}" for n in range(60_000)]
    next(iter(labelled(commands, resampled=True).shuffle(10, initial=10)))
    assert len((tmp_path / "log").read_text().split()) == 1


def test_remote_shards_of_an_endless_pipeline_are_not_scanned(image_shards):
    with Server(image_shards) as server:
        names = [f"{server.url}/0000.tar?copy={n}" for n in range(60_000)]
        sample = next(iter(wds.WebDataset(names, resampled=True).shuffle(10, initial=10)))
        assert sample["__url__"] in names
        assert len(server.requests) == 1


@pytest.mark.filterwarnings("ignore:3 remote shards have no index")
@pytest.mark.parametrize("kind", ["http", "pipe"])
def test_a_few_remote_shards_give_equal_steps(image_shards, monkeypatch, kind):
    with Server(image_shards) as server:
        folder = server.url if kind == "http" else f"pipe:cat {image_shards}"
        dataset = labelled(folder + "/{0000..0002}.tar").shuffle(10)
        shares = on_ranks(monkeypatch, 2, lambda _: labels(dataset))
    assert list(map(len, shares)) == [23, 23]
    assert sorted(numbers(shares)) == list(range(46))


def test_a_published_index_of_remote_shards_is_used(tmp_path):
    with pyshard.Writer(tmp_path / "source") as writer:
        for n in range(50):
            writer.write(str(n), {"cls": n})
    manifest = pyshard.ShardDataset(tmp_path / "source").write(tmp_path / "out", shard_mb=0.02)
    with Server(tmp_path / "out") as server:
        dataset = labelled(f"{server.url}/{manifest.relative_to(tmp_path / 'out')}").shuffle(5)
        assert "through the index" in repr(dataset)
        assert sorted(labels(dataset)) == list(range(50))


def test_cache_dir_keeps_downloaded_shards(image_shards, tmp_path):
    with Server(image_shards) as server:
        dataset = labelled(f"{server.url}/0001.tar", cache_dir=tmp_path)
        first = labels(dataset)
    assert labels(dataset) == first == list(range(20, 29))


def test_a_dataset_has_a_length_only_on_request(urls):
    dataset = labelled(urls).batched(100)
    assert not hasattr(dataset, "__len__")
    assert len(dataset.with_length()) == len(list(dataset)) == 6
    assert len(pickle.loads(pickle.dumps(dataset))) == 6
    assert len(labelled(urls).with_length(99)) == 99
    assert not hasattr(labelled(urls), "__len__")
    with pytest.raises(TypeError, match=r"select may drop.*with_length\(n\)"):
        labelled(urls).select(bool).with_length()


LOADERS = {
    "batch_size": (lambda ds: wds.WebLoader(ds, batch_size=5), [5, 5, 5, 1]),
    "drop_last": (lambda ds: wds.WebLoader(ds, 5, drop_last=True), [5, 5, 5]),
    "batched": (lambda ds: wds.WebLoader(ds.batched(6, partial=False), None), [6, 6]),
    "again": (
        lambda ds: wds.WebLoader(ds.batched(3), None).unbatched().shuffle(4).batched(7),
        [7, 7, 2],
    ),
    "epoch of the loader": (lambda ds: wds.WebLoader(ds, 4).with_epoch(9), [4] * 9),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_steps_of_a_web_loader(image_shards, monkeypatch, name):
    make, sizes = LOADERS[name]

    def epoch(_):
        loader = pickle.loads(pickle.dumps(make(labelled(image_shards).shuffle(100))))
        batches = [numbers(batch) for batch in loader]
        assert len(loader) == len(sizes)
        assert list(map(len, batches)) == sizes
        return batches

    distinct = len(set(numbers(on_ranks(monkeypatch, 3, epoch))))
    assert distinct >= min(46, 3 * sum(sizes) - 2)  # Two samples are padding.


@pytest.mark.parametrize(
    "stage", [wds.select(bool), wds.map(tuple), wds.map_tuple(int, handler=wds.ignore_and_continue)]
)
def test_a_web_loader_has_no_length_if_a_stage_may_drop_samples(urls, stage):
    loader = wds.WebLoader(labelled(urls).compose(stage), 64)
    with pytest.raises(TypeError, match="may drop or add items"):
        len(loader)
    assert loader
    assert len(list(loader)) == 8


@pytest.mark.usefixtures("_forked")
def test_lightning_runs_every_step_and_validates_every_sample(urls):
    lightning = pytest.importorskip("lightning")
    steps, validated = [], []

    class Model(lightning.LightningModule):
        def training_step(self, batch, _):
            steps.append(batch)

        def validation_step(self, batch, _):
            validated.extend(numbers(batch))

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    training = labelled(urls, resampled=True).shuffle(100).batched(8).with_epoch(10)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, num_sanity_val_steps=0, accelerator="cpu", **quiet).fit(
        Model(),
        DataLoader(training, None, num_workers=4),
        DataLoader(labelled(urls).batched(24), None, num_workers=4),
    )
    assert len(steps) == 40
    assert sorted(validated) == ALL


def test_spawned_workers_know_their_rank(urls, tmp_path):
    script = """
        import sys, torch, torch.distributed as dist
        from pyshard import compat as wds

        def count(**options):
            dataset = wds.WebDataset(sys.argv[1:], **options).to_tuple("cls")
            loader = wds.WebLoader(dataset, 64, num_workers=1, multiprocessing_context="spawn")
            try:
                return sum(len(labels) for (labels,) in loader)
            except ValueError as error:
                return "nodesplitter=wds.split_by_node" in str(error)

        if __name__ == "__main__":
            from torch.testing._internal.distributed.fake_pg import FakeStore
            dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
            print(count(nodesplitter=wds.split_by_node), count())
    """
    assert run_script(script, *urls, cwd=tmp_path).stdout == "256 True\n"


def test_a_key_that_comes_again_in_a_shard_is_another_sample(tmp_path):
    members = [("a.cls", b"1"), ("b.cls", b"2"), ("a.cls", b"3")]
    assert sorted(labels(labelled(write_tar(tmp_path / "0.tar", members)).shuffle(9))) == [1, 2, 3]


@pytest.mark.parametrize("shuffle", [0, 10])
def test_the_handler_decides_about_missing_and_damaged_shards(tmp_path, shuffle):
    good, cut = numbered_shards(tmp_path, [3, 3])
    data = cut.read_bytes()
    cut.write_bytes(data[: data.index(b"000005.cls") + 100])
    for bad, cause, kept in ((tmp_path / "gone.tar", "such file", 3), (cut, "cut short", 5)):
        with pytest.raises(Exception, match=cause):
            list(labelled([good, bad]).shuffle(shuffle))
        errors = []
        dataset = labelled([good, bad], handler=lambda error, to=errors: to.append(error) or True)
        assert sorted(labels(dataset.shuffle(shuffle))) == list(range(kept))
        assert len(errors) == 1
    stopping = labelled([good, tmp_path / "gone.tar", cut], handler=wds.ignore_and_stop)
    assert sorted(labels(stopping.shuffle(shuffle))) == [0, 1, 2]


@pytest.mark.parametrize("shuffle", [0, 10])
def test_empty_shards(tmp_path, shuffle):
    empty = write_tar(tmp_path / "0.tar", {})
    with pytest.raises(ValueError, match="empty_check=False"):
        list(labelled(empty, empty_check=True).shuffle(shuffle))
    assert list(labelled(empty, empty_check=False).shuffle(shuffle).with_epoch(5)) == []


def test_files_can_be_selected_and_renamed(urls):
    options = {"select_files": lambda name: name.endswith("label")}
    options["rename_files"] = lambda name: name.replace(".cls", ".label")
    samples = list(wds.WebDataset(urls, **options).shuffle(10))
    assert sorted(int(sample["label"]) for sample in samples) == ALL
    assert "txt" not in samples[0]


def test_the_length_of_a_loader_runs_no_command(urls, tmp_path):
    commands = [f"pipe:echo x >> {tmp_path}/log; cat {url}" for url in urls[:3]]
    loader = wds.WebLoader(labelled(commands), 8)
    with pytest.raises(TypeError, match=r"with_length\(n\)"):
        len(loader)
    assert len(list(loader)) == 12
    assert len((tmp_path / "log").read_text().split()) == 3


def test_the_length_of_a_loader_calls_no_handler(urls, tmp_path):
    errors = []
    names = [urls[0], tmp_path / "gone.tar"]
    dataset = labelled(names, handler=lambda error: errors.append(error) or True).shuffle(5)
    loader = wds.WebLoader(dataset, None)
    with pytest.raises(TypeError, match="unknown"):
        len(loader)
    assert len(list(loader)) == len(loader.with_length()) == 32
    assert len(errors) == 1


@pytest.mark.usefixtures("_forked")
def test_the_length_under_with_epoch_leaves_out_empty_workers(urls):
    def loader(stage, **options):
        dataset = labelled(urls[0], **options).compose(stage).with_epoch(10)
        return wds.WebLoader(dataset, None, num_workers=2)

    sliced, own = loader(wds.slice(20)), loader(lambda items: items)
    assert len(sliced) == len(list(sliced)) == 10
    with pytest.raises(TypeError, match="unknown"):
        len(own)
    assert len(list(own)) == len(own.with_length()) == 10
    assert len(loader(wds.select(bool), resampled=True)) == 20


def test_with_length_overrides_the_length_of_a_subclass():
    class Sized(wds.DataPipeline):
        def __len__(self):
            return 1

    assert len(Sized([[1, 2]]).with_length(7)) == 7


def test_url_to_name_names_the_downloads(urls, tmp_path):
    commands = [f"pipe:cat {url}" for url in urls[:2]]
    dataset = labelled(commands, cache_dir=tmp_path, url_to_name=lambda url: url[-8:])
    assert labels(dataset) == ALL[:64]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0000.tar", "0001.tar"]
