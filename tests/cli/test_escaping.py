"""Control characters in keys, extensions and shard names never reach the terminal."""

import contextlib
import logging
import os

import pytest

import pyshard
from seams import main
from shards import encode, picture, write_tar

ODD = "\x1b[31m\x9b\r\u202e"
ESCAPED = r"\x1b[31m\x9b\r\u202e"


def assert_escaped(text):
    assert ESCAPED in text or r"\u001b[31m\u009b\r\u202e" in text  # The second is JSON's form.
    assert text.replace("\n", "").isprintable()


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Its last sample has a bad image, and lacks the member with the odd extension."""
    monkeypatch.chdir(tmp_path)
    members = {f"{n}{ODD}.{end}": encode(picture(8, 8)) for n in "ab" for end in ("jpg", ODD)}
    return str(write_tar(tmp_path / f"{ODD}.tar", members | {f"c{ODD}.jpg": b"no image"}))


@pytest.mark.parametrize(
    "arguments",
    [
        ["info"],
        ["info", "--json"],
        ["info", f"missing{ODD}.tar"],
        ["info", f"-{ODD}.tar"],
        ["check"],
        ["check", "--json"],
        ["show", "--out", f"{ODD}.png"],
        ["index", "--out", ODD, "--counts", f"{ODD}.json"],
        ["index", f"{ODD}.tar"],
    ],
    ids=ascii,
)
def test_the_output_of_commands(shard, capsys, arguments):
    with contextlib.suppress(SystemExit):
        main([arguments[0], shard, *arguments[1:], "--quiet"])
    assert_escaped("".join(capsys.readouterr()))


def test_the_output_of_pack(tmp_path, capsys):
    (folder := tmp_path / ODD).mkdir()
    assert main(["pack", str(folder), "--out", f"{tmp_path}/out", "--quiet"]) == 1
    assert_escaped(capsys.readouterr().err)
    for name in ("a.jpg", f"{ODD}.md"):
        (folder / name).write_text("content")
    assert main(["pack", str(folder), "--out", f"{tmp_path}/out{ODD}", "--quiet"]) == 0
    assert_escaped(capsys.readouterr().out)


def test_errors_warnings_and_logs(shard, caplog):
    with pytest.raises(pyshard.ShardError) as caught:
        pyshard.ShardDataset(shard, ("jpg",))[2]
    assert_escaped(str(caught.value))
    assert (caught.value.shard, caught.value.key) == (shard, f"c{ODD}")

    with pytest.raises(pyshard.ShardError) as caught:
        pyshard.ShardDataset(shard, ("txt",))
    assert_escaped(str(caught.value))

    with caplog.at_level(logging.DEBUG, "pyshard"):
        pyshard.ShardDataset(shard, ("jpg",), on_error="replace")[2]
    assert_escaped("\n".join(caplog.messages))

    os.truncate(shard, 3000)
    with pytest.warns(UserWarning, match="complete samples") as seen:
        pyshard.ShardDataset(shard, ("__key__",), on_bad_shard="salvage")
    assert_escaped(str(seen[0].message))
