"""Writer and dataset.write."""

import errno
import io
import os
import random
import shutil
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest
import torch

import pyshard
import seams
from pyshard import Array, Bytes, Mask, ShardDataset, ShardError, Writer
from shards import USUAL_COLLECTOR, chw, picture, run_script, same, write_tar


def stored(*paths):
    """As Python's tarfile reads them."""
    members = {}
    for path in paths:
        with tarfile.open(path) as tar:
            members |= {member.name: tar.extractfile(member).read() for member in tar}
    return members


def of_every_kind():
    image, latent = picture(12, 8), torch.arange(24.0).view(2, 3, 4)
    return {
        "bin": b"\0\xff",
        "txt": "caf\xe9\n",
        "cls": np.int64(7),
        "json": {"box": np.array([1, 2]), "score": torch.tensor(0.5), "none": None},
        "json.gz": [1],
        "npy": latent.transpose(0, 2).requires_grad_(),
        "npz": {"a": latent, "b": np.float16(2)},
        "safetensors": {"a": latent.bfloat16(), "b": latent[0], "c": latent[0]},
        "pil.png": image,
        "numpy.png": np.asarray(image),
        "torch.png": chw(image),
        "depth.png": np.full((2, 2), 3000, np.uint16),
        "jpg": image,
    }


def test_values_of_every_kind_read_back(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write("a/b", given := of_every_kind())
    assert writer.paths == [tmp_path / "00000-00000.tar"] == list(tmp_path.iterdir())
    sample = ShardDataset(tmp_path)[0]
    assert [sample[name] for name in ("__key__", "bin", "txt", "cls", "json.gz")] == [
        *("a/b", given["bin"], given["txt"], 7, [1])
    ]
    assert sample["json"] == {"box": [1, 2], "score": 0.5, "none": None}
    assert torch.equal(sample["npy"], given["npy"])
    assert all(same(sample[f"{n}.png"], chw(given["jpg"])) for n in ("pil", "numpy", "torch"))
    fields = Array("npz", name="b"), Array("safetensors", name="a"), Mask("depth.png")
    half, brain, depth = ShardDataset(tmp_path, fields)[0]
    assert (half.dtype, half.item(), depth.max().item()) == (torch.float16, 2, 3000)
    assert same(brain, given["safetensors"]["a"])


def test_other_readers_agree_and_the_bytes_repeat(tmp_path):
    keys = ["plain", "d.1/\u732b", "x" * 200, "./with space"]
    for name in ("a", "b"):
        with Writer(tmp_path, name=name) as writer:
            for key in keys:
                members = of_every_kind()
                writer.write(key, members if name == "a" else dict(reversed(members.items())))
    first, second = sorted(tmp_path.iterdir())
    assert first.read_bytes() == second.read_bytes()
    expected = stored(first)
    assert list(ShardDataset(first).keys()) == keys
    if shutil.which("tar"):
        subprocess.run(["tar", "-xf", first, "-C", tmp_path], check=True, timeout=30)
        assert {name: (tmp_path / name).read_bytes() for name in expected} == expected
    samples = list(pytest.importorskip("webdataset").WebDataset(str(first), shardshuffle=False))
    assert {f"{s['__key__']}.{n}": s[n] for s in samples for n in s if n[0] != "_"} == expected


def test_headers_are_tarfiles():
    draw = random.Random(0)
    for _ in range(300):
        info = tarfile.TarInfo(
            "".join(draw.choices("ab/~ \xe9", [9, 9, 1, 1, 1, 0.1], k=draw.randint(1, 110))) + ".x"
        )
        info.size = draw.randrange(8 ** draw.randint(1, 12))
        assert seams.tar_header(info.name, info.size) == info.tobuf(tarfile.PAX_FORMAT, "utf-8")


@pytest.mark.parametrize(
    ("key", "members", "message"),
    [
        *(
            (key, {"txt": ""}, "would not read back")
            for key in ("a.b", "", "a/", "/a", "../a", "__a__/b", "a\0", "a\n", "x" * 5000)
        ),
        (5, {"txt": ""}, "a key must be a string"),
        ("first", {"cls": 1}, "in this shard already"),
        ("a", {}, "must be a dict"),
        *(
            ("a", {name: b""}, "would not read back")
            for name in ("JPG", ".jpg", "a/b", "", "__key__", 1)
        ),
        ("a", {"txt": "", "pyd": {"a": 1}}, "without pickle"),
        ("a", {"pth": torch.zeros(2)}, "Use npy or safetensors"),
        ("a", {"cls": 0.5}, "without pickle"),
        ("a", {"npy": np.array([{}])}, "not an array of numbers"),
        ("a", {"npy": torch.zeros(2).bfloat16()}, "use the extension safetensors"),
        ("a", {"json": {"a": {1}}}, "cannot be stored as JSON"),
        ("a", {"json": "a caption"}, "must be valid JSON"),
        ("a", {"webp": PIL.Image.new("I;16", (2, 2))}, "would change the values"),
        ("a", {"npy": np.ma.masked_all(2)}, "lose its mask"),
        ("a", {"jpg": "cat.jpg"}, "or a file's bytes"),
        ("a", {"png": torch.rand(3, 4, 4)}, "an image must be uint8"),
        ("a", {"jpg": PIL.Image.new("RGBA", (2, 2))}, "member 'jpg'.*RGBA"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_sample_that_is_refused_leaves_nothing(tmp_path, key, members, message):
    with Writer(tmp_path) as writer:
        writer.write("first", {"txt": "1"})
        with pytest.raises((TypeError, ValueError), match=message):
            writer.write(key, members)
        writer.write("last", {"txt": "2"})
    assert stored(*writer.paths) == {"first.txt": b"1", "last.txt": b"2"}


def test_limits_names_and_no_overwriting(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with Writer(tmp_path, shard_mb=0.01, shard_samples=3) as writer, Writer(tmp_path) as twin:
        for n, size in enumerate([0, 0, 0, 0, 5000, 5000, 20_000, 0]):
            writer.write(str(n), {"bin": bytes(size)})
        twin.write("twin", {"txt": ""})
    assert [len(stored(path)) for path in writer.paths] == [3, 2, 1, 1, 1]
    assert sorted(os.listdir(tmp_path)) == [f"00003-{n:05}.tar" for n in range(6)]
    with pytest.raises(FileExistsError, match="give another name="):
        Writer(tmp_path)
    with pytest.raises(ValueError, match="closed"):
        writer.write("late", {"txt": ""})
    with Writer(tmp_path, name="unused") as unused:
        assert unused.paths == []


def test_an_exception_or_a_forgotten_close_loses_nothing(tmp_path):
    with pytest.raises(KeyError), Writer(tmp_path, name="a") as writer:  # noqa: PT012
        writer.write("a", {"cls": 1})
        raise KeyError
    Writer(tmp_path, name="b").write("b", {"cls": 2})
    assert list(ShardDataset(tmp_path).keys()) == ["a", "b"]


def test_an_interrupt_in_mid_write_leaves_a_whole_shard(tmp_path, monkeypatch):
    write = seams.write_to_shard

    def interrupted(file, data):
        write(file, data[:1000])
        monkeypatch.undo()
        raise KeyboardInterrupt

    seams.patch(monkeypatch, write_to_shard=interrupted)
    with pytest.raises(KeyboardInterrupt), Writer(tmp_path) as writer:
        writer.write("a", {"bin": b"x" * 2_000_000})
    assert stored(*writer.paths) == {"a.bin": b"x" * 2_000_000}


@pytest.mark.parametrize("call", ["fsync", "link"])
def test_an_interrupt_while_a_shard_is_finished_loses_and_repeats_nothing(
    tmp_path, monkeypatch, call
):
    def interrupted(*arguments):
        monkeypatch.undo()
        getattr(os, call)(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, call, interrupted)
    with Writer(tmp_path, shard_samples=1) as writer:
        with pytest.raises(KeyboardInterrupt):
            writer.write("a", {"cls": 1})
        writer.write("b", {"cls": 2})
    assert [stored(path) for path in sorted(tmp_path.iterdir())] == [
        {"a.cls": b"1"},
        {"b.cls": b"2"},
    ]


def test_threads_share_a_writer(tmp_path):
    members = {f"{n}.bin": bytes([n % 256]) * 20_000 for n in range(1500)}
    with Writer(tmp_path, shard_mb=9) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: writer.write(name[:-4], {"bin": members[name]}), members))
    assert stored(*writer.paths) == members


def test_a_forked_child_leaves_the_shard_alone(tmp_path):
    script = """
        import os, sys, pyshard
        with pyshard.Writer("out") as writer:
            writer.write("a", {"cls": 1})
            if not os.fork():
                sys.exit()
            os.wait()
            writer.write("b", {"cls": 2})
    """
    run_script(script, cwd=tmp_path, env=USUAL_COLLECTOR)
    assert list(stored(*(tmp_path / "out").iterdir())) == ["a.cls", "b.cls"]


@pytest.mark.parametrize("end", ["killed", "full"])
def test_a_kill_or_a_full_disk_leaves_only_whole_shards(tmp_path, end):
    script = """
        import os, resource, signal, sys, pyshard
        with pyshard.Writer("out", shard_samples=4) as writer:
            for n in range(12):
                if n == 6 and sys.argv[1] == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                if n == 5:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (2_500_000, 2_500_000))
                writer.write(str(n), {"bin": bytes(1_100_000)})
        assert "torch" not in sys.modules
    """
    result = run_script(script, end, cwd=tmp_path, check=False)
    if end == "killed":
        assert result.returncode == -signal.SIGKILL
        assert len(os.listdir(tmp_path / "out")) == 2
        Writer(tmp_path / "out", name="next").close()
        with pytest.warns(UserWarning, match="1 unfinished shards, such as.*was killed"):
            ShardDataset(tmp_path / "out")
        next((tmp_path / "out").glob(".*.part")).unlink()
    else:
        assert f"[Errno {errno.EFBIG}]" in result.stderr
        assert "the last 3 samples, starting at the key '4', were not written" in result.stderr
    assert os.listdir(tmp_path / "out") == ["00000-00000.tar"]
    assert list(ShardDataset(tmp_path / "out").keys()) == list("0123")


def test_a_view_is_written_with_all_its_members(tmp_path):
    first = {
        f"a/{n}.{e}": f"{n} {e}"
        for n in range(40)
        for e in ("txt", "Left.JPG", "x.gz")[: n % 3 + 1]
    }
    second = {f"b{n}.txt": "" for n in range(5)} | {"b0.bin": bytes(9000)}
    one, other = (write_tar(tmp_path / f"{n}.tar", m) for n, m in enumerate((first, second)))
    view = ShardDataset(one, ("txt",)).subset(range(39, 9, -1)) + ShardDataset(other, ("txt",))
    expected = {
        n.lower(): v for n, v in stored(one, other).items() if n.partition(".")[0] in [*view.keys()]
    }

    manifest = view.write(tmp_path / "plain", shard_mb=0.02)
    assert manifest == tmp_path / "plain/index/pyshard-index.json"
    assert list(ShardDataset(manifest).keys()) == list(view.keys())
    paths = sorted((tmp_path / "plain").glob("*.tar"))
    assert stored(*paths) == expected
    assert len(paths) > 2
    assert all(path.stat().st_size <= 20_000 for path in paths)

    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        view.write(tmp_path / name, shuffle=True, seed=seed)
        assert stored(tmp_path / name / "00000.tar") == expected
    a, b, c = ((tmp_path / name / "00000.tar").read_bytes() for name in "abc")
    assert a == b != c


def test_a_view_that_cannot_be_written_leaves_nothing(tmp_path):
    dataset = ShardDataset(
        shard := write_tar(tmp_path / "in" / "0.tar", {"a.txt": "", "b.txt": ""})
    )
    with pytest.raises(FileExistsError, match=r"is not empty.*never overwrites"):
        dataset.write(tmp_path / "in")
    with pytest.raises(ValueError, match=r"'a' is in this shard already.*Writer"):
        dataset.subset([0, 1, 0]).write(tmp_path / "out")
    with pytest.raises(ValueError, match="local folder"):
        dataset.write("s3://bucket/out")
    write_tar(shard, {"c.txt": "changed"})
    with pytest.raises(ShardError, match="changed"):
        dataset.write(tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def test_an_array_is_chosen_from_several(dataset_of):
    np.savez_compressed(packed := io.BytesIO(), mean=np.ones(2), std=np.zeros(2))
    np.savez(single := io.BytesIO(), np.arange(3))
    torch.save(torch.ones(1), pickled := io.BytesIO())
    members = {"two.npz": packed, "one.npz": single, "pth": pickled}
    dataset = dataset_of(
        {f"{n}.{e}": v.getvalue() for n in "ab" for e, v in members.items()}
        | {f"{n}.cut": packed.getvalue()[:-30] for n in "ab"}
    )
    means, only = dataset.with_fields((Array("two.npz", name="mean"), Array("one.npz")))[[0, 1]]
    assert (means.tolist(), only.tolist()) == ([[1, 1]] * 2, [[0, 1, 2]] * 2)
    assert dataset.with_fields(("one.npz",))[0] == dataset.with_fields((Bytes("one.npz"),))[0]
    for field, message in [
        (Array("two.npz"), r"holds the arrays \['mean', 'std'\]; choose one with Array\(name="),
        (Array("two.npz", name="other"), "choose one"),
        (Array("cut"), "not a valid .npz"),
        (Array("pth"), "a pickle from torch.save"),
    ]:
        with pytest.raises(ShardError, match=message):
            dataset.with_fields((field,))[0]


def test_the_results_of_mix_weighted_and_buckets_have_names(dataset_of):
    dataset = dataset_of({"a.cls": "1"})
    assert type(pyshard.mix([dataset], [1])) is pyshard.Mix
    assert type(pyshard.weighted(dataset, [1])) is pyshard.Weighted
    assert type(pyshard.buckets(dataset, [0])) is pyshard.Buckets
