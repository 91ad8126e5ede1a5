"""Values from tables."""

import csv
import gzip
import io
import json
import pickle
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import pyshard
import seams
from curating import NUMBERS, download, key_of, row_of
from ordering import WAYS, make
from pyshard import Column, Json, ShardDataset, ShardError
from shards import numbered_shards

ROWS = [row_of(n) for n in reversed(range(30))]
CAPTIONS = [row_of(n)["caption"] for n in NUMBERS]
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")


@pytest.fixture(scope="module")
def laion(tmp_path_factory):
    return download(tmp_path_factory.mktemp("laion"))


def column_of(shards, field, **options):
    return ShardDataset(shards, (field,), **options)[:][0]


def delimited(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def arrow_stream(path):
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


WRITERS = {
    "t.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7),
    "t.feather": lambda path: pa.feather.write_feather(pa.Table.from_pylist(ROWS), path),
    "stream.arrow": arrow_stream,
    "t.jsonl": lambda path: path.write_text(json_lines(ROWS)),
    "bom.json": lambda path: path.write_text(json_lines(ROWS) + "\n", "utf-8-sig"),
    "t.jsonl.gz": lambda path: path.write_bytes(gzip.compress(json_lines(ROWS).encode())),
    "t.csv": lambda path: path.write_bytes(delimited(ROWS).encode()),
    "T.CSV": lambda path: path.write_bytes(delimited(ROWS, delimiter=";").encode("utf-8-sig")),
    "all.csv": lambda path: path.write_bytes(delimited(ROWS, quoting=csv.QUOTE_ALL).encode()),
    "t.tsv": lambda path: path.write_bytes(delimited(ROWS, delimiter="\t").encode()),
    "pandas.csv.gz": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "zeros-lost.csv": lambda path: pd.DataFrame(ROWS).astype({"key": int}).to_csv(path),
    "integers.parquet": lambda path: pd.DataFrame(ROWS).astype({"key": int}).to_parquet(path),
    "coded.parquet": lambda path: pd.DataFrame(ROWS).astype({"key": "category"}).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_batch(laion, tmp_path, name):
    WRITERS[name](table := tmp_path / name)
    fields = [Column(table, column) for column in ("caption", "similarity", "n", "width")]
    captions, scores, numbers, widths = ShardDataset(laion, fields)[:]
    assert captions == CAPTIONS
    assert (scores.dtype, scores.tolist()) == (torch.float64, [n / 64 for n in NUMBERS])
    assert (numbers.dtype, numbers.tolist()) == (torch.int64, NUMBERS)
    assert widths.tolist() == [20 + n for n in NUMBERS]


@pytest.mark.parametrize("names", ["", "*.parquet", "*", "{00000..00002}.parquet", None])
def test_tables_are_named_as_shards_are(laion, names):
    table = laion.glob("*.parquet") if names is None else laion / names
    assert column_of(laion, Column(table, "caption")) == CAPTIONS


def test_tables_in_memory(laion):
    frame = pd.DataFrame(ROWS)
    for table in (pa.Table.from_pylist(ROWS), frame, frame.set_index("key")):
        field = pickle.loads(pickle.dumps(Column(table, "caption")))
        assert column_of(laion, field) == CAPTIONS
    before = Column(frame, "n")
    frame.loc[:, "n"] += 1
    assert column_of(laion, before).tolist() == NUMBERS
    assert column_of(laion, Column(frame, "n")).tolist() == [n + 1 for n in NUMBERS]


def test_a_table_in_memory_that_an_earlier_release_pickled(laion):
    data = pickle.dumps(Column(pa.Table.from_pylist(ROWS), "caption"), protocol=2)
    old, count = re.subn(rb"pyshard[\w.]+\n(?=InMemory)", b"pyshard._storage.tables.source\n", data)
    assert count == 1
    assert column_of(laion, pickle.loads(old)) == CAPTIONS


@pytest.mark.parametrize("way", WAYS)
def test_it_loads_with_workers(laion, way):
    dataset = ShardDataset(laion, {"n": "cls", "caption": Column(laion, "caption")})
    batches = list(make(way, dataset, 4, workers=2)[0])
    pairs = [pair for b in batches for pair in zip(b["n"].tolist(), b["caption"], strict=True)]
    assert sorted(pairs) == list(zip(NUMBERS, CAPTIONS, strict=True))


def test_a_spawned_process_is_not_sent_what_is_cached(laion, monkeypatch):
    field, unopened = (Column(pa.table({"key": [1], "v": [v]}), "v", default="") for v in "bc")
    dataset = ShardDataset(laion, (field,))
    seams.patch(monkeypatch, table_spawning_popen=object)
    dataset, field, unopened = pickle.loads(pickle.dumps((dataset, field, unopened)))
    assert (dataset[1], seams.columns_in_memory(field)) == (("b",), ["key"])
    assert ShardDataset(laion, (field, unopened))[1] == ("b", "c")


@pytest.mark.filterwarnings("ignore:.*entries cannot be stored")
def test_spawned_workers_get_a_table_in_memory_that_could_not_be_cached(laion, tmp_path):
    (tmp_path / "file").write_text("not a folder")
    field = Column(pa.Table.from_pylist(ROWS), "caption")
    dataset = ShardDataset(laion, (field,), cache_dir=tmp_path / "file/cache")
    ShardDataset(laion, (field,))  # Another dataset's cache does not help the workers.
    loader = torch.utils.data.DataLoader(
        dataset, len(dataset), num_workers=1, multiprocessing_context="spawn"
    )
    assert [list(captions) for (captions,) in loader] == [CAPTIONS]


def test_on_another_field(laion):
    by_uid = Column(laion, "caption", key="uid", on=Json(path="uid"))
    assert column_of(laion, by_uid) == CAPTIONS
    assert column_of(laion, Column(laion, "caption", key="n", on="cls")) == CAPTIONS
    uids = Column(laion, "uid")
    assert column_of(laion, Column(laion, "caption", key="uid", on=uids)) == CAPTIONS
    names = pa.table({"key": ["00", "01"], "name": ["even", "odd"]})
    for shift in (0, 1):  # The same code with other results is matched anew.
        on = pyshard.Label(transform=lambda n, shift=shift: (n + shift) % 2)
        expected = [("even", "odd")[(n + shift) % 2] for n in NUMBERS]
        assert column_of(laion, Column(names, "name", on=on)) == expected


def test_a_null_or_an_absent_row_is_missing(laion):
    table = pa.table({"key": [key_of(1), None, key_of(0), "", key_of(4)], "v": [1, 7, None, 8, 4]})
    with pytest.raises(ShardError, match=r"'000000000': .*its row in the Table has no value"):
        column_of(laion, Column(table, "v"))
    view = ShardDataset(laion, ("cls",)).subset([1, 2])
    with pytest.raises(ShardError, match=r"no row with the key '000000002'.*on_missing"):
        view.with_fields((Column(table, "v"),))
    assert view.subset([0]).with_fields((Column(table, "v"),))[0] == (1,)
    assert column_of(laion, Column(table, "v"), on_missing="drop").tolist() == [1, 4]
    doubled = Column(table, "v", default=-1, transform=lambda v: 2 * v, dtype=torch.int16)
    assert column_of(laion, doubled)[:4].tolist() == [-2, 2, -2, 8]
    assert column_of(laion, Column(table, "v", default=None))[:2] == [None, 1]


def test_a_state_knows_which_samples_had_a_row(laion):
    def loader(keys):
        field = Column(pa.table({"key": keys, "v": keys}), "v")
        return pyshard.Loader(ShardDataset(laion, (field,), on_missing="drop"), 1)

    loader([1, 0]).load_state_dict(state := loader([0, 1]).state_dict())
    with pytest.raises(ValueError, match="another dataset"):
        loader([0, 2]).load_state_dict(state)


def test_lists_of_numbers(laion):
    keys, lists = list(map(key_of, NUMBERS)), [[n, 0.5] for n in NUMBERS]
    table = pa.table({"key": keys, "v": pa.array(lists, pa.list_(pa.float32()))})
    assert column_of(laion, Column(table, "v")) == lists
    batch = column_of(laion, Column(table, "v", dtype=torch.float16))
    assert (batch.dtype, batch.tolist()) == (torch.float16, lists)
    with pytest.raises(ShardError, match=r"'000000000': column 'v'.*does not fit torch.int64"):
        column_of(laion, Column(table, "v", dtype=torch.int64))


def test_if_nothing_matches_a_key_from_each_side_is_shown(laion):
    message = f"like '000000000', but those files have keys like '{row_of(9)['uid']}'"
    for _ in range(2):  # The second time, the match is in the cache.
        with pytest.raises(ShardError, match=message):
            column_of(laion, Column(laion, "n", key="uid"), on_missing="drop")
    with pytest.warns(UserWarning, match=message):
        assert not column_of(laion, Column(laion, "n", key="uid", default=0)).any()


def test_keys_that_differ_in_their_zeros(dataset_of, tmp_path):
    dataset = dataset_of({"7.cls": "0", "007.cls": "1"}, on_missing="drop")
    with pytest.raises(ShardError, match="the integer key 7 matches several samples"):
        dataset.with_fields((Column(pa.table({"key": [7], "v": [1]}), "v"),))
    for text, expected in (("key,v\n007,a\n7,b\n", ["b", "a"]), ("key,v\n7,c\n", ["c"])):
        (table := tmp_path / f"{len(text)}.csv").write_text(text)
        assert dataset.with_fields((Column(table, "v"),))[:] == (expected,)


@pytest.mark.parametrize(
    ("suffix", "cells", "expected"),
    [
        ("csv", ["1", "", "2.5"], [1.0, None, 2.5]),
        ("csv", ["NA", " 1", "+2"], [None, 1, 2]),
        ("csv", ["1", "2", str(2**64 - 1)], [1, 2, 2**64 - 1]),
        ("csv", ["1", "2", str(2**70)], ["1", "2", str(2**70)]),
        ("csv", ["007", "NA", "a cat"], ["007", "NA", "a cat"]),
        ("csv", ["7", "007", "10"], ["7", "007", "10"]),
        ("jsonl", [1.5, float("nan"), 2], [1.5, float("nan"), 2.0]),
        ("jsonl", [[1], [], [0.5]], [[1.0], [], [0.5]]),
        ("jsonl", ["a", "cut \ud83d", "é"], ["a", "cut \ufffd", "é"]),
        ("csv", ["True", "false", "TRUE"], [True, False, True]),
        ("jsonl", [1, None, 2.5], [1.0, None, 2.5]),
        ("jsonl", [{"cat": 1}, None, {"dog": [2]}], [{"cat": 1}, None, {"dog": [2]}]),
        ("jsonl", ["one", ["a", "b"], [[0, "x"]]], ["one", ["a", "b"], [[0, "x"]]]),
        ("jsonl", [0.1, "-0.2", True], [0.1, "-0.2", True]),
        ("jsonl", [1, 2, 2**64 - 1], [1, 2, 2**64 - 1]),
        ("jsonl", ["2020-01-01"] * 3, ["2020-01-01"] * 3),
        ("parquet", [None, 1, 2.5], [None, 1.0, 2.5]),
    ],
)
@pytest.mark.parametrize("files", [1, 3])
def test_a_column_has_one_type(dataset_of, tmp_path, monkeypatch, suffix, cells, expected, files):
    seams.patch(monkeypatch, JSON_SAMPLE_ROWS=1)
    rows = [{"key": key, "v": cell} for key, cell in zip("abc", cells, strict=True)]
    for number, part in enumerate([rows] if files == 1 else [[row] for row in rows]):
        path = tmp_path / f"{number}.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(part), path)
        else:
            path.write_text((delimited if suffix == "csv" else json_lines)(part))
    field = Column(tmp_path / f"*.{suffix}", "v", default=None)
    dataset = dataset_of({f"{key}.cls": "0" for key in "abc"}, (field,))
    assert repr([value for (value,) in dataset]) == repr(expected)


@pytest.mark.parametrize(
    "text",
    ["key;v\r\n0;0,5\r\n1;2\r\n;\r\n", "key, v\n0, 0.5\n  \n1, 2", "\nv|key\n.5|0\n2.0| 1 \n"],
)
def test_csv_as_people_save_it(laion, tmp_path, text):
    (table := tmp_path / "t.csv").write_bytes(text.encode())
    assert column_of(laion, Column(table, "v"), on_missing="drop").tolist() == [0.5, 2]


def test_a_transform_receives_numbers_and_str_receives_the_cells(laion, tmp_path):
    (table := tmp_path / "t.csv").write_text("key,v\n0,1.10\n1,1e3\n2,NA\n3,\n")
    for transform, expected in ((repr, ["1.1", "1000.0"]), (str, ["1.10", "1e3", "NA"])) * 2:
        field = Column(table, "v", transform=transform)
        assert column_of(laion, field, on_missing="drop") == expected


def test_only_str_receives_the_text_of_a_doubtful_column(laion, tmp_path):
    (table := tmp_path / "t.csv").write_text("key;v\n0;0,5\n1;0.25\n")
    field = Column(table, "v", transform=str)
    assert list(column_of(laion, field, on_missing="drop")) == ["0,5", "0.25"]
    with pytest.raises(ShardError, match="transform=str"):
        column_of(laion, Column(table, "v", transform=lambda value: value == 0.5, default=0))
    with pytest.raises(ShardError, match="and no dtype"):
        column_of(laion, Column(table, "v", dtype=torch.float32, transform=abs, default=0))


def test_a_table_in_several_formats(laion, tmp_path):
    (tmp_path / "0.csv").write_text("key;v\n0;0,5\n")
    (tmp_path / "1.csv").write_text("key,v\n1,1.5\n")
    (tmp_path / "2.jsonl").write_text('{"key": "000000002", "v": 2}')
    assert cells_of(laion, tmp_path / "[012].*") == [0.5, 1.5, 2]


@pytest.mark.parametrize("last", [7, float("inf")])
def test_json_lines_in_many_blocks(laion, tmp_path, monkeypatch, last):
    seams.patch(monkeypatch, JSON_SAMPLE_ROWS=2, JSON_BLOCK_BYTES=128)
    values = [*range(29), last]
    rows = [{"key": key_of(n), "v": v, "other": [n, "a"]} for n, v in enumerate(values)]
    (table := tmp_path / "t.jsonl").write_text(json_lines(rows).replace("\n", "\n\n"), "utf-8-sig")
    assert column_of(laion, Column(table, "v")).tolist() == [values[n] for n in NUMBERS]


def test_the_table_is_read_once_and_again_when_it_changes(laion, tmp_path, monkeypatch):
    (table := tmp_path / "t.csv").write_text("key,v\n0,old\n")
    assert column_of(laion, Column(table, "v", default=""))[0] == "old"
    with monkeypatch.context() as patch:
        seams.patch(patch, read_table_column=None)
        assert column_of(laion, Column(table, "v", default=""))[0] == "old"
    table.write_text("key,v\n1,new\n")
    assert column_of(laion, Column(table, "v", default=""))[:2] == ["", "new"]


def test_a_cache_that_is_cut_short_or_gone_is_made_again(laion, tmp_path):
    field, cache = Column(laion, "caption"), tmp_path / "cache"
    pickled = pickle.dumps(ShardDataset(laion, (field,), cache_dir=cache))
    stored = [*cache.glob("columns-v4/*.arrow"), *cache.glob("matches-v4/*.npy")]
    assert len(stored) == 2
    for path in stored:
        path.write_bytes(path.read_bytes()[:-9])
    assert column_of(laion, field, cache_dir=cache) == CAPTIONS
    shutil.rmtree(cache)
    assert pickle.loads(pickled)[:][0] == CAPTIONS


def test_without_a_cache_each_process_has_its_own(laion, tmp_path):
    (tmp_path / "columns-v4").write_text("not a folder")
    with pytest.warns(UserWarning, match="entries cannot be stored"):
        assert column_of(laion, Column(laion, "caption"), cache_dir=tmp_path) == CAPTIONS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.parquet", b"not parquet", "cannot be read as parquet"),
        ("t.arrow", b"", "cannot be read as arrow"),
        ("t.csv", b"id,v\n0,1\n", r"no column 'key'. Its columns are \['id', 'v'\].*key="),
        ("t.csv", b"key,v,v\n0,1,2\n", "two columns named 'v'"),
        ("t.csv", b"key,v\n0,caf\xe9\n", "save it as UTF-8"),
        ("t.csv", b"key,v\xe9\n0,a\n", "the header.*save it as UTF-8"),
        ("t.csv", b"key,v\n0,a,b\n", "Expected 2 columns, but found 3. Put quotes around"),
        ("t.csv", b"key,v\n0,a,\n", "found 3. Remove the extra ',' at the end"),
        ("t.csv", b"key,v\n0\n", "found 1. Add the missing cells"),
        (
            "t.jsonl",
            b'[{"key": "0", "v": 1}]',
            r"line 1 is not a JSON object.*end its name in \.json",
        ),
        ("t.jsonl", b'{"key": 0.5, "v": 1}', "key column 'key' holds double"),
        ("t.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("t.csv.zip", b"PK", "Unpack another kind of archive"),
        ("t.jsonl", b'{"key": 0, "w": 1}', r"no column 'v'. Its columns are \['key', 'w'\]"),
        ("t.csv", b'key,v\n0,a\n1,"Open\n2,b\n', "quote that opens a cell in line 3"),
        ("t.xlsx", b"", "name must end in"),
    ],
)
def test_bad_tables_are_named(laion, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ShardError, match=f"{name}: .*{message}"):
        column_of(laion, Column(tmp_path / name, "v", default=0))


def test_bad_arguments(laion, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="contains no table"):
        column_of(laion, Column(tmp_path, "v"))
    with pytest.raises(TypeError, match="a pyarrow Table or a DataFrame, not dict"):
        Column({"a": 1}, "v")
    with pytest.raises(TypeError, match="on must be a field that gives text or an integer"):
        Column(laion, "n", on="jpg")
    with pytest.raises(TypeError, match="can only be matched by text or integers"):
        column_of(laion, Column(laion, "n", on=Json(path="similarity")))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="`tables` extra"):
        Column(laion, "n")


def test_many_rows_in_many_chunks(tmp_path, monkeypatch):
    seams.patch(monkeypatch, TABLE_CHUNK_ROWS=37)
    shards = numbered_shards(tmp_path, [300, 1, 400])
    order = np.random.default_rng(0).permutation(1000)
    table = pa.table({"key": [f"{n:06}" for n in order], "v": order})
    assert column_of(shards, Column(table, "v")).tolist() == list(range(701))


def cells_of(laion, table):
    return [v for (v,) in ShardDataset(laion, (Column(table, "v"),), on_missing="drop")]


@pytest.mark.parametrize(
    "captions",
    [['"Open', "b", "c"], ['"Up', "b", 'Pizza 12"'], ['"Hi" she said', '"Up', 'a 12" disc']],
)
def test_a_tsv_that_is_only_joined_with_tabs(laion, tmp_path, captions):
    lines = ["key\tv\ta,b,c,d", *(f"{n}\t{caption}\t" for n, caption in enumerate(captions))]
    (table := tmp_path / "t.tsv").write_text("\n".join(lines))
    assert cells_of(laion, table) == captions


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"key,v,n\xf6te\n0,a,caf\xe9\n1,b,\n", ["a", "b"]),
        (b"key, v, note\n0, a, caf\xe9\n1, b,\n", ["a", "b"]),
        (b'key\tv\t"in" size\n0\ta\t1\n1\tb\t2\n', ["a", "b"]),
        (b'key\tv\t"size\n0\ta\t1\n1\tb\t2\n', ["a", "b"]),
        (b'key,v,"in" size\n0,a,1\n1,"b",2\n', ["a", "b"]),
        (b"key,v, note\n0,  a,1\n1,b,2\n", ["  a", "b"]),
        (b"note,v, key\n1,  a, 0\n2,b, 1\n", ["  a", "b"]),
        (b'key, v\n0, \n1,\n2, "a, ,\n \nb"\n', ["", "a, ,\n \nb"]),
    ],
)
def test_an_irregular_csv(laion, tmp_path, content, expected):
    (table := tmp_path / "t.csv").write_bytes(content)
    assert cells_of(laion, table) == expected


@pytest.mark.parametrize("block", [1, 20, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_csv_in_many_blocks(laion, tmp_path, monkeypatch, block, newline):
    seams.patch(monkeypatch, CSV_BLOCK_CHARACTERS=block)
    texts = [("plain", ' a "b",', f"c{newline * 2}d", "猫")[n % 4] for n in range(30)]
    rows = [{"key": key_of(n), "v": text} for n, text in enumerate(texts)]
    text = f"Title{newline}{delimited(rows, lineterminator=newline)}{newline * 2}"
    (table := tmp_path / "t.csv").write_bytes(text.encode())
    assert cells_of(laion, table) == [texts[n] for n in NUMBERS]

    table.write_bytes(f'{text}30,"Open{newline}31,"b"{newline}'.encode())
    with pytest.raises(ShardError, match=f"opens a cell in line {text.count(newline) + 1} "):
        cells_of(laion, table)


def test_nothing_is_lost_to_the_type_of_the_first_rows(laion, tmp_path, monkeypatch):
    seams.patch(monkeypatch, JSON_SAMPLE_ROWS=1)
    table = tmp_path / "t.jsonl"
    table.write_text(json_lines([{"key": 0, "v": {"a": 1}}, {"key": 1, "v": {"a": 2, "b": 3}}]))
    assert cells_of(laion, table) == [{"a": 1}, {"a": 2, "b": 3}]
    table.write_text(json_lines([{"key": 0, "v": 0.5}, {"key": 1, "v": 2**60 + 1}]))
    assert cells_of(laion, table) == [0.5, 2**60 + 1]
    (table := tmp_path / "t.csv").write_text(f"key,v\n0,nan\n1,{2**60 + 1}\n")
    assert cells_of(laion, table) == [2**60 + 1]
    for n, kind in enumerate((pa.uint64(), pa.int32(), pa.uint8())):
        pq.write_table(pa.table({"key": [n], "v": pa.array([n], kind)}), tmp_path / f"{n}.parquet")
    assert cells_of(laion, tmp_path / "*.parquet") == [0, 1, 2]


def test_a_table_in_memory_is_known_by_all_its_content(laion):
    for word in ("cat", "dog"):
        words = pa.ListArray.from_arrays([0, 1], pa.array([word]).dictionary_encode())
        assert cells_of(laion, pa.table({"key": [0], "v": words})) == [[word]]
    field = Column(pa.table({"key": [0], "v": (shared := np.zeros(1))}), "v", default=0)
    for shared[0] in (1, 2):
        assert column_of(laion, field)[0] == shared[0]


def test_on_a_changed_key_and_not_on_a_place(laion):
    table = pa.table({"key": [f"{key_of(n)}.jpg" for n in NUMBERS], "v": NUMBERS})
    on = pyshard.Key(transform=lambda key: f"{key}.jpg")
    assert column_of(laion, Column(table, "v", on=on)).tolist() == NUMBERS
    with pytest.raises(TypeError, match="its values differ from one subset or epoch"):
        Column(table, "v", on=pyshard.Index())


def test_a_bad_member_for_on_follows_on_error(dataset_of):
    field = Column(pa.table({"key": [5], "v": [1]}), "v", on="cls", default=0)
    with pytest.raises(ShardError, match="'b': member 'cls'"):
        dataset_of({"a.cls": "5", "b.cls": "bad"}, (field,))
    assert list(dataset_of({"a.cls": "5", "b.cls": "bad"}, (field,), on_error="replace")) == [
        (1,),
        (0,),
    ]


def test_it_meets_members_in_a_batch(laion, dataset_of):
    both = ShardDataset(laion, (Column(laion, "caption"),)) + dataset_of({"a.txt": "own"}, ("txt",))
    assert both[:] == ([*CAPTIONS, "own"],)


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_dataset_of_a_sum_uses_its_own_cache_dir(tmp_path, in_memory):
    table = pa.table({"key": range(4), "score": [5, 6, 7, 8]})
    pq.write_table(table, path := tmp_path / "scores.parquet")
    fields = (Column(table if in_memory else path, "score"),)
    shards, caches = numbered_shards(tmp_path, [2, 2]), [tmp_path / "a", tmp_path / "b"]
    parts = [ShardDataset(s, ("cls",), cache_dir=c) for s, c in zip(shards, caches, strict=True)]
    total = sum(parts).with_fields(fields)
    assert pickle.loads(pickle.dumps(total))[:][0].tolist() == [5, 6, 7, 8]
    assert all(list(cache.glob("columns-*/*.arrow")) for cache in caches)

    other = numbered_shards(tmp_path / "other", [3])
    with pytest.raises(ShardError, match="share a key"):
        (parts[0] + ShardDataset(other, ("cls",), cache_dir=caches[1])).with_fields(fields)


def test_the_errors_of_values_name_only_what_the_user_gave(tmp_path):
    dataset = ShardDataset(numbered_shards(tmp_path, [4]), ("cls",))
    with pytest.raises(ShardError, match=r"lacks field Column\(.* has no value\. Pass"):
        dataset.values(Column(pa.table({"key": range(4), "x": [1, None, 3, 4]}), "x"))
    with pytest.raises(ShardError, match="It has the keys of 3 of the 4 samples"):
        dataset.values(Column(pa.table({"key": range(3), "x": [1, 2, 3]}), "x"))
    with pytest.raises(ShardError, match=r"no file for field Text\('caption'\)"):
        dataset.values(pyshard.Text("caption"))
