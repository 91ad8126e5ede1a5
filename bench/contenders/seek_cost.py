"""Builds a workload's seek tables with `pyshard index --seek`, and says what they cost."""

from __future__ import annotations

import contextlib
import io
import json
import os
import runpy
import sys
import time
from pathlib import Path

from bench.data.task import Workload
from bench.harness.isolation import MeasurementError


def build(workload: Workload, cache_dir: Path, threads: int) -> dict[str, float]:
    """The times include indexing the shards, which is a few microseconds a member."""
    options = ["--seek", "--cache-dir", str(cache_dir), "--threads", str(threads)]
    cpu_start, start = _cpu_seconds(), time.perf_counter()
    printed = _run_pyshard("index", *workload.shards, *options, "--json", "--quiet")
    wall, cpu = time.perf_counter() - start, _cpu_seconds() - cpu_start

    built = json.loads(printed)
    if not built["seek_bytes"]:
        raise MeasurementError("`pyshard index --seek` built no tables for these images")
    return {
        "samples": built["samples"],
        "seek_bytes": built["seek_bytes"],
        "jpeg_bytes": built["jpeg_bytes"],
        "cpu_us_per_image": cpu / built["samples"] * 1e6,
        "wall_us_per_image": wall / built["samples"] * 1e6,
    }


def _run_pyshard(*arguments: str) -> str:
    """`python -m pyshard` in this process, so that importing torch is not counted."""
    sys.argv = ["pyshard", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("pyshard", run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise MeasurementError(f"pyshard {arguments[0]} exited with {ended.code}") from None
    return printed.getvalue()


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
