"""The advice of Column and Joined leads to each sample's own value."""

import json
import lzma
import re
import warnings
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from advising import STRICT, quoted, quoted_options, refused, warned

import pyshard
import seams
from pyshard import Column, Joined, Json, ShardDataset, Text
from shards import write_tar

pytestmark = STRICT
FRAME = pd.DataFrame({"key": ["b", "a"], "v": ["dog", "cat"]})
ANIMALS = ["cat", "dog"]


def shard(name, keys, prefix="u"):
    return write_tar(Path(name), {f"{k}.json": json.dumps({"uid": prefix + k}) for k in keys})


def values(field, shards="0.tar", **options):
    return [value for (value,) in ShardDataset(shards, (field,), **options)]


def saved(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.fixture(autouse=True)
def _two_samples(_in_tmp_path):
    shard("0.tar", "ab")


CSV, LINES = "key,v\na,{}\nb,{}\n".format, '{"key": "a", "v": 1}\n{"key": "b", "v": 2}\n'
SEMICOLONS, TABS = "key;v\na;{}\nb;{}\n".format, "key\tv\na\t{}\nb\t{}\n".format
ACCENTS = CSV("café", "thé")
LONG = 10**17 + 1
# For each case: the extension, a wrong table, the advice, the corrected table and its values.
EDITS = [
    ("csv", CSV("x", "y").encode("utf-16-le"), "save it as UTF-8", CSV("x", "y"), ["x", "y"]),
    ("csv", ACCENTS.encode("cp1252"), "save it as UTF-8", ACCENTS, ["café", "thé"]),
    ("json", b'{"a": "\xe9", "b": ""}', "save it as UTF-8", '{"a": "é", "b": ""}', ["é", ""]),
    ("csv", CSV('"x" y', "z"), "double the quotes", CSV('"""x"" y"', "z"), ['"x" y', "z"]),
    ("csv", "key,v,w\na,1\nb,2,\n", "Add the missing cells", "key,v,w\na,1,\nb,2,\n", [1, 2]),
    ("csv", CSV("x,y", "z"), "quotes around text", CSV('"x,y"', "z"), ["x,y", "z"]),
    ("tsv", TABS("x\ty", "z"), "quotes around text", TABS('"x\ty"', "z"), ["x\ty", "z"]),
    (
        "tsv",
        TABS("x\ty", '"z" w'),
        "Replace the tabs inside a cell with spaces",
        TABS("x y", '"z" w'),
        ["x y", '"z" w'],
    ),
    ("csv", CSV("1,", 2), "Remove the extra ','", CSV(1, 2), [1, 2]),
    ("csv", "key,v,v\na,1,3\nb,2,4\n", "rename one", "key,v,w\na,1,3\nb,2,4\n", [1, 2]),
    (
        "txt",
        "key v w\na x y 1\nb z 2\n",
        "Separate the columns with tabs",
        "key\tv\tw\na\tx y\t1\nb\tz\t2\n",
        ["x y", "z"],
    ),
    ("csv", CSV("1 000", 2), "Correct or empty such cells", CSV(1000, 2), [1000, 2]),
    ("csv", CSV("1 000", 2), "Correct or empty such cells", CSV("", 2), [None, 2]),
    ("csv", SEMICOLONS("0,5", 1.5), "Use one decimal mark", SEMICOLONS("0,5", "1,5"), [0.5, 1.5]),
    ("csv", SEMICOLONS("1,250", 2), "as 1250 or", SEMICOLONS(1250, 2), [1250, 2]),
    ("csv", SEMICOLONS("1,250", 2), "or as 1,2500", SEMICOLONS("1,2500", 2), [1.25, 2]),
    ("csv", SEMICOLONS("1.250", 2), "or as 1.2500", SEMICOLONS("1.2500", 2), [1.25, 2]),
    ("csv", CSV(LONG, 2.0), "all cells as integers", CSV(LONG, 2), [LONG, 2]),
    ("csv", CSV(LONG, 2.0), "or all as floats", CSV(f"{LONG}.0", 2.0), [1e17, 2]),
    ("csv", CSV(1.1, "1.10"), "equal numbers in the same way", CSV(1.1, 1.1), [1.1, 1.1]),
    ("jsonl", LINES.replace("\n", " "), "one object on each line", LINES, [1, 2]),
    (
        "json",
        '{"key": ["a", "b"], "v": [1]}',
        "give each one cell for each row",
        '{"key": ["a", "b"], "v": [1, null]}',
        [1, None],
    ),
]


@pytest.mark.parametrize(
    ("extension", "wrong", "advice", "right", "expected"), EDITS, ids=[e[2] for e in EDITS]
)
def test_a_table_that_must_be_edited(extension, wrong, advice, right, expected):
    field = Column(name := f"t.{extension}", "v", default=None)
    saved(name, wrong)
    refused(lambda: values(field), advice)
    saved(name, right)
    assert values(field) == expected


def test_numbers_that_are_parsed_in_a_transform():
    def parse(sample):
        return (int(sample[0].replace(" ", "")),)

    table = saved("t.csv", CSV("1 000", 2))
    advice = "transform=str and no dtype, and parse the text in the dataset's transform"
    refused(lambda: values(Column(table, "v", dtype=torch.int64)), advice)
    assert values(Column(table, "v", transform=str), transform=parse) == [1000, 2]


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_feather"])
def test_columns_with_other_names(writer):
    getattr(FRAME.set_axis(["id", "text"], axis=1), writer)(table := f"t.{writer[3:]}")
    message = refused(lambda: values(Column(table, "v")), "its second argument", "key=")
    key, name = quoted(message, r"columns are (\[.*?\])")[-2:]
    assert values(Column(table, name, key=key)) == ANIMALS


def test_other_names_in_the_json_of_pandas():
    frame = FRAME.set_axis(["id", "text"], axis=1)
    frame.to_json("columns.json")
    message = refused(lambda: values(Column("columns.json", "v")), "DataFrame.to_json()")
    key, name = quoted(message, r"choose among (\[.*?\])")
    assert values(Column("columns.json", name, key=key)) == ANIMALS
    frame.to_json("records.json", orient="records")
    assert "numbered" not in refused(lambda: values(Column("records.json", "v")), "['id', 'text']")
    assert values(Column("records.json", "text", key="id")) == ANIMALS


def test_json_in_another_layout():
    rows = FRAME.to_dict("records")
    table = saved("t.jsonl", json.dumps(rows, indent=1))
    refused(lambda: values(Column(table, "v")), "end its name in .json")
    table = Path(table).rename("t.json")
    assert values(Column(table, "v")) == ANIMALS

    key, name = quoted(refused(lambda: values(Column(table, 1))), r"name one of (\[.*\])")
    assert values(Column(table, name, key=key)) == ANIMALS

    document = {"x": rows, "y": [{"key": key, "v": "", "w": key * 2} for key in "ab"]}
    table = saved("two.json", json.dumps(document))
    advice = "two columns that only one list has", "pass a DataFrame"
    refused(lambda: values(Column(table, "v")), *advice)
    assert values(Column(table, "w")) == ["aa", "bb"]
    assert values(Column(pd.DataFrame(document["x"]), "v")) == ANIMALS


def test_a_table_in_an_unknown_archive():
    FRAME.to_csv("t.csv.xz")
    refused(lambda: values(Column("t.csv.xz", "v")), "Unpack", "or the DataFrame")
    saved("t.csv", lzma.decompress(Path("t.csv.xz").read_bytes()))
    refused(lambda: values(Column("pipe:cat t.csv", "v")), "save it to a file")
    assert values(Column("t.csv", "v")) == values(Column(pd.read_csv("t.csv.xz"), "v")) == ANIMALS


def test_a_row_that_is_too_long(monkeypatch):
    FRAME.to_csv("t.csv")
    seams.patch(monkeypatch, MAX_CSV_ROW_BYTES=2)
    refused(lambda: values(Column("t.csv", "v")), "store the table as Parquet")
    pd.read_csv("t.csv").to_parquet("t.parquet")
    assert values(Column("t.parquet", "v")) == ANIMALS


def test_a_table_that_expands_too_much(monkeypatch):
    FRAME.to_parquet("t.parquet")
    seams.patch(monkeypatch, TABLE_EXPANSION_ALLOWANCE=-(1 << 30))
    refused(lambda: values(Column("t.parquet", "v")), "read it yourself and pass the pyarrow Table")
    assert values(Column(pq.read_table("t.parquet"), "v")) == ANIMALS


def test_a_series():
    series = FRAME.set_index("key")["v"]
    refused(lambda: Column(series, "v"), "pass its reset_index()")
    assert values(Column(series.reset_index(), "v")) == ANIMALS


def test_keys_that_are_floats():
    shard("0.tar", "12")
    frame = pd.DataFrame({"key": [2.0, 1.0], "id": [2, 1], "v": FRAME["v"]})
    refused(lambda: values(Column(frame, "v")), "convert it", "another column as key=")
    assert values(Column(frame.astype({"key": int}), "v")) == ANIMALS
    assert values(Column(frame, "v", key="id")) == ANIMALS


@pytest.mark.parametrize(
    ("column", "advice"),
    [("key", "Store the keys as one type in all files"), ("v", "convert the column to one type")],
)
def test_files_with_different_types(column, advice):
    shard("0.tar", "12")
    first, second = (pd.DataFrame({"key": [text], "v": [text * 2]}) for text in "12")
    first.to_parquet("1.parquet")
    second.astype({column: int}).to_parquet("2.parquet")
    refused(lambda: values(Column("*.parquet", "v")), advice)
    second.to_parquet("2.parquet")
    assert values(Column("*.parquet", "v")) == ["11", "22"]


@pytest.mark.parametrize("writer", ["to_parquet", "to_csv"])
def test_keys_that_differ_in_their_leading_zeros(writer):
    shard("0.tar", ["7", "07"])
    table = f"t.{writer[3:]}"
    FRAME.assign(key=[7, 8]).to_parquet("integers.parquet")
    refused(lambda: values(Column("integers.parquet", "v")), "Store the keys as text")
    getattr(FRAME.assign(key=["07", "7"]), writer)(table)
    assert values(Column(table, "v")) == ANIMALS


@pytest.fixture(params=["Column", "Joined"])
def lookup(request):
    """Return a function that stores values by key, and creates the field that looks them up."""

    def create(rows, name="values", default=..., **options):
        fallback = {} if default is ... else {"default": default}
        if request.param == "Column":
            pd.DataFrame(rows.items(), columns=["key", "v"]).to_csv(f"{name}.csv")
            return Column(f"{name}.csv", "v", **fallback, **options)
        write_tar(Path(f"{name}.tar"), {f"{key}.txt": text for key, text in rows.items()})
        return Joined(f"{name}.tar", Text(**fallback), **options)

    return create


def test_a_sample_without_a_row(lookup):
    message = refused(lambda: values(lookup({"b": "dog"})), "give the field a default=")
    assert values(lookup({"b": "dog"}), **quoted_options(message, "Pass (.*) to Shard")) == ["dog"]
    assert values(lookup({"b": "dog"}, default="none")) == ["none", "dog"]


def test_values_for_only_a_few_samples(lookup):
    shard("0.tar", keys := list("abcdefghijkl"))
    warned(lambda: values(lookup({"a": "A"}, default="")), "Check that it covers these shards")
    assert values(lookup({key: key * 2 for key in keys}, default="")) == [key * 2 for key in keys]


def test_keys_of_another_form(lookup):
    rows = {"ub": "dog", "ua": "cat"}
    message = refused(lambda: values(lookup(rows)), "on=pyshard.Key(transform=...)")
    assert values(lookup(rows, **quoted_options(message, "example with (.*) or"))) == ANIMALS
    assert values(lookup(rows, on=pyshard.Key(transform="u{}".format))) == ANIMALS


def test_samples_that_share_a_key(lookup):
    shards, rows = ["0.tar", shard("1.tar", "a", "v")], {"a": "cat", "b": "dog"}
    message = refused(lambda: values(lookup(rows), shards), "add the datasets with +")
    shared = lookup(rows, **quoted_options(message, r"pass (allow\S+)"))
    assert values(shared, shards) == ["cat", "dog", "cat"]
    unique = quoted_options(message, r"such as (on=.*?\))")
    by_uid = lookup({"ua": "cat", "ub": "dog", "va": "owl"}, **unique)
    assert values(by_uid, shards) == ["cat", "dog", "owl"]
    first = ShardDataset("0.tar", (lookup(rows),))
    second = ShardDataset("1.tar", (lookup({"a": "owl"}, "more"),))
    assert list(first + second) == [("cat",), ("dog",), ("owl",)]


def test_a_lookup_by_position(lookup):
    refused(lambda: lookup({"0": "cat"}, on=pyshard.Index()), "Store dataset.keys()", "out on=")
    subset = ShardDataset("0.tar", (Json(),)).subset([1, 0])
    field = lookup(dict(zip(subset.keys(), ["dog", "cat"], strict=True)))
    assert values(field) == ANIMALS


def test_joined_files_with_other_extensions():
    warnings.filterwarnings("ignore", "2 of 2 samples get the default")
    write_tar(Path("more.tar"), {"a.caption": "cat", "b.caption": "dog"})
    message = refused(lambda: values(Joined("more.tar", Text())), "one of those extensions")
    warned(lambda: values(Joined("more.tar", Text(default=""))), "Check the field's extension")
    (extension,) = quoted(message, r"found are (\[.*\])")
    assert values(Joined("more.tar", Text(extension))) == ANIMALS


def test_a_joined_key_that_repeats():
    write_tar(Path("m0.tar"), {"a.txt": "cat", "b.txt": "dog"})
    write_tar(Path("m1.tar"), {"a.txt": "owl"})
    shards = ["0.tar", shard("1.tar", "a")]
    message = refused(lambda: values(Joined("m*.tar", Text()), shards), "after its shard")
    Path("more").mkdir()
    for old, number in set(re.findall(r"(m(\d)\.tar)", message)):
        Path(old).rename(f"more/{number}.tar")
    assert values(Joined("more", Text()), shards) == ["cat", "dog", "owl"]
