"""ShardDataModule and the standard DataLoader under Lightning's Trainer, on one rank."""

import json
import pickle

import pytest
import torch
from lightning_parts import progress_bar, recorder, trainer

import pyshard
import seams
from engine.fake_cuda import FakeCuda
from ordering import LABELS, epochs, flat, labels, make, numbered, take
from pyshard import transforms as T
from shards import numbered_shards, same

ShardDataModule = pytest.importorskip("pyshard.lightning", exc_type=ImportError).ShardDataModule

pytestmark = pytest.mark.filterwarnings(
    "ignore:You defined a `validation_step`",
    "ignore:.*does not have many workers",
    "ignore:Checkpoint directory",
    "ignore:Be aware that when using `ckpt_path`",
    "ignore:.*LeafSpec",
)


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip(request.param)


@pytest.fixture
def shards(tmp_path):
    return numbered_shards(tmp_path, [9, 4, 6, 5, 3])


def checkpoints(package, folder, data, **when):
    """Train for two epochs, and keep every checkpoint."""
    model = recorder(package)
    saving = package.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
    trainer(package, saving, max_epochs=2).fit(model, data)
    return model


@pytest.mark.parametrize("source", ["split", "counts file", "separate sets"])
def test_fit_validate_test_and_predict(package, tmp_path, shards, source):
    counts = tmp_path / "counts.json"
    counts.write_text(json.dumps(pyshard.ShardDataset(shards).shard_counts()))
    options = {
        "split": {"shards": shards, "split": (0.6, 0.2, 0.2)},
        "counts file": {"shards": counts, "split": (0.6, 0.2, 0.2)},
        "separate sets": {"shards": shards[:3], "val_shards": shards[3], "test_shards": shards[4]},
    }[source]
    data = ShardDataModule(fields=LABELS, batch_size=4, eval_batch_size=2, seed=3, **options)
    model, bar = recorder(package), progress_bar(package)
    run = trainer(package, bar, max_epochs=2, num_sanity_val_steps=2)
    run.fit(model, data)
    run.validate(model, data)
    run.test(model, data)

    expected = epochs(pyshard.ShardDataset(shards[:3], LABELS), 4, 2, seed=3)
    assert same(model.seen["train"], flat(expected))
    assert bar.shown == [[5, 5], [5, 5]]
    assert labels(model.seen["val"]) == [[19, 20], [21, 22]] + [[19, 20], [21, 22], [23]] * 3
    assert labels(model.seen["test"]) == labels(run.predict(model, data)) == [[24, 25], [26]]


def test_training_needs_no_other_set(package, shards):
    data, model = ShardDataModule(shards, LABELS, batch_size=27), recorder(package)
    run = trainer(package, max_epochs=1)
    run.fit(model, data)
    assert list(model.seen) == ["train"]
    assert labels(run.predict(model, data)) == [list(range(27))]
    with pytest.raises(ValueError, match="there is no test set; give test_shards="):
        run.test(model, data)


@pytest.mark.parametrize(
    "hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
)
@pytest.mark.filterwarnings("ignore:You have overridden")
def test_the_models_own_batch_hooks_still_run(package, shards, hook):
    model = recorder(package)
    setattr(type(model), hook, lambda self, batch, *_: {"label": batch["label"][:1]})
    data = ShardDataModule(shards, LABELS, batch_size=9, shuffle=False)
    trainer(package, max_epochs=1).fit(model, data)
    assert labels(model.seen["train"]) == [[0], [9], [18]]


@pytest.mark.parametrize(
    ("when", "steps"), [({"every_n_train_steps": 1}, range(1, 6)), ({}, [3])], ids=["step", "epoch"]
)
def test_ckpt_path_resumes_from_every_step(package, tmp_path, image_shards, when, steps):
    def data():
        fields = {"image": pyshard.Image(transform=[T.RandomResizedCrop(8)]), "label": "cls"}
        options = {"eval_fields": LABELS, "split": (0.7, 0.3), "batch_size": 10}
        return ShardDataModule(image_shards, fields, **options)

    whole = checkpoints(package, tmp_path, data(), **when)
    assert len(whole.seen["train"]) == 6
    for step in steps:
        model, run = recorder(package), trainer(package, max_epochs=2)
        run.fit(model, data(), ckpt_path=tmp_path / f"step={step}.ckpt")
        assert same(model.seen["train"], whole.seen["train"][step:]), step
        assert (run.global_step, model.weight) == (6, whole.weight)


@pytest.mark.parametrize("package", ["lightning.pytorch"], indirect=True)
def test_a_checkpoint_brings_its_blocks(package, tmp_path, shards):
    def data(**blocks):
        shuffle = pyshard.Blocks(window=2, **blocks)
        return ShardDataModule(shards, LABELS, batch_size=9, shuffle=shuffle)

    saved = data(run=3, lanes=2)
    whole, model = checkpoints(package, tmp_path, saved, every_n_train_steps=2), recorder(package)
    expected = epochs(saved.train_dataset, 9, 2, shuffle=pyshard.Blocks(run=3, window=2, lanes=2))
    assert same(whole.seen["train"], flat(expected))
    trainer(package, max_epochs=2).fit(model, data(), ckpt_path=tmp_path / "step=2.ckpt")
    assert same(model.seen["train"], whole.seen["train"][2:])


def test_the_global_batch_may_change_only_between_epochs(package, tmp_path, shards):
    def data(batch_size):
        return ShardDataModule(shards, LABELS, batch_size=batch_size, drop_last=True)

    checkpoints(package, tmp_path / "steps", data(8), every_n_train_steps=1)
    for path in (tmp_path / "steps/step=2.ckpt", tmp_path / "steps/step=3.ckpt"):
        with pytest.raises(ValueError, match="global batch size changes from 8 to 2"):
            trainer(package, max_epochs=2).fit(recorder(package), data(2), ckpt_path=path)
    checkpoints(package, tmp_path, data(8))
    for size in (2, 12):
        model = recorder(package)
        trainer(package, max_epochs=2).fit(model, data(size), ckpt_path=tmp_path / "step=3.ckpt")
        assert same(model.seen["train"], epochs(data(2).train_dataset, size, 2, drop_last=True)[1])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Your `IterableDataset`")
@pytest.mark.parametrize("package", ["lightning.pytorch"], indirect=True)
@pytest.mark.parametrize(
    ("way", "drop_last"), [("iterable", True), ("iterable", False), ("sampler", False)]
)
def test_a_standard_dataloader_is_validated_every_epoch(package, tmp_path, way, drop_last):
    dataset, model = numbered(tmp_path, [46]), recorder(package)
    loader, _ = make(way, dataset, 8, workers=3, drop_last=drop_last)
    trainer(package, max_epochs=2).fit(model, loader, pyshard.Loader(dataset, 46))
    assert same(model.seen["train"], flat(epochs(dataset, 8, 2, drop_last=drop_last)))
    assert len(model.seen["val"]) == 2


def test_training_options_leave_evaluation_whole_and_in_order(shards):
    options = {"drop_last": True, "samples_per_epoch": 9, "num_workers": 1, "collate_fn": len}
    data = ShardDataModule(shards, LABELS, batch_size=4, split=(0.6, 0.4), **options)
    data = pickle.loads(pickle.dumps(data))
    assert list(data.train_dataloader()) == [4, 4]
    assert list(data.val_dataloader()) == list(data.predict_dataloader()) == [4, 4]
    assert list(data.val_dataloader().sampler) == list(range(8))


def test_evaluation_has_a_transform_and_a_collate_fn_of_its_own(shards):
    def sets(**options):
        given = {"batch_size": 32, "shuffle": False, "collate_fn": sum, **options}
        split = {"val_shards": shards[4], "transform": len}
        val = pyshard.ShardDataset(shards[4], LABELS, transform=len)
        modules = [
            ShardDataModule(shards[4], LABELS, **split, **given),
            ShardDataModule.from_datasets(val, val, **given),
            ShardDataModule.from_datasets(val, pyshard.buckets(val, [0] * 3), **given),
        ]
        assert {next(iter(data.train_dataloader())) for data in modules} == {6}
        first, *others = (list(data.val_dataloader()) for data in modules)
        assert all(same(first, other) for other in others)
        return first

    assert sets() == [6]
    assert sets(eval_collate_fn=list) == [[2, 2, 2]]
    assert sets(eval_transform=lambda sample: sample["label"]) == [24 + 25 + 26]
    assert labels(sets(eval_transform=None, eval_collate_fn=None)) == [[24, 25, 26]]


def test_from_datasets_needs_only_a_training_set(package, shards):
    weighted = pyshard.weighted(pyshard.ShardDataset(shards, LABELS), range(27))
    data, model = ShardDataModule.from_datasets(weighted, batch_size=9), recorder(package)
    run = trainer(package, max_epochs=2)
    run.fit(model, data)
    assert list(model.seen) == ["train"]
    assert same(model.seen["train"], flat(epochs(weighted, 9, 2)))
    with pytest.raises(ValueError, match=r"there is no test set; give test=$"):
        run.test(model, data)
    with pytest.raises(TypeError, match="from_datasets"):
        ShardDataModule.from_datasets("shards", batch_size=9)


def test_a_run_that_estimates_its_steps_resumes(package, tmp_path, shards):
    def estimating():
        model = recorder(package)
        configure = model.configure_optimizers
        model.configure_optimizers = lambda: (
            model.trainer.estimated_stepping_batches and configure()
        )
        model.on_train_start = lambda: next(iter(model.trainer.datamodule.train_dataloader()))
        return model

    def data():
        return ShardDataModule(shards, LABELS, batch_size=9, test_shards=shards)

    saving = package.callbacks.ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1
    )
    trainer(package, saving, max_epochs=2).fit(model := estimating(), data())
    whole = model.seen["train"]
    for step in (1, 3, 5):
        path = tmp_path / f"step={step}.ckpt"
        trainer(package, max_epochs=2).fit(model := estimating(), data(), ckpt_path=path)
        assert same(model.seen["train"], whole[step:])

    model, tested = estimating(), data()
    trainer(package).test(model, tested, ckpt_path=tmp_path / "step=1.ckpt")
    trainer(package, max_epochs=2).fit(model, tested)
    assert same(model.seen["train"], whole)


@pytest.mark.parametrize("estimates", [False, True])
def test_a_plain_loader_resumes_although_the_model_peeks_at_it(package, tmp_path, estimates):
    dataset = numbered(tmp_path, [40])

    def fit(*callbacks, batch_size=8, **resume):
        model, loader = recorder(package), pyshard.Loader(dataset, batch_size, shuffle=True)
        configure = model.configure_optimizers
        if estimates:
            model.configure_optimizers = lambda: (
                model.trainer.estimated_stepping_batches and configure()
            )
        model.on_train_batch_start = lambda *_: take(loader, 1).clear()
        trainer(package, *callbacks, max_epochs=2).fit(model, loader, **resume)
        return model.seen["train"]

    options = {"save_top_k": -1, "every_n_train_steps": 1}
    whole = fit(package.callbacks.ModelCheckpoint(tmp_path, "{step}", **options))
    assert same(whole, flat(epochs(dataset, 8, 2)))
    for step in (1, 3, 5, 7):
        assert same(fit(ckpt_path=tmp_path / f"step={step}.ckpt"), whole[step:]), step
    with pytest.raises(ValueError, match="global batch size changes from 8 to 4"):
        fit(batch_size=4, ckpt_path=tmp_path / "step=3.ckpt")


@pytest.mark.parametrize("way", ["mix", "loader"])
def test_overfit_batches_gives_the_same_batches_again(package, shards, way):
    dataset, model = pyshard.ShardDataset(shards, LABELS), recorder(package)
    given = pyshard.Loader(dataset, 4), pyshard.Loader(dataset, 4)
    if way == "mix":
        mixed = pyshard.mix(dataset.split([0.8, 0.2]), [1, 1])
        given = (ShardDataModule.from_datasets(mixed, dataset, batch_size=4),)
    trainer(package, max_epochs=3, overfit_batches=2).fit(model, *given)
    seen = labels(model.seen["train"])
    assert seen == seen[:2] * 3
    assert labels(model.seen["val"]) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 3


@pytest.mark.parametrize("package", ["lightning.pytorch"], indirect=True)
@pytest.mark.parametrize("every", [1, None], ids=["step", "epoch"])
@pytest.mark.since("lightning", "2.6")
def test_overfitting_resumes(package, tmp_path, shards, every):
    def fit(*callbacks, **resume):
        run, model = (
            trainer(package, *callbacks, max_epochs=3, overfit_batches=3),
            recorder(package),
        )
        run.fit(model, ShardDataModule(shards, LABELS, batch_size=4), **resume)
        return labels(model.seen["train"])

    options = {"save_top_k": -1, "every_n_train_steps": every}
    whole = fit(package.callbacks.ModelCheckpoint(tmp_path, "{step}", **options))
    for step in (2, 3, 5) if every else (3,):
        assert fit(ckpt_path=tmp_path / f"step={step}.ckpt") == whole[step:]


def test_the_deepspeed_strategy_finds_the_batch_size(package, shards):
    found, model = [], recorder(package)
    ask = package.strategies.DeepSpeedStrategy._auto_select_batch_size
    model.on_fit_start = lambda: found.append(ask(model.trainer.strategy))
    data = ShardDataModule(shards, LABELS, batch_size=9)
    for given in (data, pyshard.Loader(data.train_dataset, 14)):
        trainer(package, max_epochs=1).fit(model, given)
    assert found == [9, 14]


def test_a_grown_shard_moves_nothing_between_the_sets(tmp_path):
    def shard_names(sizes):
        paths = numbered_shards(tmp_path, sizes)
        data = ShardDataModule(paths, LABELS, batch_size=1, split=(0.5, 0.5))
        return [path.name for path in paths if data.val_dataset.shard_counts()[str(path)]]

    assert shard_names([2, 2, 2, 2]) == shard_names([50, 2, 2, 2]) == ["0002.tar", "0003.tar"]


def test_random_images_in_evaluation_must_be_asked_for(image_shards):
    fields = {"image": pyshard.Image(transform=[T.RandomResizedCrop(8)])}
    data = ShardDataModule(image_shards, fields, batch_size=4, split=(0.7, 0.3))
    with pytest.raises(ValueError, match="Give eval_fields="):
        data.val_dataloader()
    data = ShardDataModule(image_shards, fields, eval_fields=fields, batch_size=4, split=(0.7, 0.3))
    assert next(iter(data.val_dataloader()))["image"].shape == (4, 3, 8, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": (0.5, 0.4)}, "must add up to 1"),
        ({"split": (1.0,)}, "split must be like"),
        ({"split": (0.5, 0.5), "val_shards": "val.tar"}, "both give a val set"),
        ({"eval_batch_size": 0}, "eval_batch_size must be at least 1"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        ShardDataModule("train.tar", LABELS, batch_size=4, **options)


@pytest.mark.parametrize("hook", [None, "on_before_batch_transfer", "transfer_batch_to_device"])
@pytest.mark.parametrize("owner", ["model", "data"])
def test_batches_go_to_the_trainers_gpu_unless_a_hook_expects_them(
    package, shards, monkeypatch, hook, owner
):
    parts = {"model": recorder(package), "data": ShardDataModule(shards, LABELS, batch_size=4)}
    if hook:
        setattr(parts[owner], hook, lambda batch, *_: batch)
    parts["data"].trainer = run = trainer(package)
    run.strategy.connect(parts["model"])
    monkeypatch.setattr(type(run.strategy), "root_device", torch.device("cuda:2"))
    FakeCuda(monkeypatch)
    batch = next(iter(parts["data"].train_dataloader()))
    seams.copy_stream.cache_clear()
    assert batch["label"].device == torch.device("cpu" if hook else "cuda:2")


@pytest.mark.parametrize("package", ["lightning.pytorch"], indirect=True)
@pytest.mark.parametrize("estimates", [False, True])
def test_a_checkpoint_of_other_shards_needs_on_mismatch(package, tmp_path, shards, estimates):
    def fit(data, step):
        model = recorder(package)
        configure = model.configure_optimizers
        if estimates:
            model.configure_optimizers = lambda: (
                model.trainer.estimated_stepping_batches and configure()
            )
        trainer(package, max_epochs=2).fit(model, data, ckpt_path=tmp_path / f"step={step}.ckpt")
        return model.seen["train"]

    def data(shards, **options):
        return ShardDataModule(shards, LABELS, batch_size=6, **options)

    whole = checkpoints(package, tmp_path, data(shards[:2]), every_n_train_steps=1).seen["train"]
    with pytest.raises(
        ValueError, match=r'another dataset.*on_mismatch="restart".*ShardDataModule'
    ):
        fit(data(shards), 2)
    new = data(shards, on_mismatch="restart")
    first, second = epochs(new.train_dataset, 6, 2)
    seen = fit(new, 2)
    counted = 2 * len(first) - len(seen)  # Lightning 2.2 counts one of the two steps too few.
    assert counted in (1, 2)
    assert same(seen, first[:-counted] + second)
    assert same(fit(data(shards[:2], on_mismatch="restart"), 2), whole[2:])
