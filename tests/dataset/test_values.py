"""values(), and the subsets that are made from them."""

import functools
import json
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import pyshard
import seams
from curating import NUMBERS, download, key_of, latents, row_of, uid_of
from pyshard import Column, Json, Label, ShardDataset, ShardError
from shards import run_script, write_tar


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    seams.patch(monkeypatch, FILTER_CHUNK_SIZE=4, FILTER_BATCH_SIZE=2, FILTER_IMAGE_BATCH_SIZE=2)


@pytest.fixture(scope="module")
def laion(tmp_path_factory):
    return download(tmp_path_factory.mktemp("laion"))


@pytest.fixture
def dataset(laion):
    return ShardDataset(laion, ("cls",), transform=lambda sample: sample[0])


def with_json(dataset_of, values, **options):
    return dataset_of({f"{n}.json": json.dumps({"v": v}) for n, v in enumerate(values)}, **options)


def test_each_kind_of_field(dataset, laion, tmp_path):
    for view, numbers in ((dataset, NUMBERS), (dataset.subset([5, 0, 5]) + dataset, None)):
        numbers = numbers or [6, 0, 6, *NUMBERS]
        rows = list(map(row_of, numbers))
        cases = [
            ("cls", "i8", numbers),
            (Json(path="similarity"), "f8", [row["similarity"] for row in rows]),
            (Json(path="n", dtype=torch.bfloat16), "f4", numbers),
            (Json(path="caption"), "O", [row["caption"] for row in rows]),
            (pyshard.Key(), "O", list(map(key_of, numbers))),
            (pyshard.Bytes("cls"), "O", [b"%d" % n for n in numbers]),
            (pyshard.Size(), "i8", [[16, 20 + n] for n in numbers]),
            (pyshard.Index(), "i8", list(range(len(numbers)))),
            (Column(laion, "n"), "i8", numbers),
            (Column(laion, "n", dtype=torch.uint8), "u1", numbers),
            (Column(laion, "uid"), "O", list(map(uid_of, numbers))),
            (Label(transform=lambda n: n > 3), "?", [n > 3 for n in numbers]),
            (
                pyshard.Joined(latents(tmp_path), "npy"),
                "f2",
                [[[[n] * 2] * 2] * 4 for n in numbers],
            ),
        ]
        for field, dtype, expected in cases * 2:
            found = view.values(field)
            assert (type(found), found.dtype, found.tolist()) == (np.ndarray, dtype, expected)
            assert not found.flags.writeable


def test_what_is_cached(dataset_of, monkeypatch):
    dataset, made = dataset_of({f"{n}.cls": str(n) for n in range(4)}), []
    make = seams.compute_values
    seams.patch(monkeypatch, compute_values=lambda *given: made.append(1) or make(*given))
    own = Label(transform=abs)
    for field, key, passes in (
        ("cls", None, 1),
        ("__key__", None, 1),
        (own, None, 2),
        (own, "k", 1),
    ):
        made.clear()
        assert (dataset.values(field, cache_key=key) == dataset.values(field, cache_key=key)).all()
        assert len(made) == passes
    assert dataset.subset([3, 1]).values("cls").tolist() == [3, 1]


def test_a_changed_table_is_noticed(dataset, tmp_path):
    for score in (1, 2):
        (table := tmp_path / "t.csv").write_text(f"key,v\n0,{score}\n")
        assert dataset.values(Column(table, "v", default=0))[:2].tolist() == [score, 0]
        assert (
            len(dataset.filter(lambda v: v < 2, Column(table, "v", default=5), cache_key="k"))
            == 2 - score
        )


def test_gaps_keep_the_array_in_step(dataset_of):
    members = {"0.cls": "5", "0.txt": "a", "1.jpg": "", "2.cls": "bad", "3.cls": "7"}
    with pytest.raises(ShardError, match="no file for field"):
        dataset_of(members).values("cls")
    with pytest.raises(ShardError, match="a label must be"):
        dataset_of(members, on_missing="drop").values("cls")
    dataset = dataset_of(members, on_missing="drop", on_error="replace")
    np.testing.assert_equal(dataset.values("cls"), [5, np.nan, np.nan, 7])
    assert dataset.values("txt").tolist() == ["a", None, None, None]
    table = pa.table({"key": ["3", "0"], "v": pa.array([0.5, None], pa.float32())})
    np.testing.assert_equal(dataset.values(Column(table, "v")), [np.nan, np.nan, np.nan, 0.5])
    filled = dataset.values(Column(table, "v", default=0))
    assert (filled.dtype, filled.tolist()) == ("f4", [0, 0, 0, 0.5])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1] * 5 + [0.5], "f8"),
        ([1, 2**64 - 1, 2, 3, 2**63], "u8"),
        ([1e300, 1, 2], "f8"),
        ([[1, 2]] * 5, "i8"),
        ([None] * 5 + ["é\0"], "O"),
        ([], "f8"),
    ],
)
def test_one_type_holds_all_values(dataset_of, values, dtype):
    found = with_json(dataset_of, values).values(Json(path="v"))
    assert (found.dtype, found.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, "a"], "all text or all numbers"),
        ([1] * 4 + ["a"], "all text or all numbers"),
        ([{"a": 1}], "all text or all numbers"),
        pytest.param([[1], [1, 2]], "one shape", marks=pytest.mark.since("numpy", "1.24")),
        ([[1]] * 4 + [[1, 2]], "one shape"),
        ([2**53 + 1, 0.5], "would be rounded"),
        ([-1, 0, 0, 0, 2**63], "would be rounded"),
        ([2**53 + 1, None], "would be rounded.*default="),
    ],
)
def test_values_that_fit_no_array_are_refused(dataset_of, values, message):
    with pytest.raises(TypeError, match=message):
        with_json(dataset_of, values).values(Json(path="v"))


def test_an_unwritable_cache_only_costs_time(laion, tmp_path):
    (tmp_path / "values-v2").write_text("not a folder")
    dataset = ShardDataset(laion, ("cls",), cache_dir=tmp_path)
    with pytest.warns(UserWarning, match="cannot be stored"):
        assert dataset.values("cls").tolist() == NUMBERS
    assert dataset.values("__key__").tolist() == list(map(key_of, NUMBERS))
    assert list(dataset.subset([uid_of(9)], on=Json(path="uid"))) == [(9,)]


def test_values_and_filters_need_no_pyarrow(laion, tmp_path):
    script = """
        import sys
        sys.modules["pyarrow"] = None
        import pyshard

        dataset = pyshard.ShardDataset(sys.argv[1]).filter(lambda n: n < 2, "cls", cache_key="k")
        print(dataset.values("cls").tolist(), dataset.values("__key__").tolist())
    """
    assert run_script(script, laion, cwd=tmp_path).stdout == "[0, 1] ['000000000', '000000001']\n"


def test_processes_share_the_work(laion, tmp_path):
    script = """
        import multiprocessing, os, sys, time, pyshard, seams
        seams.patch_process(FILTER_CHUNK_SIZE=2, FILTER_BATCH_SIZE=2, spot_check=lambda self: b"")

        def noted(n):
            time.sleep(0.02)
            with open("log", "a") as log:
                print(n, file=log)
            return n

        def work(_):
            dataset = pyshard.ShardDataset(sys.argv[1], (pyshard.Column(sys.argv[1], "n"),))
            found = dataset.values(pyshard.Label(transform=noted), cache_key="k")
            return found.tolist() == dataset[:][0].tolist()

        with multiprocessing.get_context("fork").Pool(3) as pool:
            assert all(pool.map(work, range(3), 1))
    """
    run_script(script, laion, cwd=tmp_path, env=seams.importable())
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == NUMBERS


MASKS = [np.array, list, np.ndarray.tolist, torch.tensor, pa.array, pd.Series]


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask(dataset, kind):
    mask = dataset.values("cls") % 7 == 0
    view = dataset.subset(kind(mask))
    assert list(view) == [0, 7, 14, 21, 28]
    state = pyshard.Loader(view, 1).state_dict()
    pyshard.Loader(dataset.subset(mask), 1).load_state_dict(state)
    with pytest.raises(ValueError, match="another dataset"):
        pyshard.Loader(dataset.subset(np.roll(mask, 1)), 1).load_state_dict(state)
    with pytest.raises(ValueError, match="each of the 26 samples"):
        dataset.subset(kind(mask[1:]))


def test_arrow_and_pandas_arrays(dataset):
    keys = [key_of(5), key_of(0)]
    given = [
        pa.array(keys),
        pa.chunked_array([["x", *keys]])[1:],
        pa.array(keys).dictionary_encode(),
    ]
    given += [pd.Series(keys), pd.Index(keys), pd.Series(keys, dtype="category")]
    given += [pa.array([4, 0]), pd.Series([4, 0], dtype="Int64")]
    for array in given:
        assert list(dataset.subset(array)) == [5, 0]
    scores = [1.0, None, *[0.0] * 24]
    for mask in (pc.greater(pa.array(scores), 0), pd.Series(scores, dtype="Float64") > 0):
        assert list(dataset.subset(mask)) == [0]
    with pytest.raises(ValueError, match="drop_null"):
        dataset.subset(pa.array([keys[0], None]))
    with pytest.raises(TypeError, match="one column"):
        dataset.subset(pa.table({"key": keys}))


def test_a_datacomp_list(dataset, caplog):
    uids = sorted(map(uid_of, [20, 3, 5, 5, 1]))
    pairs = np.array([(int(uid[:16], 16), int(uid[16:], 16)) for uid in uids], "u8,u8")
    with pytest.raises(KeyError, match=f"1 of the 4 keys, such as ..{uid_of(3)}.*on_missing="):
        dataset.subset(pairs, on=Json(path="uid"))
    with caplog.at_level(logging.WARNING, "pyshard"):
        assert list(dataset.subset(pairs, on=Json(path="uid"), on_missing="drop")) == [1, 5, 5, 20]
    assert "1 of the 4 keys" in caplog.text
    with pytest.raises(KeyError, match=r"first keys are \['000000000'.*on="):
        dataset.subset(pairs, on_missing="drop")


def test_a_value_takes_all_samples_that_have_it(dataset):
    assert list(dataset.subset([uid_of(9), uid_of(2)], on=Json(path="uid"))) == [9, 2]
    tens = Label(transform=lambda n: n % 10)
    for given in ([9, 0], np.array([9, 0]), ["09", "0"]):
        assert list(dataset.subset(given, on=tens)) == [9, 19, 29, 0, 20]
    assert list(dataset.subset({9, 0}, on=tens)) == [0, 9, 19, 20, 29]
    assert list(dataset.subset([key_of(4), "absent", key_of(1)], on_missing="drop")) == [4, 1]


def test_integers_are_keys_only_with_on(dataset):
    assert list(dataset.subset(pd.Series([5, 10002]), on="__key__")) == [5, 12]
    with pytest.raises(TypeError, match='If the integers are keys, pass on="__key__"'):
        dataset.subset([5], on_missing="drop")


def test_what_only_looks_like_a_mask(dataset):
    mask = dataset.values("cls") < 2
    for given in ([*mask[:-1], None], pd.Series([*mask[:-1].tolist(), None])):
        assert list(dataset.subset(given)) == [0, 1]
    for given, message in (
        (pd.DataFrame({0: [1]}), "one column"),
        (pd.Series(["a", None]), "dropna"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            dataset.subset(given)
    with pytest.raises(TypeError, match="leave out on="):
        dataset.subset(mask, on="cls")


@pytest.mark.parametrize("kind", [*MASKS, lambda flags: torch.tensor(flags, dtype=torch.uint8)])
def test_zeros_and_ones_could_be_a_mask_or_indices(dataset, kind):
    flags = (dataset.values("cls") % 7 == 0).astype(int)
    with pytest.raises(ValueError, match="26 integers that are all 0 or 1"):
        dataset.subset(kind(flags))
    assert list(dataset.subset(flags == 1)) == [0, 7, 14, 21, 28]
    assert list(dataset.subset([0, 1]).subset(list(flags))) == flags.tolist()


@pytest.mark.parametrize("kind", [bool, np.bool_, int, float, torch.tensor])
def test_a_dict_of_flags_is_refused(dataset, kind):
    flags = {key_of(4): kind(True), key_of(5): kind(False)}
    with pytest.raises(TypeError, match="dict of booleans"):
        dataset.subset(flags)
    assert list(dataset.subset([key for key, keep in flags.items() if keep])) == [4]


def test_other_dicts_and_series_give_their_keys(dataset):
    keys = [key_of(5), key_of(4)]
    for given in (dict.fromkeys(keys), dict.fromkeys(keys, "text"), pd.Series(keys, [7, 2])):
        assert list(dataset.subset(given)) == [5, 4]
    with pytest.raises(ValueError, match="all 0 or 1"):
        dataset.subset(pd.Series([1, 0, 1], [*keys, key_of(6)]))


def test_a_pandas_index_is_never_ignored(dataset, laion):
    mask = dataset.values("cls") < 2
    by_key, by_position = pd.Series(mask, list(dataset.keys()))[::-1], pd.Series(mask)[::-1]
    images = ShardDataset(laion, ("jpg",))
    for use in (
        lambda: dataset.subset(by_key),
        lambda: dataset.subset(by_position),
        lambda: pyshard.weighted(dataset, by_key),
        lambda: pyshard.buckets(dataset, by_key),
        lambda: pyshard.buckets(images, 0, sizes=pd.DataFrame({"h": 8, "w": 8}, by_key.index)),
    ):
        with pytest.raises(ValueError, match="with its own index, which starts with"):
            use()
    assert list(dataset.subset(by_key.loc[list(dataset.keys())].to_numpy())) == [0, 1]
    assert list(dataset.subset(by_position.sort_index().to_numpy())) == [0, 1]


def test_a_repeated_value_that_several_samples_have(dataset):
    tens = Label(transform=lambda n: n % 10)
    with pytest.raises(ValueError, match="the value '9' 2 times, and 3 samples have"):
        dataset.subset([9, 9], on=tens)
    assert list(dataset.subset(np.unique([9, 9]), on=tens)) == [9, 19, 29]


def test_odd_text_and_a_path_that_leads_nowhere(dataset_of):
    dataset = with_json(dataset_of, ["cut \ud83d", "\udc80"], on_missing="drop")
    assert dataset.values(Json(path="v")).tolist() == ["cut \ud83d", "\udc80"]
    with pytest.warns(UserWarning, match="so all values are NaN"):
        dataset.values(Json(path="typo"))


def test_a_filter_knows_which_field_is_joined(dataset_of, tmp_path):
    dataset = dataset_of({"a.txt": "own", "b.cls": "1"}, on_missing="drop")
    joined = pyshard.Joined(write_tar(tmp_path / "other.tar", {"a.txt": "other"}), "txt")
    assert len(dataset.filter(first_is_own, ("txt", joined), cache_key="k")) == 1
    with pytest.warns(UserWarning, match="kept none"):
        dataset.filter(first_is_own, (joined, "txt"), cache_key="k")
    with pytest.raises(ValueError, match=r"Index\(\) would not give"):
        dataset.filter(first_is_own, ("txt", pyshard.Index()))


def first_is_own(sample):
    return sample[0] == "own"


@pytest.mark.parametrize("make", [pyshard.Text, functools.partial(pyshard.Column, "t.csv", "text")])
@pytest.mark.parametrize("default", [pyshard.Text(), pyshard.Text])
def test_a_field_is_refused_as_a_default(make, default):
    with pytest.raises(TypeError, match=r"default must be a value, not the field .*Text"):
        make(default=default)


def test_the_advice_for_a_fallback_field_works(dataset_of):
    members = {"a.txt": "old", "a.new.txt": "new", "b.txt": "old"}
    fields = pyshard.Text("new.txt", default=None), "txt"
    assert list(dataset_of(members, fields, transform=lambda s: s[0] or s[1])) == ["new", "old"]
