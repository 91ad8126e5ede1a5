"""Names, layouts and metadata that must not lose samples or get the wrong advice."""

import io
import re
import tarfile

import PIL.Image
import PIL.PngImagePlugin
import pytest

import pyshard
from pyshard import Bytes, Image, Json, ShardDataset, ShardError, Size, Text
from shards import encode, picture, write_tar

JPEG = encode(picture(8, 6))
PAIR = {"a.jpg": JPEG, "a.txt": "a"}


@pytest.mark.parametrize("fields", [("jpg", "txt"), (Image(),)])
@pytest.mark.parametrize("name", ["Mr. Smith", "v1.2"])
def test_names_with_dots_are_not_dropped(tmp_path, name, fields):
    shard = write_tar(tmp_path / "a.tar", PAIR | {f"{name}.jpg": JPEG, f"{name}.txt": "b"})
    for on_missing in ("drop", "raise"):
        with pytest.raises(ShardError, match=r"first dot.*pyshard pack") as caught:
            ShardDataset(shard, fields, on_missing=on_missing)
        assert "on_missing" not in str(caught.value)
    with pytest.warns(UserWarning, match="would be left out"):
        dataset = ShardDataset(shard, (Bytes("jpg"),), on_missing="drop")
    assert len(dataset.with_fields(fields)) == 1


@pytest.mark.parametrize("fields", [("jpg", "txt"), ("jpg",)])
def test_samples_that_lack_the_field_are_dropped(tmp_path, fields):
    names = "b.left.jpg", "b.left.txt", "c.left.jpg", "c.left.txt", "d.0.jpg", "d.txt", "e.1.txt"
    shard = write_tar(tmp_path / "a.tar", PAIR | dict.fromkeys(names, ""))
    assert len(ShardDataset(shard, fields, on_missing="drop")) == 1


@pytest.mark.parametrize(("image", "text"), [("/image", "/caption"), ("_img", "_cap")])
def test_files_that_are_named_for_their_role(tmp_path, image, text):
    members = {}
    for n in range(3):
        members |= {f"{n}{image}.jpg": JPEG, f"{n}{text}.txt": f"text {n}"}
    shard = write_tar(tmp_path / "a.tar", members)
    with pytest.raises(ShardError) as caught:
        ShardDataset(shard, ("jpg", "txt"))
    with pytest.warns(UserWarning, match="the others get its default") as warned:
        ShardDataset(shard, ("jpg", Text(default="")), on_missing="drop")
    for message in (caught.value, warned[0].message):
        exec(re.search("`(.*)`", str(message))[1], scope := {"pyshard": pyshard})
        assert [scope["dataset"][n][1] for n in range(3)] == ["text 0", "text 1", "text 2"]


def test_a_repeated_name(tmp_path):
    shard = write_tar(tmp_path / "a.tar", [("a.txt", "1"), ("b.txt", "2"), ("a.txt", "3")])
    with pytest.raises(ShardError, match=r"only the last file.*for each sample, or pass"):
        ShardDataset(shard)
    with pytest.warns(UserWarning, match="loses the earlier ones"):
        assert list(ShardDataset(shard, ("txt",), on_bad_shard="salvage")) == [("3",), ("2",)]


def test_the_limit_on_all_names(tmp_path):
    name = tarfile.TarInfo.create_pax_global_header({"path": "n" * 4096})
    (shard := tmp_path / "a.tar").write_bytes(name + tarfile.TarInfo("a").tobuf() * 70_000)
    with pytest.raises(ShardError, match=r"limit of 256 MiB plus 256 bytes.*shorter names"):
        ShardDataset(shard)


def test_a_tiff_that_pillow_cannot_open(tmp_path):
    picture(8, 6).save(file := io.BytesIO(), "TIFF", tiffinfo={339: (3, 3, 3)})  # Floats.
    shard = write_tar(tmp_path / "a.tar", {"a.tif": file.getvalue()})
    with pytest.raises(ShardError, match=r"is a TIFF.*Bytes\(.*transform="):
        ShardDataset(shard, (Image(),))[0]


def test_a_png_with_long_texts_is_rotated(tmp_path):
    info = PIL.PngImagePlugin.PngInfo()
    info.add_text("notes", "a" * 3_000_000, zip=True)
    info.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>' + " " * 3_000_000, zip=True)
    picture(8, 6).save(file := io.BytesIO(), "PNG", pnginfo=info)
    shard = write_tar(tmp_path / "a.tar", {"a.png": file.getvalue()})
    fields = Image(), Image(exif_orientation=True), Size(exif_orientation=True)
    stored, rotated, size = ShardDataset(shard, fields)[0]
    assert rotated.equal(stored.rot90(-1, (1, 2)))
    assert size.tolist() == [8, 6]


def test_a_json_key_with_a_dot(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"a.json": '{"x.y": 2, "z": {"x.y": 3}}'})
    with pytest.raises(ShardError, match=re.escape(repr(r"x\.y"))):
        ShardDataset(shard, (Json(path="x.y"),))[0]
    assert ShardDataset(shard, (Json(path=r"x\.y"), Json(path=r"z.x\.y", default=0)))[0] == (2, 3)
