"""The examples in the README and the docs run, and their links lead somewhere."""

import io
import json
import re
import runpy
import shlex
import wave
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pyshard
import pyshard.compat
from curating import npy
from pyshard._cli import main
from shards import ROOT, blocks, documented, encode, picture, run, write_tar
from storage.remote.server import Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_mixed(folder):
    """Images of three shapes, with masks, depth, boxes and a table."""
    members, rows = {}, []
    for n in range(30):
        width, height = [(120, 72), (96, 96), (72, 120)][n % 3]
        image = picture(width, height, n)
        members |= {f"{n}.jpg": encode(image), f"{n}.mask.png": encode(image.quantize(4), "PNG")}
        members[f"{n}.depth.npy"] = npy(np.ones((height // 2, width // 2), np.float16))
        members[f"{n}.json"] = json.dumps({"boxes": [[0, 0, width / 2, height / 2]]})
        members[f"{n}.txt"] = f"caption {n}"
        rows.append({"key": n, "height": height, "width": width})
    write_tar(folder / "0.tar", members)
    pq.write_table(pa.Table.from_pylist(rows), folder / "0.parquet")


def write_clips(folder):
    av, members = pytest.importorskip("av"), {}
    for n, seconds in enumerate((0.2, 3)):
        with av.open(data := io.BytesIO(), "w", "mp4") as file:
            stream = file.add_stream("mpeg4", 20, width=64, height=48)
            frames = [
                av.VideoFrame.from_image(picture(64, 48, k)) for k in range(int(seconds * 20))
            ]
            for frame in (*frames, None):
                file.mux(stream.encode(frame))
        with wave.open(sound := io.BytesIO(), "wb") as file:
            file.setparams((2, 2, 44100, 0, "NONE", ""))
            file.writeframes(np.random.default_rng(n).bytes(4 * int(44100 * seconds)))
        members |= {f"{n}.mp4": data.getvalue(), f"{n}.wav": sound.getvalue()}
    write_tar(folder / "0.tar", members)


@pytest.fixture
def _beside_shards(tmp_path, monkeypatch):
    """A folder `shards`, of 4 shards with 24 samples and a table each; latents; new captions."""
    for shard in range(4):
        members, latents, rows = {}, {}, []
        for n in range(shard * 24, shard * 24 + 24):
            members[f"{n:09}.jpg"] = encode(picture(96, 72, n))
            members[f"{n:09}.cls"] = str(n % 10)
            members[f"{n:09}.txt"] = f"caption {n}"
            metadata = {"width": 96, "similarity": n / 100, "uid": f"{n:032x}"}
            members[f"{n:09}.json"] = json.dumps(metadata)
            latents[f"{n:09}.npy"] = npy(np.zeros((4, 8, 8), np.float16))
            rows.append({"key": f"{n:09}", **metadata})
        write_tar(tmp_path / "shards" / f"{shard:05}.tar", members)
        write_tar(tmp_path / "latents" / f"{shard:05}.tar", latents)
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "shards" / f"{shard:05}.parquet")
    rows = [{"key": n, "uid": f"{n:032x}", "text": f"a better caption {n}"} for n in range(90)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "recaptions.parquet")
    write_mixed(tmp_path / "mixed")
    monkeypatch.chdir(tmp_path)
    main(["index", "shards", "--out", "shards/index", "--quiet"])


@pytest.mark.usefixtures("_beside_shards")
def test_the_examples_of_the_command_line(tmp_path):
    (tmp_path / "photos").mkdir()
    picture(32, 32).save(tmp_path / "photos" / "cat.jpg")
    lines = re.findall(r"^pyshard (.*)", (ROOT / "docs" / "cli.md").read_text(), re.MULTILINE)
    assert {main(shlex.split(line)) for line in lines} == {0}


@pytest.mark.usefixtures("_beside_shards")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page(page, tmp_path, caplog):
    """They run in order. The shards are served too."""
    if page.name == "audio-video.md":
        write_clips(tmp_path / "clips")
    with Server(tmp_path / "shards") as server:
        namespace = {"__name__": "example", "bucket": server.url}
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), namespace)
    assert "replaced" not in caplog.text or page.name != "audio-video.md"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def leads_somewhere(path, anchor):
        target = page.parent / path if path else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_every_public_name_is_documented():
    def entries(page, pattern):
        return re.findall(pattern, (ROOT / "docs" / page).read_text(), re.MULTILINE)

    # The guide tells of the version, and the transforms have a page of their own.
    names = set(pyshard.__all__) - {"__version__", "transforms"}
    assert names - set(entries("api.md", r"^## (\w+)$")) == set()
    assert entries("guide.md", r"`pyshard\.__version__`")

    steps = re.findall(r"`(\w+)`", "".join(entries("transforms.md", r"^\| (.*?) \|")))
    assert set(pyshard.transforms.__all__) - set(steps) == set()
    assert set(pyshard.compat.__all__) - set(entries("migration.md", r"`(\w+)`")) == set()


def test_the_api_reference_is_current():
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    page = runpy.run_path(str(ROOT / "tools" / "write_api.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text() == page


def test_the_quick_start_learns(tmp_path):
    result = run(ROOT / "examples" / "quickstart.py", cwd=tmp_path)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+) in 60 steps", result.stdout).groups())
    assert last < first / 2
    assert "60/60" in result.stderr


def printed_by(example, monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", [example, *arguments])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def test_the_example_of_buckets_learns(monkeypatch, capsys):
    printed = printed_by("sdxl_buckets.py", monkeypatch, capsys)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+) in", printed).groups())
    assert last < first / 2


def test_the_example_of_segmentation_learns(monkeypatch, capsys):
    printed = printed_by("segmentation.py", monkeypatch, capsys)
    assert float(re.findall(r"([\d.]+)% of the pixels", printed)[-1]) > 95  # Only if they align.


def test_the_quick_start_on_real_photographs(real_files, tmp_path, monkeypatch, capsys):
    members = {}
    for n, photo in enumerate(sorted((real_files / "photos").glob("*.JPEG"))):
        members |= {f"{n}.jpg": photo.read_bytes(), f"{n}.cls": str(4 * n)}
    write_tar(tmp_path / "photos.tar", members)
    printed = printed_by(
        "quickstart.py", monkeypatch, capsys, f"{tmp_path}/photos.tar", "--steps=8"
    )
    assert "250 samples" in printed
    assert "in 8 steps" in printed


def test_build_info():
    info = pyshard.build_info()
    assert info["version"] == pyshard.__version__
    assert info["simd"] in ("avx512", "avx2", "neon", "scalar")
    assert set(info["codecs"]) <= {"jpeg", "png", "webp"}
    assert all(
        re.search(r"\d\.\d", v) for v in [*info["codecs"].values(), *info["libraries"].values()]
    )


@pytest.mark.usefixtures("_beside_shards")
def test_the_open_clip_recipe_applies_upsampling_factors():
    recipe = documented("migration.md", "def get_wds_dataset")["get_wds_dataset"]
    args = SimpleNamespace(train_num_samples=240, batch_size=8, world_size=1, seed=0)
    args.train_data = "shards/{00000..00002}.tar::shards/00003.tar"
    args.train_data_upsampling_factors = "1::2"
    steps = [pyshard.transforms.CenterCrop(8)]
    data = recipe(args, steps, True, tokenizer=lambda caption: [int(caption.split()[1])])
    seen = [number for batch in data.dataloader for number in batch["text"].tolist()]
    assert sorted(seen) == sorted([*range(72)] * 2 + [*range(72, 96)] * 4)


@pytest.mark.usefixtures("_beside_shards")
def test_a_pipeline_that_is_built_in_each_epoch_takes_the_epoch_as_its_seed():
    def orders(build):
        return {tuple(build(epoch).to_tuple("__key__")) for epoch in range(3)}

    wds = pyshard.compat
    assert len(orders(lambda epoch: wds.WebDataset("shards").shuffle(9))) == 1
    assert len(orders(lambda epoch: wds.WebDataset("shards", seed=epoch).shuffle(9))) == 3
    assert len(orders(lambda epoch: wds.WebDataset("shards").shuffle(9, seed=epoch))) == 3
