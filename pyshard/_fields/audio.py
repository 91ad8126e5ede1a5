"""The `Audio` field."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._fields import media
from pyshard._fields.field import NO_DEFAULT, BindContext, FieldReader, MemberField

MAX_VALUES = 1 << 28  # Over all channels, before and after resampling. They take 1 GB.
_LEAD_IN_SECONDS = 0.25  # After a seek, a lossy decoder needs the frames before the first one.

Wave = NDArray[np.float32]  # Samples x channels.


@public
class Audio(MemberField):
    """Sound as a channels x samples float32 tensor. It needs the `audio` extra.

    Only the part of the file that holds the clip is read and decoded.

    Args:
        source: The member's extension, or several as "flac;wav". By default, any audio extension.
            Name a video's extension to read its sound.
        rate: The samples a second, to which the sound is resampled.
        seconds: The length of the clip. A shorter file is padded with silence. With None, the whole
            file is read, and a batch holds a list.
        start: Where the clip starts: "random", "center" or "first".
        mono: Average the channels, which keeps the level.
        default: The value for a sample without the member.

    Example:
        dataset = pyshard.ShardDataset("demo/clips", (pyshard.Audio(rate=16_000, seconds=1),))
        assert dataset[0][0].shape == (1, 16_000)
    """

    _unpacks = False

    def __init__(
        self,
        source: str | Sequence[str] = media.AUDIO_EXTENSIONS,
        *,
        rate: int,
        seconds: float | None = None,
        start: media.Start = "random",
        mono: bool = True,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        self._rate = checks.integer("rate", rate, 1000, 768_000)
        if seconds is not None and not (
            isinstance(seconds, Real) and 1 <= seconds * rate <= MAX_VALUES
        ):
            raise ValueError(
                f"seconds must be None, or above 0 and at most {MAX_VALUES // rate:,} at this "
                f"rate, not {seconds!r}"
            )
        self._seconds, self._start = seconds, media.checked_start(start)
        self._mono = checks.flag("mono", mono)

    def __repr__(self) -> str:
        source = "" if self._named == media.AUDIO_EXTENSIONS else f"{';'.join(self._named)!r}, "
        return f"Audio({source}rate={self._rate}, seconds={self._seconds})"

    def bind(self, context: BindContext) -> FieldReader:
        for name in ("soundfile", "soxr", "av"):
            media.library(name, "audio")
        is_random = self._seconds is not None and self._start == "random"
        reader = media.StreamReader(self, context, self._decode, is_random=is_random)
        reader.batches_as_list = self._seconds is None
        return reader

    def _decode(self, file: Any, seed: int) -> torch.Tensor:
        if (sound := media.open_sound(file)) is None:
            wave, rate = self._read_with_ffmpeg(file, seed)
        else:
            with sound:
                wave, rate = self._read_with_soundfile(sound, seed), sound.samplerate
        if len(wave) == 0:
            raise DataError("the file holds no sound")
        if self._mono and (channels := wave.shape[1]) > 1:  # numpy's mean is slow on a short axis.
            wave = functools.reduce(np.add, wave.T)[:, None]
            wave /= channels
        if rate != self._rate:
            _check_size(wave.size * self._rate // rate)
            wave = media.library("soxr", "audio").resample(wave, rate, self._rate)
        length = len(wave) if self._seconds is None else round(self._seconds * self._rate)
        _check_size(wave.shape[1] * length)
        clip = np.zeros((wave.shape[1], length), np.float32)
        clip[:, : len(wave)] = wave[:length].T
        return torch.from_numpy(clip)

    def _span(self, total: int, rate: int, seed: int) -> tuple[int, int]:
        """Return the clip's first sample and its length, in a file with `total` samples."""
        length = total if self._seconds is None else min(math.ceil(self._seconds * rate), total)
        return media.start_among(total - length + 1, self._start, seed), length

    def _read_with_soundfile(self, sound: Any, seed: int) -> Wave:
        first, length = self._span(sound.frames, sound.samplerate, seed)
        _check_size(length * sound.channels)
        is_mp3 = sound.format == "MP3"
        lead_in = min(first, int(_LEAD_IN_SECONDS * sound.samplerate)) if is_mp3 else 0
        try:
            if first:
                sound.seek(first - lead_in)
            wave: Wave = sound.read(lead_in + length, "float32", always_2d=True)[lead_in:]
        except RuntimeError as error:
            raise DataError(f"libsndfile cannot decode it ({error})") from None
        if len(wave) < length and not is_mp3:  # Encoders count an MP3's padding differently.
            raise DataError("its data ends before the sound does")
        return wave

    def _read_with_ffmpeg(self, file: Any, seed: int) -> tuple[Wave, int]:
        with media.open_stream(file, "audio") as stream:
            if not (rate := stream.rate):
                raise DataError("its header has no sample rate")
            seconds, origin = media.seconds_of(stream), stream.start_time or 0
            is_whole = self._seconds is None or seconds is None
            first, length = self._span(round((seconds or 0) * rate), rate, seed)
            _check_size(length * stream.channels)
            skipped = 0.0 if is_whole else first / rate - _LEAD_IN_SECONDS
            if skipped > 0:
                stream.container.seek(origin + int(skipped / stream.time_base), stream=stream)
            av = media.library("av", "audio")
            to_floats, decoded = av.AudioResampler("fltp", rate=rate), av.AudioFifo()
            position = None if skipped > 0 else 0
            for frame in (f for packet in media.all_packets(stream) for f in packet.decode()):
                if position is None:
                    position = round(((frame.pts or 0) - origin) * stream.time_base * rate)
                frame.pts = None  # The queue would refuse times that have gaps.
                try:
                    for part in to_floats.resample(frame):
                        decoded.write(part)
                except ValueError:
                    raise DataError("its channels or its sample rate change") from None
                _check_size(decoded.samples * stream.channels)
                if not is_whole and position + decoded.samples >= first + length:
                    break
            if position is None or not decoded.samples:
                raise DataError("its data ends before the sound does")
            wave = decoded.read().to_ndarray()
        if is_whole:
            first, length = self._span(wave.shape[1], rate, seed)
        offset = max(first - position, 0)
        return wave[:, offset : offset + length].T, rate


def _check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise DataError(
            f"the sound is over the limit of {MAX_VALUES:,} samples in all its channels. Read a "
            "part of it with Audio(seconds=...). That needs a format whose header has the exact "
            "length, so convert a Matroska, WebM or AAC file to FLAC first"
        )
