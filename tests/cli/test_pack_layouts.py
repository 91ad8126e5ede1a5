"""What `pack` makes of classes, splits, captions, masks and tables, and what it refuses."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from pyshard import Bytes, ShardDataset

PACK = "pack", "in", "--out", "out"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(*paths):
    """Each file holds its own path."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(path), "utf-8")


def member(shards, name):
    """That member's text, or None, by key."""
    dataset = ShardDataset(shards, ("__key__", Bytes(name, default=None)))
    return {key: None if content is None else content.decode() for key, content in dataset}


def advised_classes(message):
    return [
        shlex.split(found)[0] for found in re.findall(r"pass --classes (.*?)(?:\. |\n)", message)
    ]


@pytest.mark.parametrize(
    ("train", "val", "packs_train"),
    [("d/train", "d/val", True), ("d/train2017", "d/val2017", False), ("a/big", "b/small", True)],
)
def test_a_split_that_lacks_a_class(report, refusal, train, val, packs_train):
    create(*(f"{train}/{c}/0.jpg" for c in ("ant", "bee", "cod")))
    create(*(f"{val}/{c}/0.jpg" for c in ("ant", "cod")))
    if packs_train:
        report("pack", train, "--out", "shards/first")
    message = refusal("pack", val, "--out", "shards/second")
    assert "only one of them has 'bee'" in message
    for classes, label in zip(advised_classes(message), "21", strict=True):
        report("pack", val, "--out", "shards/second", "--classes", classes, "--force")
        assert member("shards/second", "cls") == {"ant/0": "0", "cod/0": label}


def test_a_split_with_an_extra_class_and_splits_that_agree(report, refusal):
    create("train/ant/0.jpg", "train/bee/0.jpg", "val/ant/0.jpg", "val/bee/0.jpg")
    create("test/ant/0.jpg", "test/asp/0.jpg", "other/asp/0.jpg", "other/owl/0.jpg")
    for name in ("train", "val", "other"):
        report("pack", name, "--out", f"shards/{name}")
    assert "pack both with --classes FILE" in refusal("pack", "test", "--out", "elsewhere/test")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "\ufeffsea cod \r\nbee\r\n\r\ne\u0301lan/\r\n"),
        ("classes.json", '["sea cod", "bee", "\xe9lan"]'),
        ("class_to_idx.json", '{"bee": 1, "\xe9lan": 2, "sea cod": 0}'),
        ("id2label.json", '{"1": "bee", "2": "\xe9lan", "0": "sea cod"}'),
    ],
    ids=["text", "list", "class_to_idx", "id2label"],
)
def test_a_file_of_classes_gives_the_labels(report, name, text):
    create("in/\xe9lan/0.jpg", "in/sea cod/0.jpg")
    Path(name).write_bytes(text.encode())
    assert report(*PACK, "--classes", name)["classes"] == 3
    assert member("out", "cls") == {"sea cod/0": "0", "\xe9lan/0": "2"}
    assert json.loads(Path("out/classes.json").read_text())[:2] == ["sea cod", "bee"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.txt", "ant", "has the class 'bee', which is not among"),
        ("c.txt", "ant\nbee\nant", "'ant' 2 times"),
        ("c.json", '{"ant": 1, "bee": 2}', "not the numbers from 0 to 1"),
        ("c.json", "[1, 2]", "not all strings"),
    ],
)
def test_a_file_of_classes_that_does_not_fit(refusal, name, text, cause):
    create("in/ant/0.jpg", "in/bee/0.jpg")
    Path(name).write_text(text)
    assert cause in refusal(*PACK, "--classes", name)


@pytest.mark.parametrize(
    "folders",
    [
        ("train/cat", "val/cat"),
        ("Train2017", "Test2017"),
        ("cat/x_train", "cat/x_valid", "dog"),
        ("trainA", "trainB", "testA", "testB"),
    ],
)
def test_splits_are_not_packed_together(report, refusal, folders):
    create(*(f"in/{folder}/0.jpg" for folder in folders))
    for layout in ([], ["--layout", "images"]):
        assert re.search("contains the splits.*--ignore-splits", refusal(*PACK, *layout))
    assert report(*PACK, "--ignore-splits")["samples"] == len(folders)


def test_classes_that_only_resemble_splits_or_masks(report):
    names = ["train", "train_station", "test_tube", "valley", "mask", "owl", "pug", "ram"]
    create(*(f"in/{name}/0.jpg" for name in names))
    assert report(*PACK)["classes"] == len(names)


@pytest.mark.parametrize("captioned", [1, 2, 3])
def test_only_some_images_have_captions(report, refusal, captioned):
    create(*(f"in/{n}.jpg" for n in range(4)), *(f"in/{n}.txt" for n in range(captioned)))
    assert re.search(f"{captioned} of the 4 .*--layout captions.*--layout images", refusal(*PACK))
    assert report(*PACK, "--layout", "captions")["samples"] == captioned
    assert report(*PACK, "--layout", "images", "--force")["samples"] == 4
    for n in range(4):
        Path(f"in/{n}.txt").touch()
    report(*PACK, "--force")
    assert sorted(member("out", "txt").values()) == [""] * (4 - captioned) + [
        f"in/{n}.txt" for n in range(captioned)
    ]


def test_images_outside_the_classes(report, refusal):
    create("in/ant/0.jpg", "in/bee/0.jpg", "in/loose.jpg")
    assert "such as loose.jpg, are not in a class folder" in refusal(*PACK)
    assert report(*PACK, "--layout", "classes")["samples"] == 2
    assert report(*PACK, "--layout", "images", "--force")["samples"] == 3


def test_one_folder_of_images_beside_others_is_no_class(refusal):
    create("in/images/0.jpg", "in/boxes/0.xml")
    assert "all images would get one label" in refusal(*PACK)


@pytest.mark.parametrize(
    "damage",
    [
        lambda: Path("in/1.jpg").symlink_to("nowhere"),
        lambda: Path("in/1.jpg").touch(),
        lambda: Path("in/more").symlink_to("nowhere"),
        lambda: Path("in/metadata.csv").write_text("file_name,n\n0.jpg,0\n1.jpg,1"),
        lambda: create("in/0.mask.png", "in/1.mask.png"),
    ],
    ids=["image", "empty", "folder", "row", "mask"],
)
def test_a_missing_image_is_not_passed_over(report, refusal, damage):
    create("in/0.jpg")
    damage()
    assert "--skip-missing" in refusal(*PACK)
    assert report(*PACK, "--skip-missing")["samples"] == 1


@pytest.mark.parametrize(
    ("image", "mask", "name"),
    [
        ("{}.jpg", "{}.mask.png", "mask.png"),
        ("{}.jpg", "{}.jpg.mask.png", "mask.png"),
        ("{}.jpg", "{}.depth.PNG", "depth.png"),
        ("{}.jpg", "{}_mask.JPEG", "mask.jpg"),
        ("{}.jpg", "{}-segmentation.png", "segmentation.png"),
        ("{}_sat.jpg", "{}_mask.png", "mask.png"),
        ("image_{}.jpg", "mask_{}.png", "mask.png"),
    ],
)
def test_a_mask_beside_its_image_joins_its_sample(report, image, mask, name):
    create(*(f"in/{pattern.format(n)}" for n in range(2) for pattern in (image, mask)))
    assert report(*PACK)["masks"] == {name: 2}
    assert sorted(ShardDataset("out", (Bytes("jpg"), Bytes(name)))) == [
        (f"in/{image.format(n)}".encode(), f"in/{mask.format(n)}".encode()) for n in range(2)
    ]


@pytest.mark.parametrize(
    ("image", "mask", "name"),
    [
        ("images/{}.jpg", "masks/{}.jpg", "mask.jpg"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "mask.png"),
        ("seg/img/{}.jpg", "seg/mask/{}_mask.png", "mask.png"),
        ("left/{}_leftImg8bit.jpg", "gtFine/{}_gtFine_labelIds.png", "gtfine_labelids.png"),
        ("{}.jpg", "masks/{}.png", "mask.png"),
        ("{}.jpg", "{}.png", "mask.png"),
    ],
)
def test_other_masks_need_an_option(report, refusal, image, mask, name):
    create(*(f"in/{pattern.format(n)}" for n in range(2) for pattern in (image, mask)))
    assert re.search("looks like a mask.*--masks.*--no-masks", refusal(*PACK))
    report("pack", Path("in", image).parent, "--out", "out", "--masks", Path("in", mask).parent)
    assert sorted(member("out", name).values()) == [f"in/{mask.format(n)}" for n in range(2)]
    assert report(*PACK, "--no-masks", "--layout", "images", "--force")["samples"] == 4


@pytest.mark.parametrize(
    ("suffix", "captions"),
    [(".flipped", None), ("_alpha", None), ("_alpha", "files"), ("_gt", "files"), ("_gt", "table")],
)
def test_a_file_that_may_be_an_image_of_its_own_needs_an_option(report, refusal, suffix, captions):
    stems = ["0", "1", f"0{suffix}", f"1{suffix}"]
    create(*(f"in/{stem}.jpg" for stem in stems))
    if captions == "files":
        create(*(f"in/{stem}.txt" for stem in stems))
    if captions == "table":
        Path("in/metadata.csv").write_text(
            "file_name,text" + "".join(f"\n{s}.jpg,a" for s in stems)
        )
    advice = re.search(r"pass (--masks .*?)\. .*--no-masks", refusal(*PACK))[1]
    assert report(*PACK, *shlex.split(advice))["masks"] == {f"{suffix[1:]}.jpg": 2}
    assert report(*PACK, "--force", "--no-masks")["samples"] == 4

    create(*(f"masks/{stem}.png" for stem in stems))
    assert report(*PACK, "--force", "--masks", "masks")["masks"] == {"mask.png": 4}


def test_masks_for_only_a_few_images(report, refusal):
    create(*(f"in/{n}.jpg" for n in range(9)), "in/0.mask.png")
    assert report(*PACK)["samples"] == 9

    Path("in/0.mask.png").rename("in/0_mask.png")  # It could be a photo of someone in a mask.
    assert "only 1 of 9 images have such a file" in refusal(*PACK, "--force")
    assert report(*PACK, "--force", "--masks", "in")["samples"] == 9
    assert report(*PACK, "--force", "--no-masks")["samples"] == 10

    Path("in/0_mask.png").unlink()
    PIL.Image.new("P", (2, 2)).save("in/0.png")
    assert "0.png looks like a mask" in refusal(*PACK, "--force")


def draw(pattern, mode, levels, side=16):
    for n in range(3):
        path = Path("in", pattern.format(n))
        path.parent.mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(n).integers(0, levels, (side, side), np.uint8)
        PIL.Image.fromarray(values).convert(mode).save(path)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        (("train/{}.png", "RGB", 256), ("trainannot/{}.png", "L", 12)),
        (("image_2/{}.png", "RGB", 256), ("semantic/{}.png", "L", 30)),
        (("a/{}.jpg", "RGB", 256), ("b/{}.png", "P", 256)),
        (("a/{}.png", "RGB", 256), ("b/{}.png", "RGB", 5)),
        (("a/{}.png", "L", 256), ("b/{}.png", "L", 2)),
        (("Image_{}.jpg", "RGB", 256), ("Image_{}_1stHO.png", "1", 256)),
    ],
)
def test_masks_are_recognised_by_their_content(report, refusal, image, mask):
    draw(*image)
    draw(*mask)
    assert f"{mask[0].format(0)} looks like a mask" in refusal(*PACK)
    assert report(*PACK, "--no-masks")["samples"] == 6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("cat/{}.jpg", "RGB", 256), ("dog/{}.jpg", "L", 2)),
        (("0/{}.png", "L", 256), ("1/{}.png", "L", 256)),
        (("0/{}.png", "L", 2), ("1/{}.png", "L", 40)),
        (("photo/{}.jpg", "RGB", 256), ("sketch/{}.png", "L", 2, 20)),
    ],
)
def test_classes_may_number_their_files_alike(report, first, second):
    draw(*first)
    draw(*second)
    assert report(*PACK)["classes"] == 2


def test_masks_that_cannot_be_matched(refusal):
    create("in/a/image.png", "in/a/mask.png", "in/b/image.png", "in/b/mask.png", "other/0.png")
    assert "a/mask.png looks like a mask" in refusal(*PACK)
    assert "has a mask in" in refusal(*PACK, "--masks", "other")


@pytest.mark.filterwarnings("ignore:.*would become the same number")
def test_a_csv_gives_the_values_that_json_lines_give(report):
    columns = {
        "text": (["42", "1.50"], None),
        "label": (["3", "-1"], [3, -1]),
        "score": (["0.50", "1e-3"], [0.5, 0.001]),
        "hash": (["18446744073709551615", "1"], [18446744073709551615, 1]),
        "gap": (["", "7"], [None, 7]),
        "safe": (["TRUE", "false"], [True, False]),
        "id": (["007", "12"], ["007", "12"]),
        "version": (["1.10", "1.1"], ["1.10", "1.1"]),
        "weight": (["1", "1.0"], [1.0, 1.0]),
        "offset": (["-0.0", "0.0"], [-0.0, 0.0]),
        "phone": (["+4930123456", "+4930123457"], ["+4930123456", "+4930123457"]),
        "code": (["12", "12a"], ["12", "12a"]),
        "country": (["NA", "US"], ["NA", "US"]),
        "prompt": (["1", "2"], ["1", "2"]),
    }
    create("in/0.jpg", "in/1.jpg")
    rows = [[f"{n}.jpg", *(cells[n] for cells, _ in columns.values())] for n in range(2)]
    Path("in/metadata.csv").write_text("\n".join(map(",".join, [["file_name", *columns], *rows])))
    report(*PACK)
    assert member("out", "txt") == {"0": "42", "1": "1.50"}
    assert member("out", "json") == {
        str(n): json.dumps({name: values[n] for name, (_, values) in columns.items() if values})
        for n in range(2)
    }


def test_a_table_without_file_names_is_not_ignored(report, refusal):
    create("in/0.jpg")
    Path("in/metadata.csv").write_text("image,text\n0.jpg,a cat")
    assert re.search("no rows with a file_name.*--layout", refusal(*PACK))
    assert report(*PACK, "--layout", "images")["samples"] == 1
