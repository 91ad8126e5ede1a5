"""Encodes the videos and sounds that the tests use, and decodes them in the plainest way."""

import io
import itertools
from fractions import Fraction

import av
import numpy as np
import torch

from shards import picture

OPTIONS = {
    "libx264": {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1"},
    "libx265": {"x265-params": "keyint=12:bframes=3:b-adapt=0:pools=none:log-level=none"},
    "libvpx-vp9": {"g": "12", "cpu-used": "8"},
    "mpeg4": {"g": "12", "bf": "2"},
}


def video(
    codec="libx264", format="mp4", *, count=40, steps=(1,), rotation=0, options=None, **muxing
):
    """A panning picture at 25 frames a second. `steps` are the frames' durations, in turn."""
    wide = np.asarray(picture(64 + 2 * count, 48))
    with av.open(buffer := io.BytesIO(), "w", format, options=muxing) as file:
        stream = file.add_stream(codec, 25, options or OPTIONS[codec], width=64, height=48)
        if rotation:
            stream.set_display_rotation(rotation)
        times = itertools.accumulate(itertools.cycle(steps), initial=0)
        for n, time in zip(range(count), times, strict=False):
            frame = av.VideoFrame.from_ndarray(wide[:, 2 * n : 2 * n + 64].copy())
            frame.pts, frame.time_base = time, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def remuxed(data, *, shift=0, repeats=1):
    """Copy the packets. Those that `shift` seconds put before 0 are hidden, as in a cut."""
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = None
        for turn in range(repeats):
            with av.open(io.BytesIO(data)) as source:
                old = source.streams.video[0]
                stream = stream or file.add_stream_from_template(old)
                offset = turn * old.duration - round(shift / old.time_base)
                for packet in source.demux(old):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = stream
                        file.mux(packet)
    return buffer.getvalue()


def all_frames(data):
    """Every frame, upright, and its time in seconds."""
    with av.open(io.BytesIO(data)) as file:
        frames = list(file.decode(video=0))
        pixels = [
            np.rot90(frame.to_ndarray(format="rgb24", threads=1), round(frame.rotation / 90))
            for frame in frames
        ]
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), [f.time for f in frames]


def sweep(seconds, rate):
    """A tone whose pitch rises, so that no two parts of it are alike."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.9 * np.sin(2 * np.pi * (100 + 40 * time) * time)).astype(np.float32)


def sound(wave, rate, format, codec, encoding=None, **muxing):
    """`wave` is channels x samples."""
    layout = "mono" if len(wave) == 1 else "stereo"
    with av.open(buffer := io.BytesIO(), "w", format, options=muxing) as file:
        stream = file.add_stream(codec, rate, encoding, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(wave), "fltp", layout)
        frame.rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()
