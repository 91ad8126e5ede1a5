"""Image formats that Pillow reads through a plugin."""

import copy
import json

import numpy as np
import PIL.Image
import pytest
import torch

import pyshard
import tiny_plugin
from pyshard import Image, Images, Mask, ShardError, Size
from pyshard._cli import main
from shards import encode, write_tar

VALUES = torch.arange(35, dtype=torch.uint8).view(5, 7)
GREY = PIL.Image.fromarray(VALUES.numpy())
TINY = tiny_plugin.encode(GREY)
RGB = VALUES.expand(3, 5, 7)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    PIL.Image.init()
    for name in ("ID", "OPEN", "SAVE", "EXTENSION"):
        monkeypatch.setattr(PIL.Image, name, copy.copy(getattr(PIL.Image, name)))


def test_every_field_reads_a_plugins_format(dataset_of):
    fields = Image(), Images(), Size()  # They are older than the plugin.
    tiny_plugin.register()
    image, (listed,), size = dataset_of({"a.tiny": TINY}, fields)[0]
    assert torch.equal(image, RGB)
    assert torch.equal(listed, RGB)
    assert size.tolist() == [5, 7]
    assert torch.equal(dataset_of({"a.tiny": TINY})[0]["tiny"], RGB)
    assert torch.equal(dataset_of({"a.tiny": TINY}, ("tiny",))[0][0], RGB)
    mask, image = dataset_of(
        {"a.tiny": TINY, "b.png": b""}, (Mask("tiny", default=None), Image(default=None))
    )[0]
    assert torch.equal(mask, VALUES.long())
    assert image is None


def test_a_plugin_may_come_after_the_dataset(dataset_of):
    dataset = dataset_of({"a.tiny": TINY}, (Image("tiny"),))
    with pytest.raises(ShardError, match="import that plugin"):
        dataset[0]
    tiny_plugin.register()
    assert torch.equal(dataset[0][0], RGB)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_have_the_plugins_of_their_parent(dataset_of, start_workers_by, method):
    start_workers_by(method)
    dataset = dataset_of({"a.tiny": TINY}, (Image("tiny"),))
    tiny_plugin.register()
    loader = torch.utils.data.DataLoader(dataset, num_workers=1, timeout=60)
    assert torch.equal(next(iter(loader))[0][0], RGB)


@pytest.mark.parametrize(
    ("extension", "start", "advice"),
    [
        ("jxl", b"\xff\x0a", "JPEG XL.*pip install pillow-jxl-plugin.*import pillow_jxl"),
        ("heic", b"\0\0\0\x18ftypheic", "HEIF.*pip install pillow-heif.*import pillow_heif.Heif"),
    ],
)
def test_a_missing_plugin_is_named(dataset_of, tmp_path, extension, start, advice):
    members = {"a.png": encode(GREY, "PNG"), f"b.{extension}": start + bytes(40)}
    for fields in (None, (Image(),), (Images(),), (Size(),)):
        with pytest.raises(ShardError, match=advice):
            dataset_of(members, fields, on_missing="drop")[1]
    with pytest.raises(ValueError, match=advice), pyshard.Writer(tmp_path / "out") as writer:
        writer.write("a", {extension: GREY})


def test_writer_encodes_with_a_plugin(tmp_path):
    tiny_plugin.register()
    with pyshard.Writer(tmp_path / "out") as writer:
        writer.write("a", {"tiny": GREY})
    assert pyshard.ShardDataset(tmp_path / "out", (pyshard.Bytes("tiny"),))[0] == (TINY,)


def test_commands_load_a_plugin(tmp_path, monkeypatch, capsys):
    def report(*arguments):
        assert main([*arguments, "--plugin", "registers_tiny", "--json", "--quiet"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "registers_tiny.py").write_text("import tiny_plugin\ntiny_plugin.register()")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tiny").write_bytes(TINY)
    assert report("pack", "in", "--out", "out")["samples"] == 1
    assert report("info", "out")["fields"]["tiny"]["images"]["resolutions"] == {"7x5": 1}
    assert report("check", "out")["not_judged"] == {}
    report("show", "out", "--out", "sheet.png")
    with pytest.raises(SystemExit):
        main(["info", "out", "--plugin", "no_such_plugin"])
    assert "cannot import 'no_such_plugin'" in capsys.readouterr().err


def test_compat_decodes_a_plugins_format_on_request_as_webdataset_does(tmp_path):
    from pyshard import compat

    path = str(write_tar(tmp_path / "a.tar", {"a.tiny": TINY}))
    tiny_plugin.register()
    (sample,) = compat.WebDataset(path, shardshuffle=False).decode("pil")
    assert sample["tiny"] == TINY
    handler = compat.imagehandler("pil", ["tiny"])
    (sample,) = compat.WebDataset(path, shardshuffle=False).decode(handler)
    assert np.array_equal(sample["tiny"], GREY.convert("RGB"))


def test_cached_values_follow_a_plugin_that_is_imported_later(dataset_of):
    dataset = dataset_of({"a.tiny": TINY, "a.txt": "text"}, ("txt",))
    assert dataset.values(Size(default=(0, 0))).tolist() == [[0, 0]]
    tiny_plugin.register()
    assert dataset.values(Size(default=(0, 0))).tolist() == [[5, 7]]
