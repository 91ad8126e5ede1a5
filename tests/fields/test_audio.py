"""Audio keeps the level, and a clip is a part of the whole sound."""

import numpy as np
import pytest
import torch

pytest.importorskip("av", "18")
pytest.importorskip("soundfile")

import pyshard
from clips import sound, sweep
from pyshard import Audio, Loader, ShardError

RATE = 48_000
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "m4a": ("mp4", "aac"),
}


@pytest.mark.parametrize("extension", FORMATS)
def test_the_level_is_kept_and_a_clip_is_a_part_of_the_whole(dataset_of, extension):
    wave = sweep(2, RATE)
    members = {f"0.{extension}": sound(np.stack([wave, wave]), RATE, *FORMATS[extension])}
    fields = Audio(rate=16_000), Audio(rate=RATE), pyshard.Duration(extension)
    resampled, whole, seconds = (dataset := dataset_of(members, fields))[0]
    assert seconds == pytest.approx(2, abs=0.06)
    assert (resampled.shape[1], len(resampled)) == (pytest.approx(32_000, abs=400), 1)
    assert np.abs(resampled[0, 800:31_000].numpy() - sweep(2, 16_000)[800:31_000]).mean() < 0.03

    clips = dataset.with_fields((Audio(rate=RATE, seconds=0.25),))
    ((batch,),), starts = Loader(clips, 6, samples_per_epoch=6), set()
    windows = whole[0].unfold(0, 12_000, 1)
    for (clip,) in batch:
        start = int((windows[:, ::300] - clip[::300]).abs().sum(1).argmin())
        assert (windows[start] - clip).abs().mean() < 0.005
        starts.add(start)
    assert len(starts) == 6


@pytest.mark.parametrize("extension", ["mp3", "aac", "flac"])
def test_a_header_without_an_exact_length(dataset_of, extension):
    wave = np.zeros((1, 4 * 16_000), np.float32)
    wave[0, :8000] = np.random.default_rng(0).uniform(-0.5, 0.5, 8000)
    if extension == "mp3":
        data = sound(wave, 16_000, "mp3", "libmp3lame", {"abr": "1", "b": "64k"}, write_xing="0")
    elif extension == "aac":
        data = sound(wave, 16_000, "adts", "aac")
    else:  # An encoder that writes to a pipe leaves the number of samples at 0.
        data = (flac := sound(wave, 16_000, "flac", "flac"))[:22] + bytes(4) + flac[26:]
    fields = Audio(rate=16_000), Audio(rate=16_000, seconds=3), pyshard.Duration(extension)
    whole, clip, seconds = dataset_of({f"0.{extension}": data}, fields)[0]
    assert (whole.shape[1] / 16_000, seconds) == pytest.approx((4, 4), abs=0.2)
    assert clip.shape == (1, 48_000)


def test_channels_padding_and_fixed_starts(dataset_of):
    wave = sweep(1, 8000)
    fields = {
        "stereo": Audio(rate=8000, mono=False),
        "center": Audio(rate=8000, seconds=0.5, start="center"),
        "padded": Audio(rate=8000, seconds=2),
    }
    members = {"0.wav": sound(np.stack([wave, 0 * wave]), 8000, "wav", "pcm_f32le")}
    batch, wave = dataset_of(members, fields)[:], torch.from_numpy(wave)
    assert batch["stereo"][0].tolist() == [wave.tolist(), [0] * 8000]
    assert torch.equal(batch["center"][0, 0], wave[2000:6000] / 2)
    assert torch.equal(batch["padded"][0, 0], torch.cat([wave / 2, 0 * wave]))


def test_a_damaged_sound_is_a_bad_sample(dataset_of):
    flac = sound(sweep(1, 8000)[None], 8000, "flac", "flac")
    dataset = dataset_of(
        {"0.flac": b"", "1.flac": b"text", "2.flac": flac[:-999]}, (Audio(rate=8000),)
    )
    for number in range(3):
        with pytest.raises(ShardError, match=f"sample '{number}': member 'flac'"):
            dataset[number]


def test_a_tag_that_is_not_utf_8_is_ignored(dataset_of):
    data = sound(sweep(1, 8000)[None], 8000, "mp4", "flac")
    assert b"SoundHandler" in data
    members = {"a.mp4": data, "b.mp4": data.replace(b"SoundHandler", b"Sound\xe9\xffndler")}
    (clean,), (tagged,) = dataset_of(members, (Audio("mp4", rate=8000),))
    assert torch.equal(tagged, clean)
