"""Members, keys and fields, in every kind of tar."""

import io
import tarfile

import pytest
import webdataset

import pyshard
from pyshard import Bytes, Key, ShardDataset, ShardError
from seams import main
from shards import tar_bytes, write_tar

THREE = {f"{n}.{field}": f"{field} of {n}" * 90 for n in range(3) for field in ("bin", "txt")}


def contents(path, **options):
    dataset = ShardDataset(path, **options)
    return [dataset[i] for i in range(len(dataset))]


def link(name, target, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def with_checksum(header):
    header = bytearray(header)
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return bytes(header)


def header_of(name, size, kind=tarfile.REGTYPE, format=tarfile.GNU_FORMAT):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(format)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_formats_agree(tmp_path, format):
    keys = ["plain", "d" * 110 + "/" + "n" * 85, "größe/猫"]
    options = {"pax_headers": {"comment": "global"}} if format == tarfile.PAX_FORMAT else {}
    members = {f"{key}.bin": key.encode() * 50 for key in keys}
    path = write_tar(tmp_path / "a.tar", members, format=format, **options)
    assert contents(path) == [{"__key__": key, "bin": key.encode() * 50} for key in keys]


def test_v7(tmp_path):
    data = tar_bytes({"a.bin": b"old"})
    header = data[:156] + b"\0" + data[157:257] + bytes(255)
    (tmp_path / "a.tar").write_bytes(with_checksum(header) + data[512:])
    assert contents(tmp_path / "a.tar") == [{"__key__": "a", "bin": b"old"}]


def test_a_shard_that_webdataset_wrote(tmp_path):
    samples = [{"__key__": f"s{n}", "cls": n, "json": {"n": [n]}, "txt": "é" * n} for n in range(9)]
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for sample in samples:
            writer.write(sample)
    assert contents(tmp_path / "a.tar") == samples


def test_a_name_that_is_not_utf8(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"caf\udce9.bin": b"x"}, format=tarfile.GNU_FORMAT)
    assert ShardDataset(path)["caf\udce9"] == {"__key__": "caf\udce9", "bin": b"x"}


@pytest.mark.parametrize(
    ("name", "key", "field"),
    [
        ("a.left.jpg", "a", "left.jpg"),
        ("22.0/1.1.png", "22.0/1", "1.png"),
        ("./a.jpg", "./a", "jpg"),
        ("N01.JPEG", "N01", "jpeg"),
    ],
)
def test_key_and_field(dataset_of, name, key, field):
    assert dataset_of({name: b"x"}, (Key(), Bytes(field)))[0] == (key, b"x")


def test_members_need_not_be_adjacent(dataset_of):
    dataset = dataset_of({"1.bin": b"B", "0.bin": b"A", "0.txt": "a", "1.txt": "b"}, ("bin", "txt"))
    assert [dataset[0], dataset[1]] == [(b"B", "b"), (b"A", "a")]


def test_what_is_no_sample(dataset_of):
    names = ["README", "d/._a.bin", "d/a.bin", "d/._a.txt", "d/a.txt", "d/.DS_Store", "__m__/a.txt"]
    dataset = dataset_of([link("d.d/", "", tarfile.DIRTYPE), *((name, name) for name in names)])
    assert list(dataset) == [{"__key__": "d/a", "bin": b"d/a.bin", "txt": "d/a.txt"}]


def test_equal_names_in_other_shards_are_other_samples(tmp_path):
    paths = [write_tar(tmp_path / folder / "0.tar", {"0.txt": folder}) for folder in "ab"]
    for _ in range(2):  # Scanned, then cached.
        assert [sample["txt"] for sample in contents(paths)] == ["a", "b"]
    with pytest.raises(KeyError, match=r"ambiguous.*a/0\.tar.*b/0\.tar"):
        ShardDataset(paths)["0"]


def test_a_repeated_member(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.txt", "first"), ("a.json", "1"), ("a.TXT", "later")])
    with pytest.raises(ShardError, match=r"a\.tar.*'a\.TXT'.*repeats"):
        ShardDataset(path)
    with pytest.warns(UserWarning, match="repeats"):
        assert contents(path, on_bad_shard="salvage")[0]["txt"] == "later"


def test_links_inside_the_tar(dataset_of):
    members = [
        link("d/early.txt", "../a.txt", tarfile.SYMTYPE),
        ("a.txt", "shared"),
        link("hard.txt", "a.txt", tarfile.LNKTYPE),
        link("chain.txt", "./hard.txt", tarfile.SYMTYPE),
    ]
    keys, texts = dataset_of(members, (Key(), "txt"))[:]
    assert (keys, texts) == (["d/early", "a", "hard", "chain"], ["shared"] * 4)


@pytest.mark.parametrize("target", ["{folder}/secret.txt", "secret.txt", "../x.txt", "b.txt"])
def test_a_link_that_leads_nowhere_is_reported(tmp_path, dataset_of, target):
    (tmp_path / "secret.txt").write_text("secret")
    members = [("a.txt", "a"), link("b.txt", target.format(folder=tmp_path), tarfile.SYMTYPE)]
    with pytest.raises(
        ShardError, match=r"link 'b\.txt' is left out.*dereference.*salvage"
    ) as caught:
        dataset_of(members)
    assert "again" not in caught.value.cause
    with pytest.warns(UserWarning, match=r"link 'b\.txt' is left out"):
        assert list(dataset_of(members, on_bad_shard="salvage").keys()) == ["a"]


def test_concatenated_tars(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes({"a.txt": "a"}) + tar_bytes({"b.txt": "b"}))
    with pytest.warns(UserWarning, match="tars were joined"):
        assert [sample["txt"] for sample in contents(tmp_path / "a.tar")] == ["a", "b"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("record", [512, 10240, 65536, 1 << 20])
def test_any_usual_record_size(tmp_path, record):
    data = tar_bytes(THREE)[:10240]
    (tmp_path / "a.tar").write_bytes(data + bytes(-len(data) % record))
    assert len(ShardDataset(tmp_path / "a.tar")) == 3


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


# Each member takes 1,536 bytes, so sample 2 starts at 6,144, and its second member at 7,680.
@pytest.mark.parametrize(
    ("damage", "cause", "whole"),
    [
        (lambda data: data[:8500], r"inside member '2\.txt'.*offset 7680", 2),
        (lambda data: data[:7000], r"inside member '2\.bin'.*offset 6144", 2),
        (lambda data: data[:7600], "after a member.*offset 6144", 2),
        (lambda data: data[:7700], "inside a header.*offset 7680", 2),
        (lambda data: data[:6200], "inside a header.*offset 6144", 2),
        (lambda data: flipped(data, 4608 + 150), " checksum.*offset 4608", 1),
        (lambda data: data[:4608] + bytes(512) + data[5120:], "all zeros.*offset 5120", 1),
        (lambda data: data[:7680] + bytes(17 << 20), "unfinished download.*offset 7680", 2),
        (lambda data: data[:5500].ljust(30720, b"\0"), "unfinished download.*offset 6144", 1),
        (lambda data: data[:4000] + bytes(3680) + data[7680:], "more zeros.*offset 4608", 1),
        (lambda data: data[:1600], "inside a header.*offset 1536", 0),
    ],
)
def test_damage(tmp_path, damage, cause, whole):
    good = contents(write_tar(tmp_path / "good.tar", THREE))
    path = tmp_path / "bad.tar"
    path.write_bytes(damage(tar_bytes(THREE)))
    with pytest.raises(ShardError, match=cause) as caught:
        ShardDataset(path)
    assert caught.value.shard == str(path)
    with pytest.warns(UserWarning, match=cause):
        assert contents(path, on_bad_shard="salvage") == good[:whole]


@pytest.mark.filterwarnings("ignore:.*(complete samples|end-of-archive)")
@pytest.mark.parametrize("interleaved", [False, True])
def test_salvage_at_every_cut_gives_only_right_bytes(tmp_path, interleaved):
    members = sorted(THREE.items(), key=lambda item: item[0][2:] if interleaved else item[0])
    data = tar_bytes(members, format=tarfile.PAX_FORMAT, pax_headers={"comment": "x"})
    sizes = set()
    for cut in range(100, 11000, 331):
        (path := tmp_path / f"{cut}.tar").write_bytes(data[:cut])
        samples = contents(path, on_bad_shard="salvage")
        sizes.add(len(samples))
        for sample in samples:
            key = sample["__key__"]
            assert sample["bin"] == THREE[f"{key}.bin"].encode()
            assert interleaved or sample["txt"] == THREE[f"{key}.txt"]
    assert sizes == {0, 1, 2, 3}


def test_a_cut_between_two_members_is_a_bad_shard(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(THREE)[:9216])
    with pytest.raises(ShardError, match=r"may be cut.*salvage.* to keep its 3"):
        ShardDataset(tmp_path / "a.tar")
    with pytest.warns(UserWarning, match="may be cut"):
        assert len(ShardDataset(tmp_path / "a.tar", on_bad_shard="salvage")) == 3


@pytest.mark.parametrize(
    ("data", "remark"),
    [
        (tar_bytes(THREE)[:9216], "may be cut"),
        (tar_bytes([*THREE.items(), link("LICENSE.md", "../x", tarfile.SYMTYPE)]), "is left out"),
    ],
    ids=["no end marker", "link"],
)
def test_a_published_index_opens_despite_a_remark(tmp_path, data, remark):
    (shard := tmp_path / "a.tar").write_bytes(data)
    assert main(["index", str(shard), "--out", str(tmp_path / "index"), "--salvage"]) == 0
    with pytest.warns(UserWarning, match=remark):
        assert len(ShardDataset(tmp_path / "index")) == 3
    with pytest.raises(ShardError, match=remark):
        ShardDataset(shard)


def test_stale_bytes_after_the_end_marker(tmp_path):
    data = tar_bytes({"a.txt": "a"})[:2048]
    (tmp_path / "a.tar").write_bytes(data + b"x" * 1024)
    assert contents(tmp_path / "a.tar") == [{"__key__": "a", "txt": "a"}]
    (tmp_path / "a.tar").write_bytes(data + b"x" * 512 + data)
    with pytest.raises(ShardError, match=r"checksum.*offset 2048"):
        ShardDataset(tmp_path / "a.tar")


def test_a_tar_without_members(dataset_of):
    dataset = dataset_of({}, ("jpg",))
    assert len(dataset) == 0
    assert list(pyshard.Loader(dataset, 4)) == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "HTML"),
        (b"<!DOCTYPE html>" + b"x" * 2000, "HTML"),
        (header_of("x", 5 << 30, tarfile.XHDTYPE) + bytes(1024), "header size limit"),
        (header_of("x", 5 << 30, tarfile.GNUTYPE_LONGNAME) + bytes(1024), "header size limit"),
        (header_of("n" * 5000 + ".txt", 0) + bytes(1024), "name length limit"),
        (header_of("x", 9, tarfile.XHDTYPE) + b"99 path=a".ljust(2048, b"\0"), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_shards(tmp_path, data, cause):
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(ShardError, match=rf"a\.tar: .*{cause}"):
        ShardDataset(tmp_path / "a.tar")


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_past_8_gib(tmp_path, format):
    with open(tmp_path / "a.tar", "wb") as file:  # The large member is a hole in the file.
        file.write(header_of("big.bin", 9 << 30, format=format))
        file.seek(9 << 30, io.SEEK_CUR)
        file.write(tar_bytes({"small.bin": b"after"}))
    dataset = ShardDataset(tmp_path / "a.tar")
    assert dataset["small"]["bin"] == b"after"
    with pytest.raises(ShardError, match=rf"'big'.*{9 << 30} bytes.*member size limit"):
        dataset["big"]


def test_a_sparse_member_is_refused_by_name(tmp_path):
    sparse = header_of("holes.bin", 512, tarfile.GNUTYPE_SPARSE) + b"x" * 512
    (path := tmp_path / "a.tar").write_bytes(sparse + tar_bytes({"plain.bin": b"p"}))
    with pytest.raises(ShardError, match=r"'holes\.bin'.*sparse"):
        ShardDataset(path)
    with pytest.warns(UserWarning, match="is sparse"):
        assert contents(path, on_bad_shard="salvage") == [{"__key__": "plain", "bin": b"p"}]
