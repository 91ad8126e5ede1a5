import os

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
