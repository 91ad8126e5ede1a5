"""Lists of shards, failed downloads and odd layouts, as they come."""

import gzip
import io
import json
import re
import shutil
import sys
import zipfile

import numpy as np
import PIL.Image
import pytest
import torch

import pyshard
import seams
from ordering import LABELS
from pyshard import Json, ShardDataset, ShardError, compat
from seams import main
from shards import encode, numbered_shards, picture, run, tar_bytes, write_tar

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd
from storage.remote.server import Server

NAMES = ["0000.tar", "0001.tar", "0002.tar"]
SPLIT = {"filenames": NAMES, "shard_lengths": [2, 3, 1], "num_samples": 6}


@pytest.fixture
def data(tmp_path):
    numbered_shards(tmp_path / "data", [2, 3, 1])
    return tmp_path / "data"


def open_lm_manifest(count):
    rows = ({"shard": f"{n:04}", count: size} for n, size in enumerate([2, 3, 1]))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def labels(shards):
    return ShardDataset(shards, ("cls",))[:][0].tolist()


@pytest.mark.filterwarnings("error", "ignore:.*remote shards have no index")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("_info.json", {"name": "a", "splits": {"validation": SPLIT}}),
        ("paths.json", NAMES),
        ("wids.json", {"wids_version": 1, "shardlist": [{"url": name} for name in NAMES]}),
        ("energon.json", {"shard_counts": dict(zip(NAMES, [2, 3, 1], strict=True))}),
        ("plain.txt", "\n".join(NAMES).encode()),
        ("notepad.txt", '\ufeff# mine\r\n 0000.tar \r\n\r\n"{0001..0002}.tar"\r\n'.encode()),
        ("powershell.txt", "\r\n".join(f"./{name}" for name in NAMES).encode("utf-16")),
        ("counts.list", b"0000.tar 2\n0001.tar,3\n0002.tar\t1\n"),
        ("manifest.jsonl", open_lm_manifest("num_sequences")),
        ("paths.jsonl.gz", gzip.compress("\n".join(map(json.dumps, NAMES)).encode())),
        ("pandas.csv", b",url,nsamples\n0,0000.tar,2\n1,0001.tar,3.0\n2,0002.tar,\n"),
        ("excel.csv", b"My shards;\r\n;\r\nShard;Count\r\n0000;2\r\n0001;3\r\n0002;1\r\n;\r\n"),
        ("other.tsv", b"size\tarchive\n9\t0000.tar\n9\t{0001..0002}.tar\n"),
        ("bare.csv", "\n".join(NAMES).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_lists_shards(data, name, content):
    (data / name).write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )
    assert labels(data / name) == list(range(6))
    with Server(data) as server:
        assert labels(f"{server.url}/{name}") == list(range(6))


def test_the_manifest_of_an_early_open_lm(data):
    for name in NAMES:
        (data / name).rename(data / f"shard_{name}")
    (data / "manifest.jsonl").write_bytes(open_lm_manifest("num_chunks"))
    assert labels(data / "manifest.jsonl") == list(range(6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("key,caption\n0,a cat", "does not list shards.*pyshard.Column"),
        ("key,shard\n0,0000.tar\n1,0000.tar", "lines 2 and 3 name the same shard"),
        ("images,labels\n0000.tar,0001.tar", "name different tars"),
        ("path,n\n0000.tar,2\n,3", "line 3 has no shard"),
        ("path,split\n0000.tar,train\n0001.tar,val", "as in a.csv#NAME"),
    ],
)
def test_a_table_that_is_no_plain_list_of_shards(data, text, cause):
    (data / "a.csv").write_text(text)
    with pytest.raises(ShardError, match=cause):
        labels(data / "a.csv")
    assert labels(sorted(data.iterdir())) == list(range(6))


def test_a_table_of_shards_with_splits(data):
    (data / "a.csv").write_text("path,split\n0000.tar,train\n0001.tar,val\n0002.tar,train")
    assert labels(f"{data}/a.csv#train") == [0, 1, 5]


def test_splits_are_never_joined(data):
    splits = {"train": {"filenames": NAMES[:2]}, "validation": {"filenames": NAMES[2:]}}
    (data / "_info.json").write_text(json.dumps({"splits": splits}))
    assert labels(f"{data}/_info.json#train") == list(range(5))
    assert labels(f"{data}/_info.json#validation") == [5]
    for name in ("_info.json", "_info.json#val"):
        with pytest.raises(ShardError, match=r"splits \['train', 'validation'\]; name one"):
            labels(f"{data}/{name}")
    assert labels(sorted(data.iterdir())) == list(range(6))


def test_a_text_list_never_runs_a_command(data):
    (data / "list.txt").write_text(f"pipe:touch {data}/made")
    with pytest.raises(ShardError, match="run only when you pass them yourself"):
        labels(data / "list.txt")


def test_lines_as_python_reads_them(data, monkeypatch):
    text = "".join(f"{data / name} \r\n\n" for name in NAMES)
    assert labels(text) == labels(io.StringIO(text).readlines()) == list(range(6))
    with pytest.raises(ValueError, match=r"set \$WDS_DATA"):
        compat.WebDataset("${DATA}/{0000..0002}.tar")
    monkeypatch.setenv("WDS_DATA", str(data))
    assert len(list(compat.WebDataset("${DATA}/{0000..0002}.tar"))) == 6


@pytest.mark.filterwarnings("error")
def test_all_that_a_shell_finds_beside_the_tars(data, tmp_path):
    main(
        ["index", str(data), "--out", f"{data}/index", "--counts", f"{data}/sizes.json", "--quiet"]
    )
    others = {"0000.parquet": "PAR1", "0000_stats.json": '{"count": 2, "status_dict": {}}'}
    others |= {"classes.json": '["cat"]', "README.md": "# Data", "notes.txt": "Made by me."}
    for name, text in others.items():
        (data / name).write_text(text)
    (data / "_tmp").mkdir()
    assert labels(sorted(data.iterdir())) == list(range(6))
    write_tar(data / "more" / "a.tar", {"6.cls": "6"})
    write_tar(data / "unsuffixed", {"7.cls": "7"})
    assert labels(sorted(data.iterdir())) == list(range(8))


@pytest.mark.filterwarnings("ignore:.*listed 2 times")
def test_a_name_beside_a_tar_that_stands_for_others_is_kept(data):
    (data / "all.json").write_text(json.dumps(NAMES))
    assert labels([data / "0000.tar", data / "all.json"]) == [0, 1, *range(6)]
    (data / "all.json").write_text(json.dumps(NAMES)[:-1])
    write_tar(data / "more/below/a.tar", {"6.cls": "6"})
    (data / "more/star.txt").write_text("*")
    for name, cause in [
        ("all.json", "as JSON"),
        ("more", "contains no tar"),
        ("more/star.txt", "no tar matches"),
    ]:
        with pytest.raises(ShardError, match=cause):
            labels([data / "0000.tar", data / name])


@pytest.mark.filterwarnings("ignore:.*remote shards have no index")
def test_gaps_are_counted_and_compat_goes_on(data):
    (data / "0001.tar").unlink()
    with Server(data) as server:
        for pattern in (f"{data}/{{0000..0003}}.tar", f"{server.url}/{{0000..0003}}.tar?sig=a"):
            message = (
                r"0001.tar: .*2 of the 4 shards are missing \(also 0003.tar\).*a glob or a list"
            )
            for open_ in (labels, lambda urls: compat.WebDataset(urls).with_length()):
                with pytest.raises(FileNotFoundError, match=message):
                    open_(pattern)
            assert len(list(compat.WebDataset(pattern, handler=compat.ignore_and_continue))) == 3
    with pytest.raises(FileNotFoundError, match="number of digits"):
        labels(f"{data}/{{0..2}}.tar")


def test_zstandard(data):
    whole = (data / "0001.tar").read_bytes()
    (data / "0001.tar").unlink()
    skipped = b"\x50\x2a\x4d\x18\x04\0\0\0four"  # As pzstd writes before each frame.
    packed = b"".join(skipped + zstd.compress(part) for part in (whole[:700], whole[700:]))
    (data / "0001.tar.zst").write_bytes(packed)
    assert labels(data) == list(range(6))
    for damaged, cause in ((packed[:-4], "cut short"), (packed[:20] + bytes(99), "corrupt")):
        (data / "0001.tar.zst").write_bytes(damaged)
        with pytest.raises(ShardError, match=cause):
            labels(data)


def test_zstandard_has_the_limit_of_the_others(tmp_path, monkeypatch):
    seams.patch(monkeypatch, UNPACK_GROWTH_FLOOR_BYTES=1000)
    (tmp_path / "a.tar.zst").write_bytes(zstd.compress(tar_bytes({"a.bin": bytes(5_000_000)})))
    with pytest.raises(ShardError, match="over the limit of 500 times"):
        labels(tmp_path)


def zipped():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "a" * 1000)
    return out.getvalue()


@pytest.mark.filterwarnings("ignore:.*remote shards have no index")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (zipped(), "a zip archive.*unzip it"),
        (b"\n<!DOCTYPE html>" + b" " * 2000, "HTML or XML.*with a login"),
        (b'{"error":"Unauthorized"}', "text, not a tar"),
        (b"Entry not found", "text, not a tar"),
        (b"", "empty.*download the shard again"),
        (bytes(3 << 20), "unfinished download"),
        (b"PAR1" + bytes(600), "pyshard.Column"),
        (gzip.compress(gzip.compress(tar_bytes({"a.cls": "1"}))), "still gzip"),
        (tar_bytes({"a.cls": "1" * 2000})[:1500], "cut short.*no complete sample"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_is_no_tar_is_named_and_salvage_is_not_offered(tmp_path, content, message):
    name = "a.tgz" if content.startswith(b"\x1f") else "a.tar"
    (tmp_path / name).write_bytes(content)
    with Server(tmp_path) as server:
        for shard in (tmp_path / name, f"{server.url}/{name}"):
            with pytest.raises(ShardError, match=message) as caught:
                labels(shard)
            assert "salvage" not in caught.value.cause


def test_salvage_is_offered_with_what_it_keeps(data):
    (data / "0001.tar").write_bytes((data / "0001.tar").read_bytes()[:4500])
    with pytest.raises(ShardError, match=r'"salvage" to keep its [12] complete samples'):
        labels(data)


@pytest.mark.parametrize("name", ["2.tar.part", "2.tar?download=true", "2.tar.1"])
def test_an_unfinished_download_in_a_folder_is_refused(data, name):
    (data / "0002.tar").rename(data / name)
    for shards in (data, f"{data}/*"):
        with pytest.raises(
            ShardError, match=f"unfinished or misnamed, such as .*{re.escape(name)}"
        ):
            labels(shards)
    assert labels(f"{data}/*.tar") == list(range(5))
    shutil.copy(data / name, data / "2.tar")  # The download was repeated, and finished.
    assert labels(data) == list(range(6))


@pytest.mark.parametrize("names", [["img.rf.3fa9.jpg"], ["f_1.2.jpg", "f_1.3.jpg"]], ids=str)
def test_the_first_dot_rule_is_named(tmp_path, capsys, names):
    shard = write_tar(tmp_path / "a.tar", dict.fromkeys(names, encode(picture(8, 8))))
    for field in ("jpg", pyshard.Image()):
        with pytest.raises(ShardError, match=r"splits at its first dot.*pyshard pack"):
            ShardDataset(shard, (field,))
    main(["check", str(shard), "--quiet"])
    assert re.search("warning: .*splits at its first dot", capsys.readouterr().out)


def test_check_tells_what_is_missing_and_what_it_did_not_judge(tmp_path, capsys):
    image, members = encode(picture(8, 8)), {}
    for n in range(4):
        members |= {
            f"{n}.{'png' if n else 'jpg'}": image,
            f"{n}.mp4": "text",
            f"{n}.left.jpg": image,
        }
        members |= {f"{n}.txt": "a caption"} if n != 2 else {"2.rare.txt": ""}
    shard = str(write_tar(tmp_path / "a.tar", members))
    assert main(["check", shard, "--quiet"]) == 0
    printed = capsys.readouterr().out
    assert "sample '2': it has no txt\n" in printed
    assert "read, but not decoded: mp4 (4)\n" in printed
    assert printed.endswith("0 bad samples, 1 missing member\n")
    main(["check", shard, "--json", "--quiet"])
    report = json.loads(capsys.readouterr().out)
    assert report["incomplete_samples"] == [{"shard": shard, "key": "2", "lacks": "txt"}]
    assert report["not_judged"] == {"mp4": 4}


def images_in(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(8, 8).save(folder / name)
    return str(folder)


def test_pack_names_the_folder_that_holds_the_classes(tmp_path, capsys):
    folder, out = (
        images_in(tmp_path / "data", "train/cat/a.jpg", "train/dog/a.jpg"),
        tmp_path / "out",
    )
    assert main(["pack", folder, "--out", str(out)]) == 1
    assert f"{folder}/train, pack that folder" in capsys.readouterr().err
    assert main(["pack", f"{folder}/train", "--out", str(out)]) == 0
    assert sorted(labels(out)) == [0, 1]


@pytest.mark.parametrize(
    ("name", "text", "width"),
    [
        (
            "jsonl",
            '{"file_name": "a.jpg", "text": "un \xe9, b", "w": 8}\n\n'
            '{"file_name": "./s/b.png", "text": "two"}',
            8,
        ),
        ("csv", '\ufefffile_name,text,w\r\na.jpg,"un \xe9, b",8\r\ns\\b.png,two\r\n,,\r\n', 8),
        ("csv", "My photos, 2\n\nFile Name;Caption;w\na.jpg; un \xe9, b; 8\ns/b.png;two", 8),
    ],
    ids=["jsonl", "csv", "semicolons"],
)
def test_pack_takes_the_hubs_metadata(tmp_path, name, text, width):
    folder = images_in(tmp_path / "data", "train/a.jpg", "train/s/b.png", "train/c.jpg")
    (tmp_path / "data/train" / f"metadata.{name}").write_bytes(text.encode())
    assert main(["pack", folder, "--out", str(tmp_path / "out"), "--layout", "captions"]) == 0
    dataset = ShardDataset(tmp_path / "out", ("__key__", "txt", Json(default=None)))
    assert sorted(dataset) == [("train/a", "un \xe9, b", {"w": width}), ("train/s/b", "two", None)]


def test_pack_invents_no_label_and_drops_no_text_of_a_table(tmp_path):
    folder = images_in(tmp_path / "data", "images/a.jpg", "images/b.jpg", "images/c.jpg")
    (tmp_path / "data/metadata.csv").write_text("file_name,label\nimages/a.jpg,1")
    assert main(["pack", folder, "--out", str(tmp_path / "plain"), "--quiet"]) == 0
    assert set(ShardDataset(tmp_path / "plain")["images/a"]) == {"__key__", "jpg", "json"}

    (tmp_path / "data/metadata.csv").write_text("file_name,text\nimages/a.jpg,row\nimages/b.jpg,b")
    (tmp_path / "data/images/a.txt").write_text("file")
    assert main(["pack", folder, "--out", str(tmp_path / "both"), "--layout", "captions"]) == 0
    sample = ShardDataset(tmp_path / "both")["images/a"]
    assert (sample["txt"], sample["json"]) == ("file", {"text": "row"})


def test_null_and_numbers_in_quotes(dataset_of):
    rows = [
        {"caption": None, "width": "512", "box": ["1.5", 2]},
        {"caption": "a", "width": 9, "box": [3, 4]},
    ]
    dataset = dataset_of({f"{n}.json": json.dumps(row) for n, row in enumerate(rows)})

    def batch(**options):
        return dataset.with_fields((Json(**options),))[:][0]

    assert batch(path="caption", default="") == [None, "a"]
    assert batch(path="caption", default="", on_null="default") == ["", "a"]
    assert batch(path="width", dtype=torch.int64).tolist() == [512, 9]
    assert batch(path="box", dtype=torch.float32).tolist() == [[1.5, 2], [3, 4]]
    assert batch(path="width") == ["512", 9]
    with pytest.raises(ShardError, match=r"the JSON value is null; give Json\(default="):
        batch(path="caption", on_null="default")
    with pytest.raises(ShardError, match="does not fit"):
        batch(path="box", dtype=torch.int64)


def test_a_float_tiff_keeps_its_values_as_a_mask(dataset_of):
    depth = np.linspace(0, 0.9, 12, dtype=np.float32).reshape(3, 4)
    PIL.Image.fromarray(depth).save(file := io.BytesIO(), "TIFF")
    dataset = dataset_of({"a.tif": file.getvalue()}, (pyshard.Mask("tif", dtype=torch.float32),))
    assert np.array_equal(dataset[0][0], depth)


def test_stats_can_be_reset(data):
    list(loader := pyshard.Loader(ShardDataset(data, LABELS), 4))
    assert loader.stats(reset=True)["samples"] == 6
    next(iter(loader))
    assert (loader.stats()["samples"], loader.stats()["batches"]) == (4, 1)


@pytest.mark.parametrize("wrapped", [False, True])
def test_ctrl_c_while_the_command_imports(tmp_path, wrapped):
    raising = "ImportError() from KeyboardInterrupt()" if wrapped else "KeyboardInterrupt"
    (tmp_path / "numpy.py").write_text(f"raise {raising}")
    result = run("-m", "pyshard", "info", "a.tar", cwd=tmp_path, check=False)
    assert (result.returncode, result.stderr) == (130, "interrupted\n")
