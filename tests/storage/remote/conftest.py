import gc
import os
import random
import ssl
import tempfile
from importlib import util

import pytest
from remoting import write_data
from server import Server


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path):
    """No credentials, proxy or endpoint of the machine's reaches a test."""
    for name in os.environ:
        if name.startswith(
            ("AWS_", "HF_", "GOOGLE_", "AZURE_", "CLOUDSDK_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    if util.find_spec("huggingface_hub"):  # It reads its variables only once.
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "hub/token"))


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
    pytest.importorskip("huggingface_hub")
    with Server(data) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def manifest(server):
    return f"{server.url}/index/pyshard-index.json"


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """The PEM file of an authority of our own, and a server's context with its certificate."""
    made, context = pytest.importorskip("trustme").CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (issued := made.issue_cert("127.0.0.1")).configure_cert(context)
    made.cert_pem.write_to_path(path := tmp_path_factory.mktemp("authority") / "ca.pem")
    issued.private_key_and_cert_chain_pem.write_to_path(path.with_name("server.pem"))
    return path, context
