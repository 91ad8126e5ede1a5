import gc
import os
import random

import pytest
from remoting import write_data
from server import Server


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path):
    """No credentials, proxy or endpoint of the machine's reaches a test."""
    for name in os.environ:
        if name.startswith(("AWS_", "HF_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(autouse=True)
def _restless_collector():
    """With $PYSHARD_TEST_COLLECTOR as a seed, it runs at random points, on any thread."""
    if not (seed := os.environ.get("PYSHARD_TEST_COLLECTOR")):
        yield
        return
    draws, thresholds = random.Random(seed), gc.get_threshold()

    def choose_next(*_):
        gc.set_threshold(draws.randint(1, 60), 2, 2)

    gc.freeze()  # A collection is quick without the modules' objects.
    gc.callbacks.append(choose_next)
    choose_next()
    yield
    gc.callbacks.remove(choose_next)
    gc.set_threshold(*thresholds)


@pytest.fixture
def data(tmp_path):
    write_data(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def server(data, monkeypatch):
    pytest.importorskip("obstore")
    with Server(data) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def manifest(server):
    return f"{server.url}/index/pyshard-index.json"
