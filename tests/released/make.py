"""Stores the files and results of a release, which later versions must stay compatible with.

Install the release, and run this in an empty folder:

    PYTHONPATH=CHECKOUT/tests python CHECKOUT/tests/released/make.py NAME

It writes tests/released/NAME. Never run it again for a release that already has a folder.
"""

import io
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import scenarios

from shards import encode, picture, write_tar


def write_json(path, value):
    text = json.dumps(value, indent=1)
    text = re.sub(r"\[\s+([^\[\]{}]{1,400}?)\s+\]", lambda m: f"[{' '.join(m[1].split())}]", text)
    path.write_text(text + "\n")


def command(*arguments):
    subprocess.run([sys.executable, "-m", "pyshard", *map(str, arguments)], check=True)


def pack(packed):
    with tempfile.TemporaryDirectory() as source:
        for n in range(42):
            path = Path(source, ("ant", "bee", "cod")[n % 3], f"{n:02}.jpg")
            path.parent.mkdir(exist_ok=True)
            size = (320, 240) if n % 14 == 0 else (48 + n, 40)
            path.write_bytes(encode(picture(*size, seed=n), quality=50))
        command("pack", source, "--out", packed, "--shard-samples", 12)
    command("index", packed, "--out", packed / "index", "--seek")


def write_loose(folder):
    picture(56, 40).save(folder / "picture.png")
    members = {}
    for n in range(4):
        np.save(array := io.BytesIO(), np.arange(3) * n)
        members[f"{n}.jpg"] = encode(picture(56, 40, seed=n))
        members[f"{n}.txt"] = f"caption {n}"
        members[f"{n}.cls"] = str(n * 7)
        members[f"{n}.json"] = json.dumps({"boxes": [[n, 0.5]] * (n % 2)})
        members[f"{n}.npy"] = array.getvalue()
    write_tar(folder / "loose.tar", members)


def write_members(folder):
    """Write samples that have several images and a mask, and a CSV table to join them with."""
    members = {}
    for n in range(4):
        np.savez(arrays := io.BytesIO(), first=np.zeros(2), second=np.arange(3) + n)
        mask = PIL.Image.fromarray((np.indices((40, 56)).sum(0) // (5 + n)).astype(np.uint8))
        members[f"{n}.jpg"] = encode(picture(56, 40, seed=n))
        members[f"{n}.right.jpg"] = encode(picture(56, 40, seed=n + 4))
        members[f"{n}.mask.png"] = encode(mask, "PNG")
        members[f"{n}.json"] = json.dumps({"uid": f"u{3 - n}", "score": n or None})
        members[f"{n}.npz"] = arrays.getvalue()
    write_tar(folder / "members.tar", members)
    rows = "".join(f"{n},u{n},row {n},{n / 4}\n" for n in (2, 0, 3, 1))
    (folder / "table.csv").write_text("id,uid,text,score\n" + rows)


def resumed(packed, name):
    """Return a state saved in epoch 1 on two ranks, and the samples that each rank loads next."""
    following = []
    for rank in range(2):
        loader = scenarios.loader(packed, name, rank, 2)
        list(loader)
        batches = iter(loader)
        for _ in range(3):
            next(batches)
        state = loader.state_dict()
        rest = scenarios.lines(batches)
        following.append({"rest": rest, "next epoch": scenarios.lines(loader)[:4]})
    return {"state": state, "ranks": following}


def main(name):
    folder = Path(__file__).parent / name
    folder.mkdir()
    pack(packed := folder / "packed")
    write_loose(folder)
    write_members(folder)
    whole = scenarios.dataset(packed).with_fields(("__key__", "cls", "jpg"))
    write_json(folder / "samples.json", scenarios.summary(list(whole)))
    write_json(folder / "states.json", {name: resumed(packed, name) for name in scenarios.ORDERS})
    os.chdir(folder)
    for kind, (make, results_of) in scenarios.PICKLES.items():
        held = make()
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(held, protocol=2))  # Like torch.save
        write_json(folder / f"{kind}.json", results_of(held, folder))
    write_json(folder / "names.json", scenarios.names())
    write_json(folder / "flags.json", scenarios.flags())


if __name__ == "__main__":
    main(*sys.argv[1:])
