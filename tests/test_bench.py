"""The benchmarks' command runs, and writes its tables, JSON and chart. Nothing is timed."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import pyshard
import seams
from pixels import needs_plain_pillow
from shards import ROOT, run

pytestmark = pytest.mark.slow

TINY = ("--samples", 16, "--threads", 1, "--rounds", 1, "--seconds", 0)

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


def bench(*arguments, **options):
    return run("-m", "bench", *arguments, cwd=ROOT, **options)


def folders(tmp_path):
    return "--work-dir", tmp_path / "work", "--out", tmp_path / "out"


@pytest.fixture
def earlier(tmp_path):
    """A copy of the package, which calls itself 0.0.1."""
    package = tmp_path / "earlier" / "pyshard"
    shutil.copytree(Path(pyshard.__file__).parent, package)
    shutil.copy(seams.core.__file__, package)
    with (package / "__init__.py").open("a") as file:
        file.write("_info = build_info()\nbuild_info = lambda: {**_info, 'version': '0.0.1'}\n")
    return package.parent


@pytest.mark.timeout(120)
@needs_linux
@needs_plain_pillow
def test_run_compares_loader_with_webdataset(tmp_path: Path) -> None:
    options = (
        "--contenders loader seek libjpeg webdataset --workloads laion --columns eval-float32 "
        "--samples 16 --threads 1 --rounds 1 --seconds 0 --index-members 100"
    )
    out = tmp_path / "out"
    finished = bench("run", *options.split(), *folders(tmp_path))

    text = (out / "run.json").read_text()
    assert str(tmp_path) not in text
    report = json.loads(text)
    assert report["workloads"]["laion"]["source"] == "generated images"
    assert report["workloads"]["laion"]["samples"] == 16
    assert "jpeg" in report["versions"]["pyshard"]["codecs"]
    assert [timing["members"] for timing in report["indexing"]] == [3 * 16 * 3]
    assert [result["contender"] for result in report["results"]] == [
        "loader",
        "seek",
        "libjpeg",
        "webdataset",
    ]
    cost = report["seek_tables"]["laion"]
    assert cost["samples"] == 16
    assert 0 < cost["seek_bytes"] < cost["jpeg_bytes"]
    for result in report["results"]:
        assert set(result["against"]) == {"webdataset"}
        assert result["fastest_peer"] == "webdataset"
        assert result["against_fastest_peer"] == result["against"]["webdataset"]
        assert set(result["median"]) == {
            "images_per_s",
            "cpu_us_per_image",
            "first_batch_ms",
            "peak_mb",
            "beyond_imports_mb",
        }

    table = (out / "run.md").read_text()
    assert table in finished.stdout
    for expected in (
        "| pyshard Loader",
        "| webdataset",
        "laion (generated images)",
        "tarfile",
        "Against the fastest",
        "Share of the JPEG bytes",
    ):
        assert expected in table
    with Image.open(out / "run.png") as chart:
        assert chart.format == "PNG"


def test_the_entry_point_lists_every_suite():
    listing = bench().stdout
    modules = {path.stem for path in (ROOT / "bench" / "suites").glob("[a-z]*")}
    assert set(re.findall(r"^  (\w+)  +\w", listing, re.MULTILINE)) == modules
    assert bench("--help").stdout == listing
    assert bench("engine", "--help").stdout.startswith("usage: python -m bench")

    unknown = bench("rnu", check=False)
    assert unknown.returncode != 0
    assert "no suite 'rnu'" in unknown.stderr
    assert listing in unknown.stderr


@needs_linux
def test_run_compares_with_an_earlier_build(earlier, tmp_path):
    options = "--contenders loader seek --workloads laion --columns train-uint8 --index-members 0"
    printed = bench("run", "--earlier", earlier, *options.split(), *TINY, *folders(tmp_path)).stdout
    assert "Against the earlier build" in printed

    text = (tmp_path / "out" / "run.json").read_text()
    assert str(tmp_path) not in text
    report = json.loads(text)
    assert report["versions"]["pyshard"]["pyshard"] == pyshard.__version__
    assert report["versions"]["pyshard, earlier build"]["pyshard"] == "0.0.1"
    results = {result["contender"]: result for result in report["results"]}
    assert list(results) == ["loader", "earlier", "seek", "earlier-seek"]
    for current, before in (("loader", "earlier"), ("seek", "earlier-seek")):
        ours, theirs = results[current]["median"], results[before]["median"]
        assert results[current]["against_earlier"] == {
            "speed": ours["images_per_s"] / theirs["images_per_s"],
            "cpu": ours["cpu_us_per_image"] / theirs["cpu_us_per_image"],
        }


@needs_linux
def test_an_earlier_build_must_be_built(earlier):
    for extension in earlier.glob("pyshard/_core*.so"):
        extension.unlink()
    refused = bench("run", "--earlier", earlier, check=False)
    assert refused.returncode != 0
    assert "holds no pyshard that is built" in refused.stderr
    assert "pass --earlier DIR" in bench("run", "--contenders", "earlier", check=False).stderr


@needs_linux
def test_an_earlier_build_must_be_the_one_imported(earlier, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        f"import sys\nsys.path.insert(0, {str(Path(pyshard.__file__).parents[1])!r})\n"
        "import pyshard\n"
    )
    options = "--earlier", earlier, "--contenders", "earlier", "--workloads", "laion"
    shadowing = {"PYTHONPATH": str(tmp_path / "site")}
    refused = bench("run", *options, *TINY, *folders(tmp_path), env=shadowing, check=False)
    assert refused.returncode != 0
    assert f"was imported, not the pyshard in {earlier.resolve()}" in refused.stderr


@needs_linux
@needs_plain_pillow
def test_recipes_outlive_rows_that_fail_or_are_skipped(earlier, tmp_path):
    with (earlier / "pyshard" / "__init__.py").open("a") as file:
        file.write("Loader = None\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys\nsys.modules['timm'] = None\n")
    options = "--recipes", "plain", "deit", "user-blur", "--earlier", earlier
    without_timm = {"PYTHONPATH": str(tmp_path / "site")}
    printed = bench("recipes", *options, *TINY, *folders(tmp_path), env=without_timm).stdout
    assert "Batches of 16," in printed
    assert "failed" in printed
    assert "Not run: deit (timm is not installed)." in printed

    results = json.loads((tmp_path / "out" / "recipes.json").read_text())["results"]
    assert [result["recipe"] for result in results] == ["plain", "user-blur"]
    for result in results:
        assert result["failed"] == ["earlier"]
        ours, theirs = result["median"]["pyshard"], result["median"]["webdataset"]
        ratio = ours["images_per_s"] / theirs["images_per_s"]
        assert result["against_webdataset"] == {"pyshard": ratio}
        assert 0 < ours["serial_us_per_image"] <= ours["cpu_us_per_image"]


@needs_linux
def test_curation_measures_every_row(tmp_path):
    printed = bench("curation", "--rows", 1, *TINY, *folders(tmp_path)).stdout
    report = json.loads((tmp_path / "out" / "curation.json").read_text())
    assert list(report["growth"]) == ["1150", "11500"]
    assert all(figures["json_cpu_us"] > 0 for figures in report["growth"].values())
    assert all(ratios["speed"] > 0 for ratios in report["loading"]["ratios"].values())
    assert "`Joined` latent" in printed


@needs_linux
def test_shapes_measures_every_row(tmp_path):
    bench("shapes", "--rows", 64, *TINY, *folders(tmp_path), timeout=115)
    report = json.loads((tmp_path / "out" / "shapes.json").read_text())
    assert [ratio > 0 for ratio in report["loading"]["ratios"]] == [True] * 5
    assert [found["buckets"] for found in report["loading"]["buffers"]] == [4, 1]
    assert [found["samples"] for found in report["launches"]] == [64, 64]


@needs_linux
def test_dropin_measures_both_packages(tmp_path):
    options = "--samples", 64, "--rounds", 1, "--seconds", 0.01, "--only", "tariterators"
    bench("dropin", *options, *folders(tmp_path))
    (by_package,) = json.loads((tmp_path / "out" / "dropin.json").read_text())["rounds"].values()
    assert list(by_package) == ["webdataset", "pyshard.compat"]
    assert all(figures["images_per_s"] > 0 for (figures,) in by_package.values())


@needs_linux
def test_epochs_measures_each_epoch(tmp_path):
    bench("epochs", "--samples", 64, "--rounds", 1, "--workloads", "laion", *folders(tmp_path))
    (by_build,) = json.loads((tmp_path / "out" / "epochs.json").read_text())["rounds"].values()
    assert all(by_build["now"][0][epoch] > 0 for epoch in ("first", "second", "third"))


@needs_linux
def test_writing_measures_every_row(tmp_path):
    bench("writing", "--samples", 16, "--small", 16, "--rounds", 1, *folders(tmp_path))
    report = json.loads((tmp_path / "out" / "writing.json").read_text())
    assert len(report["ratios"]) == 4
    assert all(figures["mb"] > 0 for (figures,) in report["rounds"].values())
