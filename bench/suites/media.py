"""Times `Video` and `Audio` against other libraries on one thread, and the planning of packs.

It needs the audio extra and torchcodec. The videos pan over an image, and the sounds are synthetic.
"""

from __future__ import annotations

import argparse
import functools
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import av
import numpy as np
import PIL.Image
import psutil
import soundfile
import soxr
import torch
from torchcodec.decoders import AudioDecoder, VideoDecoder
from torchvision.transforms import v2

import pyshard
from bench.harness.options import add_folders, output_folder
from bench.harness.summary import alternated, median_ratio, new_report, publish, table

FRAMES, STRIDE, CLIPS, RATE, BUDGET = 16, 4, 8, 16_000, 8192
CROP = v2.Compose([v2.Resize(224), v2.CenterCrop(224)])
SOUNDS = {
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
}


def encoded_video(photo: PIL.Image.Image, height: int, key_interval: int) -> bytes:
    """Return 10 seconds of H.264 with B-frames."""
    width = height * 16 // 9
    wide = np.asarray(photo.resize((width + 900, height + 300)))
    options = {"g": str(key_interval), "preset": "veryfast", "x264-params": "b-adapt=0"}
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream: Any = file.add_stream("libx264", 30, options, width=width, height=height)
        for n in range(300):
            pixels = wide[n : n + height, 3 * n : 3 * n + width].copy()
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return buffer.getvalue()


def repeated(video: bytes, times: int) -> bytes:
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = None
        for turn in range(times):
            with av.open(io.BytesIO(video), "r") as source:
                old: Any = source.streams.video[0]
                stream = stream or file.add_stream_from_template(old)
                packets: Any = (packet for packet in source.demux(old) if packet.size)
                for packet in packets:
                    packet.pts += turn * old.duration
                    packet.dts += turn * old.duration
                    packet.stream = stream
                    file.mux(packet)
    return buffer.getvalue()


def encoded_sound(container: str, codec: str) -> bytes:
    """Return 12 seconds of stereo at 48 kHz."""
    times = np.arange(12 * 48_000) / 48_000
    noise = np.random.default_rng(0).normal(0, 0.02, (2, len(times)))
    wave = (0.5 * np.sin(2 * np.pi * (200 + 50 * times) * times) + noise).astype(np.float32)
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        stream: Any = file.add_stream(codec, 48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(wave, "fltp", "stereo")
        frame.rate, frame.pts = 48_000, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def dataset_of(work: Path, extension: str, data: bytes, field: Any) -> pyshard.ShardDataset:
    with pyshard.Writer(folder := tempfile.mkdtemp(dir=work)) as writer:
        writer.write("0", {extension: data})
    return pyshard.ShardDataset(folder, (field,), cache_dir=work / "cache", num_threads=1)


def compare(contenders: Mapping[str, Callable[[], object]], rounds: int) -> list[str]:
    """Return the CPU milliseconds of each call, and the first one's gain over the best other."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(-1, rounds):
        for name in alternated(list(contenders), number):
            start = time.process_time()
            for _ in range(CLIPS if number >= 0 else 1):
                contenders[name]()
            times[name] += [1000 * (time.process_time() - start) / CLIPS] * (number >= 0)
    ours, *others = times.values()
    gain = median_ratio(min(others, key=median), ours)
    return [*(f"{median(each):.1f}" for each in times.values()), f"{gain:.2f}x"]


def video_rows(work: Path, photo: PIL.Image.Image, rounds: int) -> Iterator[list[str]]:
    def with_torchcodec(data: bytes) -> torch.Tensor:
        decoder = VideoDecoder(data, seek_mode="approximate", num_ffmpeg_threads=1)
        first = (len(decoder) - (FRAMES - 1) * STRIDE - 1) // 2
        clip: torch.Tensor = CROP(decoder[first : first + FRAMES * STRIDE : STRIDE])
        return clip

    field = pyshard.Video(frames=FRAMES, stride=STRIDE, start="center", transform=CROP)
    for height, key_interval in (360, 250), (360, 30), (720, 250):
        data = encoded_video(photo, height, key_interval)
        ours = functools.partial(dataset_of(work, "mp4", data, field).__getitem__, 0)
        figures = compare({"a": ours, "b": functools.partial(with_torchcodec, data)}, rounds)
        yield [f"{height}p, a key frame every {key_interval}", *figures]


def share_read(work: Path, photo: PIL.Image.Image) -> float:
    """Return the share of a 10-minute video's bytes that a random clip reads."""
    data = repeated(encoded_video(photo, 360, 250), 60)
    dataset = dataset_of(work, "mp4", data, pyshard.Video(frames=FRAMES, stride=STRIDE))
    before = psutil.Process().io_counters().read_chars
    dataset[[0] * CLIPS]
    return float(psutil.Process().io_counters().read_chars - before) / CLIPS / len(data)


def audio_rows(work: Path, rounds: int) -> Iterator[list[str]]:
    def with_torchcodec(data: bytes) -> object:
        return AudioDecoder(data, sample_rate=RATE, num_channels=1).get_all_samples()

    def with_soundfile(data: bytes) -> object:
        wave, rate = soundfile.read(io.BytesIO(data), dtype="float32")
        return torch.from_numpy(soxr.resample((wave[:, 0] + wave[:, 1]) / 2, rate, RATE))

    for extension, format_and_codec in SOUNDS.items():
        data = encoded_sound(*format_and_codec)
        dataset = dataset_of(work, extension, data, pyshard.Audio(rate=RATE))
        contenders: dict[str, Callable[[], object]] = {
            "Audio": functools.partial(dataset.__getitem__, 0),
            "torchcodec": functools.partial(with_torchcodec, data),
            "soundfile": functools.partial(with_soundfile, data),
        }
        yield [extension, *compare(contenders, rounds)]


def packing_row(work: Path, count: int) -> list[str]:
    lengths = np.random.default_rng(0).lognormal(6.5, 0.8, count).clip(1, BUDGET).astype(np.int64)
    dataset = dataset_of(work, "txt", b"", "txt").subset(np.zeros(count, np.int64))
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        packs = pyshard.packed(dataset, lengths, BUDGET)
        seconds.append(time.perf_counter() - start)
    full = lengths.sum() / (BUDGET * len(packs))
    return [f"{count:,}", f"{full:.1%}", f"{1e6 * seconds[0] / count:.2f}", f"{seconds[1]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, help="a photo for the videos; else blurred noise")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lengths", type=int, default=10_000_000, help="how many to pack")
    add_folders(parser)
    args = parser.parse_args()
    torch.set_num_threads(1)
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8))
    photo = PIL.Image.open(args.image).convert("RGB") if args.image else noise
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        video = ["H.264", "Video", "torchcodec", "Gain"]
        audio = ["Format", "Audio", "torchcodec", "soundfile and soxr", "Gain"]
        packs = ["Lengths", "Full", "Microseconds a sample", "Seconds to open again"]
        sections = [
            table("CPU milliseconds a clip", video, video_rows(work, photo, args.rounds)),
            f"A clip of a 10-minute video reads {share_read(work, photo):.1%} of its bytes.",
            table("CPU milliseconds for 12 seconds", audio, audio_rows(work, args.rounds)),
            table("Packs", packs, [packing_row(work, args.lengths)]),
        ]
    publish(output_folder(args), "media", new_report([], rounds=args.rounds), sections)
