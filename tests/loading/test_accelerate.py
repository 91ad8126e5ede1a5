"""pyshard.accelerate in one process, which plays each rank in turn."""

import itertools
import pickle
from types import SimpleNamespace

import pytest
import torch

import pyshard
from ordering import epochs, flat, labels, numbered, take
from pyshard import Blocks, Loader
from shards import same

accelerate = pytest.importorskip("accelerate")
prepare = pytest.importorskip("pyshard.accelerate").prepare


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(cpu=True)


@pytest.fixture
def dataset(tmp_path):
    fields = {"label": "cls", "valid": pyshard.Valid(), "seed": pyshard.Seed()}
    return numbered(tmp_path, [14, 5], fields)


def joined_steps(accelerator, data, size, ranks, state=None, **order):
    """For each step: all ranks' labels and seeds, but for the padding."""
    by_rank = []
    for rank in range(ranks):
        loader = Loader(data, size, rank=rank, world_size=ranks, **order)
        if accelerator:
            loader = prepare(accelerator, loader)
        if state:
            loader.load_state_dict(state)
        indices, report = list(loader.sampler), accelerate.state.GradientState()
        by_rank.append([(b, report.end_of_dataloader and report.remainder) for b in loader])
        assert len(by_rank[-1]) == len(loader) or state
        assert sum(len(batch["label"]) for batch, _ in by_rank[-1]) == len(
            flat(indices) if indices and isinstance(indices[0], list) else indices
        )
    steps = []
    for parts in zip(*by_rank, strict=True):
        ((remainder, _),) = {(cut, len(batch["label"])) for batch, cut in parts}
        rows = flat(zip(*(list(map(int, v)) for v in b.values()), strict=True) for b, _ in parts)
        real = [(label, seed) for label, valid, seed in rows if valid]
        if accelerator and (remainder or not hasattr(data, "counts")):
            assert [valid for _, valid, _ in rows[: remainder or None]] == [1] * len(real)
        steps.append(real)
    return steps


@pytest.mark.filterwarnings("ignore:the epoch is empty", "ignore:with drop_last=True")
@pytest.mark.parametrize(
    ("kind", "order"),
    [
        *itertools.product(["plain", "mix", "buckets"], [{}, {"shuffle": True}]),
        ("plain", {"shuffle": Blocks(run=2, window=2)}),
        ("mix", {"shuffle": Blocks(run=2, window=2), "samples_per_epoch": 23}),
        ("plain", {"drop_last": True}),
        ("plain", {"samples_per_epoch": 2}),
        ("buckets", {"drop_last": True}),
        ("weighted", {"shuffle": True, "repeats": 3}),
    ],
    ids=str,
)
def test_a_step_holds_the_same_samples_and_draws_with_padding_last(
    accelerator, dataset, kind, order
):
    data = {
        "plain": dataset,
        "mix": pyshard.mix([dataset.subset(range(15)), dataset.subset(range(15, 19))], [1, 1]),
        "buckets": pyshard.buckets(dataset, [n % 3 for n in range(19)]),
        "weighted": pyshard.weighted(dataset, range(19)),
    }[kind]
    for ranks, size in [(1, 4), (2, 3), (3, 2), (4, 4), (5, 8)]:
        steps = joined_steps(accelerator, data, size, ranks, **order)
        bare = joined_steps(None, data, size, ranks, **order)
        assert list(map(sorted, steps)) == list(map(sorted, bare))
        if (kind, order) == ("plain", {}):
            assert [label for label, _ in flat(steps)] == list(range(19))


@pytest.mark.filterwarnings("ignore:the global batch size changes")
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_bare_loaders_state_goes_on_at_any_place(accelerator, dataset, shuffle):
    bare = Loader(dataset, 5, shuffle=shuffle)
    first = next(iter(bare))["label"].tolist()
    rest = flat(joined_steps(accelerator, dataset, 2, 3, bare.state_dict(), shuffle=shuffle))
    assert sorted(first + [label for label, _ in rest]) == list(range(19))


def test_an_evaluation_inside_a_pass_gives_the_pass_back(dataset):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    train, val = (prepare(accelerator, Loader(dataset, size)) for size in (4, 19))
    synced = []
    for step, _ in enumerate(train):
        assert next(iter(val)) if step % 2 else list(val)
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert synced == [False, False, True, False, True]
    assert not accelerator.gradient_state.in_dataloader


@pytest.mark.parametrize("loaded", [None, 2, 4])
@pytest.mark.parametrize("skipped", [0, 2, 5])
def test_skip_first_batches_reads_none_of_them_and_none_twice(
    accelerator, dataset, skipped, loaded
):
    def loader(collate_fn=None):
        made = prepare(accelerator, Loader(dataset, 4, shuffle=True, collate_fn=collate_fn))
        list(made)
        return made

    whole, made = loader(), []
    resumed = loader(lambda samples: made.append(None) or pyshard.collate(samples))
    made.clear()
    epoch = take(batches := iter(whole), loaded or 0)
    if loaded:
        resumed.load_state_dict(whole.state_dict())
    epoch += batches
    generator = torch.get_rng_state()
    rest = [
        (batch, accelerator.gradient_state.end_of_dataloader)
        for batch in accelerator.skip_first_batches(resumed, skipped)
    ]
    start = loaded or skipped
    assert same([batch for batch, _ in rest], epoch[start:])
    assert [is_end for _, is_end in rest] == ([False] * 4 + [True])[start:]
    assert len(made) == 5 - start
    assert torch.equal(generator, torch.get_rng_state())
    assert same(list(resumed), list(whole))


def test_a_look_after_skipping_changes_no_later_pass(accelerator, dataset):
    loader = prepare(accelerator, Loader(dataset, 4))
    for skipped in (3, 1, 0):
        first = next(iter(accelerator.skip_first_batches(loader, skipped)))
        assert first["label"][0] == 4 * skipped


def test_skipping_in_a_bare_loader_names_the_way(accelerator, dataset):
    with pytest.raises(TypeError, match=r"pyshard\.accelerate\.prepare"):
        list(accelerator.skip_first_batches(Loader(dataset, 4), 1))


def test_each_state_finds_its_loader_whenever_that_is_prepared(accelerator, dataset, tmp_path):
    train, val = (prepare(accelerator, Loader(dataset, 4, shuffle=s)) for s in (True, False))
    take(batches := iter(train), 2)
    next(iter(val))  # Broken off.
    accelerator.save_state(tmp_path / "saved")

    later = accelerate.Accelerator(cpu=True)
    val = prepare(later, Loader(dataset, 4))
    later.load_state(tmp_path / "saved")
    assert flat(labels(val)) == list(range(19))
    len(prepare(later, Loader(dataset, 4, shuffle=True)))  # To size a scheduler.
    assert labels(prepare(later, Loader(dataset, 4, shuffle=True))) == labels(batches)
    assert len(list(prepare(later, Loader(dataset, 4, shuffle=True)))) == 5


def test_an_unshuffled_loop_that_is_under_way_resumes(accelerator, dataset, tmp_path):
    loader = prepare(accelerator, Loader(dataset, 4))
    take(batches := iter(loader), 2)
    accelerator.save_state(tmp_path / "saved")
    rest = labels(batches)
    accelerator.load_state(tmp_path / "saved")
    assert labels(loader) == rest

    later = accelerate.Accelerator(cpu=True)
    prepare(later, Loader(dataset.subset([0]), 4))
    later.load_state(tmp_path / "saved")
    with pytest.raises(ValueError, match="from another dataset"):
        prepare(later, Loader(dataset.subset(range(9)), 4))


def test_a_checkpoint_without_any_state_loads_with_a_warning(accelerator, dataset, tmp_path):
    accelerator.save_state(tmp_path)
    loader = prepare(accelerator, Loader(dataset, 4, shuffle=True))
    with pytest.warns(UserWarning, match="holds no position"):
        accelerator.load_state(tmp_path)
    assert len(list(loader)) == 5


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_state_that_does_not_fit_raises_unless_the_loader_may_restart(
    accelerator, dataset, tmp_path
):
    def resumed(data, shuffle=True, **options):
        later = accelerate.Accelerator(cpu=True)
        loader = prepare(later, Loader(data, 4, shuffle=shuffle), **options)
        later.load_state(tmp_path / "saved")
        prepare(later, Loader(dataset.subset([0, 1]), 4, shuffle=True))
        return len(list(loader))

    take(saved := prepare(accelerator, Loader(dataset, 4, shuffle=True)), 2)
    accelerator.save_state(tmp_path / "saved")
    assert saved.state_dict()["position"] == 8
    new_data = dataset.subset(range(16))
    with pytest.raises(ValueError, match=r'from another dataset.*on_mismatch="restart"'):
        resumed(new_data)
    assert [resumed(data, on_mismatch="restart") for data in (new_data, dataset)] == [4, 3]
    with pytest.raises(ValueError, match="saved with shuffle=True, not False"):
        resumed(dataset, shuffle=False)


def test_a_new_loader_does_not_refuse_the_state_of_another(accelerator, dataset, tmp_path):
    take(saved := prepare(accelerator, Loader(dataset, 4, shuffle=True)), 2)
    accelerator.save_state(tmp_path / "saved")
    later = accelerate.Accelerator(cpu=True)
    new, old = (prepare(later, Loader(dataset, 4, shuffle=True, seed=seed)) for seed in (1, 0))
    with pytest.warns(UserWarning, match="holds no position"):
        later.load_state(tmp_path / "saved")
    assert (old.state_dict(), new.state_dict()["position"]) == (saved.state_dict(), 0)


def test_one_set_epoch_is_followed_by_the_next_epochs(accelerator, dataset):
    loader = prepare(accelerator, Loader(dataset, 4, shuffle=True))
    loader.set_epoch(3)
    assert [labels(loader) for _ in range(2)] == list(map(labels, epochs(dataset, 4, 5)[3:]))


@pytest.mark.parametrize("dispatches", [False, True])
def test_a_second_split_of_an_iterable_dataset_raises(accelerator, dataset, dispatches):
    samples = pyshard.IterableShardDataset(dataset, 4, rank=0, world_size=2)
    loader = accelerate.data_loader.prepare_data_loader(
        torch.utils.data.DataLoader(samples, 4),
        num_processes=2,
        process_index=0,
        put_on_device=dispatches,
        dispatch_batches=dispatches,
    )
    with pytest.raises(ValueError, match="a second time, so only 1/2"):
        next(iter(loader))


def test_a_prepared_data_loader_that_is_not_split_is_accepted(accelerator, dataset):
    sampler = pyshard.ShardSampler(dataset, rank=0, world_size=2)
    plain = torch.utils.data.DataLoader(dataset, 4, sampler=sampler)
    loader = accelerate.data_loader.prepare_data_loader(plain, num_processes=1, process_index=0)
    assert len(flat(labels(loader))) == 10


def test_the_accelerator_gives_device_and_ranks(accelerator, dataset, monkeypatch):
    class Mesh(dict):
        mesh_dim_names = "dp_shard", "cp", "tp"

    mesh = Mesh({name: SimpleNamespace(size=lambda: 2) for name in Mesh.mesh_dim_names})
    facts = {"process_index": 5, "num_processes": 8, "device": torch.device("meta")}
    for name, value in {**facts, "torch_device_mesh": mesh, "split_batches": True}.items():
        monkeypatch.setattr(type(accelerator), name, value, raising=False)
    loader = prepare(accelerator, prepare(accelerator, Loader(dataset, 6)))
    assert (loader.sampler.rank, loader.batch_size, loader.total_batch_size) == (1, 3, 6)
    assert next(iter(loader))["label"].is_meta
    own = prepare(accelerator, Loader(dataset, 6, rank=0, world_size=1, device="cpu"))
    assert flat(labels(pickle.loads(pickle.dumps(own)))) == list(range(19))
    with pytest.raises(ValueError, match="make it a multiple of 2"):
        prepare(accelerator, Loader(dataset, 5))


def test_other_arguments_are_refused(accelerator, dataset):
    with pytest.raises(TypeError, match=r"write prepare\(accelerator, loader\)"):
        prepare(Loader(dataset, 4), accelerator)
    with pytest.raises(TypeError, match=r"takes a pyshard\.Loader, not a DataLoader"):
        prepare(accelerator, torch.utils.data.DataLoader(dataset))


def test_a_pass_is_reported_as_ended_once(accelerator, dataset, monkeypatch):
    """In accelerate 1.0, a second time raises."""
    state, removed = type(accelerator.gradient_state), []
    remove = state._remove_dataloader
    monkeypatch.setattr(state, "_remove_dataloader", lambda *a: removed.append(remove(*a)))
    list(prepare(accelerator, Loader(dataset, 6)))
    assert len(removed) == 1


def test_skip_first_batches_on_xla(accelerator, dataset, monkeypatch):
    loader, module = prepare(accelerator, Loader(dataset, 4)), accelerate.data_loader
    on_xla = SimpleNamespace(distributed_type=accelerate.DistributedType.XLA)
    monkeypatch.setattr(module, "PartialState", lambda: on_xla)
    monkeypatch.setattr(module, "MpDeviceLoaderWrapper", lambda inner, _: inner, raising=False)
    assert labels(accelerate.skip_first_batches(loader, 3)) == labels(Loader(dataset, 4))[3:]


@pytest.mark.parametrize(("given", "expected"), [("auto", 4), (7, 7)])
def test_deepspeed_gets_the_batch_size(accelerator, dataset, monkeypatch, given, expected):
    config = {"train_micro_batch_size_per_gpu": given}
    plugin = SimpleNamespace(deepspeed_config=config, is_auto=lambda name: config[name] == "auto")
    monkeypatch.setattr(type(accelerator.state), "deepspeed_plugin", plugin)
    prepare(accelerator, Loader(dataset, 4))
    assert config == {"train_micro_batch_size_per_gpu": expected}
