"""The benchmarks' ratios, from made-up rates."""

import json
from types import SimpleNamespace

import pytest
from PIL import Image

from shards import ROOT


@pytest.fixture
def result(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.suites.run.main import Cell, result_of

    rates = {"loader": 600, "webdataset": 50, "pillow-simd-last": 100, "dali": 200, "ffcv": 300}
    workload = SimpleNamespace(name="laion")
    cells = [
        Cell(name, workload, "train-float32", rounds=[{"images_per_s": rate}])
        for name, rate in rates.items()
    ]
    return result_of(cells[0], cells)


def test_ratios_are_against_each_peers_best_set_up(result):
    assert result["against"] == {"webdataset": 6, "dali": 3, "ffcv": 2}
    assert (result["fastest_peer"], result["against_fastest_peer"]) == ("ffcv", 2)


def test_the_chart_of_formats_and_recipes(result, tmp_path, monkeypatch):
    from bench.harness import overview
    from bench.suites import chart

    run = {"settings": {"threads": 2}, "workloads": {"laion": {"source": ""}}, "results": [result]}
    recipes = {"results": [{"recipe": "dino", "against_webdataset": {"pyshard": 4}}]}
    assert overview._formats(run) == {"laion": (6, 2)}
    assert overview._recipes(recipes) == {"DINO, 2 + 8 views": (4, None)}

    monkeypatch.chdir(tmp_path)
    for name, report in (("run", run), ("recipes", recipes)):
        (tmp_path / name).write_text(json.dumps(report))
    monkeypatch.setattr("sys.argv", ["chart", "run", "out.png", "--recipes", "recipes"])
    chart.main()
    with Image.open("out.png") as drawn:
        assert (26, 95, 180) in {colour for _, colour in drawn.convert("RGB").getcolors(1 << 24)}
