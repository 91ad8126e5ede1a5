"""Tables and latents for the suite curation. They are kept in the work folder."""

from __future__ import annotations

import io
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bench.data.folders import built_once
from bench.data.task import Workload

FILE_ROWS = 10_000  # As img2dataset has in a shard.
_FAILED_SHARE = 20  # One row in so many has no sample.
_LATENT_SHAPE = 4, 32, 32


def rows_for(samples: int) -> int:
    return samples + samples // _FAILED_SHARE


def tables(work_dir: Path, samples: int) -> Path:
    """Parquet files with a caption and a score for each 9-digit key, all in random order."""

    def write(folder: Path) -> None:
        random = np.random.default_rng(0)
        order = random.permutation(rows_for(samples))
        for first in range(0, len(order), FILE_ROWS):
            keys = pc.utf8_lpad(pa.array(order[first:][:FILE_ROWS]).cast(pa.string()), 9, "0")
            noise = pa.array(random.random(len(keys))).cast(pa.string())
            columns = {
                "key": keys,
                "text": pc.binary_join_element_wise(
                    "Picture", keys, "with a caption", noise, noise, " "
                ),
                "score": random.random(len(keys), np.float32),
                "url": pc.binary_join_element_wise("https://example.com", noise, "/"),
            }
            pq.write_table(pa.table(columns), folder / f"{first // FILE_ROWS:05}.parquet")

    return built_once(work_dir / f"tables-{samples}", write)


def with_latents(workload: Workload) -> Path:
    """Its folder `both` has the workload's members and an .npy; `latents` has only those."""

    def write(folder: Path) -> None:
        random = np.random.default_rng(0)
        for name in ("both", "latents"):
            (folder / name).mkdir()
        for shard in map(Path, workload.shards):
            with (
                tarfile.open(shard) as source,
                tarfile.open(folder / "both" / shard.name, "w") as both,
                tarfile.open(folder / "latents" / shard.name, "w") as alone,
            ):
                for member in source:
                    both.addfile(member, source.extractfile(member))
                    if member.name.endswith(".txt"):
                        np.save(data := io.BytesIO(), random.random(_LATENT_SHAPE).astype("f2"))
                        for field, content in (("npy", data.getvalue()), ("cls", b"123")):
                            info = tarfile.TarInfo(member.name.replace("txt", field))
                            info.size = len(content)
                            for tar in (both, alone) if field == "npy" else (both,):
                                tar.addfile(info, io.BytesIO(content))

    shards = Path(workload.shards[0]).parent
    return built_once(shards.with_name(f"{shards.name}-latents"), write)
