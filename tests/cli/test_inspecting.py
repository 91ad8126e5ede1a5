"""The commands info, show and bench."""

import gzip
import os
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from seams import main
from shards import encode, picture, run, write_tar
from storage.remote.server import Server

RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture
def varied(tmp_path):
    first = {
        "a.jpg": encode(picture(40, 30)),
        "a.txt": "one",
        "b.jpg": encode(picture(40, 30), progressive=True),
        "b.txt": "three",
        "c.jpg": encode(picture(10, 90), "PNG"),
    }
    write_tar(tmp_path / "data" / "0.tar", first)
    write_tar(tmp_path / "data" / "1.tar", {"d.jpg": b"no image", "d.cls": "7"})
    return tmp_path / "data"


def test_info_counts_and_measures(varied, report):
    found = report("info", varied)
    assert (found["shards"], found["samples"], found["bytes"]) == (2, 4, 2 * 10240)
    assert found["shard_samples"] == {"min": 1, "median": 1, "mean": 2, "max": 3}
    fields = found["fields"]
    assert {name: fields[name]["samples"] for name in fields} == {"jpg": 4, "txt": 2, "cls": 1}
    assert fields["txt"]["bytes"] == {"min": 3, "median": 3, "mean": 4, "max": 5}
    images = fields["jpg"]["images"]
    assert images["formats"] == {"jpeg": 2, "png": 1, "unknown": 1}
    assert images["progressive_jpegs"] == 1
    assert images["resolutions"] == {"40x30": 2, "10x90": 1}


def test_info_measures_only_a_sample_but_counts_all(varied, report):
    found = report("info", varied, "--samples", 2)
    assert (found["fields"]["jpg"]["samples"], found["fields"]["jpg"]["measured"]) == (4, 2)


def test_info_in_words_and_without_torch(varied, tmp_path):
    result = run("-X", "importtime", "-m", "pyshard", "info", "data", cwd=tmp_path)
    assert result.stdout.startswith("4 samples in 2 shards, 20.5 kB\n")
    assert "progressive  50.0% of the JPEGs" in result.stdout
    assert "torch" not in result.stderr


def test_info_of_remote_shards_is_that_of_local_ones(varied, report):
    pytest.importorskip("obstore")
    with Server(varied) as server:
        assert report("info", f"{server.url}/{{0..1}}.tar") == report("info", varied)


def test_info_tells_of_a_bad_shard(varied, report):
    os.truncate(varied / "1.tar", 600)
    found = report("info", varied, status=1)
    assert (found["bad_shards"], found["samples"]) == (1, 3)


def test_show_draws_the_keys_in_order(tmp_path, report):
    members = {}
    for key, colour in {"red": RED, "green": (0, 255, 0), "blue": BLUE}.items():
        members[f"{key}.png"] = encode(PIL.Image.new("RGB", (40, 20), colour), "PNG")
        members[f"{key}.txt"] = f"all {key}"
    write_tar(tmp_path / "0.tar", members)

    def places(name, *options):
        found = report("show", "0.tar", "--key", "blue", "--key", "red", "--out", name, *options)
        assert [tile["caption"] for tile in found["tiles"]] == ["all blue", "all red"]
        pixels = np.asarray(PIL.Image.open(found["out"]))
        return [np.nonzero((pixels == colour).all(2))[1] for colour in (BLUE, RED)]

    blue, red = places("whole.png")
    assert len(blue) == len(red) == 224 * 112
    assert blue.max() < red.min()
    assert list(map(len, places("crops.png", "--crop", "--size", 100))) == [100 * 100] * 2


def test_show_is_seeded_and_overwrites_only_when_asked(image_shards, tmp_path, report, refusal):
    show = "show", image_shards, "--samples", 3, "--crop"
    keys = [tile["key"] for tile in report(*show)["tiles"]]
    sheet = (tmp_path / "samples.png").read_bytes()
    assert "--force" in refusal(*show, "--seed", 1)
    assert (tmp_path / "samples.png").read_bytes() == sheet
    assert [tile["key"] for tile in report(*show, "--seed", 1, "--force")["tiles"]] != keys
    report(*show, "--force")
    assert (tmp_path / "samples.png").read_bytes() == sheet


def test_show_keeps_going_past_a_bad_sample(varied, report):
    tiles = report("show", varied, status=1)["tiles"]
    assert {tile["key"]: tile["cause"] is None for tile in tiles} == {
        "a": True,
        "b": True,
        "c": True,
        "d": False,
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("show", "--key", "z"), "no sample has the key 'z'"),
        (("show", "--caption", "json"), "--caption to one of ['cls', 'jpg', 'txt']"),
        (("bench", "--image", "png"), "--image to one of"),
    ],
)
def test_mistakes_name_the_choices(varied, refusal, arguments, words):
    assert words in refusal(*arguments, varied)


def test_bench_reports_what_it_loaded(varied, report):
    found = report("bench", varied, "--seconds", 0.05, "--batch-size", 4, "--size", 32)
    assert found["samples"] % 4 == 0
    assert found["samples_per_second"] == pytest.approx(found["samples"] / found["seconds"])
    assert min(found["read_seconds"], found["decode_seconds"], found["replaced"]) > 0
    assert found["limit"] in ("reading", "decoding", "python", None)


def test_bench_in_words(image_shards, capsys):
    assert main(["bench", str(image_shards), "--seconds", "0.05", "--threads", "1"]) == 0
    out, err = capsys.readouterr()
    assert "on 1 thread, in shuffle order" in out
    assert "Measuring: 100%" in err


@pytest.mark.parametrize("command", ["info", "show", "check", "index", "pack", "bench"])
def test_help_has_examples_and_misuse_exits_with_2(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"examples:\n  pyshard {command} " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main([command])


def test_a_closed_pipe_ends_a_command_in_silence(varied, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pyshard", "info", "data", "--quiet"]
    env = {**os.environ, "PYTHONUNBUFFERED": ""}
    with open(writer, "wb") as out:
        result = subprocess.run(
            command, cwd=tmp_path, env=env, stdout=out, stderr=subprocess.PIPE, timeout=60
        )
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_file_that_cannot_be_written_is_named(varied, tmp_path, refusal):
    (tmp_path / "counts.json").mkdir()
    said = refusal("index", varied, "--counts", "counts.json")
    assert said == "error: counts.json: Is a directory\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("index", "--out", "s3://bucket/index"), "--out: must be a local path"),
        (("index", "--counts", "s3://bucket/counts.json"), "--counts: must be a local path"),
        (("show", "--out", "s3://bucket/sheet.png"), "--out: must be a local path"),
        (("info", "--sam", "1"), "unrecognized arguments: --sam"),
    ],
)
def test_urls_to_write_to_and_shortened_options_are_misuse(
    varied, refusal, capsys, arguments, words
):
    with pytest.raises(SystemExit, match="2"):
        refusal(*arguments, varied)
    assert words in capsys.readouterr().err


def test_show_finds_packed_captions(tmp_path, report):
    members = {"a.cls.gz": gzip.compress(b"3"), "a.txt.gz": gzip.compress(b"an owl")}
    write_tar(tmp_path / "0.tar", {"a.jpg": encode(picture(8, 8)), **members})
    assert report("show", "0.tar")["tiles"][0]["caption"] == "3\nan owl"


def test_bench_takes_any_labels_and_captions(tmp_path, report):
    members = {"a.jpg": encode(picture(8, 8)), "a.cls": "n0123", "a.txt": b"caf\xe9"}
    write_tar(tmp_path / "0.tar", members)
    assert report("bench", "0.tar", "--seconds", 0.01, "--size", 8)["replaced"] == 0


def test_show_draws_with_the_given_font(tmp_path, report, refusal):
    font = pytest.importorskip("matplotlib.font_manager").findfont("STIXGeneral")
    write_tar(tmp_path / "0.tar", {"a.jpg": encode(picture(8, 8)), "a.txt": "an owl"})
    report("show", "0.tar", "--out", "usual.png")
    report("show", "0.tar", "--out", "given.png", "--font", font)
    assert (tmp_path / "usual.png").read_bytes() != (tmp_path / "given.png").read_bytes()
    assert "is not a font" in refusal("show", "0.tar", "--font", "0.tar")


def test_info_counts_buckets(varied, report, capsys):
    assert report("info", varied, "--buckets", 512)["fields"]["jpg"]["images"]["buckets"] == [
        {"height": 640, "width": 384, "images": 1, "enlarged": 1},
        {"height": 448, "width": 576, "images": 2, "enlarged": 2},
    ]
    main(["info", str(varied)])
    assert "1152x896   50.0%  of which 100.0% are smaller" in capsys.readouterr().out


def test_show_draws_a_mask_over_its_image(tmp_path, report):
    mask = PIL.Image.new("P", (40, 20))
    mask.paste(1, (0, 0, 10, 20))
    photo = encode(PIL.Image.new("RGB", (40, 20), BLUE), "PNG")
    write_tar(tmp_path / "0.tar", {"a.png": encode(mask, "PNG"), "a.webp": photo, "b.webp": photo})
    for key, share in (("a", 0.75), ("b", 1)):
        found = report("show", "0.tar", "--mask", "png", "--key", key, "--out", f"{key}.png")
        plain = (np.asarray(PIL.Image.open(found["out"])) == BLUE).all(2).sum()
        assert plain / (224 * 112) == pytest.approx(share, abs=0.02)
