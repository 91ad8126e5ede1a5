"""The advice about views, mixes, packs, loaders and resuming leads to the right samples."""

import functools
import warnings

import numpy as np
import pytest
import torch
from advising import STRICT, epoch, labels, quoted, quoted_options, refused, warned
from torch.utils.data import DataLoader

import pyshard
from pyshard import Json, Loader, buckets, mix, packed, weighted

pytestmark = STRICT
ALL = list(range(6))


def samples(dataset):
    return [sample["label"] for sample in dataset]


def packs(batches):
    return sorted(sorted(samples(pack)) for batch in batches for pack in batch)


def test_subset_of_something_that_is_no_list(six):
    assert samples(six.subset(quoted(refused(lambda: six.subset("4")), r"write (\[.*?\])"))) == [4]
    message = refused(lambda: six.subset(2))
    assert samples(quoted(message, "write (.*)", subset=six.subset, n=2)) == [0, 1]
    flags = {"1": True, "2": False, "5": True}
    message = refused(lambda: six.subset(flags))
    assert samples(six.subset(quoted(message, r"pass (\[.*\])", flags=flags))) == [1, 5]
    assert samples(six.subset(quoted(message, r"pass (list.*)", flags=flags))) == [1, 2, 5]


def test_subset_of_a_table_with_nulls(six):
    pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    for create in (pd.DataFrame, pa.table):
        table = create({"key": ["3", None, "1"]})
        message = refused(functools.partial(six.subset, table), "Pass one column")
        column = quoted(message, "such as (.*)", table=table)
        message = refused(functools.partial(six.subset, column), "Remove them first")
        keys = quoted(message.replace("with ", "column."), r"(column\..*)", column=column)
        assert samples(six.subset(keys)) == [3, 1]


def test_a_series_with_its_own_index(six):
    pd = pytest.importorskip("pandas")
    keep = [False, True, True, False, False, False]
    for series, condition in [
        (pd.Series(keep, index=range(10, 16)), "dataset's order"),
        (pd.Series(keep, index=list("012345"))[::-1], "samples' keys"),
        (pd.Series(keep).sort_values(), "shuffled"),
    ]:
        message = refused(functools.partial(six.subset, series)).replace("its .", "series.")
        mask = quoted(message, rf"{condition}, pass (\S+\))", series=series, dataset=six)
        assert samples(six.subset(mask)) == [1, 2]


def test_subset_of_ambiguous_integers(six):
    values = six.values(Json(path="odd"))
    message = refused(lambda: six.subset(values))
    assert samples(six.subset(quoted(message, "`(.*)`", values=values))) == [1, 3, 5]
    assert samples(quoted(message, "use (.*)", dataset=six, values=values)) == [0, 1] * 3
    refused(lambda: six.subset(values == 1, on="txt"), "leave out on=")

    message = refused(lambda: six.subset([4, 9], on_missing="drop"), "leave out")
    options = quoted_options(message, r"pass (on=\S+)\.")
    assert samples(six.subset([4, 9], on_missing="drop", **options)) == [4]


def test_subset_of_keys_that_are_missing_or_repeated(six):
    options = quoted_options(refused(lambda: six.subset(["u4", "u1"])), r"\.\.\., (on=.*\))\)")
    assert samples(six.subset(["u4", "u1"], **options)) == [4, 1]
    options = quoted_options(refused(lambda: six.subset(["4", "9"])), r"\.\.\., (on_missing.*)\)")
    assert samples(six.subset(["4", "9"], **options)) == [4]

    odd = functools.partial(six.subset, on=Json(path="odd"))
    message = refused(lambda: odd([1, 1]), "pass a set", "add several subsets with +")
    assert samples(odd({1})) == [1, 3, 5]
    assert samples(odd(quoted(message, r"or (np\S+\))", values=[1, 1]))) == [1, 3, 5]
    assert samples(odd([1]) + odd([1])) == [1, 3, 5] * 2


def test_a_key_that_two_samples_have(six, dataset_of):
    both = six + dataset_of({"0.cls": "9", "0.json": '{"uid": "u9"}'}, {"label": "cls"})
    refused(lambda: both["0"], "Use the sample's index")
    assert (both[0], both[6]) == ({"label": 0}, {"label": 9})
    message = refused(lambda: both.subset([0], on="__key__"), "or by their indices")
    assert samples(both.subset(["u9"], **quoted_options(message, r"such as (on=.*\)),"))) == [9]
    assert samples(both.subset([6])) == [9]


def test_too_few_shards_for_a_split(six):
    message = refused(lambda: six.split([0.5, 0.5], by="shard"))
    parts = six.split([0.5, 0.5], **quoted_options(message, "split with (.*)"))
    assert sorted(samples(parts[0]) + samples(parts[1])) == ALL


@pytest.mark.parametrize("combine", [sum, lambda parts: mix(parts, [1, 1])], ids=["sum", "mix"])
def test_datasets_with_different_fields(six, combine):
    other = six.with_fields({"text": "txt"})
    refused(lambda: combine([six, other]), "use with_fields()")
    assert epoch(combine([six, other.with_fields({"label": "cls"})])) == sorted(ALL * 2)


def test_an_index_field_with_dropped_samples(dataset_of):
    members = {"0.cls": "0", "1.cls": "1", "1.txt": "b"}
    dataset = dataset_of(members, ("cls",), on_missing="drop")
    fields = pyshard.Index(), "txt"
    refused(lambda: dataset.with_fields(fields), "a default=", "with_fields() without Index()")
    with_default = dataset.with_fields((pyshard.Index(), pyshard.Text(default="")))
    assert list(with_default) == [(0, ""), (1, "b")]
    dropped = dataset.with_fields(("txt",))
    assert list(dropped.with_fields(fields)) == [(0, "b")]


def test_values_that_form_no_array(six, dataset_of):
    warnings.filterwarnings("ignore", "Creating an ndarray from ragged")  # In numpy 1.23.
    refused(lambda: six.values(Json()), "a path=")
    assert six.values(Json(path="odd")).tolist() == [0, 1] * 3
    refused(lambda: six.values(Json(path="size")), "a transform=")
    assert six.values(Json(path="size", transform=len)).tolist() == ALL
    mixed = dataset_of({"0.json": "1", "1.json": '"2"'})
    refused(lambda: mixed.values(Json()), "a dtype=")
    assert mixed.values(Json(dtype=torch.int64)).tolist() == [1, 2]
    large = dataset_of({"0.json": str(2**60 + 1), "1.json": "null"})
    message = refused(lambda: large.values(Json()), "an integer default=")
    options = quoted_options(message, r"(on_null=\S+)")
    assert large.values(Json(default=-1, **options)).tolist() == [2**60 + 1, -1]


def test_a_predicate_that_cannot_be_cached(six):
    seen = set()

    def is_new(odd):
        return not (odd in seen or seen.add(odd))

    field = Json(path="odd")
    refused(lambda: six.filter(is_new, field, cache_key="new"), "leave out cache_key=", "reset")
    seen.clear()
    assert samples(six.filter(is_new, field)) == [0, 1]


@pytest.mark.parametrize("bad", [np.nan, -1, np.inf, -np.inf])
def test_invalid_weights(six, bad):
    weights = [0, 1, bad, 1, 0, 0]
    message = refused(lambda: weighted(six, weights), "a weight of 0")
    fixed = quoted(message, "use (.*) to give", weights=weights)
    assert epoch(weighted(six, fixed)) == [1, 1, 1, 3, 3, 3]


def test_weights_by_class_in_a_dataloader(six):
    by_class = np.array([0, 1])
    message = refused(lambda: weighted(six, by_class))
    weights = quoted(message, "as in (.*)", by_class=by_class, labels=six.values(Json(path="odd")))
    message = refused(lambda: list(DataLoader(weighted(six, weights))), "pyshard.Loader")
    loader = quoted(message, "write (.*)", dataset=six, weights=weights)
    assert sorted(labels(loader)) == epoch(weighted(six, weights)) == [1, 1, 3, 3, 5, 5]


def test_the_order_of_weights_mixes_and_buckets(six):
    a, b = six.subset([0, 1]), six.subset([2, 3])
    mixed, bucketed = mix([a, b], [1, 1]), buckets(a, [0, 1])
    refused(lambda: weighted(mixed, [1] * 4), "weighted() on each dataset before mix()")
    assert epoch(mix([weighted(a, [0, 1]), weighted(b, [1, 0])], [1, 1])) == [1, 1, 2, 2]
    refused(lambda: weighted(bucketed, [0, 1]), "buckets() on the weighted dataset")
    assert epoch(buckets(weighted(a, [0, 1]), [0, 1]), 1) == [1, 1]
    refused(lambda: mix([bucketed, bucketed], [1, 1]), "buckets(mix(...), ...)")
    batches = Loader(buckets(mixed, [0, 1, 0, 1]), 2)
    assert sorted(sorted(batch["label"].tolist()) for batch in batches) == [[0, 2], [1, 3]]
    refused(lambda: buckets(bucketed, [0, 0]), "Call it on the dataset of single samples")
    assert epoch(buckets(a, [0, 0])) == [0, 1]
    refused(lambda: mix([mixed, six.subset([4, 5])], [2, 1]), "all the datasets in one mix")
    assert epoch(mix([a, b, six.subset([4, 5])], [1, 1, 1])) == ALL


def test_arguments_of_mix(six):
    a, b = six.subset([0]), six.subset([1])
    mixed = quoted(refused(lambda: mix({a: 0.7, b: 0.3}, None)), "write (.*)", a=a, b=b)
    assert epoch(mixed, samples_per_epoch=10) == [0] * 7 + [1] * 3
    refused(lambda: mix([a, b], [1]), "one weight for each")
    refused(lambda: mix([a, b], [1, 1e-30]), "increase it, or leave that dataset out")
    assert epoch(mix([a, b], [1, 1])) == [0, 1]
    refused(lambda: mix([a, b], [1, 0]), "leave it out")
    with pytest.warns(UserWarning, match="no samples"):
        empty = six.subset([])
    refused(lambda: mix([a, empty], [1, 1]), "leave it out")
    assert epoch(mix([a], [1])) == [0]


def test_mixes_and_packs_in_a_dataloader(six):
    advice = "Pass it to pyshard.Loader", "wrap it in a pyshard.IterableShardDataset"
    mixed = mix([six.subset([0, 1]), six.subset([2, 3])], [1, 1])
    refused(lambda: list(DataLoader(mixed)), *advice)
    wrapped = DataLoader(pyshard.IterableShardDataset(mixed, 2), batch_size=2)
    assert sorted(labels(wrapped)) == epoch(mixed) == [0, 1, 2, 3]

    pairs = packed(six, [1] * 6, 2, seed=None)
    refused(lambda: list(DataLoader(pairs)), *advice)
    wrapped = DataLoader(pyshard.IterableShardDataset(pairs, 1), collate_fn=list)
    assert packs(wrapped) == packs(Loader(pairs, 2)) == [[0, 1], [2, 3], [4, 5]]


def test_packs_and_mixes(six):
    a, b = six.subset([0, 1]), six.subset([2, 3])
    refused(lambda: packed(mix([a, b], [1, 1]), [1] * 4, 2), "Pack each dataset", "with +")
    refused(lambda: mix([packed(a, [1, 1], 2), b], [1, 1]), "call packed() on each one")
    each = [packed(part, [1, 1], 2) for part in (a, b)]
    assert packs(Loader(mix(each, [1, 1]), 2)) == [[0, 1], [2, 3]]
    assert packs(Loader(packed(a + b, [1] * 4, 4), 1)) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("kind", [np.array, torch.tensor, list])
def test_samples_over_the_budget(six, kind):
    lengths = kind([1, 9, 1, 9, 1, 1])
    message = refused(lambda: packed(six, lengths, 4), "Raise the budget")
    assert packs(Loader(packed(six, lengths, 22), 1)) == [ALL]
    lengths = quoted(message, "as in lengths = (.*);", lengths=lengths)
    short = quoted(message, "; (packed.*)", dataset=six, lengths=lengths, budget=4)
    assert packs(Loader(short, 1)) == [[0, 2, 4, 5]]


def test_lengths_that_are_not_whole(six):
    lengths = np.array([0.5, np.nan, 1, 1, 1, 1])
    refused(lambda: packed(six, lengths, 5), "np.ceil", "with subset()")
    known = ~np.isnan(lengths)
    whole = packed(six.subset(known), np.ceil(lengths[known]), 5)
    assert packs(Loader(whole, 1)) == [[0, 2, 3, 4, 5]]


def test_buckets_of_labels(six):
    groups = np.array([1, 1, np.nan, np.nan, 2, 2])
    refused(lambda: buckets(six, groups), "np.nan_to_num()")
    groups = np.nan_to_num(groups)
    refused(lambda: buckets(six, groups, sizes=[[1, 1]] * 6), "leave sizes out")
    refused(lambda: buckets(six, groups, batch_size=2), "single size for all buckets to the loader")
    bucketed = buckets(six, groups)

    def members(batches):
        return sorted(sorted(batch["label"].tolist()) for batch in batches)

    pairs = [[0, 1], [2, 3], [4, 5]]
    message = refused(lambda: list(DataLoader(bucketed)), "Pass it to pyshard.Loader")
    assert members(quoted(message, "write (.*)", bucketed=bucketed, batch_size=2)) == pairs
    warned(lambda: Loader(bucketed, 2, shuffle=pyshard.Blocks()), "Pass shuffle=True")
    assert members(Loader(bucketed, 2, shuffle=True)) == pairs

    key = quoted(refused(lambda: buckets(six, groups, batch_size={"x": 1})), "such as (.*)")
    sized = buckets(six, groups, batch_size={key: 1})
    assert members(Loader(sized, 2)) == [[0, 1], [2], [3], [4, 5]]

    refused(lambda: Loader(bucketed, 2, repeats=2), "Call buckets() on a subset()")
    assert epoch(buckets(six.subset(ALL * 2), groups[ALL * 2])) == sorted(ALL * 2)


def test_buckets_of_a_field_that_is_no_image(dataset_of):
    clips = pytest.importorskip("clips")
    dataset = dataset_of({"0.mp4": clips.video(count=1), "0.cls": "0"}, {"label": "cls"})
    by = quoted(refused(lambda: buckets(dataset, "label")), "such as (.*)", dataset=dataset)
    assert buckets(dataset, by).counts() == {(48, 64): 1}
    assert epoch(buckets(dataset, by)) == [0]


def test_buckets_that_do_not_fill_a_batch(six):
    groups = [0, 0, 0, 0, 1, 1]
    advice = "Use fewer buckets, a smaller batch_size for those buckets, or drop_last=False"
    warned(lambda: epoch(buckets(six, groups), drop_last=True), advice)
    assert epoch(buckets(six, [0] * 6), 3, drop_last=True) == ALL
    assert epoch(buckets(six, groups, batch_size={1: 2}), drop_last=True) == ALL
    assert epoch(buckets(six, groups), drop_last=False) == ALL


def test_a_global_batch_of_a_bucket_on_two_ranks(six):
    def on_ranks(size):
        bucketed = buckets(six, [0] * 6, global_batch_size={0: size})
        return sorted(n for rank in (0, 1) for n in epoch(bucketed, rank=rank, world_size=2))

    assert on_ranks(quoted(refused(lambda: on_ranks(3)), r"a multiple of (\d+)")) == ALL


def test_an_empty_epoch(six):
    warned(lambda: epoch(six, 8, drop_last=True), "Use a smaller batch_size, or drop_last=False")
    assert epoch(six, 6, drop_last=True) == epoch(six, 8, drop_last=False) == ALL


def test_the_wrappers_of_torch_and_subclasses(six):
    refused(lambda: Loader(torch.utils.data.Subset(six, [4, 2]), 2), "the dataset's subset()")
    assert epoch(six.subset([4, 2])) == [2, 4]

    def double(sample):
        return {"label": 2 * sample["label"]}

    class Doubled(pyshard.ShardDataset):
        def __getitem__(self, index):
            return double(super().__getitem__(index))

    doubled = Doubled("six", {"label": "cls"})
    refused(lambda: Loader(doubled, 2), "to transform=", "a DataLoader with a ShardSampler")
    sampled = DataLoader(doubled, 2, sampler=pyshard.ShardSampler(doubled))
    moved = pyshard.ShardDataset("six", {"label": "cls"}, transform=double)
    assert sorted(labels(sampled)) == epoch(moved) == [0, 2, 4, 6, 8, 10]


def test_values_that_cannot_be_stacked(six):
    fields = {"label": "cls", "size": Json(path="size", dtype=torch.int64)}
    ragged = six.subset([1, 2]).with_fields(fields)
    message = refused(lambda: list(Loader(ragged, 2)), "pyshard.buckets", "pad=")
    as_list = quoted(message.replace("...", "'size'"), r"collate_fn=(.*\]\))")
    (batch,) = Loader(ragged, 2, shuffle=False, collate_fn=as_list)
    assert [size.tolist() for size in batch["size"]] == [[1], [2, 2]]
    (batch,) = Loader(
        ragged, 2, shuffle=False, collate_fn=functools.partial(pyshard.collate, pad={"size": 0})
    )
    assert batch["size"].tolist() == [[1, 0], [2, 2]]
    batches = Loader(buckets(ragged, [1, 2]), 2)
    assert sorted(batch["size"].tolist() for batch in batches) == [[[1]], [[2, 2]]]

    message = refused(lambda: pyshard.collate(list(ragged), as_list=["sizes"]))
    names = quoted(message, r"Choose from (\[.*\])")
    assert pyshard.collate(list(ragged), as_list=names)["label"] == [1, 2]
    single = DataLoader(six, batch_size=None, collate_fn=pyshard.collate)
    refused(lambda: list(single), "remove its collate_fn")
    assert samples(DataLoader(six, batch_size=None)) == ALL


def test_ranks(six, monkeypatch):
    refused(lambda: epoch(six, rank=1), "Pass both rank= and world_size=")
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    refused(lambda: epoch(six), "Unset them, or use integers")
    monkeypatch.setenv("RANK", "1")
    refused(lambda: epoch(six, world_size=3), "Pass rank= too")
    assert sorted(n for rank in range(3) for n in epoch(six, 1, rank=rank, world_size=3)) == ALL
    assert sorted(epoch(six, 1) + epoch(six, 1, rank=0, world_size=2)) == ALL
    monkeypatch.delenv("RANK")
    monkeypatch.delenv("WORLD_SIZE")
    assert epoch(six) == ALL


@pytest.mark.parametrize(
    "create",
    [
        lambda six, n: Loader(six, 2, shuffle=True, seed=n),
        lambda six, n: Loader(six.subset(ALL[:: 1 - 2 * n]), 2, shuffle=True),
        lambda six, n: Loader(mix([six, six], [1, 1 + n]), 2, shuffle=True),
        lambda six, n: Loader(buckets(six, [0] * 6), 2 + n, shuffle=True),
        lambda six, n: Loader(
            packed(six, [1] * 6, 1 + n),
            2,
            shuffle=True,
            collate_fn=lambda batch: {"label": [s["label"] for pack in batch for s in pack]},
        ),
    ],
    ids=["seed", "dataset", "mix", "buckets", "packs"],
)
def test_a_state_from_another_loader(six, create):
    saved = create(six, 0)
    batches = iter(saved)
    next(batches)
    state, other = saved.state_dict(), create(six, 1)
    refused(lambda: other.load_state_dict(state), "or start a new epoch without the state")
    assert labels(other) == labels(create(six, 1))

    same = create(six, 0)
    refused(lambda: same.load_state_dict({"loader": state}), "pass what state_dict() returned")
    same.load_state_dict(state)
    assert labels(same) == labels(batches) != []


def test_buckets_resume_with_a_global_batch_size(six):
    saved = Loader(buckets(six, [0] * 6), 2, shuffle=True)
    batches = iter(saved)
    next(batches)
    state = saved.state_dict()

    def resumed(rank, **options):
        loader = Loader(buckets(six, [0] * 6, **options), 2, shuffle=True, rank=rank, world_size=2)
        loader.load_state_dict(state)
        return labels(loader)

    refused(lambda: resumed(0), "buckets(global_batch_size=...)")
    rest = [n for rank in (0, 1) for n in resumed(rank, global_batch_size={0: 2})]
    assert sorted(rest) == sorted(labels(batches))


@pytest.mark.usefixtures("_forked")
def test_the_state_of_dataloader_workers(six):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    warnings.filterwarnings("ignore", "'set_vital' is deprecated")

    def create(batch_size=2):
        dataset = pyshard.IterableShardDataset(six, batch_size, shuffle=True)
        return stateful.StatefulDataLoader(dataset, batch_size, num_workers=1, timeout=60)

    batches = iter(saved := create())
    first = labels([next(batches)])
    refused(saved.dataset.state_dict, "Use torchdata's StatefulDataLoader", "the loader's state")
    state = saved.state_dict()
    rest = labels(batches)
    (resumed := create()).load_state_dict(state)
    assert labels(resumed) == rest
    assert sorted(first + rest) == ALL


def test_padding_of_packs(six):
    sized = six.subset([1, 2, 3]).with_fields({"size": Json(path="size", dtype=torch.int64)})
    pad = functools.partial(pyshard.collate, pad={"size": 0})

    def load(collate):
        return list(
            Loader(packed(sized, [1, 2, 3], 4, seed=None), 2, shuffle=False, collate_fn=collate)
        )

    def join(batch):
        return pad([{"size": torch.cat([s["size"] for s in pack])} for pack in batch])

    refused(lambda: load(pad), "first join the samples of each pack into one")
    assert [batch["size"].tolist() for batch in load(join)] == [[[1, 3, 3, 3], [2, 2, 0, 0]]]
