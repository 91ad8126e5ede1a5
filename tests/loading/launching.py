"""Starts real process groups, on gloo over loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shards import ROOT

HERE, EXAMPLES = Path(__file__).parent, ROOT / "examples"
LAUNCH_SECONDS = 150
NEEDS_NAMESPACES = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2"
)


def launch(folder, *arguments, torchrun=None, killed=False, prefix=(), seconds=LAUNCH_SECONDS):
    """Run a script, under torchrun if that gives a number of ranks. Nothing outlives the call."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = [
        *("-m", "torch.distributed.run", f"--nproc-per-node={torchrun}", "--monitor-interval=0.1"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"),
    ]
    paths = [EXAMPLES, HERE.parent, os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_TORCH_DEVICE": "cpu",  # torch 2.2 cannot load to "cpu:0".
        "OMP_NUM_THREADS": "1",
        "PYTHONHASHSEED": "random",
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYSHARD_CACHE_DIR": str(folder / "cache"),
    }
    command = [*prefix, sys.executable, *(launcher if torchrun else []), *map(str, arguments)]
    with psutil.Popen(
        command,
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except BaseException:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            raise
    was_killed = process.returncode == -9 or "SIGKILL" in output
    assert was_killed if killed else process.returncode == 0, output
    return output


def reports(folder, ranks):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
