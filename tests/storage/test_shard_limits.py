"""Small files that would expand to fill the memory or the disk are refused with their limit."""

import gzip
import json
import sys
import tarfile

import pytest

import seams
from shards import run_script

SCRIPT = """
    import contextlib, io, json, resource, sys, types
    import seams

    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    messages = {}
    for name in sys.argv[1:]:
        if name.endswith(".tar.gz"):  # This saves writing a gigabyte.
            seams.patch(types.SimpleNamespace(setattr=setattr), UNPACK_GROWTH_FLOOR_BYTES=1 << 20)
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            seams.main(["index", name, "--quiet"])
        messages[name] = printed.getvalue()
    print(json.dumps(messages))
"""


def repeated(text, megabytes):
    """Return a small gzip file that holds megabytes of the same text."""
    return gzip.compress(text * ((1 << 20) // len(text))) * megabytes


def header(kind, size):
    info = tarfile.TarInfo("a.bin")
    info.type, info.size = kind, size
    return info.tobuf(tarfile.GNU_FORMAT)


SHARDS, SIZE, LINE = "5,000,000 shards", "256 MiB", "1,048,576 characters"
CASES = {
    "patterns.txt": (b"{000000..999999}.tar\n" * 40, SHARDS),
    "patterns.json": (json.dumps(["{0..999}{0..999}.tar"] * 40).encode(), SHARDS),
    "product.csv": (b'url\n"' + b"{a,b}" * 60 + b'.tar"\n', SHARDS),
    "globs.txt": (b"many/*.tar\n" * 6000, SHARDS),
    "lines.txt": (repeated(b"\n", 8), SHARDS),
    "long-names.txt": (b"{0..999999}" + b"a" * 4000 + b".tar", "1,073,741,824 characters"),
    "nested.txt": (b"{" * 5000 + b"a,b" + b"}" * 5000, "32 levels"),
    "line.txt.gz": (repeated(b"a", 8), LINE),
    "line.jsonl": (repeated(b"[", 8), LINE),
    "line.csv": (repeated(b"a", 8), LINE),
    "pyshard-index.json": (repeated(b" ", 4000), SIZE),
    "values.json": (repeated(b"[],", 32), "20,000,000 values"),
    "cells.csv": (repeated(b"," * 999 + b"\n", 24), "20,000,000 values"),
    "zeros.tar.gz": (gzip.compress(header(tarfile.REGTYPE, 1 << 40)) + repeated(b"\0", 99), "500"),
    "pax.tar": (header(tarfile.XHDTYPE, 1 << 40) + bytes(1024), "1048576"),
    "gnu.tar": (header(tarfile.GNUTYPE_LONGNAME, 1 << 40) + bytes(1024), "1048576"),
    "name.tar": (tarfile.TarInfo("a" * 9999).tobuf(tarfile.PAX_FORMAT) + bytes(1024), "4096"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_each_refusal_names_its_limit(tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(1000):
        (tmp_path / f"many/{number}.tar").touch()
    for name, (content, _) in CASES.items():
        (tmp_path / name).write_bytes(content)
    env = {**seams.importable(), "OPENBLAS_NUM_THREADS": "1"}
    messages = json.loads(run_script(SCRIPT, *CASES, cwd=tmp_path, env=env).stdout)
    for name, (_, limit) in CASES.items():
        assert f"limit of {limit}" in messages[name], name
