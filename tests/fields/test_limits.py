"""Members that would expand are refused with their cause, in a process with little memory."""

import gzip
import importlib.util
import io
import json
import struct
import sys
import zipfile
import zlib

import numpy as np
import pytest
import torch

from shards import encode, picture, run_script, write_tar

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")

MIB = 1 << 20
SCRIPT = """
    import json, re, resource, sys
    import pyshard, torch
    from pyshard import Array, Audio, Image, Json, Mask, Text, Video

    def read(name, field):
        if field is None:
            from pyshard import compat
            return list(compat.WebDataset(f"{name}.tar", shardshuffle=False).decode())
        return pyshard.ShardDataset(f"{name}.tar", (eval(field),), num_threads=1)[0]

    def write_many_extensions():
        dataset = pyshard.ShardDataset("extensions.tar", ["__key__"], num_threads=1)
        return str(len(pyshard.ShardDataset(dataset.write("copy"), ["__key__"], num_threads=1)))

    def outcome(function, *arguments):
        try:
            return f"gave {function(*arguments)!r:.50}"
        except Exception as error:
            return f"{error!r} from {error.__cause__!r}"

    for module in sys.argv[2:]:
        __import__(module)
    used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (400 << 20),) * 2)
    outcomes = {name: outcome(read, name, field) for name, field in json.loads(sys.argv[1]).items()}
    print(json.dumps({**outcomes, "extensions": outcome(write_many_extensions)}))
"""


def npy_header(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(out := io.BytesIO(), header)
    return out.getvalue()


def zip_of_zeros(name, mebibytes, stated, method=zipfile.ZIP_DEFLATED):
    """Return a zip file with one deflated .npy array, whose size is given as `stated`."""
    packer = zlib.compressobj(wbits=-15)
    start = packer.compress(npy_header((mebibytes * MIB,))) + packer.flush(zlib.Z_FULL_FLUSH)
    block = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(name, start + block * mebibytes + packer.flush())
        (entry,) = archive.infolist()
        entry.compress_type, entry.file_size = method, stated
    return out.getvalue()


def safetensors(length):
    header = b'{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (1 << 40, 1 << 40)
    return struct.pack("<Q", length or len(header)) + header


def overstated_pth():
    torch.save(torch.zeros(77777, dtype=torch.uint8), out := io.BytesIO())
    return out.getvalue().replace(struct.pack("<i", 77777), struct.pack("<i", 2**31 - 1), 2)


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def large_image(format, side):
    data = encode(picture(16, 16), format)
    if format == "JPEG":
        return patched(data, data.index(b"\xff\xc0") + 5, struct.pack(">HH", side, side))
    if format == "BMP":
        return patched(data, 18, struct.pack("<II", side, side))
    data = patched(data, 16, struct.pack(">II", side, side))
    return patched(data, 29, struct.pack(">I", zlib.crc32(data[12:29])))


def long_flac():
    import soundfile

    soundfile.write(out := io.BytesIO(), np.zeros(100), 16000, format="FLAC")
    return patched(out.getvalue(), 22, struct.pack(">I", 2**31))  # The number of samples.


def large_video():
    import clips

    data = clips.video(count=1)
    data = data.replace(b"avc1" + bytes(6), b"jpeg" + bytes(6))  # FFmpeg must trust the header.
    return data.replace(struct.pack(">HH", 64, 48), struct.pack(">HH", 15000, 15000))


def zeros_gzip(mebibytes):
    return gzip.compress(bytes(MIB)) * mebibytes


UNPACKED = "over the limit of 1073741824 bytes"
PIXELS = "max_pixels=178956970"
# For each case: the extension, a function that creates the file, the field (None for compat's
# `decode`), a part of the error, and the optional modules that it needs.
CASES = {
    "understated npz": (
        "npz",
        lambda: zip_of_zeros("a.npy", 2000, 999),
        "Array('npz')",
        "less data than it states",
    ),
    "large npz": ("npz", lambda: zip_of_zeros("a.npy", 2000, 2000 * MIB), "Array('npz')", UNPACKED),
    "bzip2 npz": (
        "npz",
        lambda: zip_of_zeros("a.npy", 1, 9, zipfile.ZIP_BZIP2),
        "Array('npz')",
        "other than deflate",
    ),
    "overstated npy": ("npy", lambda: npy_header((1 << 40,)), "Array()", "file holds only 0"),
    "overflowing npy": ("npy", lambda: npy_header((1 << 70,)), "Array()", "file holds only 0"),
    "overstated mask": ("npy", lambda: npy_header((1 << 20,) * 2), "Mask('npy')", "holds only 0"),
    "safetensors data": (
        "st",
        lambda: safetensors(0),
        "Array('st')",
        "not a valid .safetensors",
        "safetensors.torch",
    ),
    "safetensors header": (
        "st",
        lambda: safetensors(1 << 40),
        "Array('st')",
        "header too large",
        "safetensors.torch",
    ),
    "gzip": ("txt.gz", lambda: zeros_gzip(4000), "Text()", UNPACKED),
    "large json": ("json.gz", lambda: zeros_gzip(129), "Json()", "JSON size limit of 134217728"),
    "deep json": ("json", lambda: b"[" * MIB, "Json()", "JSON depth limit of 200"),
    "deep json path": (
        "json",
        lambda: b"[" * MIB + b"]" * MIB,
        "Json(path='0')",
        "depth limit of 200",
    ),
    "jpeg": ("jpg", lambda: large_image("JPEG", 60000), "Image()", PIXELS),
    "png": ("png", lambda: large_image("PNG", 60000), "Image()", PIXELS),
    "png mask": ("png", lambda: large_image("PNG", 60000), "Mask()", "178956970"),
    "alpha mask": ("png", lambda: large_image("PNG", 60000), "Mask(channel='alpha')", "178956970"),
    "bmp": ("bmp", lambda: large_image("BMP", 60000), "Image()", "limit of 178956970 pixels"),
    "audio": (
        "flac",
        long_flac,
        "Audio(rate=16000)",
        "limit of 268,435,456",
        "soundfile",
        "soxr",
        "av",
    ),
    "video": ("mp4", large_video, "Video(frames=1)", "limit of 178,956,970", "av"),
    "compat gzip": ("txt.gz", lambda: zeros_gzip(1)[:-9], None, "is not valid gzip", "webdataset"),
    "compat npz": (
        "npz",
        lambda: zip_of_zeros("a.npy", 2000, 2000 * MIB),
        None,
        UNPACKED,
        "webdataset",
    ),
    "compat pth": (
        "pth",
        lambda: zip_of_zeros("a/data/0", 2000, 2000 * MIB),
        None,
        UNPACKED,
        "webdataset",
    ),
    "overstated pth": ("pth", overstated_pth, None, "record size", "webdataset"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, fields, modules = tmp_path_factory.mktemp("limits"), {}, set()
    for name, (extension, make, field, _, *needed) in CASES.items():
        if all(importlib.util.find_spec(module.partition(".")[0]) for module in needed):
            write_tar(folder / f"{name}.tar", {f"a.{extension}": make()})
            fields[name] = field
            modules.update(needed)
    write_tar(folder / "extensions.tar", {f"{n}.e{n}": b"x" for n in range(1600)})
    return json.loads(run_script(SCRIPT, json.dumps(fields), *modules, cwd=folder).stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_member_that_would_expand_is_refused(outcomes, name):
    if name not in outcomes:
        pytest.skip("an optional package is missing")
    if name == "overstated pth" and torch.__version__ < "2.6":
        pytest.skip("this version of torch does not compare a tensor's size with its data's")
    # Some versions of safetensors write "HeaderTooLarge".
    assert CASES[name][3].lower().replace(" ", "") in outcomes[name].lower().replace(" ", "")


def test_writing_many_distinct_extensions_needs_little_memory(outcomes):
    assert outcomes["extensions"] == "gave '1600'"
