"""`pack` and `Column` read the same table files."""

import math
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import seams
from pyshard import Column, Json, Key, ShardDataset, ShardError
from seams import main
from shards import run_script

PACK = "pack", "in", "--out", "out"
ROWS = 'file_name,text,n\na.jpg,"a ""big"" café,\non two lines",1\nb.jpg,a 12" disc,2\n'
TEXTS = ['a "big" café,\non two lines', 'a 12" disc']


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "in").mkdir()
    for name in ("a.jpg", "b.jpg"):
        (folder / name).write_text(name)
    return folder / "metadata.csv"


def separated_by(delimiter):
    return ROWS.replace(",", delimiter).replace(f"é{delimiter}", "é,")


def packed(*fields):
    return ShardDataset("out", fields).subset(["a", "b"])[:]


def column(table, name, **options):
    return Column(table, name, key="file_name", on=Key(transform="{}.jpg".format), **options)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(ROWS.encode(), id="plain"),
        pytest.param(f"sep=;\r\n{separated_by(';')}".encode("utf-8-sig"), id="sep"),
        pytest.param(f'"Best" photos, 2\n\n{ROWS}'.encode(), id="title"),
        pytest.param(f"Text,,\n,,\n{ROWS}".encode(), id="title like a column"),
        pytest.param(ROWS.replace("file_name,text", "File Name,TEXT").encode(), id="capitals"),
        pytest.param(separated_by("|").encode(), id="bars"),
        pytest.param(separated_by(", ").encode(), id="spaces"),
        pytest.param(
            separated_by(", ").replace("file_name, text", '"file_name", "text"').encode(),
            id="spaces and quotes",
        ),
        pytest.param(separated_by("\t").encode("utf-16"), id="utf-16"),
        pytest.param(f"{ROWS},,\n \n,\n".encode(), id="blank rows"),
    ],
)
def test_both_read_a_csv_as_people_save_it(report, table, content):
    table.write_bytes(content)
    report(*PACK)
    for fields in (("txt", Json(path="n")), (column(table, "text"), column(table, "n"))):
        texts, numbers = packed(*fields)
        assert (texts, list(numbers)) == (TEXTS, [1, 2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'Title\nfile_name,text\na.jpg,"Open\nb.jpg,b\n', "quote that opens a cell in line 3"),
        (b"file_name,text\na.jpg,a\nb.jpg,b, c\n", "line 3 does not match the other lines"),
        (b"file_name,text,text\na.jpg,a,b\n", "two columns named 'text'"),
        (b"file_name,text\na.jpg,caf\xe9\n", "save it as UTF-8"),
        (ROWS.encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_both_refuse_a_broken_csv(report, refusal, table, content, message):
    report(*PACK)
    table.write_bytes(content)
    assert message in refusal(*PACK, "--force")
    with pytest.raises(ShardError, match=message):
        packed(column(table, "text"))


def write_cells(table, delimiter, cells):
    """Write two cells as one table for `pack`, and return that and a table of two files."""
    header = f"file_name{delimiter}v\n"
    rows = [f'{key}.jpg{delimiter}"{cell}"\n' for key, cell in zip("ab", cells, strict=True)]
    table.write_text(header + "".join(rows))
    parts = [table.parent.with_name(f"{number}.csv") for number in range(2)]
    for part, row in zip(parts, rows, strict=True):
        part.write_text(header + row)
    return table, parts


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["+0.5", "+1"], [0.5, 1.0]),
        (",", ["1.200", "3.400"], [1.2, 3.4]),
        ("\t", ["1.200", "3.400"], [1.2, 3.4]),
        (",", ["nan", "1"], [None, 1]),
        (",", ["-Inf", "5."], [-math.inf, 5.0]),
        (",", ["tRUE", "none"], [True, None]),
        (",", ["1" * 23, "1"], None),
        (",", ["-1", str(2**64 - 1)], None),
        (",", ["+4930123456", "1"], None),
        (",", ["NA", "None"], None),
        (",", ["2020-01-01", "[1, 2]"], None),
        (";", ["1.200", "0.125"], [1.2, 0.125]),
        (";", ["1.5", "1.200"], [1.5, 1.2]),
        (";", ["1,200", "1234,500"], [1.2, 1234.5]),
        (";", ["1,5E-05", "2"], [1.5e-5, 2.0]),
        ("\t", ["0,5", "1,234"], [0.5, 1.234]),
        ("|", ["2", "-0,5"], [2.0, -0.5]),
    ],
)
def test_both_read_the_same_numbers(capsys, table, delimiter, cells, expected):
    tables = write_cells(table, delimiter, cells)
    assert (main([*PACK, "--quiet"]), capsys.readouterr().err) == (0, "")
    fields = Json(), *(column(each, "v", default=None) for each in tables)
    rows = [(row["v"], *values) for row, *values in ShardDataset("out", fields).subset(["a", "b"])]
    assert repr(rows) == repr([(value,) * 3 for value in expected or cells])


@pytest.mark.parametrize(
    ("delimiter", "cells", "problem"),
    [
        (",", ["5", "0,5"], "'0,5' is not a plain number"),
        (",", ["5", "5%"], "'5%' is not a plain number"),
        (";", ["5", "1.234,5"], "'1.234,5' is not a plain number"),
        (";", ["1,5E-05", "0.25"], "'1,5E-05' has a comma and '0.25' has a dot"),
        (";", ["950", "1,234"], "the comma in '1,234' could be .* as 1234 or as 1,2340"),
        ("\t", ["1,234", "-12,345"], "the comma in '1,234' could be a thousands separator"),
        (";", ["NA", "1.200"], "the dot in '1.200' could be a thousands separator"),
        (",", ["0.5", str(2**60 + 1)], f"'0.5' makes .* could round '{2**60 + 1}'"),
        (",", ["1.10", "1.1"], "'1.1' and '1.10' would become the same number"),
    ],
)
def test_both_doubt_the_same_cells(capsys, table, delimiter, cells, problem):
    tables = write_cells(table, delimiter, cells)
    assert main([*PACK, "--quiet"]) == 0
    assert re.search(f"column 'v' is stored as text, because {problem}", capsys.readouterr().err)
    assert packed(Json(path="v")) == (cells,)
    for each in tables * 2:  # The second time, the column is in the cache.
        with pytest.raises(ShardError, match=f"csv: column 'v' looks like numbers, but {problem}"):
            packed(column(each, "v"))
        assert packed(column(each, "v", transform=str)) == (cells,)


def test_an_exact_name_is_preferred(report, table):
    table.write_text("file_name,Text,text\na.jpg,A,a\nb.jpg,B,b\n")
    report(*PACK)
    lower, upper = ["a", "b"], ["A", "B"]
    assert packed("txt", Json(path="Text")) == (lower, upper)
    assert packed(column(table, "text"), column(table, "Text")) == (lower, upper)


def test_only_pack_accepts_uneven_rows(report, table):
    table.write_text('file_name,text,note\na.jpg, "a, b",,,\nb.jpg," c"')
    report(*PACK)
    assert packed("txt", Json(path="note", default="absent")) == (["a, b", " c"], ["", "absent"])
    with pytest.raises(ShardError, match="line 2 does not match the other lines"):
        packed(column(table, "text"))


def test_pack_reads_parquet(report, table):
    rows = pa.table({"file_name": ["a.jpg", "b.jpg"], "text": TEXTS, "box": [[1], None]})
    pq.write_table(rows, table.with_suffix(".parquet"))
    report(*PACK)
    assert packed("txt", Json()) == (TEXTS, [{"box": [1]}, {"box": None}])


def test_only_csv_and_parquet_need_pyarrow(table, tmp_path):
    script = """
        import sys
        sys.modules["pyarrow"] = None
        from seams import main
        sys.exit(main(sys.argv[1:]))
    """

    def pack():
        env = seams.importable()
        return run_script(script, *PACK, "--force", cwd=tmp_path, env=env, check=False)

    table.write_text(ROWS, "utf-8")
    assert re.fullmatch(r'error: .*metadata.csv.*`pip install "\.\[tables]"`.*\n', pack().stderr)
    table.with_suffix(".jsonl").write_text('{"file_name": "a.jpg", "n": 1}')
    assert pack().returncode == 0
    table.with_suffix(".jsonl").write_bytes(b"\xe9")
    assert re.fullmatch("error: .*save it as UTF-8\n", pack().stderr)


def test_a_split_takes_its_rows_from_the_table_above(table):
    rows = "in/a.jpg,one\nin/b.jpg,two\nval/a.jpg,other\n"
    (table.parent.parent / table.name).write_text(f"file_name,text\n{rows}")
    assert main([*PACK, "--quiet"]) == 0
    assert list(packed("txt")[0]) == ["one", "two"]


def test_a_table_with_another_name_is_not_skipped(table, refusal):
    table.with_name("metadata1000.csv").write_text(ROWS)
    assert re.search(r"metadata1000\.csv.*named metadata\.csv.*Rename", refusal(*PACK))
    assert main([*PACK, "--layout", "images", "--quiet"]) == 0


def test_limits_of_a_classes_file(table, refusal):
    with open("classes.json", "w") as file:
        file.write("[" * 200_000)
    assert "cannot be read" in refusal(*PACK, "--classes", "classes.json")
    with open("classes.json", "w") as file:
        file.truncate((64 << 20) + 1)
    assert "limit of 64 MiB" in refusal(*PACK, "--classes", "classes.json")
