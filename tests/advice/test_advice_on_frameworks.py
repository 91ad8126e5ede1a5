"""The advice for Lightning, accelerate and Ray Data leads to the right batches."""

import types
import warnings
from pathlib import Path

import pytest
from advising import STRICT, labels, quoted, quoted_options, refused, warned
from torch.utils.data import DataLoader

import pyshard
from pyshard import Image, Json, Loader, ShardDataset
from pyshard import transforms as T
from shards import chw, encode, numbered_shards, picture, write_tar

pytestmark = STRICT
ALL, LABEL = list(range(6)), {"label": "cls"}


@pytest.fixture
def module():
    return pytest.importorskip("pyshard.lightning", exc_type=ImportError).ShardDataModule


@pytest.mark.parametrize(("name", "split"), [("val", (0.5, 0.5)), ("test", (0.5, 0, 0.5))])
def test_the_sets_of_a_data_module(module, name, split):
    def evaluated(data):
        return labels(getattr(data, f"{name}_dataloader")())

    def create(**options):
        return module(shards[:2], LABEL, batch_size=2, **options)

    shards = numbered_shards(Path(), [2, 2, 2])
    own = {f"{name}_shards": shards[2]}
    refused(lambda: getattr(create(), f"{name}_dataset"), f"give {name}_shards=, or a fraction in")
    refused(lambda: create(split=split, **own), "keep one")
    assert (evaluated(create(split=split)), evaluated(create(**own))) == ([2, 3], [4, 5])

    train, other = (ShardDataset(shard, LABEL) for shard in shards[:2])
    alone = module.from_datasets(train, batch_size=2)
    refused(lambda: getattr(alone, f"{name}_dataset"), f"give {name}=")
    assert evaluated(module.from_datasets(train, batch_size=2, **{name: other})) == [2, 3]


def test_several_datasets_for_a_data_module(module, six):
    parts = [six.subset([4, 5]), six.subset([0])]
    refused(lambda: module.from_datasets(six, parts, batch_size=2), "Combine datasets with +")
    data = module.from_datasets(six, parts[0] + parts[1], batch_size=2)
    assert labels(data.val_dataloader()) == [4, 5, 0]


def test_the_image_transform_for_evaluation(module):
    def evaluated(**options):
        data = module(shard, flipped, batch_size=1, val_shards=shard, **options)
        return [batch["image"][0].tolist() for batch in data.val_dataloader()]

    pixels = chw(photo := picture(6, 4))
    shard = write_tar(Path("0.tar"), {f"{n}.png": encode(photo, "PNG") for n in range(20)})
    flipped, crop = {"image": Image(transform=T.RandomHorizontalFlip())}, T.CenterCrop(2)
    refused(evaluated, "Give eval_fields=", "or pass the same fields there")
    refused(lambda: evaluated(eval_transform=crop), "pyshard.Image(transform=...), in eval_fields")
    cropped = evaluated(eval_fields={"image": Image(transform=crop)})
    assert cropped == [pixels[:, 1:3, 2:4].tolist()] * 20
    augmented = set(map(str, evaluated(eval_fields=flipped)))
    assert augmented == {str(pixels.tolist()), str(pixels.flip(2).tolist())}


@pytest.fixture
def accelerate():
    return pytest.importorskip("accelerate")


@pytest.fixture
def prepare(accelerate):
    return pytest.importorskip("pyshard.accelerate").prepare


def test_the_arguments_of_prepare(accelerate, prepare, six):
    accelerator, loader = accelerate.Accelerator(cpu=True), Loader(six, 4)
    names = {"accelerator": accelerator, "prepare": prepare, "dataset": six, "batch_size": 4}
    message = refused(lambda: prepare(loader, accelerator))
    assert labels(quoted(message, "write (.*)", loader=loader, **names)) == ALL
    message = refused(lambda: prepare(accelerator, DataLoader(six)))
    assert labels(prepare(accelerator, quoted(message, r"with (.*?\)),", **names))) == ALL


def test_batches_that_are_split_over_ranks(accelerate, prepare, six):
    config = accelerate.DataLoaderConfiguration(split_batches=True)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)

    def first_step(size):
        loaders = (Loader(six, size, rank=rank, world_size=2) for rank in range(2))
        return [labels([next(iter(prepare(accelerator, loader)))]) for loader in loaders]

    refused(lambda: first_step(3), "make it a multiple of 2")
    assert first_step(4) == [[0, 1], [2, 3]]


def test_skipping_batches(accelerate, prepare, six):
    accelerator = accelerate.Accelerator(cpu=True)
    advice = "the loader's load_state_dict()", "pyshard.accelerate.prepare first"
    refused(lambda: list(accelerator.skip_first_batches(Loader(six, 2), 1)), *advice)
    prepared = prepare(accelerator, Loader(six, 2))
    assert labels(accelerator.skip_first_batches(prepared, 1)) == ALL[2:]
    next(_batches := iter(saved := Loader(six, 2)))
    (resumed := Loader(six, 2)).load_state_dict(saved.state_dict())
    assert labels(resumed) == ALL[2:]


def test_checkpoints_that_do_not_fit_the_loader(accelerate, prepare, six):
    def resumed(checkpoint, dataset, **options):
        accelerator = accelerate.Accelerator(cpu=True)
        loaders.append(prepare(accelerator, Loader(dataset, 2, shuffle=True), **options))
        accelerator.load_state(checkpoint)
        return loaders[-1]

    loaders, accelerator = [], accelerate.Accelerator(cpu=True)
    accelerator.save_state("without")
    next(_batches := iter(prepare(accelerator, Loader(six, 2, shuffle=True))))
    accelerator.save_state("with")
    message = refused(lambda: resumed("with", six.subset(ALL[1:])))
    options = quoted_options(message, r"pass (\S+) to prepare")
    assert sorted(labels(resumed("with", six.subset(ALL[1:]), **options))) == ALL[1:]

    warned(lambda: resumed("without", six), "choose the epoch with set_epoch()")
    plain = Loader(six, 2, shuffle=True)
    for loader in (loaders[-1], plain):
        loader.set_epoch(3)
    assert labels(loaders[-1]) == labels(plain)


def test_data_that_accelerate_would_split_again(accelerate, prepare, six):
    def plain(rank):
        return DataLoader(six, 1, sampler=pyshard.ShardSampler(six, rank=rank, world_size=2))

    twice = accelerate.data_loader.prepare_data_loader(plain(0), num_processes=2, process_index=0)
    refused(lambda: list(twice), "Pass a pyshard.Loader to", "leave this DataLoader out")
    assert sorted(labels(plain(0)) + labels(plain(1))) == ALL
    accelerator = accelerate.Accelerator(cpu=True)
    loaders = (prepare(accelerator, Loader(six, 1, rank=rank, world_size=2)) for rank in range(2))
    assert sorted(label for loader in loaders for label in labels(loader)) == ALL


@pytest.fixture
def read_shards(monkeypatch):
    """Return `read_shards` with Ray's cluster replaced, so that the tasks run in this process."""
    ray, module = pytest.importorskip("ray"), pytest.importorskip("pyshard.ray")

    def read_datasource(source, override_num_blocks):
        tasks = source.get_read_tasks(override_num_blocks)
        return [row for task in tasks for block in task.read_fn() for row in block.to_pylist()]

    context = types.SimpleNamespace(get_assigned_resources=dict, get_node_id=str)
    monkeypatch.setattr(ray, "init", lambda: pytest.fail("Ray must not be started"))
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "cluster_resources", dict)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(ray.data, "read_datasource", read_datasource)
    return module.read_shards


def test_what_read_shards_takes(read_shards):
    (shard,) = numbered_shards(Path(), [2], image_size=(6, 4))
    message = refused(lambda: read_shards(shard), "join several with +")
    dataset = quoted(message, r"as in (.*\))", shards=shard)
    assert [row.keys() for row in read_shards(dataset + dataset)] == [{"image"}] * 4

    message = refused(lambda: read_shards(dataset.with_fields(("cls",))), "its fields as a dict")
    named = dataset.with_fields(quoted(message, r"such as (\{.*\})"))
    assert [row["label"] for row in read_shards(named)] == [0, 1]


def test_samples_that_read_shards_should_leave_out(read_shards, dataset_of):
    def odd(sample):
        return sample["label"] % 2

    members = {"0.cls": "0", "1.cls": "1"}
    skipping = dataset_of(members, LABEL, transform=lambda s: s if odd(s) else None)
    refused(lambda: read_shards(skipping), "use dataset.filter()")
    assert read_shards(dataset_of(members, LABEL).filter(odd, LABEL)) == [{"label": 1}]

    members["0.cls"] = "bad"
    dataset = dataset_of(members, LABEL)
    refused(lambda: read_shards(dataset, on_error="replace"), "on_error to the ShardDataset")
    assert read_shards(dataset_of(members, LABEL, on_error="replace")) == [{"label": 1}]


def test_large_integers_beside_none_in_ray(read_shards, dataset_of):
    def rows(**options):
        members = {"0.json": f'{{"id": {2**60 + 1}}}', "1.json": "{}"}
        return read_shards(dataset_of(members, {"id": Json(path="id", **options)}))

    options = quoted_options(refused(lambda: rows(default=None)), r"such as (default=-?\d+)")
    assert rows(**options) == [{"id": 2**60 + 1}, {"id": -1}]


@pytest.mark.usefixtures("_forked")
def test_the_state_of_one_dataloader_worker(six):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")

    def create(batch_size=2, state=None):
        dataset = pyshard.IterableShardDataset(six, batch_size, shuffle=True)
        loader = stateful.StatefulDataLoader(dataset, batch_size, num_workers=1, timeout=60)
        loader.load_state_dict(state or {})
        return loader

    next(batches := iter(saved := create()))
    state, rest = saved.state_dict(), labels(batches)
    own = state["_snapshot"]["_worker_snapshots"]["worker_0"]["dataset_state"]
    refused(lambda: create().dataset.load_state_dict(own), "the whole loader's state through")
    # A StatefulDataLoader whose worker fails takes 5 s to stop, so a plain one supplies the worker.
    other = create(3).dataset
    in_worker = DataLoader(
        [0],
        num_workers=1,
        timeout=60,
        collate_fn=lambda _: refused(lambda: other.load_state_dict(own)),
    )
    (message,) = in_worker
    assert "saved with, 2. Keep that size, or use pyshard.Loader" in message
    assert labels(create(2, state)) == rest

    warnings.filterwarnings("ignore", "the global batch size changes from 2 to 3")
    next(batches := iter(saved := Loader(six, 2, shuffle=True)))
    (resumed := Loader(six, 3, shuffle=True)).load_state_dict(saved.state_dict())
    assert labels(resumed) == labels(batches) == rest
