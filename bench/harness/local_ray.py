"""Keeps a Ray instance on this machine."""

from __future__ import annotations

from pathlib import Path


def environment(folder: Path) -> dict[str, str]:
    """Return the variables under which Ray listens on loopback, and contacts nothing else."""
    # Without this file, Ray asks the clouds' metadata services, even if its statistics are off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(folder),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this chooses loopback.
        "GLOO_SOCKET_IFNAME": "lo",
    }
