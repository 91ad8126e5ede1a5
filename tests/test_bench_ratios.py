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


def test_the_chart_of_several_suites(result, tmp_path, monkeypatch):
    from bench.harness import overview
    from bench.suites import chart

    run = {"settings": {"threads": 2}, "workloads": {"laion": {"source": ""}}, "results": [result]}
    recipes = {"results": [{"recipe": "dino", "against_webdataset": {"pyshard": 4}}]}
    assert overview._formats(run).rows == {"laion": (6, 2)}
    assert overview._recipes(recipes).rows == {"DINO, 2 + 8 views": (4, None)}
    dropin = {
        "rounds": {"Chained": {"theirs": [{"images_per_s": 2}], "ours": [{"images_per_s": 6}]}}
    }
    assert overview._pipelines(dropin).rows == {"Chained": (3, None)}
    plain, cached = "imagenet, evaluation", "imagenet, evaluation, with cache_gb"
    epochs = {
        "rounds": {
            name: {"now": [{"first_images_per_s": first, "third_images_per_s": third}]}
            for name, first, third in ((plain, 4, 6), (cached, 2, 20))
        }
    }
    assert overview._epochs(epochs).rows == {plain: (1.5, None), cached: (None, 5)}

    monkeypatch.chdir(tmp_path)
    others = {"recipes": recipes, "dropin": dropin, "epochs": epochs}
    for name, report in {"run": run, **others}.items():
        (tmp_path / name).write_text(json.dumps(report))
    options = [f"--{name}={name}" for name in others]
    monkeypatch.setattr("sys.argv", ["chart", "run", "out.png", *options])
    chart.main()
    with Image.open("out.png") as drawn:
        assert (26, 95, 180) in {colour for _, colour in drawn.convert("RGB").getcolors(1 << 24)}
