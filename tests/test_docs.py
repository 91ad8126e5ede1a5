"""The examples in the README and the docs run, and their links lead somewhere."""

import io
import re
import runpy
import shlex
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import webdataset
from PIL import Image

import pyshard
import pyshard.compat
from seams import main
from shards import ROOT, blocks, documented, run, write_tar
from storage.remote.server import Server

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# The README has a test of its own, and loading/test_ray.py runs the page on Ray.
PLAIN_PAGES = [page for page in PAGES[1:] if page.name != "ray.md"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    run(ROOT / "examples" / "demo_data.py", cwd=folder)
    return folder / "demo"


@pytest.fixture
def _beside_demo(demo, _forked, tmp_path, monkeypatch):
    shutil.copytree(demo, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)


def examples_of(page):
    """Its Python, and its commands that need only the demo data, in order."""
    pattern = r"^```python\n(.*?)^```|^pyshard (\w+ (?:demo/|packed)[^\n]*)"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("_beside_demo")
@pytest.mark.parametrize("page", list(filter(examples_of, PLAIN_PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page(page, caplog):
    if "demo/clips" in page.read_text():
        pytest.importorskip("av", "18")
    namespace = {"__name__": "example"}
    for python, command in examples_of(page):
        if command:
            assert main(shlex.split(command)) == 0, command
        exec(compile(python, str(page), "exec"), namespace)
    assert "replaced" not in caplog.text


@pytest.mark.usefixtures("_beside_demo")
def test_the_example_of_the_cloud_on_a_server(tmp_path):
    (_, command), (python, _) = examples_of(DOCS / "how-to" / "cloud.md")
    main(shlex.split(command))
    with Server(tmp_path / "demo" / "shards") as server:
        exec(python.replace("demo/shards", server.url), names := {})
        assert all(shard.startswith(server.url) for shard in names["dataset"].shard_counts())


@pytest.mark.usefixtures("_beside_demo")
def test_the_example_of_packs_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "demo/shards", "demo/mixed"])
    runpy.run_path(str(ROOT / "examples" / "packed_vlm.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.5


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


def test_the_site_lists_every_page():
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(DOCS / name for name in listed) == sorted(DOCS.rglob("*.md"))


def test_the_example_programs_that_the_pages_name_exist():
    named = {name for page in PAGES for name in re.findall(r"examples/\w+\.py", page.read_text())}
    assert named == {f"examples/{path.name}" for path in ROOT.glob("examples/*.py")}


def test_the_pages_that_the_source_names_exist():
    files = [*ROOT.glob("pyshard/**/*.py"), *ROOT.glob("csrc/**/*.h")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_every_public_name_is_documented():
    def entries(page, pattern):
        return re.findall(pattern, (DOCS / page).read_text(), re.MULTILINE)

    names = set(pyshard.__all__) - {"__version__", "transforms"}
    assert names - set(entries("reference/api.md", r"^### (\w+)$")) == set()
    assert entries("install.md", r"pyshard\.__version__")

    steps = re.findall(r"`(\w+)`", "".join(entries("reference/transforms.md", r"^\| (.*?) \|")))
    assert set(pyshard.transforms.__all__) - set(steps) == set()
    own = {
        n
        for n in pyshard.compat.__all__
        if getattr(webdataset, n) is not getattr(pyshard.compat, n)
    }
    assert own - {"compat", "pipeline"} - set(entries("reference/compat.md", r"`(\w+)`")) == set()


def test_the_api_reference_is_current():
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    pytest.importorskip("ray")
    page = runpy.run_path(str(ROOT / "tools" / "write_api.py"))["page"]()
    assert (DOCS / "reference" / "api.md").read_text() == page


def test_the_quick_start_learns_and_the_readmes_snippets_follow(tmp_path, monkeypatch, capsys):
    result = run(ROOT / "examples" / "quickstart.py", cwd=tmp_path)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+) in 60 steps", result.stdout).groups())
    assert last < first / 2
    assert "60/60" in result.stderr

    monkeypatch.chdir(tmp_path)
    for block in blocks(ROOT / "README.md"):
        exec(block, {})
        assert capsys.readouterr().out.count("[32, 3, 224, 224]") == 3


def printed_by(example, monkeypatch, capsys, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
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


@pytest.mark.usefixtures("_beside_demo")
def test_the_open_clip_recipe_applies_upsampling_factors():
    open_clip = pytest.importorskip("open_clip")
    recipe = documented("how-to/scripts.md", "def get_wds_dataset")["get_wds_dataset"]
    args = SimpleNamespace(train_num_samples=240, batch_size=8, world_size=1, seed=0)
    args.train_data = "demo/shards/part-{00000..00002}.tar::demo/shards/part-00003.tar"
    args.train_data_upsampling_factors = "1::2"
    data = recipe(args, open_clip.image_transform(8, True), True, tokenizer=open_clip.tokenize)
    data.set_epoch(1)
    loader = data.dataloader
    assert (loader.num_batches, loader.num_samples) == (30, 240)
    assert Counter(map(int, loader.sampler)) == {n: 2 if n < 72 else 4 for n in range(96)}
    shapes = [(batch["image"].shape, batch["text"].shape) for batch in loader]
    assert shapes == [((8, 3, 8, 8), (8, 77))] * 30


@pytest.mark.usefixtures("_beside_demo")
def test_the_timm_recipe_gives_timms_own_pixels():
    timm_data = pytest.importorskip("timm.data")
    recipe = documented("how-to/scripts.md", "def create_loader")
    dataset = recipe["create_dataset"]("", root="demo", split="shards", seed=1, download=False)
    options = {"input_size": (3, 32, 32), "batch_size": 40, "num_workers": 4, "crop_pct": 0.9}
    images, labels = next(iter(recipe["create_loader"](dataset, is_training=False, **options)))
    first = Image.open(
        io.BytesIO(pyshard.ShardDataset("demo/shards", (pyshard.Bytes("jpg"),))[0][0])
    )
    expected = timm_data.create_transform((3, 32, 32), crop_pct=0.9)(first)
    assert torch.allclose(images[0], expected, atol=1e-5)
    assert labels.tolist() == [0, 1, 2, 3] * 10

    loader = recipe["create_loader"](dataset, is_training=True, auto_augment="rand-m9", **options)
    assert [tuple(images.shape) for images, _ in loader] == [(40, 3, 32, 32)] * 2
    with pytest.raises(ValueError, match="--no-prefetcher"):
        recipe["create_loader"](dataset, is_training=True, use_prefetcher=True, **options)


@pytest.mark.usefixtures("_beside_demo")
def test_the_diffusers_recipe_gives_pixels_and_tokens():
    accelerator = pytest.importorskip("accelerate").Accelerator()

    def tokenizer(caption, max_length, **_):
        return SimpleNamespace(input_ids=torch.tensor([list(caption.ljust(max_length).encode())]))

    tokenizer.model_max_length = 16
    args = SimpleNamespace(train_data_dir="demo/shards", train_batch_size=48, seed=None)
    args.resolution, args.image_interpolation_mode = 32, "lanczos"
    args.center_crop = args.random_flip = False
    create = documented("how-to/scripts.md", "def create_dataloader")["create_dataloader"]
    dataset, loader = create(args, accelerator, tokenizer)
    batches = list(loader)
    assert [batch["pixel_values"].shape for batch in batches] == [(48, 3, 32, 32)] * 2
    assert -1 <= batches[0]["pixel_values"].min() < -0.9
    captions = Counter(bytes(ids.tolist()).strip() for b in batches for ids in b["input_ids"])
    assert (len(dataset), captions[b"red discs"]) == (96, 24)
