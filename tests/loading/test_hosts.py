"""torchrun on two hosts, each of which has its own network, name, processes and shared memory."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from launching import HERE, NEEDS_NAMESPACES, reports

import pyshard
from shards import numbered_shards
from waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240), NEEDS_NAMESPACES]
ADDRESSES = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def hosts():
    """Return the names of two network namespaces that reach only each other."""
    names = [f"pyshard-{os.getpid()}-{n}" for n in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def torchrun(hosts, node, folder, shards, cache):
    command = [
        *("ip", "netns", "exec", hosts[node]),
        *("unshare", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"),
        *("sh", "-c", f'hostname host{node} && exec "$0" "$@"', sys.executable),
        *("-m", "torch.distributed.run", f"--nnodes={len(hosts)}", f"--node-rank={node}"),
        *(f"--master-addr={ADDRESSES[0]}", "--master-port=29500"),
        *(f"--local-addr={ADDRESSES[node]}", "--monitor-interval=0.1"),
        *(HERE / "on_hosts.py", shards),
    ]
    variables = {"GLOO_SOCKET_IFNAME": "wire", "PYSHARD_CACHE_DIR": str(cache)}
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("is_shared", [False, True], ids=["own paths and caches", "shared"])
def test_one_host_is_killed_and_the_other_resumes_alone(hosts, tmp_path, is_shared):
    places = [tmp_path / ("shared" if is_shared else name) for name in ("first", "second/deeper")]
    (places[0] / "data").mkdir(parents=True)
    numbered_shards(places[0] / "data", [30, 9, 25], image_size=(24, 16))
    if not is_shared:
        shutil.copytree(places[0] / "data", places[1] / "data")
    first, second = ((tmp_path, place / "data", place / "cache") for place in places)

    with torchrun(hosts, 0, *first) as survivor, torchrun(hosts, 1, *second) as victim:
        eventually(lambda: (tmp_path / "ready").exists() or victim.poll() is not None)
        victim.kill()
        assert survivor.wait(60) != 0
    with torchrun(hosts[:1], 0, *first) as alone:
        assert alone.wait(60) == 0

    ranks = reports(tmp_path, 2)
    batches = [batch for rank in ranks for batch in rank["batches"][:3]]
    batches += json.loads((tmp_path / "resumed.json").read_text())["batches"]
    image = pyshard.Image(transform=pyshard.transforms.RandomResizedCrop(4))
    dataset = pyshard.ShardDataset(places[0] / "data", (image, "cls"))
    ((images, labels),) = pyshard.Loader(dataset, 64, shuffle=True)
    arrived = sorted((int(label), total) for batch in batches for label, total in batch.items())
    assert arrived == sorted(zip(labels.tolist(), images.sum((1, 2, 3)).tolist(), strict=True))
    assert any("seed" in (rank["error"] or "") for rank in ranks), ranks
