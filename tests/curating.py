"""Shards and tables as img2dataset writes them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shards import encode, picture, write_tar

FAILED = (3, 10, 11, 25)  # These have a row, and no sample.
NUMBERS = [n for n in range(30) if n not in FAILED]


def key_of(n):
    return f"{n // 10:05}{n % 10:04}"


def uid_of(n):
    return f"{(n + 1) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128:032x}"


def row_of(n):
    return {
        "key": key_of(n),
        "uid": uid_of(n),
        "n": n,
        "caption": f'Café {n}, "quoted";\ttabbed\nand on',
        "similarity": n / 64,
        "width": None if n in FAILED else 20 + n,
    }


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def latent_of(n):
    return np.full((4, 2, 2), n, np.float16)


def download(folder):
    for shard in range(3):
        members, numbers = {}, range(10 * shard, 10 * shard + 10)
        for n in set(numbers) & set(NUMBERS):
            members[f"{key_of(n)}.jpg"] = encode(picture(20 + n, 16, seed=n))
            members[f"{key_of(n)}.json"] = json.dumps(row_of(n), indent=4)
            members[f"{key_of(n)}.cls"] = str(n)
        write_tar(folder / f"{shard:05}.tar", dict(sorted(members.items())))
        rows = pa.Table.from_pylist([row_of(n) for n in reversed(numbers)])
        pq.write_table(rows, folder / f"{shard:05}.parquet")
        (folder / f"{shard:05}_stats.json").write_text('{"count": 10}')
    return folder


def latents(folder, numbers=NUMBERS, name=key_of):
    """In two shards, which are cut elsewhere than the images' are."""
    for shard, part in enumerate((numbers[:7], numbers[7:])):
        members = {}
        for n in part:
            members[f"{name(n)}.npy"] = npy(latent_of(n))
            members[f"{name(n)}.png"] = encode(picture(24, 24, seed=n), "PNG")
        write_tar(folder / f"{shard}.tar", members)
    return folder
