"""The advice about shards, indexes and caches leads to the right samples."""

import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import warnings
import zipfile
from pathlib import Path

import pytest
from advising import STRICT, epoch, quoted, quoted_options, refused, warned

import pyshard
import seams
from pyshard import Bytes, ShardDataset
from seams import main
from shards import encode, numbered_shards, picture, tar_bytes, write_tar

pytestmark = STRICT
TAR = tar_bytes({f"{n}.cls": str(n) for n in range(3)})
PNG = encode(picture(8, 8), "PNG")


def read(shards, **options):
    return epoch(ShardDataset(shards, {"label": "cls"}, **options))


def run_quoted(message, *arguments):
    """Run the first command that the message has in backticks."""
    program, *quoted_arguments = shlex.split(re.search("`(.*?)`", message)[1])
    arguments = [*quoted_arguments, *arguments]
    if program == "pyshard":
        assert main([*arguments, "--quiet"]) == 0
    elif shutil.which(program):
        subprocess.run([program, *arguments], check=True, timeout=30)
    else:
        pytest.skip(f"needs {program}")


@pytest.mark.parametrize(
    "content",
    [b"", bytes(2**21), b"<html>Sign in</html>", b"Access denied\n", TAR[:300]],
    ids=["empty", "zeros", "html", "text", "cut"],
)
def test_a_failed_download_is_repeated(content):
    Path("a.tar").write_bytes(content)
    assert re.search("download (the shard|or create it) again", refused(lambda: read("a.tar")))
    Path("a.tar").write_bytes(TAR)
    assert read("a.tar") == [0, 1, 2]


def test_a_truncated_shard():
    Path("a.tar").write_bytes(TAR[: 5 * 512])
    message = refused(lambda: read("a.tar"), "Download the shard again")
    options = quoted_options(message, r"pass (\S+) to keep")
    count = int(re.search(r"its (\d+) complete", message)[1])
    with pytest.warns(UserWarning, match="only the complete samples"):
        assert read("a.tar", **options) == list(range(count))
    Path("a.tar").write_bytes(TAR)
    assert read("a.tar") == [0, 1, 2]


def test_a_shard_that_was_compressed_twice():
    Path("a.tar.gz").write_bytes(gzip.compress(gzip.compress(TAR)))
    run_quoted(refused(lambda: read("a.tar.gz"), "on it once"), "a.tar.gz")
    assert read("a.tar") == [0, 1, 2]


@pytest.mark.skipif(not shutil.which("lz4"), reason="needs lz4")
def test_an_lz4_shard():
    Path("a.tar.lz4").write_bytes(subprocess.check_output(["lz4", "-c"], input=TAR, timeout=30))
    run_quoted(refused(lambda: read("a.tar.lz4"), "decompress it"), "a.tar.lz4", "a.tar")
    assert read("a.tar") == [0, 1, 2]


def test_a_zip_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("tars/a.tar", TAR)
        archive.writestr("images/a.png", PNG)
    message = refused(lambda: read("a.zip"), "unzip it", "pass the tars")
    shutil.unpack_archive("a.zip")
    assert read("tars") == [0, 1, 2]
    run_quoted(message, "images", "--out", "out")
    assert list(ShardDataset("out", (Bytes("png"),))) == [(PNG,)]


@pytest.mark.parametrize("given", ["images", "images/a.png"])
def test_images_instead_of_shards(given):
    Path("images").mkdir()
    Path("images/a.png").write_bytes(PNG)
    run_quoted(refused(lambda: read(given), "create shards"), "images", "--out", "out")
    assert list(ShardDataset("out", (Bytes("png"),))) == [(PNG,)]


def test_a_list_of_shards_under_another_name():
    Path("a.tar").write_bytes(TAR)
    Path("shards.tar").write_text("a.tar\n")
    refused(lambda: read("shards.tar"), "save it as a .txt file")
    assert read(Path("shards.tar").rename("shards.txt")) == [0, 1, 2]


def test_shards_in_subfolders():
    numbered_shards(Path("data/part"), [2, 1])
    assert read(quoted(refused(lambda: read("data")), "subfolders, use ('.*?')")) == [0, 1, 2]


def test_a_pattern_that_names_missing_shards():
    paths = numbered_shards(Path("data"), [1, 1, 1, 1])
    for path in paths[2:]:
        path.rename(path.name)
    refused(lambda: read("data/{0000..0003}.tar"), "download them", "a folder, a glob or a list")
    assert read("data") == read("data/*.tar") == read(paths[:2]) == [0, 1]
    for path in paths[2:]:
        shutil.move(path.name, path)
    assert read("data/{0000..0003}.tar") == [0, 1, 2, 3]


def test_an_unfinished_download():
    _, last = numbered_shards(Path("data"), [2, 1])
    partial = last.rename(f"{last}.part")
    refused(lambda: read("data"), "rename them", "a glob that ends in *.tar")
    assert read("data/*.tar") == [0, 1]
    partial.rename(last)
    assert read("data") == [0, 1, 2]


def test_a_shard_beside_its_compressed_copy():
    Path("a.tar").write_bytes(TAR)
    Path("a.tar.gz").write_bytes(gzip.compress(TAR))
    refused(lambda: read("."), "a glob that ends in *.tar")
    assert read("*.tar") == read("a.tar.gz") == [0, 1, 2]


def test_a_broken_link_to_a_shard():
    numbered_shards(Path("data"), [2])
    Path("data/1.tar").symlink_to("../elsewhere.tar")
    refused(lambda: read("data"), "fix or delete the link")
    write_tar(Path("elsewhere.tar"), {"2.cls": "2"})
    assert read("data") == [0, 1, 2]
    Path("data/1.tar").unlink()
    assert read("data") == [0, 1]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
def test_a_tar_of_links():
    Path("0.cls").write_text("0")
    Path("elsewhere").write_text("1")
    Path("1.cls").symlink_to("elsewhere")
    subprocess.run(["tar", "-cf", "a.tar", "0.cls", "1.cls"], check=True, timeout=30)
    run_quoted(refused(lambda: read("a.tar"), "linked files"), "-cf", "a.tar", "0.cls", "1.cls")
    assert read("a.tar") == [0, 1]


def test_a_tar_of_tars():
    write_tar(Path("outer.tar"), {"a.tar": TAR})
    refused(lambda: read("outer.tar"), "extract those and open them as the shards")
    Path("a.tar").write_bytes(ShardDataset("outer.tar", (Bytes("tar"),))[0][0])
    assert read("a.tar") == [0, 1, 2]


def test_file_names_with_dots():
    files = {"cat.1.png": PNG, "cat.2.png": PNG + b"2"}
    write_tar(Path("a.tar"), files)
    message = refused(lambda: ShardDataset("a.tar", ("png",)), "extract them and run")
    Path("in").mkdir()
    for name, content in files.items():
        Path("in", name).write_bytes(content)
    run_quoted(message, "in", "--out", "out")
    assert sorted(ShardDataset("out", (Bytes("png"),))) == [(PNG,), (PNG + b"2",)]


def test_a_shard_that_changes_while_it_is_open():
    (path,) = numbered_shards(Path("data"), [3])
    dataset = ShardDataset("data", {"label": "cls"})
    write_tar(path, {f"{n}.cls": str(n) for n in range(20, 40)})
    refused(lambda: epoch(dataset), "open the dataset again")
    assert read("data") == list(range(20, 40))


MANIFEST = Path("data/index/pyshard-index.json")


@pytest.mark.parametrize(
    "damage",
    [
        lambda: MANIFEST.write_text(json.dumps(json.loads(MANIFEST.read_text()) | {"version": 0})),
        lambda: MANIFEST.write_text(json.dumps(json.loads(MANIFEST.read_text()) | {"segments": 1})),
        lambda: next(MANIFEST.parent.glob("*.idx")).write_bytes(b"damaged"),
        lambda: Path("data/0000.tar").write_bytes(TAR[: 8 * 512]),
    ],
    ids=["version", "manifest", "segment", "shard"],
)
def test_a_published_index_is_written_again(damage):
    numbered_shards(Path("data"), [3])
    assert main(["index", "data", "--out", "data/index", "--quiet"]) == 0
    damage()
    with pytest.raises((pyshard.ShardError, UserWarning), match="`pyshard index") as caught:
        read(MANIFEST)
    run_quoted(str(caught.value), "data/index", "data")
    assert read(MANIFEST) == [0, 1, 2]


def test_a_published_shard_that_changes_but_keeps_its_size():
    numbered_shards(Path("data"), [3])
    assert main(["index", "data", "--out", "data/index", "--quiet"]) == 0
    write_tar(Path("data/0000.tar"), {"7.cls": "7", "8.cls": "8"})
    message = refused(lambda: read(MANIFEST), "if its index was published")
    run_quoted(message, "data/index", "data")
    assert read(MANIFEST) == [7, 8]


def test_an_index_of_a_compressed_shard(capsys):
    Path("a.tar.gz").write_bytes(gzip.compress(TAR))
    assert main(["index", "a.tar.gz", "--out", "index", "--quiet"]) == 1
    assert "Decompress this shard to a plain .tar" in capsys.readouterr().err
    Path("a.tar").write_bytes(TAR)
    assert main(["index", "a.tar", "--out", "index", "--quiet"]) == 0
    assert read("index/pyshard-index.json") == [0, 1, 2]


def test_the_limit_on_unpacked_shards(monkeypatch):
    Path("a.tar.gz").write_bytes(gzip.compress(TAR))
    monkeypatch.setenv("PYSHARD_UNPACK_LIMIT_GB", "0.000001")
    refused(lambda: read("a.tar.gz"), "increase that environment variable")
    monkeypatch.setenv("PYSHARD_UNPACK_LIMIT_GB", "1")
    assert read("a.tar.gz") == [0, 1, 2]


def test_a_cache_that_cannot_be_written(monkeypatch):
    Path("a.tar").write_bytes(TAR)
    monkeypatch.setenv("PYSHARD_CACHE_DIR", os.path.abspath("a.tar/cache"))
    warned(lambda: read("a.tar"), "Set cache_dir= or PYSHARD_CACHE_DIR")
    assert read("a.tar", cache_dir="first") == [0, 1, 2]
    monkeypatch.setenv("PYSHARD_CACHE_DIR", "second")
    assert read("a.tar") == [0, 1, 2]


def test_damaged_seek_tables():
    write_tar(Path("a.tar"), {"0.jpg": encode(picture(320, 320), quality=95)})
    fields = (pyshard.Image(transform=pyshard.transforms.CenterCrop(32)),)

    def pixels(**options):
        return ShardDataset("a.tar", fields, cache_dir="cache", **options)[0][0].tolist()

    expected = pixels()
    assert pixels(seek_tables=True) == expected
    for path in Path("cache").rglob("*.seek"):
        path.unlink()
        path.write_bytes(b"damaged")
    message = warned(pixels, "pass seek_tables=True")
    shutil.rmtree(Path("cache", re.search(r"delete the (\S+) folder", message)[1]))
    assert pixels(seek_tables=True) == expected


def test_a_shard_that_grows_too_much(monkeypatch):
    seams.patch(monkeypatch, UNPACK_GROWTH_FLOOR_BYTES=1)
    content = tar_bytes({"0.cls": "0", "0.bin": bytes(2**22)})
    Path("a.tar.gz").write_bytes(gzip.compress(content))
    refused(lambda: read("a.tar.gz"), "decompress it yourself and pass the plain tar")
    Path("a.tar").write_bytes(content)
    assert read("a.tar") == [0]


def test_a_folder_for_unpacked_shards_that_cannot_be_written():
    Path("a.tar.gz").write_bytes(gzip.compress(TAR))
    warnings.filterwarnings("ignore", "Cache entries cannot be stored")
    refused(lambda: read("a.tar.gz", cache_dir="a.tar.gz/cache"), "cache_dir", "a writable folder")
    assert read("a.tar.gz", cache_dir="cache") == [0, 1, 2]
