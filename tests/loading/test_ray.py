"""Ray Train's wrapper for loaders, and both Ray Train and Ray Data on a real instance."""

import tempfile

import pytest
import torch
from launching import HERE, NEEDS_NAMESPACES, launch

import pyshard
from ordering import labels, numbered, take
from shards import ROOT, run

pytest.importorskip("ray")


def prepared(loader):
    """What prepare_data_loader returns. That function itself runs only in Ray's workers."""
    from ray.train.torch.train_loop_utils import _WrappedDataLoader

    return _WrappedDataLoader(loader, torch.device("cpu"), auto_transfer=True)


def test_a_prepared_loader_has_what_rays_examples_use(tmp_path):
    dataset = numbered(tmp_path, [22])
    wrapper, plain = (
        prepared(pyshard.Loader(dataset, 4, shuffle=True)),
        pyshard.Loader(dataset, 4, shuffle=True),
    )
    assert (len(wrapper), len(wrapper.dataset), wrapper.batch_size) == (6, 22, 4)
    next(iter(wrapper))  # A look at one batch is not an epoch.
    assert labels(wrapper) == labels(plain)
    assert labels(wrapper) == labels(plain)
    wrapper.sampler.set_epoch(5)
    plain.set_epoch(5)
    assert labels(wrapper) == labels(plain)


@pytest.mark.parametrize("taken", range(1, 7))
def test_the_state_leaves_out_the_batch_that_the_wrapper_holds(tmp_path, taken):
    dataset = numbered(tmp_path, [22])
    loader, plain = (pyshard.Loader(dataset, 4, shuffle=True) for _ in range(2))
    batches, expected = iter(prepared(loader)), iter(plain)
    assert labels([next(batches) for _ in range(taken)]) == labels(take(expected, taken))
    assert loader.state_dict() == plain.state_dict()


def test_read_shards_refuses_what_has_no_columns(tmp_path):
    from pyshard.ray import read_shards

    with pytest.raises(TypeError, match=r"takes a pyshard\.ShardDataset, not a str"):
        read_shards("shards/*.tar")
    with pytest.raises(ValueError, match="Give its fields as a dict"):
        read_shards(numbered(tmp_path, [2], ("cls",)))
    with pytest.raises(TypeError, match="no option 'shuffle'"):
        read_shards(numbered(tmp_path, [2]), shuffle=True)


@pytest.mark.slow
@pytest.mark.timeout(300)
@NEEDS_NAMESPACES
def test_on_a_real_instance(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.harness import local_ray

    run(ROOT / "examples" / "demo_data.py", cwd=tmp_path)
    # Ray has a network of its own, and all its processes end with the first one.
    alone = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c"]
    alone.append('ip link set lo up && exec "$0" "$@"')
    with tempfile.TemporaryDirectory() as short:  # The paths of Ray's sockets have a length limit.
        for name, value in {**local_ray.environment(tmp_path), "RAY_TMPDIR": short}.items():
            monkeypatch.setenv(name, value)
        output = launch(tmp_path, HERE / "on_ray.py", prefix=alone, seconds=280)
    assert output.count("passed check_") == 4
