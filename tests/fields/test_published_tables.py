"""Tables as datasets are published with them: repeated keys, JSON layouts, no header, any type."""

import datetime
import decimal
import gzip
import json
import shutil
import struct
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import pyshard
from pyshard import Column, Joined, Json, ShardDataset, ShardError, Text
from shards import write_tar

KEYS, CAPTIONS = ["a", "b", "c"], ["a cat", "two dogs, asleep", "a very old tree"]
FRAME = pd.DataFrame({"key": KEYS, "caption": CAPTIONS, "n": [1, 2, 3]})[::-1]
RECORDS = FRAME.to_dict("records")


def shard(path, keys=KEYS):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_tar(path, {f"{key}.json": json.dumps({"url": f"u/{key}"}) for key in keys})


@pytest.fixture(scope="module")
def tar(tmp_path_factory):
    return shard(tmp_path_factory.mktemp("abc") / "0.tar")


def values(shards, field, **options):
    return [value for (value,) in ShardDataset(shards, (field,), **options)]


@pytest.mark.parametrize(
    "cells",
    [["x", "y"], [0.5, float("nan")], [[1, 2], [3]], [{"w": 1}, {"w": None}], [True, False]],
)
def test_a_key_may_repeat_with_the_same_value(tar, cells):
    first, second = cells
    table = pa.table(
        {
            "url": ["u/a", "u/b", "u/a", "other", "u/b", "other", "u/c", "u/c"],
            "v": [first, second, first, first, second, second, None, None],
            "row": range(8),
        }
    )
    field = Column(table, "v", key="url", on=Json(path="url"), default=None)
    assert repr(values(tar, field)) == repr([first, second, None])
    with pytest.raises(ShardError, match="sample 'a': the key 'u/a' is in two rows, both in"):
        values(tar, Column(table, "row", key="url", on=Json(path="url")))


def test_the_advice_for_a_key_with_two_values(tar):
    frame = pd.concat([FRAME, pd.DataFrame({"key": ["b"], "caption": ["puppies"]})])
    with pytest.raises(ShardError, match="the key 'b' is in two rows") as error:
        values(tar, Column(frame, "caption"))
    first, second = error.value.cause.split("such as ")[1].split(" to get")[0].split(", or ")
    assert values(tar, Column(eval(first), "caption")) == CAPTIONS
    assert values(tar, Column(eval(second), "caption"))[1] == [CAPTIONS[1], "puppies"]
    without_b = ShardDataset(tar).subset([0, 2]).with_fields((Column(frame, "caption"),))
    assert without_b[:] == (CAPTIONS[::2],)


def write_pair(tar, table, keys=KEYS, rows=KEYS):
    """Write a shard and its table, whose values name the shard and the key."""
    shard(tar, keys)
    table.parent.mkdir(parents=True, exist_ok=True)
    cells = [f"{tar}:{key}" for key in rows]
    if table.suffix == ".tar":
        write_tar(table, {f"{key}.txt": cell for key, cell in zip(rows, cells, strict=True)})
    else:
        pd.DataFrame({"key": rows, "v": cells}).to_csv(table)
    return [f"{tar}:{key}" if key in rows else None for key in keys]


@pytest.mark.parametrize(
    ("tars", "tables"),
    [
        ("{}.tar", "{}.csv"),
        ("train.{}.tar", "meta/train.{}.csv.gz"),
        ("{}/0.tar", "{}/0.csv"),
        ("images/{}/0.tar", "meta/{}/0.csv"),
        ("{}/images/0.tar", "{}/meta/0.csv"),
        ("images/{}.tar", "captions/{}.tar"),
    ],
)
def test_each_shard_is_matched_to_the_file_of_its_name(tmp_path, tars, tables):
    tars, tables = ([tmp_path / name.format(n) for n in range(3)] for name in (tars, tables))
    expected = write_pair(tars[0], tables[0], rows=["c", "a", "b"])
    expected += write_pair(tars[1], tables[1], keys=[*KEYS, "d"], rows=["a", "c"])
    expected += write_pair(tars[2], tables[2], keys=[*KEYS, "d"], rows=[*KEYS, "d"])
    field = Column(tables[::-1], "v", default=None)
    if tables[0].suffix == ".tar":
        field = Joined(tables[::-1], Text(default=None))
    assert values(tars, field) == expected
    assert values(tars[2], field) == expected[7:]
    assert (ShardDataset(tars[2], (field,)) + ShardDataset(tars[0], (field,)))[:] == (
        expected[7:] + expected[:3],
    )


def test_the_advice_for_tables_with_other_names(tmp_path):
    tars, tables = ([tmp_path / name.format(n) for n in "01"] for name in ("{}.tar", "m{}.csv"))
    expected = write_pair(tars[0], tables[0]) + write_pair(tars[1], tables[1])
    with pytest.raises(ShardError, match=r"in .*m0.csv and in .*m1.csv.*after its shard, or open"):
        values(tars, Column(tables, "v"))
    parts = [ShardDataset(t, (Column(m, "v"),)) for t, m in zip(tars, tables, strict=True)]
    assert sum(parts)[:] == (expected,)
    renamed = [shutil.copy(m, t.with_suffix(".csv")) for t, m in zip(tars, tables, strict=True)]
    assert values(tars, Column(renamed, "v")) == expected


def test_files_that_have_the_names_of_the_shards_but_other_rows(tmp_path):
    tars = [shard(tmp_path / f"{n}.tar", range(100 * n, 100 * n + 100)) for n in (0, 1)]
    for name, keys in (("0.csv", range(71)), ("1.csv", range(70, 200))):
        pd.DataFrame({"key": keys, "v": keys}).to_csv(tmp_path / name)
    assert values(tars, Column(tmp_path, "v", default=-1)) == list(range(200))


def test_files_that_may_or_may_not_describe_only_their_own_shards(tmp_path):
    tars, tables = ([tmp_path / f"{n}.{end}" for n in "01"] for end in ("tar", "csv"))
    first = write_pair(tars[0], tables[0], keys="abcde", rows=list("abc"))
    second = write_pair(tars[1], tables[1], keys="abcde", rows=list("cde"))
    assert values(tars, Column(tables, "v", default=None)) == first + second
    with pytest.raises(
        ShardError, match=r"keys of 2 samples.*with its own file.*names that differ"
    ):
        values(tars[0], Column(tables, "v", default=None))
    assert values(tars[0], Column(tables[0], "v", default=None)) == first
    renamed = [shutil.copy(table, tmp_path / f"rows{table.name}") for table in tables]
    both = ShardDataset(tars[0]).subset([0, 4]).with_fields((Column(renamed, "v"),))
    assert both[:] == ([first[0], second[4]],)


def test_a_shard_without_a_table_does_not_take_that_of_another_folder(tmp_path):
    names = "train/0", "train/1", "val/0", "val/1"
    expected = [write_pair(tmp_path / f"{n}.tar", tmp_path / f"{n}.csv") for n in names]
    (tmp_path / "val/1.csv").unlink()
    field = Column(tmp_path / "*/*.csv", "v", default=None)
    assert values(tmp_path / "val", field) == expected[2] + [None] * 3


def test_a_repeat_inside_a_shards_own_table(tmp_path):
    expected = write_pair(tmp_path / "0.tar", tmp_path / "0.csv")
    expected += write_pair(tmp_path / "1.tar", table := tmp_path / "1.csv", rows=[*KEYS, "b"])
    assert values(tmp_path, Column(tmp_path, "v")) == expected
    table.write_text(table.read_text() + "9,c,other\n")
    with pytest.raises(ShardError, match=r"1.tar: sample 'c'.*both in .*1.csv"):
        values(tmp_path, Column(tmp_path, "v"))


LAYOUTS = {
    "by key": json.dumps(dict(zip(KEYS, CAPTIONS, strict=True))),
    "by file name": json.dumps({f"{r['key']}.jpg": r["caption"] for r in RECORDS}, indent=1),
    "objects by key": FRAME.set_index("key").to_json(orient="index"),
    "columns by key": FRAME.set_index("key").to_json(),
    "split by key": FRAME.set_index("key").to_json(orient="split"),
    "lists": json.dumps(FRAME.to_dict("list")),
    "wrapped": json.dumps({"info": {}, "images": [{"key": "a"}], "annotations": RECORDS}),
    "lines": FRAME.to_json(orient="records", lines=True),
    **{
        o: FRAME.to_json(orient=o, indent=2)
        for o in ("records", "columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_json_layouts(tar, tmp_path, layout):
    (table := tmp_path / "t.json").write_text(LAYOUTS[layout], "utf-8-sig")
    assert values(tar, Column(table, "caption")) == CAPTIONS


def test_two_lists_of_one_json_document(tar, tmp_path):
    labels = [{"key": key, "label": n} for n, key in enumerate(KEYS)]
    (table := tmp_path / "t.json").write_text(json.dumps({"x": labels, "y": RECORDS}))
    assert values(tar, Column(table, "label")) == [0, 1, 2]
    assert values(tar, Column(table, "caption")) == CAPTIONS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": "x", "b": "y", "a": "z"}', "the key 'a' is in two rows"),
        ('{"a": {"text": "x"}}', r"no column 'v'. Its columns are \['text', 'key'\]"),
        ('{"id": ["a"], "v": [1]}', r"no column 'key'. Its columns are \['id', 'v'\]"),
        ('{"key": ["a", "b"], "v": [1]}', "differ in length"),
        ('{"data": [{"id": "a", "v": 1}]}', r"none of the lists.*'data': \['id', 'v'\]"),
        ('{"x": [{"key": "a", "v": 1}], "y": [{"key": "a", "v": 2}]}', "2 of the lists"),
        ('[["a", 1]]', "numbered from 0"),
        ('["a", "b"]', "an object or an array for each row"),
        ('{"a": 1,\n}', "cannot be read as json.*line [12]"),
    ],
)
def test_json_that_is_no_table(tar, tmp_path, text, message):
    (table := tmp_path / "t.json").write_text(text)
    with pytest.raises(ShardError, match=message):
        values(tar, Column(table, "v", default=0))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("val.txt", "a.JPEG 65\nb.JPEG 970\r\n\nc.JPEG  230 \n", [65, 970, 230]),
        ("boxes.txt", "a 1 0.5\nb 2 0.5\nc 3 0.5\n", [1, 2, 3]),
        ("t.txt", "".join(f"{r['key']} {r['caption']}\n" for r in RECORDS), CAPTIONS),
        ("t.txt", FRAME.to_csv(sep="\t", header=False, index=False), CAPTIONS),
        ("t.csv", FRAME.to_csv(header=False, index=False), CAPTIONS),
        ("t.csv", "sep=;\na;0,5\nb;1,5\nc;2\n", [0.5, 1.5, 2]),
        ("t.csv", "a, x\nb, y\nc, z\n", ["x", "y", "z"]),
        ("t.json", FRAME.to_json(orient="values"), CAPTIONS),
        ("t.jsonl", '["a", 1]\n["b", 2]\n["c", 3]\n', [1, 2, 3]),
    ],
)
def test_a_table_without_a_header(tar, tmp_path, name, text, expected):
    (table := tmp_path / name).write_bytes(text.encode())
    with pytest.raises(ShardError, match=r"Column\(table, 1, key=0\)|numbered from 0"):
        values(tar, Column(table, "label"))
    assert values(tar, Column(table, 1, key=0)) == values(tar, Column(table, 1)) == expected
    with pytest.raises(ShardError, match=r"no column 3. It has [23], which count from 0"):
        values(tar, Column(table, 3))


def test_columns_by_number_in_other_tables(tar, tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    for table in (tmp_path / "t.parquet", FRAME, FRAME.set_axis(range(3), axis=1)):
        assert values(tar, Column(table, 2)) == [1, 2, 3]
    for name, key in ((1, "url"), ("v", 0), (-1, 0), (True, 0)):
        with pytest.raises(TypeError, match="number"):
            Column(FRAME, name, key=key)


def test_spaces_that_may_or_may_not_separate_columns(tar, tmp_path):
    (table := tmp_path / "t.txt").write_text("a red disc\nb blue disc\nc grey box\n")
    with pytest.raises(ShardError, match="Separate the columns with tabs"):
        values(tar, Column(table, 1))
    (named := tmp_path / "named.txt").write_text("key colour shape\n" + table.read_text())
    assert values(tar, Column(named, "colour")) == ["red", "blue", "grey"]
    table.write_text("a\tred disc\nb\tblue disc\nc\tgrey box\n")
    assert values(tar, Column(table, 1)) == ["red disc", "blue disc", "grey box"]


class Matrix(pa.ExtensionType):
    """A type of another package, like the Array2D of Hugging Face."""

    def __init__(self):
        super().__init__(pa.list_(pa.list_(pa.float32())), "example.matrix")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


BLOCKS = np.arange(72, dtype=np.float32).reshape(3, 2, 3, 4)
MATRICES = BLOCKS[..., 0].tolist()
WORDS = pa.DictionaryArray.from_arrays(
    pa.array([1, 0, 1], pa.uint32()), pa.array(["x", "y"], pa.string_view())
)
DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
TYPES = {
    "extension": (Matrix().wrap_array(pa.array(MATRICES, Matrix().storage_type)), MATRICES),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(BLOCKS), BLOCKS.tolist()),
    "permuted": (
        pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=[2, 0, 1]).wrap_array(
            pa.FixedSizeListArray.from_arrays(BLOCKS.ravel(), 24)
        ),
        BLOCKS.transpose(0, 3, 1, 2).tolist(),
    ),
    "null tensor": (
        pa.fixed_shape_tensor(pa.int8(), [1, 2]).wrap_array(
            pa.array([None, [1, 2], [3, 4]], pa.list_(pa.int8(), 2))
        ),
        [None, [[1, 2]], [[3, 4]]],
    ),
    "categories": (WORDS, list("yxy")),
    "lists of categories": (pa.ListArray.from_arrays([0, 2, 2, 3], WORDS), [["y", "x"], [], ["y"]]),
    "struct": (pa.StructArray.from_arrays([WORDS], ["w"]), [{"w": w} for w in "yxy"]),
    "runs": (pa.RunEndEncodedArray.from_arrays([2, 3], ["x", "y"]), list("xxy")),
    "list view": (pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())), [[1], None, [2, 3]]),
    "half": (pa.array(np.array([0.5, 1, 2], np.float16)), [0.5, 1, 2]),
    "dates": (pa.array(DAYS), DAYS),
    "periods": (
        pa.array(pd.period_range("2024-01", periods=3, freq="M").array),
        ["2024-01", "2024-02", "2024-03"],
    ),
}


@pytest.mark.parametrize("name", TYPES)
def test_arrow_types(tar, tmp_path, name):
    array, expected = TYPES[name]
    table = pa.concat_tables([pa.table({"key": KEYS, "v": array})] * 2)
    pa.feather.write_feather(table, tmp_path / "t.feather")
    for source in (table, tmp_path / "t.feather"):
        assert values(tar, Column(source, "v", default=None)) == expected


def test_tensors_and_decimals_with_a_dtype(tar, tmp_path):
    prices = [decimal.Decimal(text) for text in ("0.50", "1.25", "2.00")]
    table = pa.table(
        {"key": KEYS, "t": TYPES["tensor"][0], "m": TYPES["extension"][0], "d": prices}
    )
    pq.write_table(table, path := tmp_path / "t.parquet")
    frame = pd.DataFrame({"key": KEYS, "t": list(BLOCKS)})
    sources = (path, "t"), (frame, "t"), (path, "m"), (path, "d")
    batch = ShardDataset(tar, [Column(*source, dtype=torch.float32) for source in sources])[:]
    assert [v.tolist() for v in batch] == [*[BLOCKS.tolist()] * 2, MATRICES, [0.5, 1.25, 2]]


def test_keys_that_are_categories_or_uuids(tmp_path):
    table = pa.table({"key": WORDS[:2], "v": [1, 2]})
    assert values(shard(tmp_path / "0.tar", "xy"), Column(table, "v")) == [2, 1]
    uid = uuid.UUID(int=7)
    table = pa.table({"key": pa.uuid().wrap_array(pa.array([uid.bytes], pa.binary(16))), "v": [5]})
    assert values(shard(tmp_path / "1.tar", [uid]), Column(table, "v")) == [5]


def test_columns_that_a_parquet_file_implies(tar, tmp_path):
    pq.write_to_dataset(pa.table(FRAME), tmp_path / "hive", partition_cols=["n", "caption"])
    pd.DataFrame().to_parquet(tmp_path / "hive/empty.parquet")
    (tmp_path / "hive/empty.csv").touch()
    assert values(tar, Column(tmp_path / "hive/**/*", "caption")) == CAPTIONS
    assert values(tar, Column(tmp_path / "hive/**/*", "n")) == [1, 2, 3]
    pd.DataFrame({"v": KEYS}, pd.RangeIndex(1, 7, 2, name="key")).to_parquet(tmp_path / "t.parquet")
    assert values(shard(tmp_path / "0.tar", "53"), Column(tmp_path / "t.parquet", "v")) == [
        "c",
        "b",
    ]


def test_json_values_of_several_types_in_a_batch(tar, tmp_path):
    (table := tmp_path / "t.json").write_text('{"a": 0.5, "b": "-2", "c": 1}')
    assert ShardDataset(tar, (Column(table, "v"),))[:] == ([0.5, "-2", 1],)
    assert ShardDataset(tar, (Column(table, "v", transform=float),))[:][0].tolist() == [0.5, -2, 1]


UNDER_A_CAP = """
import resource, sys
import pyarrow.parquet, pyshard
with open("/proc/self/statm") as statm:
    cap = int(statm.read().split()[5]) * resource.getpagesize() + (2 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for table in sys.argv[2:]:
    try:
        pyshard.ShardDataset(sys.argv[1], (pyshard.Column(table, "v"),))
    except pyshard.ShardError as error:
        print(error.cause)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory needs Linux.")
def test_tables_that_expand_past_the_limits(tar, tmp_path):
    megabyte = "x" * (1 << 20)
    repeated = pa.DictionaryArray.from_arrays(np.zeros(6000, np.int32), [megabyte])
    table = pa.table({"key": range(6000), "v": repeated})
    pq.write_table(table, tmp_path / "repeats.parquet", store_schema=False)
    pa.feather.write_feather(table, tmp_path / "repeats.feather")
    zeros = pa.table({"key": [0], "v": [[0] * (1 << 17)]})
    pa.feather.write_feather(zeros, packed := tmp_path / "zeros.feather", "zstd")
    packed.write_bytes(
        packed.read_bytes().replace(
            struct.pack("<q", 1 << 20) + b"(", struct.pack("<q", 6 << 30) + b"("
        )
    )
    text = gzip.compress(megabyte.encode())
    for name in ("line.csv.gz", "line.jsonl.gz"):
        (tmp_path / name).write_bytes(text * 6000)
    (tmp_path / "row.csv").write_text(f"key,v\na,{megabyte * 17}\n")
    (tmp_path / "quoted.tsv").write_text('key\tv\na\t"' + f"{megabyte}\n" * 17 + '"\n')
    with (tmp_path / "document.json").open("wb") as sparse:
        sparse.truncate(3 << 30)
    expansion, row = "200 times its size plus 1 GiB", "longer than the limit of 16 MiB"
    limits = {
        "repeats.parquet": expansion,
        "repeats.feather": expansion,
        "zeros.feather": expansion,
        "line.csv.gz": row,
        "line.jsonl.gz": "longer than the limit of 256 MiB",
        "row.csv": row,
        "quoted.tsv": row,
        "document.json": "over the limit of 2 GiB",
    }
    command = [sys.executable, "-c", UNDER_A_CAP, tar, *(tmp_path / name for name in limits)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    causes = done.stdout.splitlines()
    assert len(causes) == len(limits), done.stderr
    assert [
        cause for cause, limit in zip(causes, limits.values(), strict=True) if limit not in cause
    ] == []


def test_the_range_index_of_a_whole_frame_is_not_applied_to_a_part(tmp_path):
    frame = pd.DataFrame({"v": list("wxyz"), "half": list("aabb")}, pd.RangeIndex(4, name="key"))
    frame.to_parquet(tmp_path / "t", partition_cols=["half"])
    tar = shard(tmp_path / "0.tar", "0123")
    with pytest.raises(ShardError, match=r"reset_index\(\)"):
        values(tar, Column(tmp_path / "t/half=b", "v", default=None))
    frame.reset_index().to_parquet(tmp_path / "u", partition_cols=["half"])
    assert values(tar, Column(tmp_path / "u/half=b", "v", default=None)) == [None, None, "y", "z"]


@pytest.mark.parametrize("orient", ["split", "columns", "index"])
def test_the_row_numbers_of_pandas_are_keys_only_on_request(tmp_path, orient):
    frame = pd.DataFrame({"uid": [1, 0], "v": ["one", "zero"]})
    frame.to_json(table := tmp_path / "t.json", orient=orient)
    tar = shard(tmp_path / "0.tar", "01")
    with pytest.raises(ShardError, match=r"no column 'key'.*key=\"index\""):
        values(tar, Column(table, "v"))
    assert values(tar, Column(table, "v", key="uid")) == ["zero", "one"]
    assert values(tar, Column(table, "v", key="index")) == ["one", "zero"]


def test_lists_of_objects_by_key(tar, tmp_path):
    text = '{"a": [{"x": 1, "y": 2}], "b": [], "c": null, "a": [{"y": 2, "x": 1}]}'
    (table := tmp_path / "t.json").write_text(text)
    assert values(tar, Column(table, "boxes", default=0)) == [[{"x": 1, "y": 2}], [], 0]


def test_integer_keys_of_a_json_object(tmp_path):
    (table := tmp_path / "t.json").write_text(json.dumps({7: "x", 100: "y"}))
    assert values(shard(tmp_path / "0.tar", ["007", "100"]), Column(table, "v")) == ["x", "y"]


@pytest.mark.parametrize(
    ("own", "stored"), [("./{}", "{}.jpg"), ("{}", "val/{}.JPEG"), ("x/{}", "{}")]
)
def test_the_advice_for_keys_in_another_folder(tmp_path, own, stored):
    tar = shard(tmp_path / "0.tar", map(own.format, KEYS))
    table = pa.table({"key": map(stored.format, KEYS), "v": CAPTIONS})
    with pytest.raises(ShardError, match="Make them equal") as error:
        values(tar, Column(table, "v"))
    on = eval(error.value.cause.rpartition("on=")[2], {"pyshard": pyshard})
    assert values(tar, Column(table, "v", on=on)) == CAPTIONS


def test_the_temporary_results_of_hugging_face_are_not_parts_of_a_table(tar, tmp_path):
    pa.feather.write_feather(FRAME, tmp_path / "data-00000-of-00001.arrow")
    pa.feather.write_feather(pa.table({"indices": [0]}), tmp_path / "cache-0123456789abcdef.arrow")
    assert values(tar, Column(tmp_path, "caption")) == CAPTIONS
