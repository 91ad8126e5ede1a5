import collections
import gc
import itertools
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch

import pyshard
import seams
from pyshard import transforms as T
from shards import encode, numbered_shards, write_tar


def pytest_configure():
    # The tensors are small, and idle OpenMP threads would spin against the decoding ones.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import asks PyPI for updates.
    # From Python 3.14 on, workers come from a server process. Each would import torch anew.
    multiprocessing.set_forkserver_preload(["torch", "torchvision"])
    paths = str(Path(__file__).with_name("quick_start")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_finish():
    # Otherwise each full garbage collection would visit all objects of the imported frameworks,
    # which in a forked worker also copies their memory.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for package, minimum in (marker.args for marker in item.iter_markers("since")):
        pytest.importorskip(package, minimum)
    for marker in item.iter_markers("codec"):
        if marker.args[0] not in pyshard.build_info()["codecs"]:
            assert not os.environ.get("CI"), f"CI needs the native {marker.args[0]} codec"
            pytest.skip(f"needs the native {marker.args[0]} codec")


@pytest.fixture(autouse=True)
def _own_environment(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PYSHARD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    # Treat each test as a new program, so that it is not warned about repeating epoch 0.
    seams.patch(monkeypatch, first_epochs=collections.Counter())


@pytest.fixture
def start_workers_by():
    """Return a function that sets the multiprocessing start method for this test."""
    previous = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(previous, force=True)


@pytest.fixture
def _forked(start_workers_by):
    """Start workers by fork, so that they inherit local functions and the test's patches."""
    start_workers_by("fork")


@pytest.fixture
def ctrl_c_raises():
    """Make SIGINT raise KeyboardInterrupt, even if a shell started pytest in the background."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def real_files():
    """Return the folder that holds photos/ and corpus/."""
    if not os.environ.get("PYSHARD_TEST_DATA"):
        pytest.skip("PYSHARD_TEST_DATA is not set")
    return Path(os.environ["PYSHARD_TEST_DATA"])


@pytest.fixture
def dataset_of(tmp_path):
    """Return a function that creates a dataset of one shard with the given members."""
    numbers = itertools.count()

    def make(members, fields=None, **options):
        path = write_tar(tmp_path / f"made-{next(numbers)}.tar", members)
        return pyshard.ShardDataset(path, fields, **options)

    return make


@pytest.fixture(scope="session")
def image_shards(tmp_path_factory):
    """Return a folder of three uneven shards with 46 small JPEGs. Tests must not modify it."""
    folder = tmp_path_factory.mktemp("images")
    numbered_shards(folder, [20, 9, 17], image_size=(56, 40))
    return folder


@pytest.fixture
def augmented(image_shards):
    """Return `image_shards` with random crops. A batch of four is large enough to be pooled."""
    steps = [T.RandomResizedCrop(96), T.RandomHorizontalFlip(), T.ToTensor()]
    fields = {"image": pyshard.Image(transform=steps), "label": "cls", "valid": pyshard.Valid()}
    return pyshard.ShardDataset(image_shards, fields)


@pytest.fixture
def transformed(dataset_of):
    """Return a function that applies `steps` to one image `count` times, in a single batch.

    The batch also holds the geometry of each result, if all the steps are native.
    """

    def make(image, steps, count=1, **options):
        options = {"native": True, **options}
        second = pyshard.Geometry(0) if options["native"] else pyshard.Key()
        fields = pyshard.Image(transform=steps, **options), second
        dataset = dataset_of({"a.png": encode(image, "PNG", compress_level=0)}, fields)
        return next(iter(pyshard.Loader(dataset, count, samples_per_epoch=count)))

    return make
