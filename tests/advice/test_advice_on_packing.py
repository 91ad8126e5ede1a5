"""The advice about mixed folders, sparse files and a Writer's place leads to the right samples."""

import multiprocessing
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import PIL.Image
import pytest
from advising import STRICT, create, epoch, refused

from pyshard import Bytes, ShardDataset, Text, Writer
from seams import main
from shards import picture

pytestmark = STRICT


@pytest.fixture
def pack(capsys):
    """Return a function that runs `pack`, and gives each sample's files or raises the error."""
    warnings.filterwarnings("ignore", "no sample has a file for field")

    def run(*options, folder="in", out="out", members=("jpg", "cls", "txt"), field=Text):
        capsys.readouterr()
        if main(["pack", folder, "--out", out, "--quiet", "--force", *options]):
            raise ValueError(capsys.readouterr().err)
        samples = ShardDataset(out, [field(member, default=None) for member in members])
        return {tuple(value for value in sample if value is not None) for sample in samples}

    return run


def test_images_of_which_some_have_a_caption(pack):
    create(ant := "in/ant/0.jpg", bee := "in/bee/0.jpg", caption := "in/bee/0.txt")
    refused(pack, "--layout captions", "--layout classes", "a caption, which may be empty")
    assert pack("--layout", "captions") == {(bee, caption)}
    assert pack("--layout", "classes") == {(ant, "0"), (bee, "1")}
    Path("in/ant/0.txt").touch()
    assert pack() == {(ant, ""), (bee, caption)}


def test_an_image_outside_the_class_folders(pack):
    create(ant := "in/ant/0.jpg", bee := "in/bee/0.jpg", loose := "in/0.jpg")
    refused(pack, "--layout classes to leave them out", "--layout images")
    assert pack("--layout", "classes") == {(ant, "0"), (bee, "1")}
    assert pack("--layout", "images") == {(ant,), (bee,), (loose,)}


def test_a_table_that_names_a_missing_image(pack):
    create("in/0.jpg")
    Path("in/metadata.csv").write_text("file_name,text\n0.jpg,a cat\n1.jpg,a dog")
    refused(pack, "pass --skip-missing")
    assert pack("--skip-missing") == {("in/0.jpg", "a cat")}


@pytest.mark.parametrize("is_train_packed", [False, True])
def test_a_split_that_lacks_a_class(pack, is_train_packed):
    warnings.filterwarnings("ignore", "some classes have a label but no images")
    create("in/train/ant/0.jpg", "in/train/bee/0.jpg", "in/train/cod/0.jpg")
    create(bee := "in/val/bee/0.jpg", cod := "in/val/cod/0.jpg")
    if is_train_packed:
        pack(folder="in/train", out="train")
    message = refused(lambda: pack(folder="in/val"))
    same, own = map(shlex.split, re.findall(r"pass (--classes .*?)(?:\. |$)", message))
    assert pack(*same, folder="in/val") == {(bee, "1"), (cod, "2")}
    assert pack(*own, folder="in/val") == {(bee, "0"), (cod, "1")}


def test_masks_in_a_folder_beside_the_images(pack):
    def packed(*options, **arguments):
        return pack(*options, members=("jpg", "png", "mask.png"), field=Bytes, **arguments)

    create(image := Path("in/images/0.jpg"), mask := Path("in/masks/0.png"))
    picture(32, 32).save(image)
    PIL.Image.new("L", (32, 32), 3).save(mask)
    pair = image.read_bytes(), mask.read_bytes()
    refused(packed, "the images' folder with --masks", "as in 0.mask.png", "pass --no-masks")
    assert packed("--masks", "in/masks", folder="in/images") == {pair}
    assert packed("--no-masks") == {pair[:1], pair[1:]}
    mask.rename("in/images/0.mask.png")
    mask.parent.rmdir()
    assert packed() == {pair}


@pytest.mark.usefixtures("_forked")
def test_a_writer_from_another_process():
    def in_child():
        refused(lambda: writer.write("1", {"cls": 1}), "in this process, with its own name=")
        with Writer("out", name="child") as own:
            own.write("1", {"cls": 1})

    with Writer("out") as writer:
        writer.write("0", {"cls": 0})
        (child := multiprocessing.Process(target=in_child, daemon=True)).start()
        child.join(60)
    assert (child.exitcode, epoch(ShardDataset("out", {"label": "cls"}))) == (0, [0, 1])


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("tar"), reason="needs GNU tar")
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_file(format):
    def members(*options):
        command = ["tar", f"--format={format}", *options, "-cf", "0.tar", "0.bin"]
        subprocess.run(command, check=True, timeout=60)
        return list(ShardDataset("0.tar", (Bytes("bin"),)))

    with Path("0.bin").open("wb") as file:
        file.seek(1 << 16)
        file.write(b"end")
    if Path("0.bin").stat().st_blocks * 512 > 1 << 16:
        pytest.skip("the file system has no sparse files")
    refused(lambda: members("--sparse"), "make the tar again without --sparse")
    assert members() == [(bytes(1 << 16) + b"end",)]
