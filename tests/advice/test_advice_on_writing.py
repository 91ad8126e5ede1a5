"""The advice of Writer, write() and `pyshard pack` leads to shards with the right samples."""

import functools
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from advising import STRICT, create, epoch, quoted, refused

import pyshard
from pyshard import Array, Bytes, Json, Mask, ShardDataset, Text, Writer
from seams import main

pytestmark = STRICT
NUMBERS = np.arange(6).reshape(2, 3)


def write(members, key="0", folder="out", **options):
    with Writer(folder, **options) as writer:
        writer.write(key, members)


@pytest.mark.parametrize(
    ("extension", "value", "advice", "field"),
    [
        ("bin", NUMBERS, "Use npy or safetensors for an array", Array("npy")),
        ("bin", NUMBERS, "Use npy or safetensors for an array", Array("safetensors")),
        ("cls", 0.5, "json for plain values", Json("json")),
        ("bin", PIL.Image.fromarray(NUMBERS.astype(np.uint8)), "png or jpg", Mask("png")),
        ("json", "plain text", "use the extension txt", Text("txt")),
        ("npy", torch.ones(2).bfloat16(), "use the extension safetensors", Array("safetensors")),
        ("npy", ["a", "b"], "use the extension json", Json("json")),
        ("png", NUMBERS / 2, "use the extension npy", Array("npy")),
        ("png", PIL.Image.fromarray(NUMBERS.astype(np.int32) << 20), "tif or npy", Mask("tif")),
        ("png", PIL.Image.fromarray(NUMBERS.astype(np.int32) << 20), "tif or npy", Array("npy")),
    ],
)
def test_a_value_that_needs_another_extension(extension, value, advice, field):
    refused(lambda: write({extension: value}), advice)
    write({re.search(r"'(\w+)'", repr(field))[1]: value})
    ((stored,),) = ShardDataset("out", (field,))
    plain = [v.tolist() if torch.is_tensor(v) else np.asarray(v).tolist() for v in (stored, value)]
    assert plain[0] == plain[1]


def test_values_that_must_be_converted():
    masked = np.ma.masked_less(NUMBERS, 2)
    refused(lambda: write({"json": {3}}), "convert it to a list")
    refused(lambda: write({"npy": masked}), "its data and its mask as two members")
    refused(lambda: write({"TXT": "a"}), "in lower case")
    write({"json": [3], "data.npy": masked.data, "mask.npy": masked.mask, "txt": "a"})
    ((numbers, data, mask, text),) = ShardDataset("out", ("json", "data.npy", "mask.npy", "txt"))
    assert (numbers, text) == ([3], "a")
    assert np.ma.array(data.numpy(), mask=mask.numpy()).tolist() == masked.tolist()


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("v1.2/a.b", "replace those dots", "v1.2/a_b"),
        ("/data/a", "a relative path", "data/a"),
        ("__meta__/a", "rename the folder", "meta/a"),
        ("a\nb", "remove its control characters", "ab"),
        ("a" * 4000, "at most 3496 bytes", "a" * 3496),
        (7, 'such as f"{number:09}"', "000000007"),
    ],
    ids=["dots", "absolute", "meta", "control", "long", "number"],
)
def test_a_key_that_cannot_be_stored(wrong, advice, right):
    refused(lambda: write({"cls": 1}, wrong), advice)
    write({"cls": 1}, right)
    assert list(ShardDataset("out", ("__key__", "cls"))) == [(right, 1)]


def test_shards_that_exist_already():
    def stored():
        return epoch(ShardDataset("out", {"label": "cls"}))

    refused(lambda: Writer("out/a.tar"), "pass its parent folder")
    with Writer("out") as writer:
        writer.write("0", {"cls": 0})
        refused(lambda: writer.write("0", {"cls": 1}), "give each sample its own key")
        writer.write("1", {"cls": 1})
    refused(lambda: writer.write("2", {"cls": 2}), "create a new one")
    refused(lambda: Writer("out"), "give another name=", "delete the old shards")
    write({"cls": 2}, "2", name="more")
    assert stored() == [0, 1, 2]
    for path in Path("out").glob("*.tar"):
        path.unlink()
    write({"cls": 3})
    assert stored() == [3]


def test_a_copy_of_a_dataset(six):
    advice = "read the samples' files with pyshard.Bytes and write them with a pyshard.Writer"
    repeated = six.subset([4, 4])
    refused(lambda: repeated.write("out"), advice)
    with Writer("out") as writer:
        for number, members in enumerate(repeated.with_fields({"cls": Bytes("cls")})):
            writer.write(str(number), members)
    assert epoch(ShardDataset("out", {"label": "cls"})) == [4, 4]

    refused(lambda: six.write("out"), "Pass a new or empty folder")
    Path("empty").mkdir()
    assert epoch(ShardDataset(six.write("empty"), {"label": "cls"})) == list(range(6))


def test_a_copy_of_a_dataset_with_joined_values(six):
    write({"cls": 9}, "4", "other")
    joined = six.subset([4]).with_fields({"cls": pyshard.Joined("other", "cls")})
    message = refused(lambda: joined.write("copy"), "pass each sample to a pyshard.Writer")
    manifest = quoted(message.replace("...", "'copy'"), "call (dataset.*)", dataset=joined)
    assert list(ShardDataset(manifest, ("cls", "txt"))) == [(4, "caption 4")]
    with Writer("out") as writer:
        for sample in joined:
            writer.write("4", sample)
    assert list(ShardDataset("out", ("cls",))) == [(9,)]


@pytest.fixture
def pack(capsys):
    """Return a function that runs `pack`, and gives each image's `member` or raises the error."""

    def run(*options, folder="in", out="out", member="cls"):
        capsys.readouterr()
        if main(["pack", folder, "--out", out, "--quiet", *options]):
            raise ValueError(capsys.readouterr().err)
        return dict(iter(ShardDataset(out, (Text("jpg"), Text(member)))))

    return run


CLASSES = {"in/ant/0.jpg": "0", "in/bee/0.jpg": "1"}


def test_the_output_folder_of_pack(pack, monkeypatch):
    create(*CLASSES, "file")
    refused(lambda: pack(out="in/out"), "choose a folder outside it")
    refused(lambda: pack(out="file"), "a new or empty folder")
    assert pack() == CLASSES
    refused(pack, "choose another --out", "--force")
    assert pack(out="another") == pack("--force") == CLASSES
    create("out/notes.txt")
    refused(lambda: pack("--force"), "move it away")
    shutil.move("out/notes.txt", ".")
    assert pack("--force") == CLASSES

    Path("here").mkdir()
    monkeypatch.chdir("here")
    out = re.search("such as (.*)", refused(lambda: pack(folder="../in", out=".")))[1]
    assert pack(folder="../in", out=out) == CLASSES


def test_a_folder_that_is_one_level_too_high(pack):
    create(*(f"top/{path}" for path in CLASSES))
    message = refused(lambda: pack(folder="top"), "--layout images", "--layout classes")
    inner = re.search("are inside (.*), pack that folder", message)[1]
    assert pack(folder=inner) == {"top/in/ant/0.jpg": "0", "top/in/bee/0.jpg": "1"}
    assert list(pack("--layout", "classes", folder="top", out="one").values()) == ["0", "0"]
    assert len(pack("--layout", "images", folder="top", out="none", member="jpg")) == 2


def test_splits_with_different_classes(pack):
    create("in/train/ant/0.jpg", "in/train/cod/0.jpg", "in/val/bee/0.jpg", "in/val/cod/0.jpg")
    first = re.search("separately, such as (.*?);", refused(pack))[1]
    assert pack(folder=first, out="train") == {"in/train/ant/0.jpg": "0", "in/train/cod/0.jpg": "1"}
    refused(lambda: pack(folder="in/val"), "pack both with --classes FILE")
    Path("classes.txt").write_text("ant\nbee\ncod")
    warnings.filterwarnings("ignore", "some classes have a label but no images")
    for split in ("train", "val"):
        found = pack("--classes", "classes.txt", "--force", folder=f"in/{split}", out=split)
        assert found[f"in/{split}/cod/0.jpg"] == "2"


@pytest.mark.parametrize(
    ("content", "advice"),
    [(b"ant", "Add it there"), (b"ant\nbee\nant", "keep one"), (b"\xe9", "a UTF-8 text file")],
)
def test_a_file_of_classes(pack, content, advice):
    create(*CLASSES)
    Path("classes.txt").write_bytes(content)
    refused(lambda: pack("--classes", "classes.txt"), advice)
    Path("classes.txt").write_text("ant\nbee")
    refused(lambda: pack("--classes", "classes.txt", "--layout", "images"), "remove one of the two")
    assert pack("--classes", "classes.txt") == CLASSES


@pytest.mark.parametrize(
    ("layout", "advice", "files", "member", "expected"),
    [
        ("classes", "create one for each class", ["in/a/0.jpg"], "cls", {"in/a/0.jpg": "0"}),
        ("captions", "cat.jpg in cat.txt", ["in/cat.txt"], "txt", {"in/cat.jpg": "in/cat.txt"}),
    ],
)
def test_a_layout_that_finds_nothing(pack, layout, advice, files, member, expected):
    create("in/cat.jpg")
    refused(lambda: pack("--layout", layout), advice, "--layout images")
    assert list(pack("--layout", "images", out="plain", member="jpg")) == ["in/cat.jpg"]
    create(*files)
    assert pack("--layout", layout, member=member) == expected


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ("image,text\n0.jpg,a cat", "Rename the column of image paths to file_name"),
        ("file_name,text\n0.jpg,a cat\n,a dog", "delete the row"),
        ("file_name,text\n0.jpg,a cat\n0.jpg,a dog", "delete one"),
        ("file_name,text\n0.jpg,a cat\n1.jpg,a dog", "Fix them"),
    ],
)
def test_a_table_of_captions(pack, table, advice):
    create("in/0.jpg")
    Path("in/metadata.csv").write_text(table)
    refused(pack, advice)
    Path("in/metadata.csv").write_text("file_name,text\n0.jpg,a cat")
    assert pack(member="txt") == {"in/0.jpg": "a cat"}


def test_masks_that_pack_cannot_match(pack):
    with_masks = functools.partial(pack, "--masks", "masks", member="mask.png")
    create("in/0.jpg", "masks/a/0.png")
    refused(with_masks, "its image's name and subfolder")
    Path("masks/a/0.png").rename("masks/0.png")
    create("masks/0_mask.png")
    refused(with_masks, "remove one of the two files")
    Path("masks/0_mask.png").unlink()
    assert with_masks() == {"in/0.jpg": "masks/a/0.png"}
