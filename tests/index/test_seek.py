"""Seek tables and the JPEG fast path change the speed, and nothing else."""

import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import pytest

import pyshard
import seams
from pyshard import transforms as T
from seams import main
from shards import encode, picture, run, run_script, same, write_tar

pytestmark = pytest.mark.codec("jpeg")

OPTIONS = [
    {"subsampling": 0},
    {"subsampling": 1, "optimize": True},
    {"subsampling": 2, "restart_marker_blocks": 5},
    {"progressive": True},
]


def members(first, count=8):
    made = {}
    for n in range(first, first + count):
        made[f"{n}.cls"] = str(n)
        made[f"{n}.jpg"] = encode(picture(150, 110, n), quality=92, **OPTIONS[n % 4])
        made[f"{n}.mask.jpeg"] = encode(picture(120, 90, n).convert("L"), quality=95)
    return made


@pytest.fixture
def data(tmp_path, monkeypatch):
    for shard in range(2):
        write_tar(tmp_path / "data" / f"{shard}.tar", members(8 * shard))
    write_tar(tmp_path / "data" / "2.tar", {})
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


def dataset_of(shards, **options):
    crop = [T.RandomResizedCrop(32)]
    fields = [pyshard.Image(source, transform=crop) for source in ("jpg", "mask.jpeg")]
    return pyshard.ShardDataset(shards, tuple(fields), **options)


def epoch(dataset):
    return list(pyshard.Loader(dataset, 8, shuffle=True))


@pytest.fixture
def expected(data, tmp_path):
    return epoch(dataset_of(data, cache_dir=tmp_path / "plain"))


def seek_files(folder=None):
    return sorted(Path(folder or os.environ["PYSHARD_CACHE_DIR"]).rglob("*.seek"))


def spoil_tables(path):
    """Changes every table, and no offset or directory."""
    content = bytearray(path.read_bytes())
    (directory,) = struct.unpack_from("<Q", content, len(content) - 16)
    start = 12
    for _, _, size in struct.iter_unpack("<3Q", content[-16 - directory : -16]):
        for end in struct.unpack_from("<8I", content, start + 4) if size else ():
            content[start + end - 3] ^= 1
        start += size
    path.write_bytes(content)


def test_tables_are_small_and_change_no_pixel(data, expected, capsys):
    assert main(["index", "data", "--seek", "--json"]) == 0
    output = capsys.readouterr()
    result = json.loads(output.out)
    jpegs = [v for k, v in members(0, 16).items() if not k.endswith("cls")]
    assert result["jpeg_bytes"] == sum(map(len, jpegs))
    assert 0.01 < result["seek_bytes"] / result["jpeg_bytes"] <= 0.03
    assert 0 < sum(path.stat().st_size for path in seek_files()) <= 0.03 * result["jpeg_bytes"]
    assert "Seek tables: 100%" in output.err
    assert same(epoch(dataset_of(data)), expected)


@pytest.mark.parametrize("pickled", [False, True])
def test_damaged_tables_are_noticed_and_made_again(data, expected, pickled):
    main(["index", "data", "--seek"])
    (path,) = seek_files()
    whole = path.read_bytes()
    spoil_tables(path)
    dataset = pickle.loads(pickle.dumps(dataset_of(data))) if pickled else dataset_of(data)
    with pytest.warns(UserWarning, match=r"\.tar: sample '\d+': its seek table is damaged") as seen:
        assert same(epoch(dataset), expected)
    assert len(seen) == 1
    main(["index", "data", "--seek"])
    assert [path.read_bytes() for path in seek_files()] == [whole]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-5], "damaged"),
        (lambda content: b"", "damaged"),
        (lambda content: content[:8] + b"\7" + content[9:], "format version 7"),
        (lambda content: content[:12] + b"\xff" * 36 + content[48:], "damaged"),
    ],
)
def test_a_damaged_file_only_warns(data, expected, damage, cause):
    main(["index", "data", "--seek", "--out", "data/index"])
    (path,) = seek_files(data)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=f" {cause}.*--seek"):
        assert same(epoch(dataset_of(data / "index" / "pyshard-index.json")), expected)


def test_published_tables_travel_and_notice_a_changed_image(data, expected, tmp_path):
    main(["index", "data", "--seek", "--out", "data/index"])
    copy = shutil.move(data, tmp_path / "copy")
    manifest = copy / "index" / "pyshard-index.json"
    assert same(epoch(dataset_of(manifest, cache_dir=tmp_path / "empty")), expected)

    # One step of a quantisation table changes. The tar's headers can't tell.
    content = bytearray((copy / "0.tar").read_bytes())
    content[content.index(b"\xff\xdb") + 5] += 3
    (copy / "0.tar").write_bytes(content)
    with pytest.warns(UserWarning, match="sample '0': .* built for a different image"):
        changed = epoch(dataset_of(manifest))
    assert same(changed, epoch(dataset_of(copy / "*.tar")))
    assert not same(changed, expected)


def test_a_copy_may_leave_the_tables_out(data, expected):
    main(["index", "data", "--seek", "--out", "data/index"])
    seek_files(data)[0].unlink()
    assert same(epoch(dataset_of(data / "index" / "pyshard-index.json")), expected)


def test_publishing_without_tables_removes_the_earlier_ones(data):
    main(["index", "data", "--seek", "--out", "data/index"])
    assert seek_files(data)
    main(["index", "data", "--out", "data/index"])
    assert seek_files(data) == []


def test_only_new_and_changed_shards_are_read(data):
    def sections():
        return sum(len(seams.core.SeekFile(bytes(path)).keys()) for path in seek_files())

    main(["index", "data", "--seek"])
    main(["index", "data", "--seek"])
    assert sections() == 3
    write_tar(data / "1.tar", members(40))
    write_tar(data / "3.tar", members(50))
    before = epoch(dataset_of(data))
    main(["index", "data", "--seek"])
    assert sections() == 5
    assert same(epoch(dataset_of(data)), before)


def test_bad_images_get_no_table_and_the_same_error(tmp_path):
    jpeg = encode(picture(150, 110), quality=95)
    path = write_tar(tmp_path / "a.tar", {"cut.jpg": jpeg[:4000] + b"\xff\xd9", "junk.jpg": "no"})
    assert main(["index", str(path), "--seek"]) == 0
    with pytest.raises(pyshard.ShardError, match="ends before the image does"):
        pyshard.ShardDataset(path, ("jpg",))["cut"]


def test_the_switch(data, expected, tmp_path):
    main(["index", "data", "--seek"])
    spoil_tables(seek_files()[0])  # libjpeg alone never looks at them.
    (tmp_path / "job").write_bytes(pickle.dumps(dataset_of(data)))
    script = """
        import pickle, pyshard
        assert not pyshard.build_info()["fast_jpeg"]
        dataset = pickle.load(open("job", "rb"))
        pickle.dump(list(pyshard.Loader(dataset, 8, shuffle=True)), open("result", "wb"))
    """
    assert run_script(script, cwd=tmp_path, env={"PYSHARD_FAST_JPEG": "0"}).stderr == ""
    assert same(pickle.loads((tmp_path / "result").read_bytes()), expected)
    result = run("-c", "import pyshard", cwd=tmp_path, env={"PYSHARD_FAST_JPEG": "no"}, check=False)
    assert "PYSHARD_FAST_JPEG=no must be 0 or 1" in result.stderr


def test_a_lone_jpeg_among_other_samples_is_not_worth_a_section(tmp_path, capsys):
    texts = {f"text{n}.txt": "a" for n in range(300)}
    path = write_tar(tmp_path / "a.tar", {**members(0, 1), **texts})
    assert main(["index", str(path), "--seek", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seek_bytes"] == 0


def test_a_cache_without_room_for_them(data, tmp_path, capsys):
    main(["index", "data"])
    Path(os.environ["PYSHARD_CACHE_DIR"], "seek-v1").touch()
    assert main(["index", "data", "--seek"]) == 1
    assert "--cache-dir or PYSHARD_CACHE_DIR" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="cannot be stored.*cache_dir=.*only speed up"):
        assert len(epoch(dataset_of(data, seek_tables=True))) == 2


def test_a_dataset_makes_and_uses_the_commands_tables(data, expected, tmp_path):
    dataset = dataset_of(data, seek_tables=True)
    assert same(epoch(dataset), expected)
    (path,) = seek_files()
    main(["index", "data", "--seek", "--cache-dir", "other"])
    assert [other.read_bytes() for other in seek_files(tmp_path / "other")] == [path.read_bytes()]
    spoil_tables(path)
    with pytest.warns(UserWarning, match="its seek table is damaged"):
        assert same(epoch(dataset), expected)


def test_a_dataset_rebuilds_tables_with_a_range_of_zeros(data, expected):
    dataset_of(data, seek_tables=True)
    (path,) = seek_files()
    intact = path.read_bytes()
    path.write_bytes(intact[:100] + bytes(400) + intact[500:])
    with pytest.warns(UserWarning, match="its seek table is damaged"):
        assert same(epoch(dataset_of(data, seek_tables=True)), expected)
    assert same(epoch(dataset_of(data, seek_tables=True)), expected)
    assert path.read_bytes() == intact


def test_two_nodes_with_their_own_copies_build_tables_once(data, tmp_path, monkeypatch):
    shutil.copytree(data, tmp_path / "second", copy_function=shutil.copyfile)
    data.rename(tmp_path / "first")
    jobs = seams.record_native(monkeypatch, "SeekJob")
    for node in ["first", "second"] * 2:
        (tmp_path / node).rename(data)
        native = seams.native_index(dataset_of(data, seek_tables=True))
        assert all(map(native.has_seek_section, range(3)))
        data.rename(tmp_path / node)
    assert len(jobs) == 2 * 3


def test_the_first_seek_file_to_be_published_stays(data, expected, tmp_path, monkeypatch):
    """On NFS, a node can miss another node's file until it tries to publish its own."""
    dataset_of(data, seek_tables=True)
    (path,) = seek_files()
    inode, hidden = path.stat().st_ino, path.rename(tmp_path / "hidden")
    seek_job = seams.core.SeekJob

    def reveal_and_build(index, shard):
        if shard == 0:
            hidden.rename(path)
        return seek_job(index, shard)

    monkeypatch.setattr(seams.core, "SeekJob", reveal_and_build)
    assert same(epoch(dataset_of(data, seek_tables=True)), expected)
    assert [file.stat().st_ino for file in seek_files()] == [inode]


def test_a_dataset_makes_only_what_is_missing(data, monkeypatch):
    main(["index", "data", "--seek", "--out", "data/index", "--cache-dir", "other"])
    write_tar(data / "3.tar", members(50))
    shards = [data / "index" / "pyshard-index.json", data / "3.tar"]
    dataset_of(shards, seek_tables=True)
    assert [len(seams.core.SeekFile(bytes(path)).keys()) for path in seek_files()] == [1]
    seams.patch(monkeypatch, SeekTables=None)
    dataset_of(shards, seek_tables=True)


def test_processes_share_the_making(tmp_path):
    for shard in range(40):
        write_tar(tmp_path / "data" / f"{shard}.tar", members(shard, 1))
    script = """
        import os, pyshard, seams
        made, job = [], seams.core.SeekJob
        seams.core.SeekJob = lambda index, shard: made.append(shard) or job(index, shard)
        child = os.fork()
        dataset = pyshard.ShardDataset("data", ("jpg",), seek_tables=True)
        native = seams.native_index(dataset)
        assert all(map(native.has_seek_section, range(40)))
        os.write(1, "".join(f"{shard} " for shard in made).encode())
        assert not child or os.waitpid(child, 0)[1] == 0
    """
    result = run_script(script, cwd=tmp_path, env=seams.importable())
    assert sorted(map(int, result.stdout.split())) == list(range(40))


def test_the_data_module_passes_the_option_on(data):
    pytest.importorskip("lightning")
    from pyshard.lightning import ShardDataModule

    module = ShardDataModule(data / "*.tar", ("jpg",), batch_size=2, seek_tables=True)
    assert seek_files() == []
    assert len(module.train_dataset) == 16
    assert len(seek_files()) == 1
