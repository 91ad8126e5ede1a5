"""The benchmark's one command runs, and writes its table, JSON and chart. Nothing is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from pixels import needs_plain_pillow

RUN = Path(__file__).parents[1] / "bench" / "run.py"


@pytest.mark.timeout(120)
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@needs_plain_pillow
def test_run_compares_loader_with_webdataset(tmp_path: Path) -> None:
    options = (
        "--contenders loader seek libjpeg webdataset --workloads laion --columns eval-float32 "
        "--samples 16 --threads 1 --rounds 1 --seconds 0 --index-members 100"
    )
    out = tmp_path / "out"
    finished = subprocess.run(
        [sys.executable, RUN, *options.split(), "--work-dir", tmp_path / "work", "--out", out],
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr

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
